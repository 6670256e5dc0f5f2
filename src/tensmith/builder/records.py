"""What a graph records beside the primitive operators. `linking.py` turns these into those."""

from __future__ import annotations

from abc import abstractmethod
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from tensmith.builder import dtypes
from tensmith.builder.mistakes import public, shape_of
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


@dataclass(frozen=True)
class Traffic:
    """How often each stream is transferred, whichever way the branches go."""

    least: Counter[Stream]
    most: Counter[Stream]


@dataclass(frozen=True, eq=False)
class Body:
    """A graph as it was recorded."""

    nodes: tuple[Node, ...]
    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    changed: Mapping[int, Node]  # the last value of each input that is changed in place

    @cached_property
    def traffic(self) -> Traffic:
        total = Traffic(Counter(), Counter())
        for node in self.nodes:
            if isinstance(node.op, Record):
                total.least.update(node.op.traffic.least)
                total.most.update(node.op.traffic.most)
        return total


class Record(Op):
    """A record with several results has `Result` nodes after it."""

    @property
    @abstractmethod
    def traffic(self) -> Traffic: ...

    def infer(self, *operands: TensorType) -> TensorType:
        return ops.FLAG

    def evaluate(self, resolve: Resolve, *operands: Array) -> Array:
        raise CompilerBug("a record has no value until it is linked")


@dataclass(frozen=True, eq=False)
class Transfer(Record):
    """A load, or a store of its operand."""

    stream: Stream

    @property
    def traffic(self) -> Traffic:
        return Traffic(Counter([self.stream]), Counter([self.stream]))

    def infer(self, *operands: TensorType) -> TensorType:
        return type_of(self.stream.spec)


@dataclass(frozen=True, eq=False)
class Call(Record):
    """Its results are the body's outputs, and then the last value of each of its inputs.

    With a count, it is a loop that feeds the outputs back as the first inputs.
    """

    body: Body
    count: int | None = None

    @property
    def traffic(self) -> Traffic:
        turns, once = 1 if self.count is None else self.count, self.body.traffic
        least, most = (
            +Counter({stream: n * turns for stream, n in counts.items()})
            for counts in (once.least, once.most)
        )
        return Traffic(least, most)


@dataclass(frozen=True, eq=False)
class Choice(Record):
    """A branch. Its operands are a flag and distinct tensors, of which each body takes some.

    Its results are the outputs, and then the last value of each of those tensors that is `changed`.
    """

    bodies: tuple[Body, Body]
    arguments: tuple[tuple[int, ...], ...]  # for each body, a tensor's number for each input
    changed: tuple[Mapping[int, int], ...]  # for each body, the input that changes a tensor

    @property
    def traffic(self) -> Traffic:
        first, second = (body.traffic for body in self.bodies)
        return Traffic(first.least & second.least, first.most | second.most)

    @property
    def all_changed(self) -> list[int]:
        return sorted({number for changes in self.changed for number in changes})
