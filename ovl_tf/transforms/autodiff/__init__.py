"""Reverse mode, from IR to IR. `chain.gradient_of` is the way in."""
