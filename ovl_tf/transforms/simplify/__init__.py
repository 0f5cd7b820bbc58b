"""Rewrites that keep the meaning of a program, and make it cheaper on any target."""
