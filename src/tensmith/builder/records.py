"""Tensor specs, streams, and the pseudo-operators that `linking.py` lowers to primitive ones."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from tensmith.builder import dtypes
from tensmith.builder.checks import public, shape_of
from tensmith.builder.grouping import ReplicaGrouping
from tensmith.core.dtypes import Array
from tensmith.core.origin import Origin
from tensmith.errors import CompilerBug
from tensmith.graph import ops
from tensmith.graph.ir import Node, Op, Resolve, TensorType


@dataclass(frozen=True, init=False)
class TensorSpec:
    """A shape and a type."""

    shape: tuple[int, ...]
    dtype: dtypes.dtype

    @public
    def __init__(self, shape: object, dtype: object) -> None:
        object.__setattr__(self, "shape", shape_of(shape))
        object.__setattr__(self, "dtype", dtypes.wrap(dtypes.unwrap(dtype)))

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


def spec_of(kind: TensorType) -> TensorSpec:
    return TensorSpec(kind.shape, kind.dtype)


def type_of(spec: TensorSpec) -> TensorType:
    return TensorType(spec.dtype.dtype, spec.shape)


@dataclass(frozen=True, eq=False, repr=False)
class Stream:
    name: str
    spec: TensorSpec  # of one transfer
    _origin: Origin

    @property
    def shape(self) -> tuple[int, ...]:
        return self.spec.shape

    @property
    def dtype(self) -> dtypes.dtype:
        return self.spec.dtype

    def __repr__(self) -> str:
        return f"stream {self.name!r} (made at {self._origin.position})"


class HostToDeviceStream(Stream):
    """Each `host_load` takes the next transfer from it."""


class DeviceToHostStream(Stream):
    """Each `host_store` fills its next transfer."""


class PrintStream(DeviceToHostStream):
    """It has room for all its transfers, and the session prints them."""


@dataclass(frozen=True)
class TransferCounts:
    """The fewest and the most transfers of each stream, over all paths through the branches."""

    least: Counter[Stream]
    most: Counter[Stream]


@dataclass(frozen=True, eq=False)
class RecordedGraph:
    """A graph as it was recorded."""

    nodes: tuple[Node, ...]
    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    changed: Mapping[int, Node]  # the last value of each input that is changed in place

    @property
    def results(self) -> tuple[Node, ...]:
        """The outputs, and then the last value of each input."""
        return (*self.outputs, *(self.changed.get(n, x) for n, x in enumerate(self.inputs)))

    @cached_property
    def has_collectives(self) -> bool:
        pseudo = [x.op for x in self.nodes if isinstance(x.op, PseudoOp)]
        return any(
            isinstance(x, GatherOp) or any(y.has_collectives for y in x.graphs) for x in pseudo
        )

    @cached_property
    def transfer_counts(self) -> TransferCounts:
        total = TransferCounts(Counter(), Counter())
        for node in self.nodes:
            if isinstance(node.op, PseudoOp):
                total.least.update(node.op.transfer_counts.least)
                total.most.update(node.op.transfer_counts.most)
        return total


class PseudoOp(Op):
    """An operator that exists only until linking. `Result` nodes select among its results."""

    @property
    def graphs(self) -> Sequence[RecordedGraph]:
        return ()

    @property
    def transfer_counts(self) -> TransferCounts:
        return TransferCounts(Counter(), Counter())

    def infer(self, *operands: TensorType) -> TensorType:
        return ops.FLAG

    def evaluate(self, resolve: Resolve, *operands: Array) -> Array:
        raise CompilerBug("a pseudo-operator has no value until it is linked")


@dataclass(frozen=True, eq=False)
class TransferOp(PseudoOp):
    """A load from a stream, or a store of the operand to it."""

    stream: Stream

    @property
    def transfer_counts(self) -> TransferCounts:
        return TransferCounts(Counter([self.stream]), Counter([self.stream]))

    def infer(self, *operands: TensorType) -> TensorType:
        return type_of(self.stream.spec)


@dataclass(frozen=True, eq=False)
class CallOp(PseudoOp):
    """A call. It gives the body's outputs, and then the last value of each of its inputs.

    With a count, it is a loop that feeds the outputs back as the first inputs.
    """

    body: RecordedGraph
    count: int | None = None

    @property
    def graphs(self) -> Sequence[RecordedGraph]:
        return [self.body]

    @property
    def transfer_counts(self) -> TransferCounts:
        iterations, once = 1 if self.count is None else self.count, self.body.transfer_counts
        least, most = (
            +Counter({stream: n * iterations for stream, n in counts.items()})
            for counts in (once.least, once.most)
        )
        return TransferCounts(least, most)


@dataclass(frozen=True, eq=False)
class IfOp(PseudoOp):
    """An `if`. Its operands are a flag and distinct tensors, of which each body takes some.

    Its results are the outputs, and then the last value of each of those tensors that is `changed`.
    """

    bodies: tuple[RecordedGraph, ...]
    arguments: tuple[tuple[int, ...], ...]  # for each body, a tensor's number for each input
    changed: tuple[Mapping[int, int], ...]  # for each body, the input that changes a tensor

    @property
    def graphs(self) -> Sequence[RecordedGraph]:
        return self.bodies

    @property
    def transfer_counts(self) -> TransferCounts:
        first, second = (body.transfer_counts for body in self.bodies)
        return TransferCounts(first.least & second.least, first.most | second.most)

    @property
    def all_changed(self) -> list[int]:
        return sorted({number for changes in self.changed for number in changes})


@dataclass(frozen=True)
class GatherOp(PseudoOp):
    """The operand of each replica of a group, in rows. All collectives are made of it."""

    grouping: ReplicaGrouping

    def infer(self, *operands: TensorType) -> TensorType:
        return TensorType(operands[0].dtype, (self.grouping.group_size, *operands[0].shape))


@dataclass(frozen=True)
class RankOp(PseudoOp):
    """A replica's place in its group."""

    grouping: ReplicaGrouping

    def infer(self, *operands: TensorType) -> TensorType:
        return ops.COUNT


@dataclass(frozen=True, eq=False)
class WithGradient(PseudoOp):
    """The first operand. Its gradient goes to the others, as `pull(g, dy, *operands)` says."""

    pull: Callable[..., Sequence[Node]]

    def infer(self, *operands: TensorType) -> TensorType:
        return operands[0]
