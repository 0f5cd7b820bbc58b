"""Finds the syntax tree that a function's code was compiled from, and compiles such a tree."""

from __future__ import annotations
import __future__

import ast
import contextlib
import copy
import functools
import inspect
import linecache
import os
import sys
import time
import warnings
from collections.abc import Iterable, Iterator, Sequence
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple, TypeAlias

from ovl_tf.errors import Location
from ovl_tf.frontend.frames import author_of, is_library

Function: TypeAlias = ast.FunctionDef | ast.Lambda

_SCOPES = ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda
_MAX_VERSIONS = 8
_STARTED = time.time()

_versions: dict[str, dict[str, None]] = {}  # the texts that each file has been seen to have
_origins: dict[tuple[str, int], Location] = {}  # of functions that a framework has rewritten


class Definition(NamedTuple):
    node: Function
    file: str
    class_name: str  # of the innermost class around it, which private names are mangled with
    imports: Sequence[str] = ()  # of its module, which the compiler calls in another way


def remember(function: Any) -> None:
    """Keeps the source of a function and of its neighbours, in case the files are edited later."""
    function = inspect.unwrap(getattr(function, "__func__", function))
    if type(function) is FunctionType:
        _origin(function.__code__)
        _read(function.__code__.co_filename, function.__globals__)
        for name in function.__code__.co_names:
            thing = function.__globals__.get(name)
            scope = thing.__globals__ if type(thing) is FunctionType else {}
            scope = vars(thing) if type(thing) is ModuleType else scope
            if isinstance(file := scope.get("__file__"), str) and not is_library(file):
                _read(file, scope)


def _read(file: str, scope: dict[str, Any] | None) -> list[str]:
    """The newest first."""
    versions = _versions.setdefault(file, {})
    for _ in range(2):  # what was read before may be what was loaded
        versions["".join(linecache.getlines(file, scope))] = None
        linecache.checkcache(file)
    for text in list(versions)[:-_MAX_VERSIONS]:
        del versions[text]
    return list(reversed(versions))


def _origin(code: CodeType) -> Location | None:
    key = code.co_filename, code.co_firstlineno
    if key not in _origins and (rewriter := author_of(code.co_filename)):
        lines = key[1], key[1] + 1, *(line for *_, line in code.co_lines() if line)
        origins = (rewriter.origin(Location(key[0], line)) for line in lines)
        if origin := next(filter(None, origins), None):
            _origins[key] = origin
    return _origins.get(key)


def definition_of(code: CodeType, scope: dict[str, Any]) -> Definition | None:
    """None if there is no source, or none that compiles to this code."""
    if (origin := _origin(code)) is not None:
        around = [
            found
            for found in _definitions(_read(origin.file, None)[0], origin.file)
            if _name(found.node) == code.co_name
            and _first_line(found.node) <= origin.line <= (found.node.end_lineno or 0)
        ]
        is_clear = around and (code.co_name != "<lambda>" or len(around) == 1)
        return max(around, key=lambda found: found.node.lineno) if is_clear else None
    for text in _read(code.co_filename, scope):
        for found in _definitions(text, code.co_filename):
            if (_name(found.node), _first_line(found.node)) == (code.co_name, code.co_firstlineno):
                if _is_source_of(found, code):
                    return found
    return None


def _is_source_of(definition: Definition, code: CodeType) -> bool:
    if _has_pytests_asserts(code):  # so its code cannot be compared
        with contextlib.suppress(OSError):
            return os.stat(definition.file).st_ctime < _STARTED
    # A notebook compiles each statement of a cell alone, and so without the cell's imports.
    with contextlib.suppress(SyntaxError):
        variants = definition, definition._replace(imports=())
        return any(_summary(compiled(variant, code)) == _summary(code) for variant in variants)
    return False


def _has_pytests_asserts(code: CodeType) -> bool:
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return "@pytest_ar" in code.co_names or any(map(_has_pytests_asserts, inner))


def _summary(thing: Any) -> Any:
    if isinstance(thing, CodeType):
        names = thing.co_names, thing.co_varnames, thing.co_freevars, thing.co_cellvars
        return thing.co_code, names, thing.co_argcount, [_summary(x) for x in thing.co_consts]
    if isinstance(thing, frozenset):
        return sorted(map(repr, thing))
    return "<locals>" if isinstance(thing, str) and "<locals>" in thing else repr(thing)


def _name(node: Function) -> str:
    return getattr(node, "name", "<lambda>")


def _first_line(node: Function) -> int:
    return min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))


@functools.lru_cache(maxsize=64)
def _definitions(text: str, file: str) -> list[Definition]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python has given them once already
            module = ast.parse(text, file)
    except (SyntaxError, ValueError):
        return []
    imported = (n for n in own_nodes(module.body) if isinstance(n, (ast.Import, ast.ImportFrom)))
    imports = [name for name in assigned_in(imported) if name != "*"]
    found = []
    pending: list[tuple[ast.AST, str]] = [(module, "_")]
    while pending:
        node, class_name = pending.pop()
        if isinstance(node, (ast.FunctionDef, ast.Lambda)):
            found.append(Definition(node, file, class_name, imports))
        class_name = node.name if isinstance(node, ast.ClassDef) else class_name
        pending += ((child, class_name) for child in ast.iter_child_nodes(node))
    return found


def own_nodes(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """The nodes and those inside them, but not the bodies of functions and classes."""
    pending = list(nodes)
    while pending:
        node = pending.pop()
        yield node
        skipped = node.body if isinstance(node, _SCOPES) else getattr(node, "target", None)
        if not isinstance(node, (*_SCOPES, ast.comprehension)):
            skipped = None
        hidden = {id(part) for part in (skipped if isinstance(skipped, list) else [skipped])}
        pending += (child for child in ast.iter_child_nodes(node) if id(child) not in hidden)


def assigned_in(nodes: Iterable[ast.AST]) -> list[str]:
    """The names that these statements bind."""
    names: set[str | None] = set()
    for node in own_nodes(nodes):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.add(node.id)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, (*_SCOPES, ast.ExceptHandler, ast.pattern)):
            names.add(getattr(node, "name", None) or getattr(node, "rest", None))
    return sorted(name for name in names if name)


def compiled(definition: Definition, like: CodeType) -> CodeType:
    """The code of the definition, as a closure over the same names as `like`."""
    node, file, class_name, imports = definition
    node = copy.copy(node)
    node.args = copy.copy(node.args)
    node.args.defaults, node.args.kw_defaults = [], [None] * len(node.args.kwonlyargs)
    if isinstance(node, ast.FunctionDef):
        node.lineno, node.decorator_list, node.returns = _first_line(node), [], None
        node.type_params = []  # type: ignore[attr-defined]
    free = [name for name in like.co_freevars if name != "__class__"]
    lines = [
        *(f"import {name}" for name in imports),
        "def outer():",
        f" {''.join(f'{name} = ' for name in free)}None",
        *([] if class_name in free else [f" global {class_name}"]),
        f" class {class_name}: pass",
    ]
    module: Any = ast.parse("\n".join(lines))
    statement = (
        node if isinstance(node, ast.FunctionDef) else ast.copy_location(ast.Expr(node), node)
    )
    module.body[-1].body[-1].body = [statement]
    flags = like.co_flags & __future__.annotations.compiler_flag
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        code: CodeType = compile(module, file, "exec", flags, dont_inherit=True)
    for _ in ("outer", "class", "function"):
        code = [constant for constant in code.co_consts if isinstance(constant, CodeType)][-1]
    return code


@contextlib.contextmanager
def deep_recursion() -> Iterator[None]:
    """Python compiles deeper expressions than its own limit lets Python walk."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(limit + 30_000)
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)
