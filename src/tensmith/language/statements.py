"""Translates a kernel's statements to a program on tiles.

A branch on a constant and a static loop are run now, and a call is inlined. The names that any
other loop or branch assigns to become its variables.
"""

import ast
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from tensmith.core.dtypes import INT64
from tensmith.errors import TensmithError
from tensmith.graph.ir import Node
from tensmith.graph.ops import tiles
from tensmith.language import memory, operators
from tensmith.language.dtypes import KernelError, constexpr, unwrapped
from tensmith.language.expressions import Evaluator
from tensmith.language.loops import LoopRange
from tensmith.language.source import KernelSource
from tensmith.language.values import Pointer, TileBuilder, describe, known

Scope: TypeAlias = dict[str, Any]

_RESULT = "the result"  # Its entry in a scope says that the function has returned.
_DEEPEST_CALL = 16
_RETURN_IN_LOOP = "a kernel cannot return from inside a loop"


class Translator(Evaluator):
    depth = 0  # of calls

    def run(self, statements: Sequence[ast.stmt], rest: Sequence[ast.stmt] = ()) -> None:
        """Translates the statements. `rest` are those of the function that follow them."""
        for number, statement in enumerate(statements):
            if _RESULT in self.scope:
                return
            with self.at(statement):
                if isinstance(statement, ast.If):
                    self._if(statement, [*statements[number + 1 :], *rest])
                else:
                    self._run(statement)

    def _run(self, statement: ast.stmt) -> None:
        b, evaluate = self.b, self.evaluate
        match statement:
            case ast.Expr(value):
                evaluate(value)
            case ast.Assign(targets, value):
                result = evaluate(value)
                for target in targets:
                    self._assign(target, result)
            case ast.AnnAssign(ast.Name(name) as target, annotation, ast.expr() as value):
                if evaluate(annotation) is not constexpr:
                    self._assign(target, evaluate(value))
                elif operators.is_constant(result := known(evaluate(value))):
                    self.scope[name] = result
                else:
                    raise KernelError(f"{name} must be a constant, but is {describe(result)}")
            case ast.AugAssign(target, op, value):
                self._assign(target, operators.binary(b, op, evaluate(target), evaluate(value)))
            case ast.Return(value):
                self.scope[_RESULT] = evaluate(value)
            case ast.Assert(test, message):
                holds = evaluate(test)
                is_static = operators.is_constant(holds)
                check = memory.static_assert if is_static else memory.device_assert
                check.apply(b, holds, evaluate(message) or "")
            case ast.For(orelse=[]):
                self._for(statement)
            case ast.While(orelse=[]):
                self._loop(statement, b.given(INT64), None, lambda: self._test(statement.test))
            case ast.Pass():
                pass
            case _:
                raise KernelError("the kernel language does not have this kind of statement")

    def _assign(self, target: ast.expr, value: Any) -> None:
        with self.at(target):
            match target:
                case ast.Name(name):  # As in Triton, a number becomes a scalar of its own type.
                    is_number = isinstance(value, int | float)
                    self.scope[name] = self.b.tile(value) if is_number else value
                case ast.Tuple(items) | ast.List(items):
                    if not isinstance(value, tuple) or len(value) != len(items):
                        raise KernelError(f"{describe(value)} is not {len(items)} values")
                    for item, part in zip(items, value, strict=True):
                        self._assign(item, part)
                case _:
                    raise KernelError("only a name can be assigned to: for an array, use tl.store")

    # Calls

    def inline(self, callee: KernelSource, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if self.depth == _DEEPEST_CALL:
            raise KernelError(f"calls nest deeper than the limit of {_DEEPEST_CALL}")
        try:
            bound = callee.signature.bind(*args, **kwargs)
        except TypeError as error:
            names = ", ".join(callee.signature.parameters)
            raise KernelError(f"{callee.name} takes ({names}): {error}") from None
        bound.apply_defaults()
        inner, call = Translator(self.b, callee, self.captures), self.b.origins[0]
        inner.depth = self.depth + 1
        for name, value in bound.arguments.items():
            inner.scope[name] = (
                known(unwrapped(value)) if name in callee.constants else unwrapped(value)
            )
        try:
            inner.run(callee.definition.body)
        except TensmithError as error:
            place = f"{call.file}:{call.line}:{call.column}"
            raise type(error)(f"{error}\n  called from {place}") from error.__cause__
        return inner.scope.get(_RESULT)

    # Branches

    def _if(self, statement: ast.If, rest: Sequence[ast.stmt]) -> None:
        """Translates an `if`. If it may return, `rest` runs in the arms that do not."""
        with self.at(statement.test):
            condition = known(self.evaluate(statement.test))
            flag = None if operators.is_constant(condition) else self.b.flag(condition)
        if flag is None:
            self.run(statement.body if condition else statement.orelse, rest)
            return

        def arm(block: list[ast.stmt]) -> Scope:
            self.scope = dict(before)
            self.run(block, rest)
            if not _returns(statement):
                return self.scope
            self.run(rest)
            return {_RESULT: self.scope.get(_RESULT)}

        before = self.scope
        self.scope = self._branch(flag, lambda: arm(statement.body), lambda: arm(statement.orelse))

    def choose(self, expression: ast.IfExp, flag: Node) -> Any:
        return self._branch(
            flag,
            lambda: {_RESULT: self.evaluate(expression.body)},
            lambda: {_RESULT: self.evaluate(expression.orelse)},
        )[_RESULT]

    def _branch(self, flag: Node, *arms: Callable[[], Scope]) -> Scope:
        """The names that both arms give, with variables where they differ."""
        b, blocks, scopes = self.b, (list[Any](), list[Any]()), []
        for block, arm in zip(blocks, arms, strict=True):
            with b.inside(block):
                scopes.append(arm())
        first, second = scopes
        merged = {name: x for name, x in first.items() if name in second}
        choices = list[tiles.TileChoice]()
        for name in [name for name in merged if first[name] is not second[name]]:
            values = []
            for block, scope in zip(blocks, scopes, strict=True):
                with b.inside(block):
                    values.append(_as_tiles(b, scope[name]))
            _require_alike(
                name, values[0], values[1], "in one block of this branch", "in the other"
            )
            merged[name] = _mapped(values[0], lambda node: b.given(node.dtype, node.shape))
            choices += map(tiles.TileChoice, *map(_nodes_in, (merged[name], *values)))
        b.emit(tiles.TileBranch(flag, tuple(choices), *map(tuple, blocks)))
        return merged

    # Loops

    def _for(self, statement: ast.For) -> None:
        b, steps = self.b, self.evaluate(statement.iter)
        if not isinstance(statement.target, ast.Name) or not isinstance(steps, LoopRange | range):
            raise KernelError("a loop takes one name through range, tl.range or tl.static_range")
        name = statement.target.id
        if isinstance(steps, range):
            if _returns(statement):
                raise KernelError(_RETURN_IN_LOOP)
            for number in steps:
                self.scope[name] = number
                self.run(statement.body)
            return

        def begin() -> None:
            distance = b.apply("multiply", b.cast(iteration, steps.step.dtype), steps.step)
            self.scope[name] = b.apply("add", steps.start, distance)

        iteration = b.given(INT64)
        self.scope.pop(name, None)
        self._loop(statement, iteration, steps.iterations, begin)

    def _test(self, test: ast.expr) -> None:
        with self.at(test):
            self.b.emit(tiles.Exit(self.b.apply("not", self.b.flag(self.evaluate(test)))))

    def _loop(
        self,
        loop: ast.For | ast.While,
        iteration: Node,
        limit: Node | None,
        begin: Callable[[], None],
    ) -> None:
        b, body, choices = self.b, list[Any](), list[tiles.TileChoice]()
        firsts = {x: _as_tiles(b, self.scope[x]) for x in _assigned(loop) if x in self.scope}
        after = self.scope | {
            name: _mapped(value, lambda node: b.given(node.dtype, node.shape))
            for name, value in firsts.items()
        }
        self.scope = dict(after)
        with b.inside(body):
            begin()
            self.run(loop.body)
            if _RESULT in self.scope:
                raise KernelError(_RETURN_IN_LOOP)
            for name, first in firsts.items():
                if name not in self.scope:
                    raise KernelError(f"{name} is carried by this loop, and counts an inner one")
                second = _as_tiles(b, self.scope[name])
                _require_alike(name, first, second, "before this loop", "after an iteration")
                second = _mapped(
                    second, lambda x: x if x.operands and x in body else b.apply("copy", x)
                )
                choices += map(tiles.TileChoice, *map(_nodes_in, (after[name], first, second)))
        b.emit(tiles.TileLoop(iteration, limit, tuple(choices), tuple(body)))
        self.scope = after


def _returns(statement: ast.stmt) -> bool:
    return any(isinstance(node, ast.Return) for node in ast.walk(statement))


def _assigned(loop: ast.stmt) -> list[str]:
    names = (node for node in ast.walk(loop) if isinstance(node, ast.Name))
    return list(dict.fromkeys(node.id for node in names if isinstance(node.ctx, ast.Store)))


def _as_tiles(b: TileBuilder, value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(_as_tiles(b, item) for item in value)
    return b.tile(value) if isinstance(value, int | float) else value


def _mapped(value: Any, change: Callable[[Node], Any]) -> Any:
    if isinstance(value, tuple):
        return tuple(_mapped(item, change) for item in value)
    if isinstance(value, Pointer):
        return replace(value, offsets=change(value.offsets))
    return change(value) if isinstance(value, Node) else value


def _nodes_in(value: Any) -> list[Node]:
    nodes: list[Node] = []
    _mapped(value, nodes.append)
    return nodes


def _require_alike(name: str, first: Any, second: Any, here: str, there: str) -> None:
    if _mapped(first, lambda node: node.type) != _mapped(second, lambda node: node.type):
        a, b = describe(first), describe(second)
        b = "one into another array" if a == b and isinstance(first, Pointer) else b
        raise KernelError(f"{name} is {a} {here}, but {b} {there}")
