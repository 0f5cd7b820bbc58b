"""The examples in the docstrings of the functions that are made from primitives."""

_TEMPLATE = """
>>> @ovl.operator
... def apply(x):
...     pos, y = ovl.position_in(x.shape), ovl.output_like(x)
...     y[pos] = ovl.{}({})
...     return y
>>> ovl.evaluate(apply({})).round(3).tolist()
{}
"""

# The function's arguments, the tensor `x`, and the result.
_EXAMPLES = {
    "absolute": ("x[pos]", "[-2, 3]", "[2, 3]"),
    "arccos": ("x[pos]", "[0.0, 0.5]", "[1.571, 1.047]"),
    "arcsin": ("x[pos]", "[0.0, 0.5]", "[0.0, 0.524]"),
    "arctan": ("x[pos]", "[0.0, 0.5]", "[0.0, 0.464]"),
    "arctan2": ("x[pos], 1.0", "[0.0, 1.0]", "[0.0, 0.785]"),
    "ceil": ("x[pos]", "[-1.5, 1.5]", "[-1.0, 2.0]"),
    "cos": ("x[pos]", "[0.0, 0.5]", "[1.0, 0.878]"),
    "cosh": ("x[pos]", "[0.0, 0.5]", "[1.0, 1.128]"),
    "erf": ("x[pos]", "[0.0, 1.0]", "[0.0, 0.843]"),
    "exp": ("x[pos]", "[0.0, 1.0]", "[1.0, 2.718]"),
    "expm1": ("x[pos]", "[0.0, 1.0]", "[0.0, 1.718]"),
    "floor": ("x[pos]", "[-1.5, 1.5]", "[-2.0, 1.0]"),
    "fmod": ("x[pos], 5", "[7, -7]", "[2, -2]"),
    "isfinite": ("x[pos]", "[1.0, np.inf]", "[1.0, 0.0]"),
    "isinf": ("x[pos]", "[1.0, np.inf]", "[0.0, 1.0]"),
    "isnan": ("x[pos]", "[1.0, np.nan]", "[0.0, 1.0]"),
    "left_shift": ("x[pos], 2", "[1, 3]", "[4, 12]"),
    "log": ("x[pos]", "[1.0, 2.0]", "[0.0, 0.693]"),
    "log10": ("x[pos]", "[1.0, 100.0]", "[0.0, 2.0]"),
    "log1p": ("x[pos]", "[0.0, 1.0]", "[0.0, 0.693]"),
    "maximum": ("x[pos], 3", "[1, 5]", "[3, 5]"),
    "minimum": ("x[pos], 3", "[1, 5]", "[1, 3]"),
    "power": ("x[pos], 2", "[2, 3]", "[4, 9]"),
    "right_shift": ("x[pos], 2", "[8, -8]", "[2, -2]"),
    "round": ("x[pos]", "[1.5, 2.5]", "[2.0, 2.0]"),
    "rsqrt": ("x[pos]", "[4.0, 16.0]", "[0.5, 0.25]"),
    "sigmoid": ("x[pos]", "[0.0, 2.0]", "[0.5, 0.881]"),
    "sign": ("x[pos]", "[-2, 0, 3]", "[-1, 0, 1]"),
    "sin": ("x[pos]", "[0.0, 0.5]", "[0.0, 0.479]"),
    "sinh": ("x[pos]", "[0.0, 0.5]", "[0.0, 0.521]"),
    "sqrt": ("x[pos]", "[4.0, 9.0]", "[2.0, 3.0]"),
    "stop_gradient": ("x[pos]", "[1.0, 2.0]", "[1.0, 2.0]"),
    "tan": ("x[pos]", "[0.0, 0.5]", "[0.0, 0.546]"),
    "tanh": ("x[pos]", "[0.0, 0.5]", "[0.0, 0.462]"),
}


def example_of(name: str) -> str:
    return _TEMPLATE.format(name, *_EXAMPLES[name])
