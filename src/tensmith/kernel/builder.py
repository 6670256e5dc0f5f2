"""Builds a kernel, with Python as the macro language.

Control flow is written with `for`. The body runs once for each copy that the kernel needs: not at
all for a loop known to be empty, and twice for whole vectors and their remainder.

    for i in k.vectors(Span.whole(n)):
        k.store(y, i, k.apply("add", k.load(x, i), 1.0))
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from tensmith.core import functions
from tensmith.core.atomics import word_type
from tensmith.core.dtypes import BOOL, INT32, INT64, DType, Number, convert, extremes
from tensmith.core.machine import Machine
from tensmith.core.origin import Origin
from tensmith.core.shapes import Index, unflatten
from tensmith.core.symbolic import Size, Symbol, at_most, bounds, minimum, product
from tensmith.errors import CompilerBug
from tensmith.kernel import ir
from tensmith.kernel.ir import Buffer, Register, Variable


@dataclass(frozen=True)
class Span:
    """A stretch of an axis. Only a stretch that ends with the axis may end in a partial strip."""

    start: Size
    stop: Size
    extent: Size

    @staticmethod
    def whole(extent: Size) -> "Span":
        return Span(0, extent, extent)

    @staticmethod
    def part(extent: Size, size: int, number: Size) -> "Span":
        """One of the parts of `size` that the axis is cut into."""
        stop = (number + 1) * size
        return Span(number * size, stop if extent % size == 0 else minimum(stop, extent), extent)


class KernelBuilder:
    def __init__(self, name: str, machine: Machine) -> None:
        self.name, self.machine = name, machine
        self.origin: Origin | None = None  # stamped on each access
        self._task = Symbol("task", 0, 0)
        self._count: Size = 1
        self._follows = Symbol("follows", 0, 1)
        self._buffers: dict[Buffer, None] = {}
        self._blocks: list[list[ir.Statement]] = [[]]
        self._memos: list[dict[Hashable, Register]] = [{}]

    def finish(self) -> ir.Kernel:
        (body,) = self._blocks
        return ir.Kernel(
            self.name,
            self.machine.lanes,
            self._task,
            self._count,
            self._follows,
            tuple(self._buffers),
            tuple(body),
        )

    # Control flow

    def tasks(self, *counts: Size) -> Index:
        """Makes the kernel parallel over a grid, and gives the task's place. Call it first."""
        self._count = product(counts)
        self._task = Symbol("task", 0, self._count - 1)
        return unflatten(self._task.expr, counts)

    def continues(self, position: Size) -> Size:
        """1 if this thread has just run `position - 1` on the grid's last axis, and else 0."""
        return minimum(self._follows.expr, position)

    def loop(self, start: Size, stop: Size) -> Iterator[Size]:
        if stop - start == 1:
            yield start
        elif not at_most(stop, start):
            symbol = Symbol("i", bounds(start)[0], stop - 1)
            self._open()
            yield symbol.expr
            self._close(lambda body: ir.For(symbol, start, stop, body))

    def nest(self, extents: Sequence[Size]) -> Iterator[Index]:
        """A loop for each extent, outermost first."""
        if not extents:
            yield ()
            return
        for outer in self.loop(0, extents[0]):
            for inner in self.nest(extents[1:]):
                yield (outer, *inner)

    def when(self, amount: Size) -> Iterator[None]:
        """Runs the body if `amount` is positive."""
        if at_most(1, amount):
            yield
        elif not at_most(amount, 0):
            self._open()
            yield
            self._close(lambda body: ir.When(amount, body))

    def provided(self, flag: Register) -> Iterator[None]:
        """Runs the body if a scalar bool is true."""
        return self.when(self.to_index(self.cast(flag, INT64), 2, None))

    def strips(self, span: Span, width: int) -> Iterator[tuple[Size, Size]]:
        """The start and the length of each strip. The span starts at a multiple of `width`."""
        for strip in self.loop(span.start // width, span.stop // width):
            yield strip * width, width
        if (rest := span.extent % width) != 0:
            for _ in self.when(span.stop % width):
                yield span.extent // width * width, rest

    def vectors(self, span: Span) -> Iterator[Size]:
        """Indices with a lane in them, which together cover the span."""
        for start, count in self.strips(span, self.machine.lanes):
            yield start + self.lane(count)

    def lane(self, count: Size | None = None) -> Size:
        return ir.Lane(self.machine.lanes if count is None else count).expr

    def once(self, key: Hashable, make: Callable[[], Register]) -> Register:
        """What `make` gave for this key, if that is still in scope; otherwise calls it."""
        for memo in self._memos:
            if key in memo:
                return memo[key]
        result = self._memos[-1][key] = make()
        return result

    # Values

    def immediate(self, value: Number, dtype: DType) -> Register:
        return ir.Immediate(dtype, False, convert(value, dtype))

    def apply(self, function: str, *operands: Register | Number) -> Register:
        """A number takes the type of the last operand that is a register."""
        dtype = next(x.dtype for x in reversed(operands) if isinstance(x, Register))
        values = [x if isinstance(x, Register) else self.immediate(x, dtype) for x in operands]
        result = functions.result_dtype(function, [value.dtype for value in values])
        if result is None:
            raise CompilerBug(f"{function} does not take {[str(x.dtype) for x in values]}")
        return self._compute(function, result, *values)

    def cast(self, value: Register, dtype: DType) -> Register:
        return value if value.dtype == dtype else self._compute("cast", dtype, value)

    def bitcast(self, value: Register, dtype: DType) -> Register:
        return self._compute("bitcast", dtype, value)

    def shuffle(self, a: Register, b: Register, picks: Iterable[int]) -> Register:
        result = Register(a.dtype, True)
        self._emit(ir.Shuffle(result, (a, b), tuple(picks)))
        return result

    def first(self, value: Register) -> Register:
        result = Register(value.dtype, False)
        self._emit(ir.First(result, value))
        return result

    def from_index(self, index: Size) -> Register:
        if isinstance(index, int):
            return self.immediate(index, INT64)
        result = Register(INT64, ir.lane_of(index) is not None)
        self._emit(ir.FromIndex(result, index))
        return result

    def to_index(self, value: Register, extent: Size, lane: ir.Lane | None) -> Size:
        """`value`, which is known to be below `extent` and not negative, for use in addresses."""
        symbol = Symbol("at", 0, extent - 1)
        if value.vector:
            assert lane is not None
            symbol = ir.Varying("at", 0, extent - 1)
            symbol.lane = lane
        self._emit(ir.ToIndex(symbol, value))
        return symbol.expr

    def to_offset(self, value: Register) -> Size:
        """A scalar integer of any size and sign, for use in addresses."""
        if isinstance(value, ir.Immediate):
            return int(value.value)
        low, high = extremes(value.dtype)
        symbol = Symbol("at", int(low), int(high))
        self._emit(ir.ToIndex(symbol, self.cast(value, INT64)))
        return symbol.expr

    def in_use(self, lane: ir.Lane | None, value: Register, otherwise: Number) -> Register:
        """`value` in the lanes that are in use, and `otherwise` in the rest."""
        if lane is None or lane.count == self.machine.lanes:
            return value
        number, count = (self.cast(self.from_index(n), INT32) for n in (self.lane(), lane.count))
        used = self.apply("less", number, count)
        return self.apply("select", used, value, self.immediate(otherwise, value.dtype))

    def variable(self, initial: Register, vector: bool) -> Variable:
        variable = Variable(initial.dtype, vector)
        self._emit(ir.Assign(variable, initial, declares=True))
        return variable

    def assign(self, variable: Variable, value: Register) -> None:
        self._emit(ir.Assign(variable, value))

    def check(self, fault: Register, message: str) -> None:
        assert fault.dtype == BOOL
        self._emit(ir.Check(fault, message))

    def leave(self, flag: Register) -> None:
        self._emit(ir.Break(flag))

    # Memory

    def scratch(self, dtype: DType, size: Size) -> Buffer:
        return Buffer(dtype, size, ir.Space.SHARED)

    def load(
        self, buffer: Buffer, offset: Size, word: bool = False, mask: Register | None = None
    ) -> Register:
        result = Register(INT32 if word else buffer.dtype, ir.lane_of(offset) is not None)
        self._buffers[buffer] = None
        self._emit(ir.Load(result, buffer, offset, self.origin, mask))
        return result

    def store(
        self, buffer: Buffer, offset: Size, value: Register, mask: Register | None = None
    ) -> None:
        # Along an axis of extent 1, the one lane in use has been simplified out of the offset.
        if value.vector and ir.lane_of(offset) is None:
            value = self.first(value)
        self._buffers[buffer] = None
        self._emit(ir.Store(buffer, offset, value, self.origin, mask))

    def atomic(self, function: str, buffer: Buffer, offset: Size, *operands: Register) -> Register:
        result = Register(word_type(buffer.dtype), False)
        self._buffers[buffer] = None
        self._emit(ir.Atomic(result, function, buffer, offset, operands, self.origin))
        return result

    def prefetch(self, buffer: Buffer, offset: Size, near: bool) -> None:
        if not self.machine.is_scalar:
            self._buffers[buffer] = None
            self._emit(ir.Prefetch(buffer, offset, near))

    def forget(self) -> None:
        """For code with no register to spare, where a value that is kept would push a sum out."""
        self._memos[-1].clear()
        self._emit(ir.Forget())

    def _compute(self, function: str, dtype: DType, *operands: Register) -> Register:
        result = Register(dtype, any(operand.vector for operand in operands))
        self._emit(ir.Compute(result, function, operands))
        return result

    def _emit(self, statement: ir.Statement) -> None:
        self._blocks[-1].append(statement)

    def _open(self) -> None:
        self._blocks.append([])
        self._memos.append({})

    def _close(self, wrap: Callable[[ir.Block], ir.Statement]) -> None:
        self._memos.pop()
        if body := self._blocks.pop():
            self._emit(wrap(tuple(body)))
