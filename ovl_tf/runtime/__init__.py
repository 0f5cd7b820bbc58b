"""Compiling, caching and running kernels. Nothing here imports TensorFlow."""
