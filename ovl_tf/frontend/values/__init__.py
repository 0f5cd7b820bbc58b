"""What an operator computes with: scalars, sizes, tensors, and the functions of those."""
