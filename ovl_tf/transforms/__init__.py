"""Functions from IR to IR that know no target, and the tools for writing one."""
