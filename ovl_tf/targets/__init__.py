"""One folder for each kind of device, with its passes, its plan and its printer."""
