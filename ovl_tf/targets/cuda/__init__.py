"""CUDA kernels, and the C++ that launches them. `unit` is the way in."""
