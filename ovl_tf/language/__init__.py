"""What users write, and how it is traced to IR."""
