"""Stockham's FFT, with a transform in each lane, so that no butterfly needs a shuffle.

A task brings a vector's worth of rows into scratch, runs the passes between the two halves of that
scratch, and writes the rows out. Rows that lie along memory are transposed on the way in and out.
A real signal is transformed as a complex one of half the length, its odd samples imaginary.
"""

from tensmith.core.complex import Complex, untangled
from tensmith.core.dtypes import INT64
from tensmith.core.shapes import Index, replaced
from tensmith.core.symbolic import (
    Size,
    Symbol,
    bounds,
    ceil_divide,
    minimum,
    round_up,
    stride,
    typical,
)
from tensmith.graph import ops
from tensmith.kernel.builder import Span
from tensmith.kernel.ir import Register
from tensmith.library import maths
from tensmith.library.butterflies import butterfly, radices
from tensmith.library.fused_stage import FusedStage
from tensmith.library.loops import Run, interleaved, merge_axes, should_vectorise

_TASK_POINTS = 256  # in each lane, which take a few microseconds


def emit_fourier(fused: FusedStage) -> None:
    transform = _Transform(fused)
    k, lanes = fused.k, fused.k.machine.lanes
    *outer, run = transform.runs
    strips, group = (
        ceil_divide(run.extent, lanes),
        max(1, _TASK_POINTS // typical(transform.points)),
    )
    *positions, task = k.tasks(*(x.extent for x in outer), ceil_divide(strips, group))
    index: Index = (0,) * transform.parts[0].rank
    for other, position in zip(outer, positions, strict=True):
        index = other.place(index, position)
    span = Span.part(strips, group, task)
    for strip in k.loop(span.start, span.stop):
        transform.read(index, strip)
        transform.write(index, strip, transform.compute())


class _Transform:
    """A slot of scratch is a vector. Slots 2j and 2j + 1 of a half hold the parts of point j."""

    def __init__(self, fused: FusedStage) -> None:
        root, self.fused, self.k = fused.stage.root, fused, fused.k
        assert isinstance(root.op, ops.ShortFourier)
        self.op, self.lanes, (*self.parts, self.roots) = (
            root.op,
            fused.k.machine.lanes,
            root.operands,
        )
        self.points = self.op.length // (1 + self.op.is_real)
        self.gives_pairs = root.rank > self.parts[0].rank
        # A row has a vector to spare, so that rows fall into different sets of the cache.
        self.pitch = 2 * round_up(self.points + 1, self.lanes) + self.lanes
        self.scratch = self.k.scratch(root.dtype, 2 * self.pitch * self.lanes)
        self._choose_lanes()

    def _choose_lanes(self) -> None:
        """Lanes run along the last of `runs`. Where memory does too, nothing is transposed."""
        fused, shape, axis = self.fused, self.parts[0].shape, self.op.axis
        batch = [other for other in range(len(shape)) if other != axis and shape[other] != 1]

        def reads(index: Index) -> list[Size]:
            return fused.probe(self.parts, index)

        def writes(index: Index) -> list[Size]:
            return [fused.placements[fused.stage.root].offset((*index, *[0] * self.gives_pairs))]

        symbols = [Symbol("axis", 0, extent - 1) for extent in shape]
        index = tuple(0 if n == 1 else x.expr for x, n in zip(symbols, shape, strict=True))

        def lies_across(offsets: list[Size]) -> bool:
            def near(symbol: Symbol) -> int:
                return sum(stride(x, symbol) in (0, 1, 2) for x in offsets)

            return bool(batch) and near(symbols[batch[-1]]) > near(symbols[axis])

        across = [probe for probe in (reads, writes) if lies_across(probe(index))]
        self.runs = merge_axes(shape, batch, lambda at: [x for probe in across for x in probe(at)])
        if not should_vectorise(self.k, self.runs):
            across, self.runs = [], [Run(tuple(batch), tuple(shape[other] for other in batch))]
        self.reads_across, self.writes_across = reads in across, writes in across

    # Rows in and out

    def read(self, index: Index, strip: Size) -> None:
        """Fills half 0."""
        k, lanes, run, count = self.k, self.lanes, self.runs[-1], len(self.parts)
        extent = self.parts[0].shape[self.op.axis]

        def values(row: Size, position: Size) -> list[Register]:
            place = replaced(run.place(index, row), self.op.axis, position)
            return [self.fused.read(x, place) for x in self.parts]

        if self.reads_across:
            for row in k.vectors(Span.part(run.extent, lanes, strip)):
                for position in k.loop(0, extent):
                    for part, value in enumerate(values(row, position)):
                        self._store(0, count * position + part, value)
            return
        padded = round_up(extent, lanes)
        for number in k.loop(0, lanes):
            row = minimum(strip * lanes + number, run.extent - 1)
            for start, used in k.strips(Span.whole(extent), lanes):
                for part, value in enumerate(values(row, start + k.lane(used))):
                    self._store_row(1, number, part * padded + start, value)
        for block in k.loop(0, padded // lanes):
            for part in range(count):
                start = part * padded + block * lanes
                square = self._transposed(self._in_row(1, 0, start), self.pitch, lanes)
                for number, column in enumerate(square):
                    self._store(0, count * (block * lanes + number) + part, column)

    def write(self, index: Index, strip: Size, half: Size) -> None:
        k, lanes, run = self.k, self.lanes, self.runs[-1]
        count, extent = 1 + self.gives_pairs, self.fused.stage.root.shape[self.op.axis]

        def put(row: Size, position: Size, part: Size, value: Register) -> None:
            place = replaced(run.place(index, row), self.op.axis, position)
            self.fused.write((*place, *[part] * self.gives_pairs), value)

        if self.writes_across:
            for start, used in k.strips(Span.part(run.extent, lanes, strip), lanes):
                for position in k.loop(0, extent):
                    parts = [self._load(half, count * position + n) for n in range(count)]
                    for step, part, value in interleaved(k, parts, used):
                        put(start + step, position, part, value)
            return
        slots = count * extent
        for start, used in k.strips(Span.whole(slots), lanes):
            square = self._transposed(self._in_row(half, 0, start * lanes), lanes, used)
            for number, value in enumerate(square):
                self._store_row(1 - half, number, start, value)
        for number in k.loop(0, minimum(lanes, run.extent - strip * lanes)):
            for start, used in k.strips(Span.whole(slots), lanes):
                at, value = (
                    start + k.lane(used),
                    self._load_row(1 - half, number, start),
                )
                put(strip * lanes + number, at // count, at % count, value)

    # The transform

    def compute(self) -> Size:
        """From half 0. Returns the half that has the result."""
        if self.op.is_real and self.op.is_inverse:
            self._untangle(0)
        half = self._static_passes() if isinstance(self.points, int) else self._dynamic_passes()
        if self.op.is_real and not self.op.is_inverse:
            self._untangle(half)
        return half

    def _static_passes(self) -> Size:
        half, done = 0, 1
        for radix in radices(int(self.points), self.k.machine.registers):
            self._pass(half, radix, done, self.points // (done * radix))
            half, done = 1 - half, done * radix
        return half

    def _dynamic_passes(self) -> Size:
        """For a power of two: of radix 4, and then perhaps one of radix 2."""
        k, points, most = self.k, self.points, bounds(self.points)[1]
        length = maths.term(k, k.from_index(points))
        above = ((length > 1 << bit).to(INT64) for bit in range(1, most.bit_length()))
        bits = k.to_index(sum(above, (length > 1).to(INT64)).value, most.bit_length() + 1, None)
        for number in k.loop(0, bits // 2):
            shift = maths.term(k, k.from_index(2 * number))
            done, left = shift.apply("shift_left", 1, shift), length >> (shift + 2)
            self._pass(number % 2, 4, *(k.to_index(x.value, most, None) for x in (done, left)))
        for _ in k.when(bits % 2):
            self._pass(bits // 2 % 2, 2, points // 2, 1)
        return (bits + 1) // 2 % 2

    def _pass(self, half: Size, radix: int, done: Size, left: Size) -> None:
        """`done` transforms of `radix * left` points become `done * radix` of `left` points.

        An inverse transform is a forward one with the real and the imaginary parts swapped.
        """
        k, swaps = self.k, self.op.is_inverse
        for p in k.loop(0, left):
            step = p * done * (1 + self.op.is_real)
            roots = [self._root(step * n) for n in range(1, radix)] if left != 1 else []
            for q in k.loop(0, done):
                points = [self._get(half, q + done * (p + n * left), swaps) for n in range(radix)]
                for n, z in enumerate(butterfly(points)):
                    turned = z.rotated(roots[n - 1]) if n and roots else z
                    self._put(1 - half, q + done * (radix * p + n), turned, swaps)

    def _untangle(self, half: Size) -> None:
        """Between the spectrum of a real signal and that of its samples taken in pairs."""
        k, points, is_inverse = self.k, self.points, self.op.is_inverse
        a, b = self._get(half, 0).parts
        if is_inverse:
            b = self._get(half, points).real
            self._put(half, 0, Complex(a + b, a - b))
        else:
            zero = a.like(k.immediate(0, a.dtype))
            self._put(half, 0, Complex(a + b, zero))
            self._put(half, points, Complex(a - b, zero))
        for place in k.loop(1, points // 2 + 1):
            bins = self._get(half, place), self._get(half, points - place)
            low, high = untangled(*bins, self._root(place), is_inverse)
            self._put(half, place, low)
            self._put(half, points - place, high)

    def _root(self, power: Size) -> Complex:
        return Complex(
            *(maths.term(self.k, self.fused.read(self.roots, (power, n))) for n in (0, 1))
        )

    # Scratch

    def _transposed(self, first: Size, pitch: Size, count: Size) -> list[Register]:
        """The columns of `count` vectors."""
        k, lanes = self.k, range(self.lanes)
        if self.scratch.dtype.itemsize > 4:  # Such a vector is two registers, which shuffle badly.
            return [k.load(self.scratch, first + n + k.lane(count) * pitch) for n in lanes]
        rows = [first + minimum(n, count - 1) * pitch for n in lanes]
        return maths.transpose(k, [k.load(self.scratch, row + k.lane()) for row in rows])

    def _get(self, half: Size, point: Size, swaps: bool = False) -> Complex:
        return Complex(*(maths.term(self.k, self._load(half, n)) for n in _slots(point, swaps)))

    def _put(self, half: Size, point: Size, z: Complex, swaps: bool = False) -> None:
        for slot, part in zip(_slots(point, swaps), z.parts, strict=True):
            self._store(half, slot, part.value)

    def _load(self, half: Size, slot: Size) -> Register:
        return self._load_row(half, 0, slot * self.lanes)

    def _store(self, half: Size, slot: Size, value: Register) -> None:
        self._store_row(half, 0, slot * self.lanes, value)

    def _load_row(self, half: Size, row: Size, start: Size) -> Register:
        return self.k.load(self.scratch, self._in_row(half, row, start) + self.k.lane())

    def _store_row(self, half: Size, row: Size, start: Size, value: Register) -> None:
        self.k.store(self.scratch, self._in_row(half, row, start) + self.k.lane(), value)

    def _in_row(self, half: Size, row: Size, start: Size) -> Size:
        return (half * self.lanes + row) * self.pitch + start


def _slots(point: Size, swaps: bool) -> tuple[Size, Size]:
    return 2 * point + swaps, 2 * point + (not swaps)
