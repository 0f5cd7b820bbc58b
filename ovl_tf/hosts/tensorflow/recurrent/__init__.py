"""The two ways in which TensorFlow runs a recurrence."""
