"""Identifiers for the things in a program, made from the user's names."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Hashable

_MAX_LENGTH = 40


def identifier(text: str) -> str:
    """The ASCII letters and digits of `text`, joined by single underscores. May be empty."""
    plain = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode()
    words = re.findall(r"[A-Za-z0-9]+", plain[:_MAX_LENGTH])
    return "_".join(words).lstrip("0123456789_")


class Names:
    """Gives each thing one name that nothing else has. `suffix` marks those the user chose."""

    def __init__(self, suffix: str = "") -> None:
        self._suffix = suffix
        self._names: dict[Hashable, str] = {}
        self._taken: set[str] = set()
        self._counts: dict[str, int] = {}

    def of(self, thing: Hashable, wish: str) -> str:
        if thing not in self._names:
            self._names[thing] = self.fresh(wish)
        return self._names[thing]

    def fresh(self, wish: str) -> str:
        stem = identifier(wish).lower()
        name = stem
        while not name or name in self._taken:
            self._counts[stem] = self._counts.get(stem, 0) + 1
            name = f"{stem or 'v'}{self._counts[stem]}"
        self._taken.add(name)
        return name + self._suffix if stem else name
