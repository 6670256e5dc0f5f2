"""Attention that reads a KV cache where it lies.

A task is one token, one page and one head of keys, with all the query heads that share it. The
causal mask and the sliding window are its loops' bounds. Its sums run in the order of the page, so
a token's result does not depend on the other tokens of the call.
"""

import math

from tensmith.core.dtypes import FLOAT32
from tensmith.core.symbolic import Size, ceil_divide, maximum, minimum, typical
from tensmith.core.terms import Term
from tensmith.graph import ops
from tensmith.graph.ops.decoding import LOWEST, PAGE
from tensmith.kernel.builder import KernelBuilder, Span
from tensmith.kernel.ir import Register
from tensmith.library import gemm, maths
from tensmith.library.fused_stage import FusedStage
from tensmith.library.tiles import Tile

_MOST_ROWS, _MOST_COLUMNS = 4, 64  # of a register tile


def emit_paged_attention(fused: FusedStage) -> None:
    _Task(fused).emit()


def _choose_tile(k: KernelBuilder, heads: int) -> Tile:
    """Its width is a power of two, and so divides a page."""
    rows = math.ceil(heads / math.ceil(heads / _MOST_ROWS))
    vectors = 1 << ((k.machine.registers - 1) // (rows + 1)).bit_length() - 1
    return Tile(rows, min(vectors * k.machine.lanes, _MOST_COLUMNS), streams=False)


class _Task:
    def __init__(self, fused: FusedStage) -> None:
        k, root = fused.k, fused.stage.root
        assert isinstance(root.op, ops.PagedAttention)
        self.fused, self.k, self.op, self.layout = fused, k, root.op.attention, root.op.layout
        self.queries, self.cache, first, positions, pages = root.operands
        tokens, heads, count, _ = root.shape
        self.sharers = typical(heads) // self.layout.heads
        self.head, self.number, self.token = k.tasks(self.layout.heads, count, tokens)
        self.scores, self.tile = (
            k.scratch(FLOAT32, self.sharers * PAGE),
            _choose_tile(k, self.sharers),
        )

        def clamped(x: Term, most: Size) -> Size:
            return k.to_index(
                x.call("at_most", x.like(k.from_index(most))).call("at_least", 0).value,
                most + 1,
                None,
            )

        page = maths.term(k, fused.read(pages, (self.token, self.number)))
        self.first = clamped(
            maths.term(k, fused.read(first, (0,))), self.cache.shape[1] - self.layout.size
        )
        position = maths.term(k, fused.read(positions, (self.token,)))
        stop = position + position.like(k.from_index(1 - self.number * PAGE))
        self.page, self.stop = clamped(page, self.cache.shape[0] - 1), clamped(stop, PAGE)
        self.start = clamped(stop - self.op.window, PAGE) if self.op.window else 0

    def emit(self) -> None:
        self._score()
        for row in self.k.loop(0, self.sharers):
            self._softmax(row)
        self._weigh_values()

    def _write(self, row: Size, column: Size, value: Register) -> None:
        self.fused.write((self.token, self.head * self.sharers + row, self.number, column), value)

    def _cached(self, place: Size) -> Register:
        return self.fused.read_as(FLOAT32, self.cache, (self.page, self.first + place))

    def _covering(self, width: int) -> Span:
        """The whole strips that hold the visible keys."""
        return Span(self.start // width * width, ceil_divide(self.stop, width) * width, PAGE)

    def _score(self) -> None:
        k, layout, cap = self.k, self.layout, self.op.softcap

        def query(row: Size, column: Size) -> Register:
            index = self.token, self.head * self.sharers + row, column
            return self.fused.read(self.queries, index)

        def keep(row: Size, key: Size, product: Register) -> None:
            score = maths.term(k, product) * self.op.scale
            score = (score * (1 / cap)).call("tanh") * cap if cap else score
            k.store(self.scores, row * PAGE + key, score.value)

        p = gemm.Gemm(
            rows=self.sharers,
            columns=PAGE,
            depth=(layout.key_width,),
            left=lambda row, step, _: query(row, step[0]),
            right=lambda step, key: self._cached(layout.key(self.head, key, step[0])),
            finish=keep,
            finish_cost=20 if cap else 1,
        )
        keys = self._covering(self.tile.columns)
        for first, width in k.strips(keys, self.tile.columns):
            self._prefetch(first, width)
            span = Span(first, first + width, PAGE)
            gemm.multiply_block(k, p, self.tile, Span.whole(self.sharers), span)

    def _prefetch(self, first: Size, count: Size) -> None:
        """The values of these tokens, and the keys of the next ones."""
        k, layout, line = self.k, self.layout, 64 // self.cache.dtype.itemsize
        for start, width in (
            (layout.value(self.head, first, 0), layout.value_pitch),
            (layout.key(self.head, first + 2 * count, 0), layout.key_width),
        ):
            if place := self.fused.address(self.cache, (self.page, self.first + start)):
                for number in k.loop(0, ceil_divide(count * width, line)):
                    k.prefetch(place[0], place[1] + number * line, near=False)

    def _softmax(self, row: Size) -> None:
        k, keys, first = self.k, self._covering(self.k.machine.lanes), row * PAGE
        for hidden in ((keys.start, self.start), (self.stop, minimum(keys.stop, PAGE))):
            for key in k.loop(*hidden):
                k.store(self.scores, first + key, k.immediate(-math.inf, FLOAT32))
        peak, total = (k.variable(k.immediate(x, FLOAT32), vector=True) for x in (LOWEST, 0))
        for key in k.vectors(keys):
            k.assign(peak, k.apply("at_least", k.load(self.scores, first + key), peak))
        highest = maths.across(k, "at_least", peak)
        for key in k.vectors(keys):
            below = k.apply("subtract", k.load(self.scores, first + key), highest)
            weight = maths.exp_of_nonpositive(k, below)
            k.store(self.scores, first + key, weight)
            k.assign(total, k.apply("add", total, weight))
        self._write(row, self.layout.value_width, maths.across(k, "add", total))
        self._write(row, self.layout.value_width + 1, highest)

    def _weigh_values(self) -> None:
        k, layout, start = self.k, self.layout, self.start
        p = gemm.Gemm(
            rows=self.sharers,
            columns=layout.value_width,
            depth=(maximum(self.stop - start, 0),),
            left=lambda row, step, _: k.load(self.scores, row * PAGE + start + step[0]),
            right=lambda step, column: self._cached(
                layout.value(self.head, start + step[0], column)
            ),
            finish=self._write,
        )
        gemm.multiply_block(k, p, self.tile, Span.whole(p.rows), Span.whole(p.columns))
