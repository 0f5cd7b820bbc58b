"""The command line: python -m ovl_tf."""
