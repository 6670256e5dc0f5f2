"""Evaluates a kernel's expressions. Those of constants are evaluated now, as by Python."""

import ast
import difflib
import functools
import inspect
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import tensmith.language as tl
from tensmith.core.dtypes import BOOL
from tensmith.errors import TensmithError
from tensmith.graph.ir import IllTyped, Node
from tensmith.language import operators
from tensmith.language.captures import Captures
from tensmith.language.dtypes import (
    ELEMENT_TYPES,
    ElementType,
    FailedAssertion,
    KernelError,
    PointerType,
    StaticAssertionError,
    unwrapped,
)
from tensmith.language.grids import cdiv, next_power_of_2
from tensmith.language.primitive import Primitive
from tensmith.language.source import MISSING, JitFunction, KernelSource
from tensmith.language.values import Pointer, TileBuilder, describe, known

_METHODS = frozenset(
    (
        *("abs", "argmax", "argmin", "broadcast_to", "cast", "cdiv", "ceil", "cos", "cumsum"),
        *("erf", "exp", "exp2", "expand_dims", "floor", "log", "log2", "max", "min", "permute"),
        *("reshape", "rsqrt", "sigmoid", "sin", "softmax", "sqrt", "sum", "trans"),
        *("atomic_add", "atomic_and", "atomic_cas", "atomic_max", "atomic_min", "atomic_or"),
        *("atomic_xchg", "atomic_xor"),
    )
)
# Python's functions that take tiles, and those that take only constants.
_ON_TILES = {min: tl.minimum, max: tl.maximum}
_ON_CONSTANTS = (bool, float, int, isinstance, len, max, min, cdiv, next_power_of_2)
_READABLE = (ModuleType, ElementType, PointerType)  # the constants whose attributes a kernel has


class Method(functools.partial[Any]):
    """A primitive with its builder and its first argument."""


class Evaluator(ABC):
    def __init__(self, b: TileBuilder, source: KernelSource, captures: Captures) -> None:
        self.b, self.source, self.captures = b, source, captures
        self.scope: dict[str, Any] = {}

    @abstractmethod
    def inline(self, callee: KernelSource, args: list[Any], kwargs: dict[str, Any]) -> Any: ...

    @abstractmethod
    def choose(self, expression: ast.IfExp, flag: Node) -> Any: ...

    @contextmanager
    def at(self, node: ast.expr | ast.stmt) -> Iterator[None]:
        """Attributes the block's nodes and errors to this position in the source."""
        outer, self.b.origins = self.b.origins, (self.source.origin(node),)
        try:
            yield
        except FailedAssertion as error:
            raise StaticAssertionError(self.source.explain(node, str(error))) from None
        except (KernelError, IllTyped) as error:
            raise TensmithError(self.source.explain(node, str(error))) from None
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:  # of constants
            reason = f"{type(error).__name__}: {error}"
            raise TensmithError(self.source.explain(node, reason)) from error
        finally:
            self.b.origins = outer

    def evaluate(self, node: ast.expr | None) -> Any:
        if node is None:
            return None
        with self.at(node):
            return unwrapped(self._evaluate(node))

    def _evaluate(self, node: ast.expr) -> Any:
        b, evaluate = self.b, self.evaluate
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return self._look_up(name)
            case ast.Tuple(items) | ast.List(items):
                return tuple(self._spread(items))
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                return operators.binary(b, op, evaluate(left), evaluate(right))
            case ast.UnaryOp(sign, operand):
                return operators.unary(b, sign, evaluate(operand))
            case ast.BoolOp(logic, operands):
                return self._logical(isinstance(logic, ast.Or), operands)
            case ast.IfExp(test, then, otherwise):
                if operators.is_constant(condition := known(evaluate(test))):
                    return evaluate(then if condition else otherwise)
                return self.choose(node, b.flag(condition))
            case ast.Subscript(container, key):
                return operators.subscript(b, evaluate(container), known(evaluate(key)))
            case ast.Slice(start, stop, step):
                return slice(*(known(evaluate(x)) for x in (start, stop, step)))
            case ast.Attribute(owner, name):
                return self._attribute(evaluate(owner), name)
            case ast.Call(function, args, keywords) if all(x.arg for x in keywords):
                callee, given = evaluate(function), list(self._spread(args))
                return self._call(callee, given, {str(x.arg): evaluate(x.value) for x in keywords})
            case ast.JoinedStr(parts):
                fields = (x.value if isinstance(x, ast.FormattedValue) else x for x in parts)
                return "".join(str(known(evaluate(x))) for x in fields)
            case ast.Compare():
                raise KernelError("comparisons do not chain: join them with &")
        raise KernelError("the kernel language does not have this kind of expression")

    def _spread(self, items: list[ast.expr]) -> Iterator[Any]:
        for item in items:
            if isinstance(item, ast.Starred):
                yield from self.evaluate(item.value)
            else:
                yield self.evaluate(item)

    def _look_up(self, name: str) -> Any:
        if name in self.scope:
            return self.scope[name]
        if name in self.source.function.__code__.co_varnames:
            raise KernelError(
                f"{name} has no value here. A loop's counter ends with the loop, and any other "
                "name outlives a loop or a branch only if it has a value before"
            )
        value = self.captures.take(self.source, name, functools.partial(self.source.look_up, name))
        if value is MISSING:
            raise KernelError(f"{name} is not defined")
        return value

    def _logical(self, is_or: bool, operands: list[ast.expr]) -> Any:
        """`and` and `or`. Constants short-circuit, and tiles are all evaluated, elementwise."""
        flags, value = [], None
        for operand in operands:
            if not operators.is_constant(value := self.evaluate(operand)):
                flags.append(self.b.tile(value, BOOL))
            elif bool(value) == is_or:
                return value
        join = functools.partial(self.b.compute, "or" if is_or else "and")
        return functools.reduce(join, flags) if flags else value

    def _attribute(self, owner: Any, name: str) -> Any:
        if isinstance(owner, Node | Pointer):
            return self._attribute_of_tile(owner, name)
        if owner is tl or owner is tl.math or owner is tl.random:
            offered = [x for x in tl.__all__ if hasattr(owner, x)]
            if name not in offered:
                close = difflib.get_close_matches(name, offered, 1, 0.7)
                advice = "".join(f": did you mean tl.{x}?" for x in close)
                raise KernelError(f"tensmith.language has no {name}{advice}")
        elif not (isinstance(owner, _READABLE) and hasattr(owner, name)):
            raise KernelError(f"{describe(owner)} has no attribute {name} that a kernel can read")
        elif isinstance(owner, ModuleType):
            return self.captures.take(owner, name, functools.partial(getattr, owner, name, MISSING))
        return getattr(owner, name)

    def _attribute_of_tile(self, owner: Node | Pointer, name: str) -> Any:
        element = ELEMENT_TYPES[owner.dtype]
        match name:
            case "dtype":
                return PointerType(element) if isinstance(owner, Pointer) else element
            case "type" if isinstance(owner, Pointer) and not owner.offsets.rank:
                return PointerType(element)
            case "shape":
                return (owner.offsets if isinstance(owner, Pointer) else owner).shape
            case "T":
                return tl.trans.apply(self.b, owner)
        if name != "to" and name not in _METHODS:
            raise KernelError(f"{describe(owner)} has no attribute {name}")
        return Method(getattr(tl, "cast" if name == "to" else name).apply, self.b, owner)

    def _call(self, callee: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if isinstance(callee, JitFunction):
            return self.inline(callee._source, args, kwargs)
        if isinstance(callee := tl.range if callee is range else callee, Primitive):
            return callee.apply(self.b, *args, **kwargs)
        if isinstance(callee, Method):
            return callee(*args, **kwargs)
        name, args = getattr(callee, "__name__", describe(callee)), list(map(known, args))
        if callee in _ON_TILES and not operators.is_constant(*args) and len(args) > 1:
            return functools.reduce(functools.partial(_ON_TILES[callee].apply, self.b), args)
        ours = f": use tl.{name}" * (name in tl.__all__)
        module = getattr(callee, "__module__", None) or ""
        if not (callee in _ON_CONSTANTS or module in ("math", tl.constexpr.__module__)):
            advice = ": give it @tensmith.jit" if inspect.isfunction(callee) else ours
            if module.startswith("triton"):
                advice = ", which is Triton's: import tensmith.language as tl"
            raise KernelError(f"a kernel cannot call {name}{advice}")
        if not operators.is_constant(*args):
            raise KernelError(f"{name} takes only constants in a kernel{ours}")
        return callee(*args, **kwargs)
