"""From a cell to the ops that run it over whole sequences."""
