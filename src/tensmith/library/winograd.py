"""A 3x3 convolution by Winograd's F(2x2, 3x3).

A tile is 2x2 pixels of the result, and sees 4x4 of the input. Sums and differences of those 16 go
into 16 GEMMs over the channels, and sums and differences of their results are the pixels.
A task takes a block of tiles through all three steps, in its scratch.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from tensmith.core.dtypes import FLOAT32
from tensmith.core.shapes import Index, unflatten
from tensmith.core.symbolic import Size, ceil_divide, minimum, product, round_up, typical
from tensmith.core.terms import Term
from tensmith.graph.ops import PANEL, WinogradConv
from tensmith.kernel import ir
from tensmith.kernel.builder import Span
from tensmith.library import gemm, maths
from tensmith.library.fused_stage import FusedStage
from tensmith.library.winograd_blocks import BlockCosts, choose_block

_MAX_COLUMNS = 128  # of a task
_COSTS = BlockCosts(tile=10, column=4)  # the input transform, and the fetching of weights
# For each of the four outputs along an axis: two of the inputs, and whether they are added.
_INPUT_TRANSFORM = ((0, 2, False), (1, 2, True), (2, 1, False), (1, 3, False))


def _input_transform(read: Callable[[int], Term], number: int) -> Term:
    first, second, adds = _INPUT_TRANSFORM[number]
    return read(first) + read(second) if adds else read(first) - read(second)


def _output_transform(products: Sequence[Term]) -> tuple[Term, Term]:
    return products[0] + products[1] + products[2], products[1] - products[2] - products[3]


def _taps(spread: Sequence[Term]) -> tuple[Term, Term, Term]:
    return spread[0], spread[1] - spread[2], spread[3]


def emit_winograd(fused: FusedStage) -> None:
    _Winograd(fused).emit()


class _Winograd:
    def __init__(self, fused: FusedStage) -> None:
        node, k = fused.stage.anchor, fused.k
        assert node is not None and isinstance(node.op, WinogradConv)
        self.fused, self.k, self.shape, (self.x, self.weights) = fused, k, node.shape, node.operands
        images, columns, height, width = node.shape
        self.grid = images, ceil_divide(height, 2), ceil_divide(width, 2)
        self.channels, tiles = self.weights.shape[3], max(1, typical(product(self.grid)))
        widths = [*range(_MAX_COLUMNS, 0, -2 * PANEL), *[PANEL] * (k.machine.lanes < PANEL)]
        self.group_width = node.op.columns if node.op.groups > 1 else None
        widths = [n for n in widths if (self.group_width or n) % n == 0]
        self.rows, self.width = choose_block(k.machine, tiles, typical(columns), widths, _COSTS)
        # A gap keeps the rows, and the planes, out of each other's sets of the cache.
        self.pitch = round_up(self.channels, 2 * PANEL) + PANEL
        self.transformed = k.scratch(FLOAT32, 4 * self.rows * self.pitch)
        self.plane = self.rows * self.width + PANEL
        self.products = k.scratch(FLOAT32, 16 * self.plane)

    def emit(self) -> None:
        k, count, columns = self.k, product(self.grid), self.shape[1]
        group, block = k.tasks(ceil_divide(columns, self.width), ceil_divide(count, self.rows))
        first, span = block * self.rows, Span.part(columns, self.width, group)
        self.first_channel = (
            span.start // self.group_width * self.channels if self.group_width else 0
        )
        for across in k.loop(0, 4):
            for number in range(4):
                for _ in k.when(minimum(across - number, number - across) + 1):
                    for row in k.loop(0, self.rows):  # Rows that overhang repeat the last tile.
                        self._transform_input(
                            unflatten(minimum(first + row, count - 1), self.grid), row, number
                        )
            for along in k.loop(0, 4):
                self._multiply(across, along, span)
        for row in k.loop(0, minimum(self.rows, count - first)):
            self._transform_output(unflatten(first + row, self.grid), row, span)

    def _transform_input(self, tile: Index, row: Size, number: int) -> None:
        """One row of the 4x4 input transform. What lies past an odd edge reaches no pixel."""
        k, (image, *corner), (height, width) = self.k, tile, self.x.shape[2:]
        for channel in k.vectors(Span.whole(self.channels)):

            def pixel(y: int, x: int, channel: Size = channel) -> Term:
                place = (
                    minimum(2 * corner[0] + y, height - 1),
                    minimum(2 * corner[1] + x, width - 1),
                )
                return maths.term(
                    k, self.fused.read(self.x, (image, self.first_channel + channel, *place))
                )

            line = [_input_transform(partial(pixel, x=x), number) for x in range(4)]
            for along in range(4):
                cell = (along * self.rows + row) * self.pitch + channel
                k.store(self.transformed, cell, _input_transform(line.__getitem__, along).value)

    def _multiply(self, across: Size, along: Size, span: Span) -> None:
        k, fused, number = self.k, self.fused, 4 * across + along

        def weight(step: Size, column: Size) -> Index:
            return across, along, column // PANEL, step, column % PANEL

        def following(column: Size) -> tuple[ir.Buffer, Size] | None:
            start = fused.address(self.weights, weight(0, column))
            return start and (start[0], start[1] + product(self.weights.shape[2:]))

        p = gemm.Gemm(
            rows=self.rows,
            columns=self.shape[1],
            depth=(self.channels,),
            left=lambda row, step, _: k.load(
                self.transformed, (along * self.rows + row) * self.pitch + step[0]
            ),
            right=lambda step, column: fused.read(self.weights, weight(step[0], column)),
            finish=lambda row, column, total: k.store(
                self.products, self._cell(number, row, column - span.start), total
            ),
            panel=lambda column: fused.address(self.weights, weight(0, column)),
        )
        shapes = replace(p, columns=minimum(self.width, p.columns))
        tile = shapes.tile(
            k.machine, divides=self.width if self.width < typical(p.columns) else None
        )
        ahead = gemm.NextPanel(following, ceil_divide(self.rows, tile.rows))
        gemm.multiply_block(k, p, tile, Span.whole(self.rows), span, ahead)

    def _cell(self, number: Size, row: Size, column: Size) -> Size:
        return number * self.plane + row * self.width + column

    def _transform_output(self, tile: Index, row: Size, span: Span) -> None:
        k, zero = self.k, self.k.immediate(0, FLOAT32)
        nan_check = k.variable(zero, vector=True)  # NaN once a pixel is not finite
        for column in k.vectors(span):
            cells = (self._cell(n, row, column - span.start) for n in range(16))
            products = [maths.term(k, k.load(self.products, cell)) for cell in cells]
            lines = zip(*(_output_transform(products[4 * n :]) for n in range(4)), strict=True)
            for x, line in enumerate(lines):
                for y, value in enumerate(_output_transform(line)):
                    k.assign(nan_check, k.apply("fma", value.value, zero, nan_check))
                    for index in self._pixel(tile, column, y, x):
                        self.fused.finish(index, value.value)
        total = maths.term(k, maths.across(k, "add", nan_check))
        for _ in k.provided(total.differs(total).value):
            for corner in k.nest((2, 2)):
                for column in k.vectors(span):
                    for index in self._pixel(tile, column, *corner):
                        self.fused.finish(index, self._direct(index))

    def _pixel(self, tile: Index, column: Size, y: Size, x: Size) -> Iterator[Index]:
        """Yields a pixel's index, unless it lies past an odd edge."""
        place = 2 * tile[1] + y, 2 * tile[2] + x
        for _ in self.k.when(minimum(self.shape[2] - place[0], self.shape[3] - place[1])):
            yield (tile[0], column, *place)

    def _direct(self, index: Index) -> ir.Register:
        """Direct convolution over the nine taps, as the transform turns an infinity into NaN."""
        k, read, (image, column, y, x) = self.k, self.fused.read, index
        total = k.variable(k.immediate(0, FLOAT32), vector=True)
        for channel in k.loop(0, self.channels):
            place = column // PANEL, channel, column % PANEL
            spread = [
                [maths.term(k, read(self.weights, (i, j, *place))) for j in range(4)]
                for i in range(4)
            ]
            for j, line in enumerate(zip(*map(_taps, spread), strict=True)):
                for i, tap in enumerate(_taps(line)):
                    pixel = read(self.x, (image, self.first_channel + channel, y + i, x + j))
                    k.assign(total, k.apply("fma", pixel, tap.value, total))
        return total
