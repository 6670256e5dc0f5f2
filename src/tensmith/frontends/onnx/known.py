"""Evaluates small tensors while a graph is built, so that `Shape` arithmetic gives symbolic sizes.

    Concat(Gather(Shape(x), [0]), [-1])   ->   [batch, -1]

A value is an ordinary array, or one of numbers, sizes, and elements that only a call knows.
"""

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from tensmith.core.dtypes import BOOL, FLOATS, INT32, INT64, Array
from tensmith.core.symbolic import Expr, Size, at_most, maximum, minimum
from tensmith.errors import TensmithError
from tensmith.graph import ops
from tensmith.graph.ir import Node

MOST_KNOWN = 256  # elements
_MOVES = (ops.Reshape, ops.Permute, ops.Broadcast, ops.Slice, ops.Concat)


class Element(NamedTuple):
    """Of a tensor that the data decides."""

    node: Node
    position: int  # in row-major order


def is_small(node: Node) -> bool:
    return all(isinstance(n, int) and n <= MOST_KNOWN for n in (*node.shape, node.type.size))


def elements(node: Node) -> Array:
    count = operator.index(node.type.size)
    each = np.fromiter((Element(node, n) for n in range(count)), object, count)
    return each.reshape(list(map(operator.index, node.shape)))


def evaluate(node: Node, operands: Sequence[Array | None]) -> Array | None:
    """None if nothing is known of it."""
    op = node.op
    if isinstance(op, ops.Literal) and isinstance(op.value, Expr):
        return np.array(op.value, object) if op.dtype in (INT32, INT64) else None
    if isinstance(op, ops.Input | ops.Control | ops.Result | ops.BindSize) or node.symbols:
        return None
    if not is_small(node):
        return None
    if all(x is not None and x.dtype != object for x in operands):
        try:
            with np.errstate(all="ignore"):
                return np.asarray(op.evaluate(operator.index, *operands), node.dtype)  # type: ignore[arg-type]
        except (IndexError, TensmithError):  # The call will fail, if it gets here.
            return None
    if not all(map(is_small, node.operands)) or not (node.dtype.kind in "ib" or _is_cast(node)):
        return None
    pairs = zip(operands, node.operands, strict=True)
    given = [elements(y) if x is None else x.astype(object) for x, y in pairs]
    value = _symbolically(node, given)
    if value is None or not all(isinstance(x, int) for x in value.flat):
        return value
    return value.astype(node.dtype) if all(abs(x) < 2**63 for x in value.flat) else None


def _is_cast(node: Node) -> bool:
    """A size stays known as a float, which `Range` may count to."""
    return isinstance(node.op, ops.Cast) and node.dtype in FLOATS


def _symbolically(node: Node, given: Sequence[Array]) -> Array | None:
    def each(function: Callable[..., Any], *arrays: Array) -> Array:
        result, spread = elements(node), np.broadcast_arrays(*arrays)
        for place in np.ndindex(result.shape):
            values = [x[place] for x in spread]
            is_open = any(isinstance(x, Element) for x in values[: 1 if function is _pick else 3])
            if not is_open and (value := function(*values)) is not None:
                result[place] = value
        return result

    match node.op:
        case op if isinstance(op, _MOVES):
            return op.evaluate(operator.index, *given)
        case ops.Gather(wraps) if len(given) == 2 and all(
            isinstance(n, int) for n in given[1].flat
        ):
            count, places = len(given[0]), given[1].astype(INT64)
            fits = ((places >= -count * wraps) & (places < count)).all()
            return given[0][places.reshape(-1)].reshape(elements(node).shape) if fits else None
        case ops.Cast(dtype) if node.operands[0].dtype in (INT32, INT64):
            if dtype == INT64:
                return given[0]
            return each(lambda x: x, *given) if dtype in (INT32, *FLOATS) else None
        case ops.Elementwise(name) if name in _FUNCTIONS and node.operands[-1].dtype not in FLOATS:
            return each(_FUNCTIONS[name], *given)
        case ops.Reduce(name, _) if node.type.size == 1 and given[0].size and node.dtype != BOOL:
            if not any(isinstance(x, Element) for x in given[0].flat):
                return np.full(
                    elements(node).shape, reduce(_FUNCTIONS[name], given[0].flat), object
                )
    return None


def _at_most(a: Size, b: Size) -> bool | None:
    return True if at_most(a, b) else False if at_most(b + 1, a) else None


def _equal(a: Size, b: Size) -> bool | None:
    return True if a == b else False if at_most(a + 1, b) or at_most(b + 1, a) else None


def _pick(flag: bool, a: Any, b: Any) -> Any:
    return a if flag else b


def _of_naturals(function: Callable[[Size, Size], Size]) -> Callable[[Size, Size], Size | None]:
    """Where rounding down and towards zero agree."""
    return lambda a, b: function(a, b) if at_most(0, a) and at_most(1, b) else None


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negate": operator.neg,
    "abs": lambda a: maximum(a, -a),
    "quotient": _of_naturals(operator.floordiv),
    "remainder": _of_naturals(operator.mod),
    "maximum": maximum,
    "minimum": minimum,
    "equal": _equal,
    "not_equal": lambda a, b: None if (same := _equal(a, b)) is None else not same,
    "less": lambda a, b: _at_most(a + 1, b),
    "less_equal": _at_most,
    "and": lambda a, b: a & b if isinstance(a, int) and isinstance(b, int) else None,
    "select": _pick,
}
