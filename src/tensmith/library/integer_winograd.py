"""A 3x3 convolution of bytes by Winograd's F(4x4, 3x3), which in integers is exact.

A tile is 4x4 pixels of the result, and sees 6x6 of the input. It takes 36 products for each pair of
channels, not 144. The transformed factors have 16 bits, and a CPU with no dot product of bytes
multiplies those as fast. The weights stay bytes in memory: a task transforms a panel when it needs
it, which costs less than fetching eight times as much.

The transforms work on two numbers in each int32, as `low + high * 2**16`.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from tensmith.core.dtypes import INT32
from tensmith.core.shapes import Index, unflatten
from tensmith.core.symbolic import Size, ceil_divide, minimum, product, typical
from tensmith.core.terms import Term
from tensmith.graph.ops import PANEL, PackedConv
from tensmith.kernel.builder import Span
from tensmith.kernel.ir import Buffer, Register
from tensmith.library import gemm, maths
from tensmith.library.arithmetic import HALVES
from tensmith.library.fused_stage import FusedStage
from tensmith.library.winograd_blocks import BlockCosts, choose_block

_SIDE, _REACH = 4, 6
_MAX_WORDS = 32  # of a panel's channels, that are transformed at a time
_EVEN_BYTES, _BYTE_SIGNS, _LOW_SIGN = 0x00FF00FF, 0x00800080, 0x8000
_NINTH = pow(9, -1, 1 << 32)
_COSTS = BlockCosts(tile=6, column=3)  # their transforms, which each task makes for itself


def _input_transform(d: Sequence[Term]) -> list[Term]:
    a, b, c, e = d[4] - (d[2] << 2), d[3] - (d[1] << 2), d[4] - d[2], d[3] - d[1]
    first, last = (d[0] - d[2] << 2) + c, d[5] - d[3] - (e << 2)
    return [first, a + b, a - b, c + (e << 1), c - (e << 1), last]


def _weight_transform(g: Sequence[Term]) -> list[Term]:
    """The taps as a polynomial at 0, 1, -1, 2, -2 and infinity."""
    near, far = g[0] + g[2], g[0] + (g[2] << 2)
    return [g[0], near + g[1], near - g[1], far + (g[1] << 1), far - (g[1] << 1), g[2]]


def _output_transform(m: Sequence[Term]) -> list[Term]:
    """24 times the results, as the usual fractions of the weights' transform are left to it."""
    a, b, c, e = m[1] + m[2] << 2, m[1] - m[2] << 2, m[3] + m[4], m[3] - m[4]
    return [m[0] * 6 - a + c, (e << 1) - b, (c << 2) - a, (m[5] * 3 + e << 3) - b]


def _as_halves(x: Term) -> Term:
    """Two int16s. A negative low number has borrowed from the high one, which gets that back."""
    return x + _LOW_SIGN ^ _LOW_SIGN


def _with_gap(size: Size) -> Size:
    """An odd number of cache lines, so that the 36 planes lie in different sets."""
    return ceil_divide(size, 2 * PANEL) * 2 * PANEL + PANEL


def emit_integer_winograd(fused: FusedStage) -> None:
    _IntegerWinograd(fused).emit()


class _IntegerWinograd:
    def __init__(self, fused: FusedStage) -> None:
        node, k = fused.stage.anchor, fused.k
        assert node is not None and isinstance(node.op, PackedConv)
        self.groups, self.columns = node.op.groups, node.op.columns
        self.fused, self.k, self.shape, (self.x, self.weights) = fused, k, node.shape, node.operands
        images, _, height, width = node.shape
        self.grid = images, ceil_divide(height, _SIDE), ceil_divide(width, _SIDE)
        self.words, self.panels = typical(self.weights.shape[-2]), typical(self.weights.shape[1])
        tiles, columns = max(1, typical(product(self.grid))), self.panels * PANEL
        widths = range(PANEL, columns + 1, PANEL)
        threads = k.machine.threads // math.gcd(k.machine.threads, self.groups)  # for each group
        machine = replace(k.machine, threads=threads)
        self.rows, self.width = choose_block(machine, tiles, columns, widths, _COSTS)
        self.depth = max(n for n in range(1, _MAX_WORDS + 1) if self.words % n == 0)
        self.pitch = 2 * self.words + PANEL * (self.words % 64 == 0)
        sizes = self.rows * self.pitch, 2 * self.depth * PANEL, self.rows * PANEL
        self.inputs, self.factors, self.products = (
            k.scratch(INT32, 36 * _with_gap(n)) for n in sizes
        )
        self.halfway = k.scratch(INT32, 72 * k.machine.lanes)  # transformed along one axis

    def emit(self) -> None:
        k, count, parts = self.k, product(self.grid), self.words // self.depth
        size = self.width // PANEL
        self.group, block, share = k.tasks(
            self.groups, ceil_divide(count, self.rows), ceil_divide(self.panels, size)
        )
        first, panels = block * self.rows, Span.part(self.panels, size, share)
        for row in k.loop(0, self.rows):  # Rows that overhang repeat the last tile.
            self._transform_input(unflatten(minimum(first + row, count - 1), self.grid), row)
        for panel in k.loop(panels.start, panels.stop):
            self._multiply(panel, 0, adds=False)
            for part in k.loop(1, parts):
                self._multiply(panel, part, adds=True)
            for row in k.loop(0, minimum(self.rows, count - first)):
                self._transform_output(unflatten(first + row, self.grid), row, panel)

    def _load(self, buffer: Buffer, plane: Size, offset: Size) -> Term:
        return maths.term(self.k, self.k.load(buffer, plane * (buffer.size // 36) + offset))

    def _store(self, buffer: Buffer, plane: Size, offset: Size, x: Term) -> None:
        self.k.store(buffer, plane * (buffer.size // 36) + offset, x.value)

    def _transform_input(self, tile: Index, row: Size) -> None:
        """What lies past an edge reaches no pixel."""
        k, (image, *corner), (height, width) = self.k, tile, self.x.shape[2:]
        lanes = k.machine.lanes

        def pixel(y: int, x: Size, word: Size) -> Term:
            place = (
                minimum(_SIDE * corner[0] + y, height - 1),
                minimum(_SIDE * corner[1] + x, width - 1),
            )
            return maths.term(
                k,
                self.fused.read_left(self.x, (image, self.group * self.words + word, *place), 1, 0),
            )

        for start, count in k.strips(Span.whole(self.words), lanes):
            lane = k.lane(count)
            for x in k.loop(0, _REACH):
                column = [pixel(y, x, start + lane) for y in range(_REACH)]
                for odd, words in enumerate((column, [word >> 8 for word in column])):
                    for n, value in enumerate(_input_transform([w & _EVEN_BYTES for w in words])):
                        self._store(self.halfway, _REACH * n + x, odd * lanes + k.lane(), value)
            for y, parity in k.nest((_REACH, 2)):
                cell = parity * lanes + k.lane()
                line = [self._load(self.halfway, _REACH * y + x, cell) for x in range(_REACH)]
                cell = row * self.pitch + parity * self.words + start + lane
                for n, value in enumerate(_input_transform(line)):
                    self._store(self.inputs, _REACH * y + n, cell, _as_halves(value))

    def _transform_weights(self, panel: Size, part: Size) -> None:
        k = self.k

        def tap(y: int, x: int, word: Size, odd: Size, column: Size) -> Term:
            index = self.group, panel, y, x, part * self.depth + word, column
            shifted = maths.term(k, self.fused.read(self.weights, index)) >> self._number(8 * odd)
            return (shifted & _EVEN_BYTES ^ _BYTE_SIGNS) - _BYTE_SIGNS

        for word, odd in k.nest((self.depth, 2)):
            for column in k.vectors(Span.whole(PANEL)):
                taps = [[tap(y, x, word, odd, column) for y in range(3)] for x in range(3)]
                for y, line in enumerate(zip(*map(_weight_transform, taps), strict=True)):
                    for x, value in enumerate(_weight_transform(line)):
                        cell = (2 * word + odd) * PANEL + column
                        self._store(self.factors, _REACH * y + x, cell, _as_halves(value))

    def _number(self, size: Size) -> Term:
        return maths.term(self.k, self.k.from_index(size)).to(INT32)

    def _multiply(self, panel: Size, part: Size, adds: bool) -> None:
        self._transform_weights(panel, part)
        for plane in self.k.loop(0, 36):
            gemm.multiply(self.k, self._gemm(plane, part, adds))

    def _gemm(self, plane: Size, part: Size, adds: bool) -> gemm.Gemm:
        def left(row: Size, step: Index, _: int) -> Register:
            cell = row * self.pitch + step[1] * self.words + part * self.depth + step[0]
            result: Register = self._load(self.inputs, plane, cell).value
            return result

        def right(step: Index, column: Size) -> Register:
            cell = (2 * step[0] + step[1]) * PANEL + column
            result: Register = self._load(self.factors, plane, cell).value
            return result

        def finish(row: Size, column: Size, sums: Register) -> None:
            total, cell = maths.term(self.k, sums), row * PANEL + column
            total = total + self._load(self.products, plane, cell) if adds else total
            self._store(self.products, plane, cell, total)

        return gemm.Gemm(self.rows, PANEL, (self.depth, 2), left, right, finish, arithmetic=HALVES)

    def _transform_output(self, tile: Index, row: Size, panel: Size) -> None:
        k, (image, *corner) = self.k, tile
        top, left = (_SIDE * n for n in corner)
        for column in k.vectors(Span.part(self.columns, PANEL, panel)):
            cell, channel = row * PANEL + column - panel * PANEL, self.group * self.columns + column
            for x in k.loop(0, _REACH):
                line = [self._load(self.products, _REACH * n + x, cell) for n in range(_REACH)]
                for n, value in enumerate(_output_transform(line)):
                    self._store(self.products, _REACH * n + x, cell, value)
            bias = maths.term(k, self.fused.start((image, channel, 0, 0)))
            for y in k.loop(0, minimum(_SIDE, self.shape[2] - top)):
                line = [self._load(self.products, _REACH * y + n, cell) for n in range(_REACH)]
                for n, value in enumerate(_output_transform(line)):
                    # The sums may have wrapped around. Of 24 * 24, the odd factor has an inverse.
                    total = (value * _NINTH >> 6) + bias
                    for _ in k.when(self.shape[3] - left - n):
                        self.fused.finish((image, channel, top + y, left + n), total.value)
