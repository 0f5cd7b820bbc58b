"""Random choices that write a program while it is traced."""

import random


class Draws:
    """A `random.Random` out of the tracer's sight, which would refuse a draw in a traced block."""

    def __init__(self, seed):
        self._random = _untraced(lambda: random.Random(seed))

    def __getattr__(self, name):
        return lambda *arguments: _untraced(lambda: getattr(self._random, name)(*arguments))


# A new context has no trace. This has no source, so the tracer does not see the context either.
_untraced = eval("lambda function: __import__('contextvars').Context().run(function)")
