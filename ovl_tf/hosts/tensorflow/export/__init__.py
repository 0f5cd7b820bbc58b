"""Ops as standalone C++ sources. `write` is the way in."""
