"""The kernel IR: statements, kernels and procedures.

Integer arithmetic on indices is not made of statements: it is `core.symbolic` expressions, in the
symbols that loops and tasks bind. An address that mentions a `Lane` is a vector of addresses, and
the lane says how many of them are in use. So the same `Load` is a scalar load, a vector load, a
masked load or a gather, and a target tells which from the address.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import TypeAlias

from tensmith.core.constants import Data
from tensmith.core.dtypes import DType, Number
from tensmith.core.origin import Origin
from tensmith.core.symbolic import ComputedSize, Condition, Dimension, Size, Symbol, symbols


class Varying(Symbol):
    """A symbol with a value for each lane."""

    lane: Lane


class Lane(Varying):
    """The number of each lane of a vector, of which the first `count` are in use."""

    def __init__(self, count: Size) -> None:
        super().__init__("lane", 0, count - 1)
        self.lane, self.count = self, count


def lane_of(*sizes: Size) -> Lane | None:
    varying = (s for size in sizes for s in symbols(size) if isinstance(s, Varying))
    return next((symbol.lane for symbol in varying), None)


class Space(Enum):
    GLOBAL = "global"  # tensors
    SHARED = "shared"  # scratch that belongs to the thread


@dataclass(frozen=True, eq=False)
class Buffer:
    dtype: DType
    size: Size  # in elements
    space: Space = Space.GLOBAL

    @property
    def bytes(self) -> Size:
        return self.size * self.dtype.itemsize


@dataclass(frozen=True, eq=False)
class Register:
    """A scalar or a vector. A scalar used beside vectors stands for itself in every lane."""

    dtype: DType
    vector: bool


@dataclass(frozen=True, eq=False)
class Immediate(Register):
    value: Number


@dataclass(frozen=True, eq=False)
class Variable(Register):
    """The one kind of register that may be assigned again."""


@dataclass(frozen=True)
class Compute:
    """A function of `core.functions`, or else "cast" or "bitcast" to the result's type.

    Here a "quotient" is the bare instruction, which may trap.
    """

    result: Register
    function: str
    operands: tuple[Register, ...]


@dataclass(frozen=True)
class Shuffle:
    """Picks each lane of the result from two vectors, whose lanes are numbered through."""

    result: Register
    operands: tuple[Register, Register]
    picks: tuple[int, ...]


@dataclass(frozen=True)
class First:
    """The first lane of a vector."""

    result: Register
    operand: Register


@dataclass(frozen=True)
class FromIndex:
    """An index expression as an int64 value."""

    result: Register
    index: Size


@dataclass(frozen=True)
class ToIndex:
    """Binds a symbol to an int64 value, which must be within the symbol's bounds."""

    symbol: Symbol
    value: Register


@dataclass(frozen=True)
class Load:
    """Lanes that are not in use, or that are false in a mask, read nothing and give zero.

    A result that is wider than the buffer's elements takes several, the first in its lowest bits.
    """

    result: Register
    buffer: Buffer
    offset: Size
    origin: Origin | None
    mask: Register | None = None  # a vector, which is false in the lanes that are not in use


@dataclass(frozen=True)
class Store:
    buffer: Buffer
    offset: Size
    value: Register
    origin: Origin | None
    mask: Register | None = None


@dataclass(frozen=True)
class Atomic:
    """Updates one element at once for all threads, and gives what it held.

    The function is "load", or one of `core.atomics` but "max" and "min". It works on the element's
    bits, as a signed integer. No access of the thread moves across an update.
    """

    result: Register
    function: str
    buffer: Buffer
    offset: Size
    operands: tuple[Register, ...]
    origin: Origin | None


@dataclass(frozen=True)
class Prefetch:
    """A hint with no effect. The offset may lie outside the buffer."""

    buffer: Buffer
    offset: Size
    near: bool  # into the first level of cache, and not only the second


@dataclass(frozen=True)
class Forget:
    """A hint with no effect: loading a value again is cheaper than keeping it until after this."""


@dataclass(frozen=True)
class Assign:
    variable: Variable
    value: Register
    declares: bool = False


@dataclass(frozen=True)
class Check:
    """Makes the call fail if any lane of `fault` is true. The kernel still runs to its end."""

    fault: Register
    message: str


@dataclass(frozen=True)
class Break:
    """Ends the innermost loop if `flag` is true, or if the call has failed."""

    flag: Register


@dataclass(frozen=True)
class Count:
    """Adds an int64 to a counter of the call, if it is profiled. They follow the steps' times."""

    counter: int
    amount: Register


@dataclass(frozen=True)
class For:
    symbol: Symbol
    start: Size
    stop: Size
    body: Block


@dataclass(frozen=True)
class When:
    """Runs its body if `amount` is positive."""

    amount: Size
    body: Block


Statement: TypeAlias = (
    Compute
    | Shuffle
    | First
    | FromIndex
    | ToIndex
    | Load
    | Store
    | Atomic
    | Prefetch
    | Forget
    | Assign
    | Check
    | Break
    | Count
    | For
    | When
)
Block: TypeAlias = tuple[Statement, ...]


def walk(block: Block) -> Iterator[Statement]:
    for statement in block:
        yield statement
        if isinstance(statement, For | When):
            yield from walk(statement.body)


def operands(statement: Statement) -> tuple[Register, ...]:
    """The registers that a statement reads, not counting its body."""
    match statement:
        case Compute() | Shuffle() | Atomic():
            return statement.operands
        case First(operand=value) | ToIndex(value=value) | Check(fault=value):
            return (value,)
        case Assign(value=value) | Break(flag=value) | Count(amount=value):
            return (value,)
        case Load(mask=Register() as mask):
            return (mask,)
        case Store(value=value, mask=mask):
            return (value, mask) if mask else (value,)
    return ()


@dataclass(frozen=True, eq=False)
class Kernel:
    """A parallel loop: `body` runs once for each `task` below `count`, in any order.

    `follows` is 1 if the thread has just run the task before, so that its scratch holds what that
    task left. A kernel may save work then, but must give the same result either way.
    """

    name: str
    lanes: int
    task: Symbol
    count: Size
    follows: Symbol
    buffers: tuple[Buffer, ...]  # in order of first use
    body: Block = field(repr=False)


@dataclass(frozen=True)
class If:
    """Runs one of two sequences, as the one bool in `flag` says."""

    flag: Buffer
    then: tuple[Launch, ...]
    otherwise: tuple[Launch, ...]


@dataclass(frozen=True)
class While:
    """Runs `body` while `flag` is set and nothing has failed. `count` numbers the iterations."""

    flag: Buffer
    count: Buffer
    limit: Size | None
    body: tuple[Launch, ...]


@dataclass(frozen=True)
class Bind:
    """Gives a size the one int64 in `value`. The call ends if it has failed, or if a check does."""

    size: ComputedSize
    value: Buffer
    checks: tuple[Condition, ...]


Launch: TypeAlias = Kernel | If | While | Bind


def walk_launches(launches: Iterable[Launch]) -> Iterator[Launch]:
    for launch in launches:
        yield launch
        if isinstance(launch, If):
            yield from walk_launches(launch.then + launch.otherwise)
        elif isinstance(launch, While):
            yield from walk_launches(launch.body)


def kernels_in(launches: Iterable[Launch]) -> list[Kernel]:
    return [launch for launch in walk_launches(launches) if isinstance(launch, Kernel)]


@dataclass(frozen=True)
class Procedure:
    """Launches in order. A global buffer that is not listed here is an intermediate."""

    steps: tuple[tuple[Launch, ...], ...]
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    constants: Mapping[Buffer, Data]
    dimensions: tuple[Dimension, ...]
    conditions: tuple[Condition, ...]  # checked before any launch
    deferred: int = 0  # how many of the last steps run at the start of the commit, and only once
    # If it updates inputs, one of these two follows each call. Either may be run again.
    commit: tuple[Kernel, ...] = ()
    rollback: tuple[Kernel, ...] = ()
    updated: frozenset[Buffer] = frozenset()
    log_length: Buffer | None = None  # how many writes in place have begun: 0 between calls
    # For a kernel that differs from an earlier one only in its buffers and origins, that one.
    originals: Mapping[Kernel, Kernel] = field(default_factory=dict)

    @property
    def launches(self) -> list[Launch]:
        """With the commit and the rollback last."""
        return [launch for step in (*self.steps, self.commit, self.rollback) for launch in step]

    @property
    def computed_sizes(self) -> list[ComputedSize]:
        return [launch.size for launch in self.launches if isinstance(launch, Bind)]

    @property
    def counters(self) -> int:
        """How many int64s the arena starts with.

        They are the undo log's length, each computed size, and whether deferred steps are due.
        """
        count = len(self.computed_sizes) + bool(self.deferred)
        return count + 1 if count or self.log_length else 0

    @property
    def kernels(self) -> list[Kernel]:
        return kernels_in(self.launches)

    @property
    def may_not_end(self) -> bool:
        """Whether it has a loop that the data ends."""
        repeats = (x for x in walk_launches(self.launches) if isinstance(x, While))
        return any(repeat.limit is None for repeat in repeats) or any(
            isinstance(x, Break) for kernel in self.kernels for x in walk(kernel.body)
        )
