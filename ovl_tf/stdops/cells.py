"""Recurrent cells."""

from __future__ import annotations

from typing import Any

import ovl_tf as ovl
from ovl_tf.errors import OperatorValueError
from ovl_tf.stdops._arguments import require


def _columns(c: Any, unit: Any, blocks: str) -> list[Any]:
    """Where in a row of `concat` this unit's gates i, j, f and o are."""
    if not isinstance(blocks, str) or sorted(blocks) != sorted("ijfo"):
        raise OperatorValueError(f"`blocks` must be an order of i, j, f and o, not {blocks!r}.")
    return [blocks.index(gate) * c.shape[1] + unit for gate in "ijfo"]


def _gates(
    concat: Any, c: Any, row: Any, columns: list[Any], forget_bias: float
) -> tuple[Any, ...]:
    require(
        concat.rank == c.rank == 2 and concat.shape == [c.shape[0], 4 * c.shape[1]],
        "`concat` must be [B, 4H] where `c` is [B, H]",
        concat=concat,
        c=c,
    )
    i, j, f, o = (concat[row, column] for column in columns)
    return ovl.sigmoid(i), ovl.tanh(j), ovl.sigmoid(f + forget_bias), ovl.sigmoid(o)


def _row_and_unit(c: Any) -> Any:
    require(c.rank == 2, "`c` must be [B, H]", c=c)
    return ovl.position_in(c.shape)


@ovl.operator()
def lstm(concat: Any, c: Any, forget_bias: Any = None, blocks: str = "ijfo") -> Any:
    """One LSTM step, giving `new_c, new_h`. `concat` is `[B, 4H]`, in the blocks i, j, f, o.

    `blocks` gives them another order. Keras's is "ifjo".

    >>> new_c, new_h = ovl.evaluate(lstm([[0.0, 9.0, 0.0, 0.0]], [[1.0]], forget_bias=0.0))
    >>> new_c.round(3), new_h.round(3)
    (array([[1.]]), array([[0.381]]))
    """
    row, unit = _row_and_unit(c)
    i, j, f, o = _gates(concat, c, row, _columns(c, unit, blocks), forget_bias)
    new_c, new_h = ovl.output_like(c), ovl.output_like(c)
    state = c[row, unit] * f + i * j
    new_c[row, unit] = state
    new_h[row, unit] = ovl.tanh(state) * o
    return new_c, new_h


@ovl.gradient(lstm)
@ovl.operator()
def lstm_grad(
    concat: Any, c: Any, d_new_c: Any, d_new_h: Any, forget_bias: Any = None, blocks: str = "ijfo"
) -> Any:
    """The gradient of `lstm`, giving `d_concat, d_c`. It recomputes the gates.

    >>> zero, one = [[0.0]], [[1.0]]
    >>> ovl.evaluate(lstm_grad([[0.0] * 4], one, one, zero, forget_bias=0.0))
    [array([[0.  , 0.5 , 0.25, 0.  ]]), array([[0.5]])]
    """
    require(
        d_new_c.shape == c.shape and d_new_h.shape == c.shape,
        "`d_new_c` and `d_new_h` must have the shape of `c`",
        c=c,
        d_new_c=d_new_c,
        d_new_h=d_new_h,
    )
    row, unit = _row_and_unit(c)
    columns = _columns(c, unit, blocks)
    i, j, f, o = _gates(concat, c, row, columns, forget_bias)
    squashed = ovl.tanh(c[row, unit] * f + i * j)
    d_state = d_new_c[row, unit] + d_new_h[row, unit] * o * (1 - squashed * squashed)
    d_gates = (
        d_state * j * i * (1 - i),
        d_state * i * (1 - j * j),
        d_state * c[row, unit] * f * (1 - f),
        d_new_h[row, unit] * squashed * o * (1 - o),
    )
    d_concat, d_c = ovl.output_like(concat), ovl.output_like(c)
    for column, d_gate in zip(columns, d_gates, strict=True):
        d_concat[row, column] = d_gate
    d_c[row, unit] = d_state * f
    return d_concat, d_c


@ovl.operator()
def lstm_jvp(
    concat: Any, c: Any, d_concat: Any, d_c: Any, forget_bias: Any = None, blocks: str = "ijfo"
) -> Any:
    """The forward-mode derivative of `lstm`: the inputs' tangents give `d_new_c, d_new_h`.

    >>> zeros = [[0.0] * 4]
    >>> ovl.evaluate(lstm_jvp(zeros, [[0.0]], zeros, [[1.0]], forget_bias=0.0))
    [array([[0.5]]), array([[0.25]])]
    """
    require(
        d_concat.shape == concat.shape and d_c.shape == c.shape,
        "`d_concat` and `d_c` must have the shapes of `concat` and `c`",
        concat=concat,
        c=c,
        d_concat=d_concat,
        d_c=d_c,
    )
    row, unit = _row_and_unit(c)
    columns = _columns(c, unit, blocks)
    i, j, f, o = _gates(concat, c, row, columns, forget_bias)
    d_i, d_j, d_f, d_o = (d_concat[row, column] for column in columns)
    squashed = ovl.tanh(c[row, unit] * f + i * j)
    d_kept = (d_c[row, unit] + c[row, unit] * (1 - f) * d_f) * f
    d_state = d_kept + i * ((1 - i) * d_i * j + (1 - j * j) * d_j)
    d_new_c, d_new_h = ovl.output_like(c), ovl.output_like(c)
    d_new_c[row, unit] = d_state
    d_new_h[row, unit] = o * ((1 - squashed * squashed) * d_state + squashed * (1 - o) * d_o)
    return d_new_c, d_new_h
