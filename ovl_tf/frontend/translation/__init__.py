"""Rewrites the user's functions, so that their control flow can be traced."""
