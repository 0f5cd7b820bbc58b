"""Operators as TensorFlow ops. `ovl_tf` imports this package, and TensorFlow, on first use."""
