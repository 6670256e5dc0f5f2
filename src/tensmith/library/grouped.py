"""Kernels for operands that are quantised in groups (see `graph/ops/grouped.py`).

A group's products are summed exactly, in integers, and the groups are added up in order. So a
row's result is the same whatever tile it falls in, and whatever other rows there are.
"""

import functools
import operator
from collections.abc import Sequence

from tensmith.core.dtypes import FLOAT32, INT8, INT32, UINT8
from tensmith.core.shapes import Index, unflatten
from tensmith.core.symbolic import Size, ceil_divide, product, round_up, typical
from tensmith.core.terms import Term
from tensmith.graph import ops
from tensmith.graph.ops import PANEL
from tensmith.graph.ops.grouped import (
    CORRECTION,
    GROUP,
    LARGEST,
    SCALE,
    SMALLEST_PEAK,
    WORDS,
    each_byte,
    fields,
)
from tensmith.kernel.builder import Span
from tensmith.kernel.ir import lane_of
from tensmith.library import maths
from tensmith.library.fused_stage import FusedStage
from tensmith.library.loops import Run, split_into_tasks, sweep
from tensmith.library.maths.bits import FORMATS, bits_of, reinterpret

_TILE_ROWS = 4  # Each needs a sum in integers and one in floats, for each vector.
_TASK_ROWS = 64
_TASK_BYTES = 24 << 10  # of weights
_LOOK_AHEAD = 2048  # bytes, by which weights are prefetched
_SIGNS = -0x7F7F7F80  # the top bit of each byte


def emit_quantize_groups(fused: FusedStage) -> None:
    k, root = fused.k, fused.stage.root
    assert isinstance(root.op, ops.QuantizeGroups)
    (x,), bits, count = root.operands, root.op.bits, min(k.machine.lanes, WORDS)
    runs = [Run((axis,), (extent,)) for axis, extent in enumerate(root.shape[:-1])]
    spans = split_into_tasks(k, runs, GROUP * (fused.cost + 4), vector=False)
    magic, lane = FORMATS[FLOAT32].magic, k.lane(count)

    def across(function: str, values: Sequence[Term]) -> Term:
        joined = functools.reduce(lambda a, b: a.call(function, b), values).value
        if joined.vector:
            joined = maths.across(k, function, k.in_use(lane_of(lane), joined, 0))
        return maths.term(k, joined)

    for *row, group, _ in sweep(k, runs, (0,) * root.rank, False, spans):
        values = {
            start: maths.term(k, fused.read(x, (*row, group * GROUP + start + lane)))
            for start in range(0, GROUP, count)
        }
        # As integers, sizes keep their order, and a NaN is the largest.
        sizes = [bits_of(k, value) & 0x7FFFFFFF for value in values.values()]
        peak = reinterpret(k, across("at_least", sizes), FLOAT32).call("at_least", SMALLEST_PEAK)
        multiplier, zero = LARGEST / peak, bits_of(k, maths.term(k, k.immediate(magic, FLOAT32)))
        q = {start: bits_of(k, y * multiplier + magic) - zero for start, y in values.items()}
        for first in range(0, WORDS, count):
            parts = ((q[first + WORDS * byte] & 255) << 8 * byte for byte in range(4))
            fused.write((*row, group, first + lane), functools.reduce(operator.or_, parts).value)
        scale = peak * (1 / LARGEST) + peak * 0  # NaN for an infinity, whose sign is lost
        fused.write((*row, group, SCALE), bits_of(k, scale).value)
        fused.write((*row, group, CORRECTION), (-across("add", [*q.values()]) << bits - 1).value)


def emit_grouped_matmul(fused: FusedStage) -> None:
    _Product(fused).emit()


class _Product:
    def __init__(self, fused: FusedStage) -> None:
        node, machine = fused.stage.anchor, fused.k.machine
        assert node is not None and isinstance(node.op, ops.GroupedMatMul)
        self.fused, self.k, self.bits = fused, fused.k, node.op.bits
        self.x, self.codes, self.scales, self.factors = node.operands
        self.rows, self.columns, self.groups = node.shape[:-1], node.op.columns, self.x.shape[-2]
        if machine.activations == INT8:
            self.dot = "dot_s8" if machine.has_dot(INT8) else "dot_s8_pairs"
        elif machine.has_dot(UINT8):
            self.dot = "dot_u8"
        elif self.bits < 8:
            self.dot = "dot_u8_pairs"
        else:
            self.dot = "dot_s8_symmetric" if "dot_s8_symmetric" in machine.extras else "dot_u8"
        self.is_signed = self.bits == 8 and "s8" in self.dot  # Narrower codes fit either type.

    def emit(self) -> None:
        k, count = self.k, product(self.rows)
        narrow = k.machine.lanes * max(1, k.machine.registers // 16)
        wide = narrow if k.machine.is_scalar else max(narrow, PANEL)
        fitting = _TASK_BYTES // (4 * self.bits * typical(self.groups))
        width = typical(round_up(max(1, fitting), max(wide, PANEL)))
        across, down = k.tasks(ceil_divide(self.columns, width), ceil_divide(count, _TASK_ROWS))
        rows = Span.part(count, _TASK_ROWS, down)
        whole = rows.stop // _TILE_ROWS
        for first, columns in k.strips(Span.part(self.columns, width, across), wide):
            assert isinstance(columns, int)
            for tile in k.loop(rows.start // _TILE_ROWS, whole):
                for start, part in k.strips(Span.whole(columns), narrow):
                    self._tile(tile * _TILE_ROWS, _TILE_ROWS, first + start, typical(part))
            for row in k.loop(whole * _TILE_ROWS, rows.stop):
                self._tile(row, 1, first, columns)

    def _tile(self, top: Size, height: int, left: Size, width: int) -> None:
        k, lanes = self.k, self.k.machine.lanes
        rows = [unflatten(top + n, self.rows) for n in range(height)]
        starts = range(0, width, lanes)
        sums = [[k.variable(k.immediate(0, FLOAT32), vector=True) for _ in starts] for _ in rows]
        for group in k.loop(0, self.groups):
            for start in range(0, width, PANEL):
                self._prefetch(left + start, group)
            columns = [left + start + k.lane() for start in starts]
            dots = self._dots(rows, columns, group)
            for number, column in enumerate(columns):
                place = column // PANEL, group, column % PANEL
                step = maths.term(k, self.fused.read_as(FLOAT32, self.scales, place))
                for row, own, totals in zip(rows, dots, sums, strict=True):
                    scale = step * reinterpret(k, self._activation(row, group, SCALE), FLOAT32)
                    total = own[number].to(FLOAT32).call("fma", scale, scale.like(totals[number]))
                    k.assign(totals[number], total.value)
        for row, totals in zip(rows, sums, strict=True):
            for start, result in zip(starts, totals, strict=True):
                column = left + start + k.lane(min(lanes, width - start))
                factor = self.fused.read(self.factors, (column,))
                self.fused.finish((*row, column), k.apply("multiply", result, factor))

    def _dots(
        self, rows: Sequence[Index], columns: Sequence[Size], group: Size
    ) -> list[list[Term]]:
        """One group's sums, by row and by vector of columns."""
        k = self.k
        zero = maths.term(k, k.immediate(0, INT32))
        dots = [
            [zero if self.is_signed else self._activation(row, group, CORRECTION)] * len(columns)
            for row in rows
        ]
        for word in range(WORDS):
            codes = [self._codes(column, group, word) for column in columns]
            for row, own in zip(rows, dots, strict=True):
                x = self._activation(row, group, word)
                own[:] = (y.call(self.dot, x, total) for y, total in zip(codes, own, strict=True))
        return dots

    def _activation(self, row: Index, group: Size, word: int) -> Term:
        return maths.term(self.k, self.fused.read(self.x, (*row, group, word)))

    def _codes(self, column: Size, group: Size, word: int) -> Term:
        planes = []
        for x in fields(self.bits, word):
            place = column // PANEL, group, x.word, column % PANEL
            packed, shift = (
                maths.term(self.k, self.fused.read(self.codes, place)),
                x.shift - x.place,
            )
            moved = packed >> shift if shift > 0 else packed << -shift
            planes.append(moved & each_byte(x.width) << x.place if x.width < 8 else moved)
        codes = functools.reduce(operator.or_, planes)
        return codes ^ _SIGNS if self.is_signed else codes

    def _prefetch(self, column: Size, group: Size) -> None:
        """The weights of the next panel follow those of this one."""
        for word in range(self.bits):
            if place := self.fused.address(self.codes, (column // PANEL, group, word, 0)):
                self.k.prefetch(place[0], place[1] + _LOOK_AHEAD // 4, near=True)
        if place := self.fused.address(self.scales, (column // PANEL, group, 0)):
            self.k.prefetch(place[0], place[1] + _LOOK_AHEAD // (4 * self.bits), near=True)
