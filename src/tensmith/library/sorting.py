"""Stable sorting and selection in each row, in time linear in its length.

Elements become integer keys that rise in the wanted order. A short list is sorted by counting the
keys before each, in vectors, and a long one by radix. The top k are those that pass a threshold,
sorted; the threshold, like a k-th element, is found by bisecting the range of the keys.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tensmith.core.dtypes import FLOATS, INT32, INT64, DType, Number, extremes
from tensmith.core.shapes import Index
from tensmith.core.symbolic import Size, bounds, ceil_divide, minimum, round_up, typical
from tensmith.core.terms import Term
from tensmith.graph import ops
from tensmith.kernel.builder import KernelBuilder, Span
from tensmith.kernel.ir import Buffer, lane_of
from tensmith.library import maths
from tensmith.library.fused_stage import FusedStage
from tensmith.library.loops import Run, split_into_tasks, sweep
from tensmith.library.maths.bits import bits_of

# In vectors: the longest list that counting sorts faster than a radix sort, and than a selection.
_SHORT_SORT, _SHORT_SELECTION = 16, 6
_RADIX_BITS = 8
_FEW = 32  # results, for which a microcontroller spends no scratch on the whole row
_COST = 16  # instructions for each element, roughly


def emit_sort(fused: FusedStage) -> None:
    k, root = fused.k, fused.stage.root
    runs = [Run((axis,), (n,)) for axis, n in enumerate(root.shape[:-1]) if n != 1]
    spans = split_into_tasks(k, runs, _COST * max(1, typical(root.operands[0].shape[-1])), False)
    for start in sweep(k, runs, (0,) * root.rank, False, spans):
        _emit_row(fused, start[:-1])


def _emit_row(fused: FusedStage, row: Index) -> None:
    k, root = fused.k, fused.stage.root
    assert isinstance(root.op, ops.Order)
    (x, *ranks), count, descending = root.operands, root.op.count, root.op.descending
    length, rank = x.shape[-1], [maths.term(k, fused.read(y, (*row, 0))) for y in ranks]

    def key(position: Size) -> Term:
        rising = _key(k, maths.term(k, fused.read(x, (*row, position))))
        return ~rising if descending else rising

    def write(start: Size) -> None:
        for place in k.vectors(Span.whole(count)):
            fused.write((*row, place), k.cast(k.load(entries.positions, start + place), INT64))

    is_frugal = k.machine.is_scalar and not rank and bounds(count)[1] <= _FEW
    room, counter = count if is_frugal else 2 * length, _counter(length)
    keys = k.scratch(INT64 if x.dtype.itemsize == 8 else INT32, room)
    entries = _List(k, length, key, keys, k.scratch(counter, room))
    if is_frugal:
        for _ in k.when(count):
            entries.insert_into(count)
            write(0)
        return
    selects = length - _SHORT_SELECTION * k.machine.lanes
    if rank:
        for _ in k.when(selects):
            write(entries.select(rank[0].to(counter)))
        for _ in k.when(1 - selects):
            entries.fill()
            entries.sort_by_counting(length)
            write(length + entries.index(rank[0]))
        return
    selects = minimum(minimum(selects, length - 2 * count), count)
    size = entries.variable(entries.number(length))
    for _ in k.when(selects):
        k.assign(size.value, entries.shortlist(count).value)
    for _ in k.when(1 - selects):
        entries.fill()
    write(entries.sort(length if bounds(selects)[1] <= 0 else entries.index(size, length + 1)))


def _counter(length: Size) -> DType:
    return INT32 if bounds(length)[1] <= extremes(INT32)[1] else INT64


def _key(k: KernelBuilder, x: Term) -> Term:
    """An integer in the same order. NaN is greatest, and the two zeros are equal."""
    if x.dtype not in FLOATS:
        return x if x.dtype == INT64 else x.to(INT32)
    bits = bits_of(k, x)
    highest = extremes(bits.dtype)[1]
    size = bits & highest
    return x.differs(x).pick(highest - 1, (bits < 0).pick(-size, size))


@dataclass(frozen=True)
class _List:
    """A row, and two halves of scratch for its keys, each with the position that it had."""

    k: KernelBuilder
    length: Size
    key: Callable[[Size], Term]
    keys: Buffer
    positions: Buffer

    def fill(self) -> None:
        for place in self.k.vectors(Span.whole(self.length)):
            self._put(place, self.key(place), self.number(place))

    def shortlist(self, count: Size) -> Term:
        """Fills the list with the `count` least keys and few others. Returns how many in all.

        The row is dealt into groups. `count` of them have a least key at or below the threshold.
        """
        k, length, lanes = self.k, self.length, self.k.machine.lanes
        groups = minimum(round_up(count, lanes) * 2 + lanes, length)  # odd, unlike most periods
        for place in k.vectors(Span.whole(groups)):
            k.store(self.keys, place, self.key(place).value)
        for turn in k.loop(1, ceil_divide(length, groups)):
            for place in k.vectors(Span.whole(minimum(groups, length - turn * groups))):
                least = self._load(self.keys, place).call(
                    "at_most", self.key(turn * groups + place)
                )
                k.store(self.keys, place, least.value)
        threshold = self._bisect(groups, self.number(count - 1))[0]
        below = threshold.call("at_least", extremes(threshold.dtype)[0] + 1) - 1
        # Once there are enough, a tie with the threshold comes too late.
        return self._filter(lambda x, kept: x <= (kept < self.number(count)).pick(threshold, below))

    def select(self, rank: Term) -> Size:
        """Returns the place at which it leaves the element of this rank."""
        for place in self.k.vectors(Span.whole(self.length)):
            self.k.store(self.keys, place, self.key(place).value)
        found, before = self._bisect(self.length, rank)
        self._filter(lambda x, _: x.equals(found))
        return self.index(rank - before)

    def sort(self, size: Size) -> Size:
        """Sorts the first entries. Returns where they then start."""
        k, excess = self.k, size - _SHORT_SORT * self.k.machine.lanes
        half = self.variable(self.number(1))
        for _ in k.when(1 - excess):
            self.sort_by_counting(size)
        for _ in k.when(excess):
            k.assign(half.value, self._sort_by_radix(size).value)
        return self.index(half, 2) * self.length

    def sort_by_counting(self, size: Size) -> None:
        """Leaves the positions in the second half."""
        k = self.k
        for start, count in k.strips(Span.whole(size), k.machine.lanes):
            lane, stop = k.lane(count), start + count
            mine, rank = self._load(self.keys, start + lane), self.variable(self.number(0), True)
            for side, ends in enumerate(((0, start), (start, stop), (stop, size)), -1):
                for place in k.loop(*ends):
                    other = self._load(self.keys, place)
                    precedes = other <= mine if side < 0 else other < mine
                    if side == 0:
                        is_earlier = self.number(place - start) < self.number(k.lane())
                        precedes = precedes | (other.equals(mine) & is_earlier)
                    k.assign(rank.value, (rank + precedes.to(rank.dtype)).value)
            target = k.to_index(rank.to(INT64).value, self.length, lane_of(lane))
            k.store(self.positions, self.length + target, k.load(self.positions, start + lane))

    def insert_into(self, count: Size) -> None:
        """An insertion sort of the row into `count` places."""
        k = self.k
        for place in k.loop(0, count):
            self._put(place, self.key(0), self.number(-1))  # an empty place
        for position in k.loop(0, self.length):
            new = self.key(position)

            def displaces(place: Size, new: Term = new) -> Term:
                old, old_position = self._get(place)
                return (old_position < 0) | (new < old)

            for _ in k.provided(displaces(count - 1).value):
                held = [self.variable(x) for x in (new, self.number(position))]
                for place in k.loop(0, count):
                    moves, old = displaces(place), self._get(place)
                    self._put(place, *(moves.pick(a, b) for a, b in zip(held, old, strict=True)))
                    for variable, other in zip(held, old, strict=True):
                        k.assign(variable.value, moves.pick(other, variable).value)

    def _sort_by_radix(self, size: Size) -> Term:
        """From the lowest digit up, but for those that all keys share. Returns the last half."""
        k, dtype, digits = self.k, self.keys.dtype, 1 << _RADIX_BITS
        starts, first = k.scratch(self.positions.dtype, digits), self._load(self.keys, 0)
        varying = self._reduce("or", size, lambda x: x ^ first, 0)
        half = self.variable(self.number(0))
        for number in k.loop(0, 8 * dtype.itemsize // _RADIX_BITS):
            shift = self.number(number * _RADIX_BITS).to(dtype)
            for _ in k.provided((varying >> shift & digits - 1).differs(0).value):
                side = self.index(half, 2)
                source, target = side * self.length, (1 - side) * self.length

                def by_digit(source: Size = source, shift: Term = shift) -> Iterator[Index]:
                    for place in k.loop(source, source + size):
                        unsigned = self._load(self.keys, place) ^ extremes(dtype)[0]
                        digit = self.index(unsigned >> shift & digits - 1, digits)
                        start = self._load(starts, digit)
                        k.store(starts, digit, (start + 1).value)
                        yield place, self.index(start, self.length + 1)

                for digit in k.vectors(Span.whole(digits)):
                    k.store(starts, digit, self.number(0).value)
                list(by_digit())
                total = self.variable(self.number(0))
                for digit in k.loop(0, digits):
                    count = self._load(starts, digit)
                    k.store(starts, digit, total.value)
                    k.assign(total.value, (total + count).value)
                for place, new_place in by_digit():
                    self._put(target + new_place, *self._get(place))
                k.assign(half.value, (1 - half).value)
        return half

    def _bisect(self, size: Size, rank: Term) -> tuple[Term, Term]:
        """The key of this rank among the first keys, and how many are less."""
        k, (lowest, highest) = self.k, extremes(self.keys.dtype)
        low = self.variable(self._reduce("minimum", size, lambda x: x, highest))
        high = self.variable(self._reduce("maximum", size, lambda x: x, lowest))
        before = self.variable(self.number(0))
        for _ in k.loop(0, 8 * self.keys.dtype.itemsize):
            for _ in k.provided((low < high).value):
                middle = (low & high) + ((low ^ high) >> 1)
                count = self._reduce("add", size, lambda x, m=middle: (x <= m).to(before.dtype), 0)
                is_above = count <= rank
                for variable, above, below in (
                    (before, count, before),
                    (low, middle + 1, low),
                    (high, high, middle),
                ):
                    k.assign(variable.value, is_above.pick(above, below).value)
        return low, before

    def _filter(self, keeps: Callable[[Term, Term], Term]) -> Term:
        """Fills the list with the elements that pass, given how many have. Returns how many."""
        k, kept = self.k, self.variable(self.number(0))
        for start, count in k.strips(Span.whole(self.length), k.machine.lanes):
            lane, earlier = k.lane(count), self.variable(kept)
            passes = k.cast(keeps(self.key(start + lane), earlier).value, INT32)
            passes = k.variable(k.in_use(lane_of(lane), passes, 0), True)
            for _ in k.provided(k.apply("less", 0, maths.across(k, "or", passes))):
                for position in k.loop(start, start + count):  # branchless
                    key = self.key(position)
                    self._put(self.index(kept), key, self.number(position))
                    k.assign(kept.value, (kept + keeps(key, earlier).to(kept.dtype)).value)
        return kept

    def _reduce(self, function: str, size: Size, term: Callable[..., Term], start: Number) -> Term:
        """Of a function of each of the first keys."""
        k, dtype = self.k, self.positions.dtype if function == "add" else self.keys.dtype
        result = self.variable(maths.term(k, k.immediate(start, dtype)), True)
        for place in k.vectors(Span.whole(size)):
            value = k.in_use(lane_of(place), term(self._load(self.keys, place)).value, start)
            k.assign(result.value, maths.apply(k, function, result.value, value))
        return result.like(maths.across(k, function, result.value))

    def number(self, size: Size) -> Term:
        return maths.term(self.k, self.k.cast(self.k.from_index(size), self.positions.dtype))

    def index(self, x: Term, limit: Size | None = None) -> Size:
        return self.k.to_index(x.to(INT64).value, self.length if limit is None else limit, None)

    def variable(self, initial: Term, vector: bool = False) -> Term:
        return initial.like(self.k.variable(initial.value, vector))

    def _load(self, buffer: Buffer, place: Size) -> Term:
        return maths.term(self.k, self.k.load(buffer, place))

    def _get(self, place: Size) -> tuple[Term, Term]:
        return self._load(self.keys, place), self._load(self.positions, place)

    def _put(self, place: Size, key: Term, position: Term) -> None:
        self.k.store(self.keys, place, key.value)
        self.k.store(self.positions, place, position.value)
