"""Converts operands to the dtype that arithmetic is done in, and results back."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from tensmith.builder import arrays, dtypes
from tensmith.builder.checks import real
from tensmith.builder.graphs import Tensor, read, recorder, write
from tensmith.builder.operation import operation
from tensmith.builder.records import WithGradient
from tensmith.core.dtypes import BOOL, FLOAT8S, FLOAT64, FLOATS, INT64, DType, working
from tensmith.core.terms import Term
from tensmith.graph.ir import Node, require


def alike(*operands: Any) -> list[Node]:
    """Nodes of one dtype, without promotion. Numbers and arrays take the tensors' dtype."""
    nodes = {number: read(x) for number, x in enumerate(operands) if isinstance(x, Tensor)}
    kinds = {node.dtype for node in nodes.values()}
    require(bool(kinds), "an operand must be a Tensor")
    require(len(kinds) == 1, "the operands must have one type: use ops.cast")
    (kind,) = kinds
    return [nodes.get(number) or _constant(x, kind) for number, x in enumerate(operands)]


def _constant(data: Any, kind: DType) -> Node:
    array = arrays.as_array(data)
    return recorder().constant(
        arrays.converted(array.astype(FLOAT64) if kind in FLOAT8S else array, kind)
    )


def widened(*operands: Any, floats: bool = False) -> list[Node]:
    nodes = alike(*operands)
    kind = nodes[0].dtype
    require(kind not in FLOAT8S, "FP8 has no arithmetic: use ops.pow2scale_cast_from_fp8")
    require(not floats or working(kind) in FLOATS, f"it takes floats, and not {dtypes.wrap(kind)}")
    return [recorder().cast(node, working(kind)) for node in nodes]


def terms(*operands: Any, floats: bool = False) -> list[Term]:
    return list(map(recorder().term, widened(*operands, floats=floats)))


def narrowed(result: Node | Term, *operands: Any) -> Tensor:
    """Casts a result to the dtype of the first tensor among the operands. A bool stays one."""
    node = result.value if isinstance(result, Term) else result
    tensors = [x for x in operands if isinstance(x, Tensor)]
    kind = BOOL if node.dtype == BOOL else tensors[0].dtype.dtype
    return functools.reduce(Tensor.shaped_like, tensors, Tensor(recorder().cast(node, kind)))


def factor(value: Any, kind: DType, what: str) -> Term:
    """A number, or a tensor of one element of any type."""
    g = recorder()
    if not isinstance(value, Tensor):
        return g.term(_constant(real(value, what), kind))
    x = read(value, what)
    require(x.type.size == 1, f"{what} must be one number")
    return g.term(g.cast(g.cast(g.reshape(x, ()), working(x.dtype)), kind))


def with_gradient(y: Node, sources: Sequence[Node], pull: Callable[..., Sequence[Node]]) -> Node:
    """`y`, with a derivative of its own: see `WithGradient`."""
    return recorder().add(WithGradient(pull), y, *sources)


def positions(indices: Any) -> Node:
    g = recorder()
    is_tensor = isinstance(indices, Tensor)
    node = read(indices) if is_tensor else g.constant(arrays.as_array(indices).copy())
    require(node.dtype.kind in "iu", f"indices must be integers, got {node.dtype}")
    return g.cast(node, INT64)


def in_place(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The in-place form of an operation, which overwrites and returns its first argument."""

    @functools.wraps(function)
    def overwriting(t: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
        read(t, "the tensor to change")
        return write(t, read(function(t, *args, **kwargs)))

    return operation(overwriting, f"{function.__name__}_")
