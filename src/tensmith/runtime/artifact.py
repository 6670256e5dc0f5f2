"""A compiled model in memory: what a `.tsm` file holds, and what the runtime loads."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import NoReturn, TypeVar

import numpy as np

from tensmith.core.trees import FORWARD, entry_of
from tensmith.errors import CompilerBug, TensmithError
from tensmith.runtime.manifest import Plan, Signature, TensorSpec
from tensmith.runtime.mapping import WatchedFile
from tensmith.runtime.memory import ALIGNMENT, address_of
from tensmith.runtime.observing import AccessSite

Value = TypeVar("Value")

ABI_VERSION = 2  # of abi.h
# An attachment of a step of training: for each key of the model's state dict, its state's name.
WEIGHTS = "weights.json"


@dataclass(frozen=True, eq=False)
class PackedWeight:
    """A constant in the layout that code reads. Equal ones share their `data`."""

    names: tuple[str, ...]  # of the model's tensors that it is made from
    dtype: str
    shape: tuple[int, ...]
    data: np.ndarray = field(repr=False)

    def __post_init__(self) -> None:
        dense = self.data.dtype == np.uint8 and self.data.ndim == 1 and self.data.flags.c_contiguous
        if not dense or (self.data.size and address_of(self.data) % ALIGNMENT):
            raise CompilerBug("a weight must be one run of bytes, such as `aligned_bytes` gives")


class WeightBlock:
    """Packed weights as a file lays them out: aligned, in order, and the same bytes once."""

    def __init__(self, weights: Iterable[PackedWeight]) -> None:
        self.pieces: list[bytes | memoryview] = []  # to be written one after another
        self.size = 0
        self._offsets: dict[tuple[int, int], int] = {}
        for data in (weight.data for weight in weights):
            if self._offsets.setdefault((address_of(data), data.size), self.size) == self.size:
                self.pieces += data.data, bytes(-data.size % ALIGNMENT)
                self.size += data.size + -data.size % ALIGNMENT

    def offset_of(self, weight: PackedWeight) -> int:
        return self._offsets[address_of(weight.data), weight.data.size]


@dataclass(frozen=True)
class Code:
    """An entry's native code for one instruction set."""

    isa: str
    system: str
    architecture: str
    features: tuple[str, ...]  # that the CPU must have, as `host.features` names them
    library: bytes = field(repr=False)
    pool: bytes = field(repr=False)
    plan: Plan = field(default=Plan(), repr=False)
    weights: tuple[PackedWeight, ...] = field(default=(), repr=False)  # as the code numbers them
    abi: int = ABI_VERSION
    sites: tuple[AccessSite, ...] = ()  # at which a profiler's build counts bytes


@dataclass(frozen=True)
class EntryPoint:
    signature: Signature
    variants: tuple[Code, ...]  # the best first


@dataclass(frozen=True, eq=False)
class Artifact:
    entries: Mapping[str, EntryPoint]
    state: Mapping[str, np.ndarray] = field(default_factory=dict)  # at first. The rest is zeros.
    threads: int | None = None  # asked for when compiling; None leaves it to the machine
    file: WatchedFile | None = None  # if the weights and the state are views of one
    attachments: Mapping[str, bytes] = field(default_factory=dict, repr=False)  # as a tokenizer

    @property
    def state_specs(self) -> dict[str, TensorSpec]:
        return {spec.name: spec for x in self.entries.values() for spec in x.signature.state}

    @property
    def weights(self) -> WeightBlock:
        codes = (code for entry in self.entries.values() for code in entry.variants)
        return WeightBlock(weight for code in codes for weight in code.weights)

    def with_signatures(self, change: Callable[[str, Signature], Signature]) -> "Artifact":
        entries = {k: replace(x, signature=change(k, x.signature)) for k, x in self.entries.items()}
        return replace(self, entries=entries)


class NoSuchEntry(TensmithError, KeyError):
    __str__ = TensmithError.__str__


class Entries(dict[str, Value]):
    """Entry points by name."""

    def __missing__(self, name: str) -> NoReturn:
        names = ", ".join(map(repr, self))
        raise NoSuchEntry(f"the model has no entry {name!r}. Its entries are {names}")


def choose_entry(entries: Mapping[str, object], name: str | None = None) -> str:
    """By default, the one that calling the model itself runs."""
    own = Entries({key: key for key in map(entry_of, entries)})
    if name is None and len(own) == 1:
        return next(iter(own))
    return name if name is not None and name in entries else own[FORWARD if name is None else name]
