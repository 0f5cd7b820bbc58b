"""Branches, loops and jumps, and how Python's names are carried through them."""
