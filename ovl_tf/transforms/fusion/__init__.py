"""Joins the steps of a graph into fewer kernels. `fuse.fuse` is the way in."""
