"""Vectorised, threaded C++. `plan` chooses among the passes, and `unit` is the way in."""
