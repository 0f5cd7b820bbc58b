"""The source of every figure in docs/reference/performance.md."""
