"""Applying operators: their inputs, their handles, and which trace serves a call."""
