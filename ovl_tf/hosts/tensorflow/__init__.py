"""Operators as TensorFlow ops. `api` imports TensorFlow, and the rest, on first use."""
