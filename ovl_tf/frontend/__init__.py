"""From the Python that users write to IR. `tracing.trace_program` is the way in."""
