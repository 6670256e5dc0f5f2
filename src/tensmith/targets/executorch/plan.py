"""Builds an execution plan call by call, and then places its tensors in one arena."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tensmith.core.dtypes import Array, DType
from tensmith.schedule.memory import Lifetime, fullest, plan_arena
from tensmith.targets.executorch.container import (
    IN_SEGMENT,
    SCALAR_TYPES,
    PteFile,
    padded,
    spec_tables,
)
from tensmith.targets.executorch.flatbuffer import Table


@dataclass(frozen=True, eq=False)
class Allocation:
    bytes: int
    label: str  # for a user whose model does not fit
    data: Array | None = None


@dataclass(frozen=True)
class PteTensor:
    """A dense tensor. Several shapes may share one storage, so a reshape costs no call."""

    storage: Allocation
    dtype: DType
    shape: tuple[int, ...]

    @staticmethod
    def new(
        dtype: DType, shape: Sequence[Any], label: str, data: Array | None = None
    ) -> "PteTensor":
        return PteTensor(
            Allocation(math.prod(shape) * dtype.itemsize, label, data), dtype, tuple(shape)
        )

    def reshaped(self, *shape: Any) -> "PteTensor":
        return replace(self, shape=shape)


class MaybeTensors(list[PteTensor]):
    """An argument of the type `Tensor?[]`."""


class PlanBuilder:
    def __init__(self, inputs: Sequence[PteTensor]) -> None:
        self._values: list[tuple[str, Table]] = []
        self._tensors: dict[PteTensor, int] = {}
        self._instructions: list[tuple[str, Table]] = []
        self._operators: dict[str, int] = {}
        self._payloads: list[bytes] = []
        self._delegates: list[Table] = []
        self._lifetimes: dict[Allocation, Lifetime] = {}
        self._inputs = list(map(self._value, inputs))

    def call(self, operator: str, arguments: Sequence[Any], *results: PteTensor) -> None:
        """Adds a kernel call. The results are its last arguments, and again its return value."""
        returned = results[0] if len(results) == 1 else list(results)
        index = self._operators.setdefault(operator, len(self._operators))
        self._instruct("KernelCall", index, [*arguments, *results, returned])

    def delegate(
        self, backend: str, payload: bytes, specs: Mapping[str, str], tensors: Sequence[PteTensor]
    ) -> None:
        self._instruct("DelegateCall", len(self._delegates), tensors)
        self._payloads.append(payload)
        reference = {"location": IN_SEGMENT, "index": len(self._payloads)}
        self._delegates.append({"id": backend, "payload": reference, "specs": spec_tables(specs)})

    def finish(self, outputs: Sequence[PteTensor], numbers: Mapping[str, float]) -> PteFile:
        """Plans the arena, and gives the program. Each of `numbers` becomes a getter method."""
        results = list(map(self._value, outputs))
        arena, constants = plan_arena(self._lifetimes), dict[bytes, int]()
        for tensor, number in self._tensors.items():
            table, storage = self._values[number][1], tensor.storage
            if storage.data is None:
                table["allocation"] = {"arena": 1, "offset": arena.offsets[storage]}
            else:  # Constant 0 stands for none.
                data = padded(storage.data.tobytes() or b"\0")
                table["constant"] = constants.setdefault(data, len(constants) + 1)
        offsets = np.cumsum([0, 0, *map(len, constants)])[:-1].tolist()
        plan = _plan("forward", self._values, self._inputs, results, self._instructions)
        plan["operators"] = [
            dict(zip(("name", "overload"), name.split("."), strict=True))
            for name in self._operators
        ]
        plan |= {"delegates": self._delegates, "arenas": [0, arena.bytes]}
        getters = [_plan(name, [_number(x)], [], [0], []) for name, x in numbers.items()]
        root = {"plans": [plan, *getters], "constants": {"segment": 0, "offsets": offsets}}
        root |= {"constant_buffers": [], "inline_payloads": []}
        return PteFile(root, [b"".join(constants), *self._payloads])

    def at_peak(self) -> Iterator[tuple[int, str]]:
        """The bytes and the label of each tensor in the arena when that is at its fullest."""
        return ((x.bytes, x.label) for x in fullest(self._lifetimes))

    def _instruct(self, kind: str, index: int, arguments: Sequence[Any]) -> None:
        numbers = list(map(self._value, arguments))
        self._instructions.append((kind, {"index": index, "arguments": numbers}))

    def _value(self, x: Any) -> int:
        """A value's number. A tensor lives at least until the instruction being written."""
        if isinstance(x, PteTensor):
            now, storage = len(self._instructions), x.storage
            if storage.data is None:
                span = self._lifetimes.get(storage, Lifetime(storage.bytes, now, now))
                self._lifetimes[storage] = replace(span, last=now)
            if x in self._tensors:
                return self._tensors[x]
            self._tensors[x] = len(self._values)
            table = {"scalar_type": SCALAR_TYPES[x.dtype.name], "sizes": x.shape}
            value = "Tensor", table | {"dim_order": range(len(x.shape))}
        elif isinstance(x, list | tuple):
            kind = "TensorList" if x and isinstance(x[0], PteTensor) else "IntList"
            items = list(map(self._value, x))
            value = "OptionalTensorList" if isinstance(x, MaybeTensors) else kind, {"items": items}
        else:
            value = ("Null", {}) if x is None else _number(x)
        self._values.append(value)
        return len(self._values) - 1


def _number(x: object) -> tuple[str, Table]:
    return {bool: "Bool", int: "Int", float: "Double", str: "String"}[type(x)], {"value": x}


def _plan(
    name: str,
    values: Sequence[tuple[str, Table]],
    inputs: Sequence[int],
    outputs: Sequence[int],
    instructions: Sequence[tuple[str, Table]],
) -> Table:
    """A plan's table, with every list that the runtime wants, even an empty one."""
    io = {"inputs": inputs, "outputs": outputs}
    return io | {
        "name": name,
        "nesting": {"inputs": "", "outputs": ""},
        "values": [{"value": value} for value in values],
        "chains": [io | {"instructions": [{"call": call} for call in instructions]}],
        "operators": [],
        "delegates": [],
        "arenas": [0],
    }
