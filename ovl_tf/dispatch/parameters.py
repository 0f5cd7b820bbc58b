"""Sorts an operator's arguments into tensors and constants."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ovl_tf.errors import OperatorTypeError
from ovl_tf.frontend.frames import here

_Kind = inspect.Parameter


class Parameters:
    """A parameter with no default is a tensor, except in class form when passed by keyword."""

    def __init__(self, function: Callable[..., Any], keywords_are_constants: bool) -> None:
        parameters = inspect.signature(function).parameters.values()
        by_position = (_Kind.POSITIONAL_ONLY, _Kind.POSITIONAL_OR_KEYWORD)
        self._keywords_are_constants = keywords_are_constants
        self._positional = [p.name for p in parameters if p.kind in by_position]
        self._keyword_only = [p.name for p in parameters if p.kind is _Kind.KEYWORD_ONLY]
        self._defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        self._tensors = [name for name in self._positional if name not in self._defaults]
        self._rest = next((p.name for p in parameters if p.kind is _Kind.VAR_POSITIONAL), None)
        self._takes_any_keyword = any(p.kind is _Kind.VAR_KEYWORD for p in parameters)

    def accepts(self, name: str) -> bool:
        return self._takes_any_keyword or name in self._positional or name in self._keyword_only

    def constants_among(self, constants: Mapping[str, Any]) -> dict[str, Any]:
        """Those of another operator's constants that this one has a place for."""
        return {
            name: value
            for name, value in constants.items()
            if self.accepts(name) and (self._keywords_are_constants or name not in self._tensors)
        }

    def bind(
        self, operator: str, arguments: Sequence[Any], keywords: dict[str, Any]
    ) -> tuple[Sequence[str], Sequence[Any], dict[str, Any]]:
        """The tensors' names, the tensors, and all constants with their defaults filled in."""
        names, constants = self._tensors, {**self._defaults, **keywords}
        for name in keywords:
            if not self.accepts(name):
                raise OperatorTypeError(f"operator '{operator}' has no constant `{name}`.", here())
        if self._keywords_are_constants:
            names = [name for name in names if name not in keywords]
        elif keywords:
            for name in names:
                if name in keywords and len(arguments) == names.index(name):
                    arguments = (*arguments, constants.pop(name))
                elif name in keywords:
                    raise self._wrong_count(operator, names, len(arguments) + 1)
        if len(arguments) != len(names):
            if len(arguments) < len(names) or self._rest is None:
                raise self._wrong_count(operator, names, len(arguments))
            names = [*names, *(f"{self._rest}{k}" for k in range(len(arguments) - len(names)))]
        for name in self._keyword_only:
            if name not in constants:
                raise OperatorTypeError(f"operator '{operator}' needs `{name}=`.", here())
        return names, arguments, constants

    def _wrong_count(self, operator: str, names: Sequence[str], given: int) -> OperatorTypeError:
        count = f"{'at least ' if self._rest else ''}{len(names)} input tensor(s)"
        return OperatorTypeError(
            f"operator '{operator}' takes {count} ({', '.join(names)}), but got {given}. Tensors "
            "are passed by position, and constants by keyword.",
            here(),
        )

    def call(
        self, function: Callable[..., Any], tensors: Sequence[Any], constants: Mapping[str, Any]
    ) -> Any:
        keywords, remaining = dict(constants), iter(tensors)
        leading = [keywords.pop(n) if n in keywords else next(remaining) for n in self._positional]
        return function(*leading, *remaining, **keywords)
