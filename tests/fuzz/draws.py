"""Random choices that write a program while it is traced."""

import random

from ovl_tf.frontend.context import active


class Draws:
    """A `random.Random` out of the tracer's sight, which would refuse a draw in a traced block."""

    def __init__(self, seed):
        self._random = _untraced(lambda: random.Random(seed))

    def __getattr__(self, name):
        return lambda *arguments: _untraced(lambda: getattr(self._random, name)(*arguments))


def _untraced(function):
    token = active.set(None)
    result = function()
    active.reset(token)
    return result
