"""Stable sorting of each row, in the thread's scratch."""

from collections.abc import Callable
from dataclasses import dataclass

from tensmith.core.dtypes import FLOATS, INT64
from tensmith.core.symbolic import Size, bounds
from tensmith.core.terms import Term
from tensmith.graph import ops
from tensmith.kernel.builder import KernelBuilder
from tensmith.kernel.ir import Buffer, Register
from tensmith.library import maths
from tensmith.library.fused_stage import FusedStage

_FEW = 32  # results, up to which it is quicker to keep the top k than to sort all


@dataclass(frozen=True)
class _List:
    """A row to sort, and scratch for its keys, each with the position that it had in the row."""

    k: KernelBuilder
    length: Size
    key: Callable[[Size], Term]
    precedes: Callable[[Term, Term], Term]
    keys: Buffer
    positions: Buffer

    def get(self, place: Size) -> tuple[Term, Term]:
        key, position = (self.k.load(buffer, place) for buffer in (self.keys, self.positions))
        return maths.term(self.k, key), maths.term(self.k, position)

    def put(self, place: Size, key: Term, position: Term) -> None:
        self.k.store(self.keys, place, key.value)
        self.k.store(self.positions, place, position.value)


def emit_sort(fused: FusedStage) -> None:
    k, root = fused.k, fused.stage.root
    assert isinstance(root.op, ops.Order)
    (x,), count, descending = root.operands, root.op.count, root.op.descending
    length = x.shape[-1]
    row = k.tasks(*x.shape[:-1])

    def precedes(a: Term, b: Term) -> Term:
        low, high = (b, a) if descending else (a, b)
        if x.dtype not in FLOATS:
            return low < high
        return (low < high) | (high.differs(high) & low.equals(low))

    def key(position: Size) -> Term:
        return maths.term(k, fused.read(x, (*row, position)))

    room = count if isinstance(count, int) and count <= _FEW else 2 * length
    entries = _List(k, length, key, precedes, k.scratch(x.dtype, room), k.scratch(INT64, room))
    start = _top_k(entries, count) if room == count else _merge_sort(entries)
    for place in k.loop(0, count):
        fused.write((*row, place), k.load(entries.positions, start + place))


def _number(k: KernelBuilder, size: Size) -> Term:
    return maths.term(k, k.from_index(size))


def _top_k(entries: _List, count: Size) -> Size:
    """An insertion sort into `count` places. Returns where the sorted entries start."""
    k = entries.k
    for place in k.loop(0, count):
        entries.put(place, entries.key(0), _number(k, -1))  # an empty place
    for position in k.loop(0, entries.length):
        new = entries.key(position)

        def displaces(place: Size, new: Term = new) -> Term:
            old, old_position = entries.get(place)
            return (old_position < 0) | entries.precedes(new, old)

        for _ in k.provided(displaces(count - 1).value):
            held = [new.like(k.variable(x.value, False)) for x in (new, _number(k, position))]
            for place in k.loop(0, count):
                moves, old = displaces(place), entries.get(place)
                entries.put(place, *(moves.pick(a, b) for a, b in zip(held, old, strict=True)))
                for variable, other in zip(held, old, strict=True):
                    k.assign(variable.value, moves.pick(other, variable).value)
    return 0


def _merge_sort(entries: _List) -> Size:
    """A branchless merge sort. Each pass merges runs from one half of the list to the other."""
    k, length = entries.k, entries.length
    for position in k.loop(0, length):
        entries.put(position, entries.key(position), _number(k, position))
    end = _number(k, length)

    def at(position: Term) -> Size:
        value: Register = position.call("at_most", end - 1).value
        return k.to_index(value, length, None)

    most = max(0, bounds(length)[1] - 1).bit_length()
    needed = sum(((end > 1 << n).to(INT64) for n in range(most)), _number(k, 0))
    passes = most if isinstance(length, int) else k.to_index(needed.value, most + 1, None)
    for number in k.loop(0, passes):
        source, target = number % 2 * length, (number + 1) % 2 * length
        width = _number(k, 1) << _number(k, number)
        left, right = (end.like(k.variable(k.immediate(0, INT64), False)) for _ in range(2))
        for place in k.loop(0, length):
            here = _number(k, place)
            start = here & -(width + width)
            middle, stop = ((start + n * width).call("at_most", end) for n in (1, 2))
            i, j = here.equals(start).pick(start, left), here.equals(start).pick(middle, right)
            a, b = entries.get(source + at(i)), entries.get(source + at(j))
            takes_right = (j < stop) & ((i >= middle) | entries.precedes(b[0], a[0]))
            entries.put(target + place, takes_right.pick(b[0], a[0]), takes_right.pick(b[1], a[1]))
            k.assign(left.value, takes_right.pick(i, i + 1).value)
            k.assign(right.value, takes_right.pick(j + 1, j).value)
    return passes % 2 * length
