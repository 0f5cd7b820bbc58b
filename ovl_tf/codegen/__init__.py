"""Prints lowered programs as source code. The decisions were made in `passes`."""
