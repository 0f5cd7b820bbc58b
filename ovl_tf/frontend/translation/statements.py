"""Rewrites a function so that its control flow, calls and stores go through `intrinsics`.

Each of those looks at its values. Python's own get Python's behaviour, and traced ones open blocks.
The statements stay in their function and on their lines, so tracebacks and debuggers still work.
Nested functions are left as they are, and translated when they are first seen.
"""

from __future__ import annotations

import ast
import copy
import importlib
import itertools
from collections.abc import Iterable, Sequence
from types import CodeType, FunctionType
from typing import Any

from ovl_tf._recent import Recent
from ovl_tf.frontend import frames
from ovl_tf.frontend.translation import source
from ovl_tf.frontend.translation.expressions import RUNTIME, Expressions, located, mention
from ovl_tf.frontend.translation.source import assigned_in, own_nodes

_JUMPS = ast.Return, ast.Break, ast.Continue
_FRAME = "@frame"  # which is no name of the user's

_codes: Recent[tuple[CodeType, str], tuple[CodeType | None]] = Recent(1 << 16)


class _UntranslatableError(Exception):
    pass


def translated_code(function: FunctionType) -> CodeType | None:
    """Code that can stand in for the function's, or None if its source is not to be had."""
    code = function.__code__
    key = code, code.co_filename
    return (_codes.get(key) or _codes.setdefault(key, (_translate(code, function.__globals__),)))[0]


def _translate(code: CodeType, scope: dict[str, Any]) -> CodeType | None:
    with source.deep_recursion():
        definition = source.definition_of(code, scope)
        if definition is None:
            return None
        try:
            node = _Statements(copy.deepcopy(definition.node), code.co_freevars).function()
            new = source.compiled(definition._replace(node=node), code)
        except (_UntranslatableError, SyntaxError):  # Python nests only 20 loops and `with`s
            return None
    if new.co_freevars != code.co_freevars:
        return None
    names = {key: getattr(code, key) for key in ("co_name", "co_qualname") if hasattr(code, key)}
    return _linked(new.replace(**names))


def _linked(code: CodeType) -> CodeType:
    """With the runtime among its constants, so that the user's globals gain no name."""
    runtime = importlib.import_module("ovl_tf.frontend.translation.intrinsics")
    constants = tuple(
        _linked(item) if isinstance(item, CodeType) else runtime if item == RUNTIME else item
        for item in code.co_consts
    )
    code = code.replace(co_consts=constants)
    if any(item is runtime or id(item) in frames.translated for item in constants):
        frames.translated[id(code)] = code
    return code


class _Template(ast.NodeTransformer):
    """Fills in the capitalised names of a piece of code."""

    def __init__(self, parts: dict[str, Any]) -> None:
        self._parts = {"RT": ast.Constant(RUNTIME), "FRAME": _FRAME, **parts}

    def visit_Name(self, node: ast.Name) -> Any:
        part = self._parts.get(node.id, node)
        return ast.Name(part, node.ctx) if isinstance(part, str) else part

    def visit_Expr(self, node: ast.Expr) -> Any:
        part = self._parts.get(getattr(node.value, "id", ""))
        return (part or [ast.Pass()]) if isinstance(part, list) else self.generic_visit(node)


def _code(template: str, like: ast.AST, **parts: Any) -> list[ast.stmt]:
    module = ast.parse(template)
    for node in ast.walk(module):
        if hasattr(node, "lineno"):
            del node.lineno
    return [located(statement, like) for statement in _Template(parts).visit(module).body]


_IF = """
FORK = RT.branch(TEST)
if FORK.holds:
    BODY
if FORK.otherwise():
    OTHERWISE
FORK.join()
"""
_FOR = """
LOOP = RT.For(FRAME, ITEMS, NAMES)
for ITEM in LOOP:
    BODY
"""
_WHILE = """
LOOP = RT.While(FRAME, NAMES)
for ITEM in LOOP:
    if LOOP.test(TEST):
        BODY
"""


def _test_for(pattern: ast.pattern, subject: ast.Name) -> ast.expr | None:
    """None unless the pattern only compares the subject with constants."""
    match pattern:
        case ast.MatchValue(value):
            return ast.Compare(copy.copy(subject), [ast.Eq()], [value])
        case ast.MatchSingleton(constant):
            return ast.Compare(copy.copy(subject), [ast.Is()], [ast.Constant(constant)])
        case ast.MatchOr(patterns):
            tests = [test for each in patterns if (test := _test_for(each, subject))]
            return ast.BoolOp(ast.Or(), tests) if len(tests) == len(patterns) else None
    is_anything = isinstance(pattern, ast.MatchAs) and not (pattern.name or pattern.pattern)
    return ast.Constant(True) if is_anything else None


class _Statements(Expressions):
    def __init__(self, node: source.Function, free: Sequence[str]) -> None:
        if isinstance(node, ast.Lambda):
            body: list[ast.stmt] = [located(ast.Return(node.body), node.body)]
            node = located(ast.FunctionDef("_", node.args, body, [], None), node)
        self._node: Any = node
        self._free = free
        declarations = [
            n for n in own_nodes(node.body) if isinstance(n, (ast.Global, ast.Nonlocal))
        ]
        self._declarations = declarations
        self.globals = {name for n in declarations if isinstance(n, ast.Global) for name in n.names}
        arguments = [a for a in ast.walk(node.args) if isinstance(a, ast.arg)]
        positional = [*node.args.posonlyargs, *node.args.args]
        self.instance = positional[0].arg if positional and "__class__" in free else None
        self._parameters = [argument.arg for argument in arguments]
        self._temporaries = (f"@{number}" for number in itertools.count())
        self._loops: list[tuple[str, int]] = []  # each with the number of `finally`s around it
        self._finallys = self._handlers = 0

    def function(self) -> ast.FunctionDef:
        node = self._node
        assigned = assigned_in(node.body)
        declared = {name for declaration in self._declarations for name in declaration.names}
        own = sorted({*self._parameters, *assigned} - declared)
        outer = [name for name in assigned if name in declared - self.globals]
        node.body = self._declarations + _code(
            # The first statement keeps each name what it was: a local one, or a free one.
            "if False:\n (OWN) = FREE\n"
            "with RT.Frame(NAMES, OUTER, SCOPE) as FRAME:\n BODY\n"
            "return FRAME.result",
            node,
            OWN=ast.Tuple([ast.Name(name, ast.Store()) for name in own], ast.Store()),
            FREE=ast.Tuple([ast.Name(name, ast.Load()) for name in self._free], ast.Load()),
            NAMES=mention(own),
            OUTER=mention(outer),
            SCOPE=self.runtime("own_globals") if self.globals & {*assigned} else ast.Constant(None),
            BODY=self._block(node.body),
        )
        return node  # type: ignore[no-any-return]

    def _block(self, statements: Iterable[ast.stmt], may_be_left: bool = False) -> list[ast.stmt]:
        """What follows a jump is run only if the jump was not made."""
        block: list[ast.stmt] = []
        rest = block
        for statement in statements:
            if may_be_left:
                (guard,) = _code("if FRAME.is_running: pass", statement)
                block.append(guard)
                rest = guard.body  # type: ignore[attr-defined]
            may_be_left = any(
                isinstance(n, (*_JUMPS, ast.Raise, ast.Assert)) for n in own_nodes([statement])
            )
            translated = self.visit(statement)
            rest += translated if isinstance(translated, list) else [translated]
        return block

    def _names(self, *nodes: ast.AST) -> ast.expr:
        return mention([name for name in assigned_in(nodes) if name not in self.globals])

    def _bind(self, targets: Sequence[ast.expr]) -> list[ast.stmt]:
        names = [
            n
            for n in own_nodes(targets)
            if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)
        ]
        template = "NAME = RT.bound(NAME, TEXT)"
        return [s for n in names for s in _code(template, n, NAME=n.id, TEXT=ast.Constant(n.id))]

    def _stored(self, value: ast.expr, target: ast.expr) -> ast.expr:
        sequences = ast.Tuple, ast.List
        if isinstance(value, sequences) and isinstance(target, sequences):
            is_spread = any(isinstance(n, ast.Starred) for n in (*value.elts, *target.elts))
            if len(value.elts) == len(target.elts) and not is_spread:
                value.elts = list(map(self._stored, value.elts, target.elts))
                return value
        if isinstance(target, ast.Name) and not isinstance(value, ast.Name):
            return self.visit(value)  # type: ignore[no-any-return]
        is_own = isinstance(target, ast.Name)
        return self.runtime("copied", self.visit(value), ast.Constant(not is_own))

    def visit_Assign(self, node: ast.Assign) -> Any:
        bindings = self._bind(node.targets)
        node.value = self._stored(node.value, node.targets[0])
        node.targets = list(map(self.visit, node.targets))
        return [located(node, node), *bindings]

    def visit_AnnAssign(self, node: ast.AnnAssign) -> Any:
        if node.value is None:
            return located(ast.Pass(), node)
        return self.visit(located(ast.Assign([node.target], node.value), node))

    def visit_AugAssign(self, node: ast.AugAssign) -> Any:
        node.value = self.visit(node.value)
        if not isinstance(node.target, ast.Name):
            node.target = self.target(node.target, is_update=True)
            return located(node, node)
        name = node.target.id
        return [
            *_code("NAME = RT.seen(NAME, TEXT)", node, NAME=name, TEXT=ast.Constant(name)),
            located(node, node),
        ]

    def visit_Expr(self, node: ast.Expr) -> Any:
        if isinstance(node.value, ast.YieldFrom):
            (loop,) = _code(
                "for ITEM in ITEMS: yield ITEM",
                node,
                ITEM=next(self._temporaries),
                ITEMS=node.value.value,
            )
            return self.visit(loop)
        # A call whose result is dropped may return what it likes.
        node.value = (
            self.call(node.value) if isinstance(node.value, ast.Call) else self.visit(node.value)
        )
        return located(node, node)

    def visit_If(self, node: ast.If) -> Any:
        test, fork = self.test(node.test), next(self._temporaries)
        body, otherwise = self._block(node.body), self._block(node.orelse)
        return _code(_IF, node, FORK=fork, TEST=test, BODY=body, OTHERWISE=otherwise)

    def visit_Assert(self, node: ast.Assert) -> Any:
        words = [node.msg or ast.Constant(f"`assert {ast.unparse(node.test)}` failed")]
        error = ast.Call(
            ast.Attribute(ast.Constant(RUNTIME), "AssertionError", ast.Load()), words, []
        )
        check = located(ast.If(node.test, [ast.Pass()], [ast.Raise(error, None)]), node)
        return _code("if __debug__:\n BODY", node, BODY=self.visit(check))

    def visit_Raise(self, node: ast.Raise) -> Any:
        if node.exc is None or self._handlers:
            return located(self.generic_visit(node), node)
        error, node.exc = (
            self.message(self.visit(node.exc)),
            ast.Name(next(self._temporaries), ast.Load()),
        )
        node.cause = node.cause and self.visit(node.cause)
        template = "ERROR = VALUE\nif not FRAME.fails(ERROR):\n RAISE"
        return _code(template, node, ERROR=node.exc.id, VALUE=error, RAISE=[node])

    def _loop(self, node: ast.For | ast.While, template: str, **parts: Any) -> list[ast.stmt]:
        loop = next(self._temporaries)
        self._loops.append((loop, self._finallys))
        body = parts.pop("PROLOGUE", []) + self._block(node.body)
        self._loops.pop()
        return [
            *_code(template, node, LOOP=loop, BODY=body, **parts),
            *self._block(node.orelse, may_be_left=True),
            *_code("LOOP.finish()", node, LOOP=loop),
        ]

    def visit_For(self, node: ast.For) -> Any:
        names, prologue = self._names(node.target, *node.body), self._bind([node.target])
        items, item = self.visit(node.iter), self.visit(node.target)
        return self._loop(node, _FOR, NAMES=names, ITEMS=items, ITEM=item, PROLOGUE=prologue)

    def visit_While(self, node: ast.While) -> Any:
        names = self._names(node.test, *node.body)
        return self._loop(node, _WHILE, NAMES=names, TEST=self.test(node.test), ITEM="@iteration")

    def _leave(self, node: ast.stmt, region: str) -> list[ast.stmt]:
        loop, finallys = self._loops[-1]
        crosses = ast.Constant(self._finallys > finallys)
        return _code(f"FRAME.leave(LOOP.{region}, CROSSES)", node, LOOP=loop, CROSSES=crosses)

    def visit_Break(self, node: ast.Break) -> Any:
        return self._leave(node, "exit")

    def visit_Continue(self, node: ast.Continue) -> Any:
        return self._leave(node, "step")

    def visit_Return(self, node: ast.Return) -> Any:
        value = ast.Constant(None) if node.value is None else self.visit(node.value)
        crosses = ast.Constant(self._finallys > 0)
        return _code("FRAME.returns(VALUE, CROSSES)", node, VALUE=value, CROSSES=crosses)

    def visit_With(self, node: ast.With) -> Any:
        first, *others = node.items
        inner = [located(ast.With(others, node.body), node)] if others else node.body
        manager, target = first.context_expr, first.optional_vars
        is_loop = isinstance(manager, ast.Call) and ast.unparse(manager.func).endswith("while_")
        names = self._names(*inner)
        parts = {"MANAGER": self.visit(manager), "BODY": self._block(inner)}
        if is_loop and target is None:
            template = "for ITEM in RT.iterations_of(FRAME, MANAGER, NAMES):\n BODY"
            return _code(template, node, ITEM="@iteration", NAMES=names, **parts)
        template = "with RT.Managed(MANAGER) as ITEM:\n BODY"
        return _code(template, node, ITEM=self.visit(target) if target else "@item", **parts)

    def visit_Try(self, node: Any) -> Any:
        if any(isinstance(n, _JUMPS) for n in own_nodes(node.finalbody)):
            raise _UntranslatableError
        self._finallys += bool(node.finalbody)
        self._handlers += bool(node.handlers)
        node.body = self._block(node.body)
        self._handlers -= bool(node.handlers)
        if node.handlers:
            anything = ast.Attribute(ast.Constant(RUNTIME), "BaseException", ast.Load())
            kinds = [copy.deepcopy(handler.type) or anything for handler in node.handlers]
            template = "with RT.handling(FRAME, lambda: KINDS):\n BODY"
            node.body = _code(template, node, KINDS=ast.Tuple(kinds, ast.Load()), BODY=node.body)
        for handler in node.handlers:
            handler.body = _code("FRAME.suspend()", handler) + self._block(handler.body)
        node.orelse = self._block(node.orelse, may_be_left=True)
        self._finallys -= bool(node.finalbody)
        if node.finalbody:
            template = "SAVED = FRAME.suspend()\nBODY\nFRAME.target = SAVED"
            body = self._block(node.finalbody)
            node.finalbody = _code(
                template, node.finalbody[0], SAVED=next(self._temporaries), BODY=body
            )
        return node

    visit_TryStar = visit_Try

    def visit_Match(self, node: ast.Match) -> Any:
        subject = ast.Name(next(self._temporaries), ast.Load())
        tests = [_test_for(case.pattern, subject) for case in node.cases]
        if all(tests):  # so it is a ladder of `if`s, which traced values can take
            ladder: list[ast.stmt] = []
            for case, test in reversed(list(zip(node.cases, tests, strict=True))):
                whole: Any = ast.BoolOp(ast.And(), [test, case.guard]) if case.guard else test  # type: ignore[list-item]
                ladder = [located(ast.If(whole, case.body, ladder), case.pattern)]
            start = _code("NAME = VALUE", node, NAME=subject.id, VALUE=self.visit(node.subject))
            return start + self._block(ladder)
        kinds = {type(n) for case in node.cases for n in ast.walk(case.pattern)}
        tests_types = ast.Constant(not kinds.isdisjoint((ast.MatchClass, ast.MatchSingleton)))
        node.subject = self.runtime("matched", self.visit(node.subject), tests_types)
        for case in node.cases:
            case.guard, case.body = case.guard and self.visit(case.guard), self._block(case.body)
        return located(node, node)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> Any:
        seen = ast.Attribute(ast.Constant(RUNTIME), "seen", ast.Load())
        first = node.decorator_list[0] if node.decorator_list else node
        node.decorator_list = [
            located(n, first) for n in (*map(self.visit, node.decorator_list), seen)
        ]
        self.defaults(node.args)
        return located(node, node)

    def visit_Global(self, node: ast.stmt) -> Any:
        return located(ast.Pass(), node)

    def _unchanged(self, node: ast.AST) -> Any:
        return node

    visit_Nonlocal = visit_Global
    visit_ClassDef = visit_AsyncFunctionDef = visit_TypeAlias = _unchanged

    def visit_Yield(self, node: ast.Yield) -> Any:
        value = ast.Constant(None) if node.value is None else self.visit(node.value)
        node.value = self.runtime("yielding", ast.Name(_FRAME, ast.Load()), value)
        return node

    def visit_Delete(self, node: ast.Delete) -> Any:
        return located(self.generic_visit(node), node)
