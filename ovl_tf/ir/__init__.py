"""The intermediate representation: what tracing makes, passes rewrite and back ends read."""
