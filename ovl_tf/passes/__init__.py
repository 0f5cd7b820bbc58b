"""Functions from IR to IR, and the analyses behind them. `pipeline` lists them in order."""
