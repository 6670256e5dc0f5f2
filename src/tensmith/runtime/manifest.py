"""The records that describe a compiled model. docs/artifact.md has a table of their fields."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from tensmith.core.origin import JIT, Origin
from tensmith.core.trees import Tree

# Of the inputs, where the model would take another path for strided ones, or for one given twice.
Assumption = Literal["contiguous", "distinct"]


@dataclass(frozen=True)
class TensorSpec:
    """An input or output. Native code sees it dense, in row-major order."""

    name: str
    dtype: str  # NumPy's name for it
    # Text is the name of a `SizeRange`, which an input's extent then sets, or else a formula
    # of such names. A formula is only for people to read: `tensmith_measure` gives its value.
    shape: tuple[int | str, ...]


@dataclass(frozen=True)
class SizeRange:
    """A size that may differ from call to call, between inclusive bounds."""

    name: str
    low: int
    high: int


@dataclass(frozen=True)
class RoomRange(SizeRange):
    """What the caller allows a size that the data decides, and that has no bound of its own."""

    failure: int  # the error code of a call that needs more


@dataclass(frozen=True)
class Step:
    """One entry of a plan: work that is launched as a unit."""

    name: str
    origins: tuple[Origin, ...]
    flops: int  # at the largest sizes, like `bytes`
    bytes: int  # of the tensors that it reads and writes

    @property
    def ops(self) -> tuple[str, ...]:
        """The source operators that this step computes."""
        return tuple(origin.op for origin in self.origins)

    def label(self, number: int) -> str:
        """As entry `number` of a plan. A user's kernel goes by its name alone."""
        return self.name if JIT + self.name in self.ops else f"{self.name}#{number}"

    @property
    def modules(self) -> tuple[str, ...]:
        """The paths of the modules that those operators belong to, each once."""
        return tuple(dict.fromkeys(origin.module for origin in self.origins))


@dataclass(frozen=True)
class Plan:
    """What an entry's code for one instruction set does, and the memory that it needs."""

    steps: tuple[Step, ...] = ()
    arena_bytes: int = 0  # at the largest sizes, like the next two
    live_bytes: int = 0  # the most that the arena's tensors hold at once: a floor for its size
    scratch_bytes: int = 0  # for each thread


@dataclass(frozen=True)
class Signature:
    """How an entry is called. Native code takes the inputs, state, key and then outputs."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    arguments: Tree  # a dict from each parameter's name to its structure, in calling order
    results: Tree
    sizes: tuple[SizeRange, ...] = ()
    failures: tuple[str, ...] = ()  # the message for each error code, from 1
    state: tuple[TensorSpec, ...] = ()  # of the model's, what this entry reads or writes
    updates: tuple[int, ...] = ()  # what it writes, by position among the inputs and the state
    # The number and the axis of each extent of an output that the data decides.
    computed: tuple[tuple[int, ...], ...] = ()
    may_not_end: bool = False  # The data decides how long it takes: by a loop, or a long branch.
    assumptions: tuple[Assumption, ...] = ()
    # Native code takes these after the sizes.
    rooms: tuple[RoomRange, ...] = field(default=(), metadata={"sparse": True})
    draws: bool = field(default=False, metadata={"sparse": True})  # random numbers, from a key

    @property
    def defaults(self) -> dict[int, object]:
        """What fills each optional input, by its position among the inputs."""
        tensors = enumerate(self.arguments.tensors())
        return {number: tree.value for number, (_, tree) in tensors if tree.value is not None}

    def with_defaults(self, defaults: Mapping[str, int]) -> "Signature":
        """With the tensor arguments of these names made optional."""
        children = tuple(
            replace(child, value=defaults.get(str(key), child.value))
            for key, child in self.arguments.items()
        )
        return replace(self, arguments=replace(self.arguments, children=children))

    @property
    def native_inputs(self) -> tuple[TensorSpec, ...]:
        return self.inputs + self.state + (TensorSpec("key", "int64", ()),) * self.draws

    @property
    def native_outputs(self) -> tuple[TensorSpec, ...]:
        """A further one gives the computed extents."""
        extents = TensorSpec("extents", "int64", (len(self.computed),))
        return self.outputs + (extents,) * bool(self.computed)
