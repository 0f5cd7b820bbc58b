"""Draws each kernel's speed against its peers."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import matplotlib
from matplotlib import ticker
from matplotlib.figure import Figure

_COLOURS = ("#E69F00", "#009E73", "#CC79A7", "#0072B2")  # distinct to colour-blind readers too
# Text stays text, which keeps the file small, and the same ratios give the same bytes.
_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "ovl_tf", "font.size": 9}


@matplotlib.rc_context(_STYLE)
def draw(ratios: Mapping[str, Mapping[str, float]], peers: Sequence[str], path: Path) -> None:
    """`ratios[kernel][peer]` is the peer's time over ours, and is absent where the peer cannot."""
    figure = Figure(figsize=(6.4, 1.0 + 0.5 * len(ratios)), layout="constrained")
    axes, height = figure.subplots(), 0.8 / len(peers)
    for k, (peer, colour) in enumerate(zip(peers, _COLOURS, strict=True)):
        values = [row.get(peer) for row in ratios.values()]
        places = [row + (k - (len(peers) - 1) / 2) * height for row in range(len(ratios))]
        widths = [(value or 1) - 1 for value in values]
        bars = axes.barh(places, widths, height, left=1, color=colour, label=peer)
        axes.bar_label(bars, list(map(_label, values)), padding=3, fontsize=8)
    every = [value for row in ratios.values() for value in row.values()]
    axes.set_xscale("log")
    axes.set_xlim(min(1, *every) / 1.6, max(2, *every) * 1.6)
    axes.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter("{x:g}\N{MULTIPLICATION SIGN}")
    axes.xaxis.set_minor_locator(ticker.NullLocator())
    axes.set_xlabel("the peer's time over ovl_tf's: to the right of the line, ovl_tf is faster")
    axes.set_yticks(range(len(ratios)), list(ratios))
    axes.invert_yaxis()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right", "left"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(peers), frameon=False)
    figure.savefig(path, metadata={"Date": None})


def _label(ratio: float | None) -> str:
    if ratio is None:
        return "cannot"
    return f"{ratio:.{0 if ratio >= 10 else 1 if ratio >= 2 else 2}f}\N{MULTIPLICATION SIGN}"
