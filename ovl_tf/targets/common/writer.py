"""Indented lines of C++."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

_WIDTH = 100


class Writer:
    def __init__(self) -> None:
        self._lines: list[str] = []
        self._depth = 0

    def line(self, text: str = "") -> None:
        self._lines += ["  " * self._depth + part if part else "" for part in text.split("\n")]

    @contextlib.contextmanager
    def block(self, head: str = "", tail: str = "") -> Iterator[None]:
        if head.partition(" ")[0] == "else":
            self._lines.pop()
            head = "} " + head
        self.line(f"{head} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}" + tail)

    def call(self, head: str, arguments: Sequence[str]) -> str:
        """`head(arguments)`, wrapped if it is too long for a line."""
        text = f"{head}({', '.join(arguments)})"
        if 2 * self._depth + len(text) + 2 <= _WIDTH:
            return text
        lines = [f"{head}(", "   "]
        for argument in arguments:
            if 2 * self._depth + len(lines[-1]) + len(argument) + 4 > _WIDTH:
                lines.append("   ")
            lines[-1] += f" {argument},"
        return "\n".join(lines)[:-1] + ")"

    def text(self) -> str:
        return "\n".join(self._lines) + "\n"
