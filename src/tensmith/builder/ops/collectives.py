"""Operations across the replicas of a group, which is all of them unless one is given."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tensmith.builder.checks import axis_of, expect
from tensmith.builder.graphs import Tensor, current_graph, read, recorder
from tensmith.builder.grouping import ReplicaGrouping
from tensmith.builder.operation import operation
from tensmith.builder.ops.operands import alike, in_place, with_gradient
from tensmith.builder.records import GatherOp, RankOp
from tensmith.builder.replication import stack
from tensmith.core.dtypes import BOOL, FLOATS, working
from tensmith.core.shapes import Shape, replaced
from tensmith.core.symbolic import ceil_divide
from tensmith.graph import formulas
from tensmith.graph.builder import GraphBuilder
from tensmith.graph.ir import Node, require

__all__ = [
    "all_reduce", "all_reduce_identical_grad_inputs", "all_reduce_identical_inputs",
    "replica_sharded_slice", "replicated_all_gather", "replicated_all_reduce",
    "replicated_all_reduce_", "replicated_reduce_scatter", "replicated_slice",
]  # fmt: skip

Linear = Callable[[GraphBuilder, Node], Node]
_FUNCTIONS = {"add": "add", "mul": "multiply", "min": "minimum", "max": "maximum"}
_FUNCTIONS |= {"mean": "add", "square_add": "add", "and": "minimum", "or": "maximum"}


def _group(group: Any) -> ReplicaGrouping:
    ir = current_graph().ir
    own = ir.replica_grouping() if group is None else expect(group, ReplicaGrouping, "the group")
    require(own.num_replicas == ir.replication_factor, "the group is of another number of replicas")
    return own


def _combined(op: str, g: GraphBuilder, rows: Node) -> Node:
    require(op in _FUNCTIONS, f"the operation must be one of {', '.join(_FUNCTIONS)}, got {op!r}")
    x = g.cast(rows, BOOL if op in ("and", "or") else working(rows.dtype))
    require(op != "mean" or x.dtype in FLOATS, "a mean takes floats")
    x = g.apply("multiply", x, x) if op == "square_add" else x
    total = formulas.mean(g, x, [0]) if op == "mean" else g.reduce(_FUNCTIONS[op], x, [0])
    return g.cast(g.reshape(total, rows.shape[1:]), rows.dtype)


def _reduced(op: str, group: ReplicaGrouping, g: GraphBuilder, x: Node) -> Node:
    return _combined(op, g, g.add(GatherOp(group), x))


def _joined(group: ReplicaGrouping, axis: int, shape: Shape, g: GraphBuilder, x: Node) -> Node:
    """The parts of all members along an axis. Flat ones lose their padding."""
    whole = g.flat(g.move_axis(g.add(GatherOp(group), x), 0, axis))
    return g.reshape(g.slice(whole, 0, 0, math.prod(shape)), shape)


def _own_part(group: ReplicaGrouping, axis: int, shape: Shape, g: GraphBuilder, x: Node) -> Node:
    """The inverse of `_joined`, for parts of this shape."""
    flat = g.pad(g.flat(x), [(0, math.prod(shape) * group.group_size - x.type.size)])
    parts = g.reshape(flat, (*shape[:axis], group.group_size, *shape[axis:]))
    return g.take_along(parts, axis, g.add(RankOp(group)))


def _collective(t: Tensor, forward: Linear, backward: Linear | None) -> Tensor:
    g, x = recorder(), read(t)
    if backward is None:
        return Tensor(forward(g, x))  # whose gather then has no derivative
    return Tensor(with_gradient(forward(g, x), [x], lambda g, dy, *_: [backward(g, dy)]))


@operation
def replicated_all_reduce(t: Tensor, op: str = "add", group: Any = None) -> Tensor:
    reduce = partial(_reduced, op, _group(group))
    return _collective(t, reduce, reduce if op in ("add", "mean") else None).shaped_like(t)


replicated_all_reduce_ = in_place(replicated_all_reduce)


@operation
def replicated_all_gather(
    t: Tensor, axis: Any = 0, group: Any = None, output_shape: str = "auto"
) -> Tensor:
    """As in PopXL, its gradient is `replicated_slice`, and adds nothing up."""
    axis, group = (0, axis) if isinstance(axis, ReplicaGrouping) else (axis, group)
    own, shape = _group(group), read(t).shape
    kind = ("meta_shape" if t.meta_shape else "concat") if output_shape == "auto" else output_shape
    if kind == "concat":
        axis = axis_of(axis, max(1, t.rank))
        whole = replaced(shape or (1,), axis, (shape or (1,))[axis] * own.group_size)
    elif kind == "new_axis":
        axis, whole = 0, (own.group_size, *shape)
    else:
        require(kind == "meta_shape", "output_shape must be auto, concat, new_axis or meta_shape")
        require(bool(t.meta_shape), f"{t} is not a shard, and so has no meta_shape")
        axis, whole = 0, t.meta_shape
    return _collective(t, partial(_joined, own, axis, whole), partial(_own_part, own, axis, shape))


@operation
def replicated_slice(t: Tensor, axis: int = 0, group: Any = None) -> Tensor:
    """Each member takes its own equal part along an axis."""
    own, axis = _group(group), axis_of(axis, read(t).rank)
    require(t.shape[axis] % own.group_size == 0, f"the axis has no {own.group_size} equal parts")
    part = replaced(t.shape, axis, t.shape[axis] // own.group_size)
    return _collective(t, partial(_own_part, own, axis, part), partial(_joined, own, axis, t.shape))


@operation
def replica_sharded_slice(t: Tensor, group: Any = None) -> Tensor:
    """Each member takes a part of the flat tensor, filled up with zeros."""
    own = _group(group)
    part = (ceil_divide(read(t).type.size, own.group_size),)
    shard = _collective(t, partial(_own_part, own, 0, part), partial(_joined, own, 0, t.shape))
    shard.meta_shape = t.shape
    return shard


@operation
def replicated_reduce_scatter(
    t: Tensor,
    op: str = "add",
    group: Any = None,
    configure_output_for_replicated_tensor_sharding: bool = False,
) -> Tensor:
    own = _group(group)
    part, share = (
        (ceil_divide(read(t).type.size, own.group_size),),
        own.group_size ** -(op == "mean"),
    )

    def forward(g: GraphBuilder, x: Node) -> Node:
        return _own_part(own, 0, part, g, _reduced(op, own, g, x))

    def backward(g: GraphBuilder, dy: Node) -> Node:
        return g.apply("multiply", _joined(own, 0, t.shape, g, dy), share)

    shard = _collective(t, forward, backward if op in ("add", "mean") else None)
    shard.meta_shape = t.shape if configure_output_for_replicated_tensor_sharding else ()
    return shard


@operation
def all_reduce(ts: Sequence[Tensor], ipus: Any = None, op: str = "add") -> list[Tensor]:
    """Of several tensors of one replica. Each result is the same."""
    total = _across(ts, op)
    return [Tensor(total) for _ in ts]


@operation
def all_reduce_identical_inputs(ts: Sequence[Tensor], ipus: Any = None, op: str = "add") -> Any:
    """Each result is its operand, and gives its gradient to all."""
    parts = _parts(ts, op)
    return [Tensor(with_gradient(x, parts, lambda g, dy, *_: [dy] * len(parts))) for x in parts]


@operation
def all_reduce_identical_grad_inputs(
    ts: Sequence[Tensor], ipus: Any = None, op: str = "add"
) -> Any:
    """Each result is the sum, and gives its gradient to its own operand alone."""
    total = _across(ts, op)
    return [Tensor(with_gradient(total, [x], lambda g, dy, *_: [dy])) for x in _parts(ts, op)]


def _parts(ts: Sequence[Tensor], op: str = "add") -> list[Node]:
    require(op == "add", f"it only adds, but got {op!r}")
    parts = alike(*expect(ts, Sequence, "the tensors"))  # type: ignore[type-abstract]
    require(len({x.shape for x in parts}) == 1, "the tensors must have one shape")
    return parts


def _across(ts: Sequence[Tensor], op: str) -> Node:
    return _combined(op, recorder(), stack(recorder(), _parts(ts), 0))
