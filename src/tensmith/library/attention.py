"""Fused attention, which keeps the scores of only one block of queries at a time.

A thread packs one head's keys and values into its scratch, and keeps them while its tasks stay on
that head. A task is a block of queries: scores, softmax, and the weighted sum of values. If it is
causal or has bounds, it skips the tiles of keys that none of them sees. A single query would not
repay the packing, and reads keys and values where they lie.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tensmith.core.dtypes import BFLOAT16, FLOAT32, INT32, INT64
from tensmith.core.shapes import Index, broadcast_index
from tensmith.core.symbolic import Size, ceil_divide, minimum, product, round_up, typical
from tensmith.graph import ops
from tensmith.graph.ir import Node
from tensmith.kernel.builder import Span
from tensmith.kernel.ir import Buffer, Register, lane_of
from tensmith.library import gemm, maths
from tensmith.library.arithmetic import Arithmetic
from tensmith.library.fused_stage import FusedStage
from tensmith.library.tiles import choose_tile

_MAX_QUERIES = 32  # in a block
_SCORES_SHARE = 1 / 8  # of the cache
_SCORES_SHARE_WHEN_STREAMING = 0.4  # Keys from further away should serve more queries.
_ROWS_AT_ONCE = 4  # of a softmax, so that their latencies overlap
_KEYS_AHEAD = 16  # by which a single query's are prefetched
_SAFE_SIZE = 1e15  # of queries and keys together, whose scores are then finite
_EAGER_BLOCK = 512  # keys. Eager reads whole blocks of values, so a hidden NaN in one shows.


@dataclass(frozen=True)
class _Panels:
    """A matrix in scratch, in the format of packed weights."""

    buffer: Buffer
    depth: Size
    columns: Size

    def offset(self, step: Size, column: Size) -> Size:
        return (column // ops.PANEL * self.depth + step) * ops.PANEL + column % ops.PANEL


def emit_attention(fused: FusedStage) -> None:
    _Attention(fused).emit()


class _Attention:
    def __init__(self, fused: FusedStage) -> None:
        k, node = fused.k, fused.stage.anchor
        assert node is not None and isinstance(node.op, ops.Attention)
        self.fused, self.k, self.op = fused, k, node.op
        self.queries, self.keys, self.values, *self.bias = node.operands[:4]
        self.bounds = node.operands[4:]
        *self.heads, self.query_count, self.width = self.queries.shape
        self.key_count, self.value_width = self.values.shape[-2:]
        # The factors of both GEMMs are floats, or pairs of rounded ones.
        self.dtype, self.steps = (BFLOAT16, 2) if node.op.rounds else (FLOAT32, 1)
        self.arithmetic = Arithmetic(
            narrow=ops.Narrow(BFLOAT16, BFLOAT16) if node.op.rounds else None
        )
        self.height = self._choose_height()
        self.pitch = round_up(self.key_count, k.machine.lanes)
        self.scores = k.scratch(FLOAT32, self.height * self.pitch)
        self.weights = k.scratch(BFLOAT16, self.scores.size) if node.op.rounds else self.scores
        self.reciprocals = k.scratch(FLOAT32, self.height)  # by which a row is yet to be scaled

    def _choose_height(self) -> int:
        machine, count = self.k.machine, self.query_count
        line = None if isinstance(count, int) else count  # Every tile may overhang then.
        least = choose_tile(machine, count, self.key_count, self.width, line).rows
        if not isinstance(count, int) or machine.is_scalar:
            return least
        share = _SCORES_SHARE if self._fits_cache() else _SCORES_SHARE_WHEN_STREAMING
        fitting = share * machine.cache_bytes / (4 * max(1, typical(self.key_count)))
        shared = count * typical(product(self.heads)) / (2 * machine.threads)
        most = max(least, int(min(_MAX_QUERIES, fitting, shared)))
        return math.ceil(count / math.ceil(count / most))

    def _fits_cache(self) -> bool:
        """Whether a head's keys and values stay in the core's own cache."""
        size = typical(self.key_count * (self.width + self.value_width)) * self.dtype.itemsize
        return size <= self.k.machine.cache_bytes // 2

    def _panels(self, depth: Size, columns: Size) -> _Panels:
        depth, dtype = ceil_divide(depth, self.steps), INT32 if self.op.rounds else FLOAT32
        return _Panels(self.k.scratch(dtype, round_up(columns, ops.PANEL) * depth), depth, columns)

    def emit(self) -> None:
        k = self.k
        *head, part = k.tasks(*self.heads, ceil_divide(self.query_count, self.height))
        widths, lanes = (self.width, self.value_width), k.machine.lanes
        is_lone = self.query_count == 1 and not (self.op.rounds or self.op.is_causal)
        if is_lone and all(isinstance(n, int) and n % lanes == 0 for n in widths):
            self._attend_alone((*head, 0))
            return
        self.packed_keys = self._panels(self.width, self.key_count)
        self.packed_values = self._panels(self.key_count, self.value_width)
        self.head_size = k.scratch(FLOAT32, 1)
        for _ in k.when(1 - k.continues(part)):
            self._pack_keys(tuple(head))
            self._pack_values(tuple(head))
            if self.bounds:
                sizes = (
                    self._size(x, tuple(head), 0, self.key_count) for x in (self.keys, self.values)
                )
                k.store(self.head_size, 0, k.apply("add", *sizes))
        span = Span.part(self.query_count, self.height, part)
        for first, height, overhangs in gemm.row_tiles(k, span, self.height):
            self._attend(tuple(head), first, height, overhangs)

    def _attend(self, head: Index, first: Size, height: int, overhangs: bool) -> None:
        k, fused = self.k, self.fused

        def query(row: Size) -> Index:  # Rows that overhang repeat the last one.
            return (*head, minimum(first + row, self.query_count - 1) if overhangs else first + row)

        def keep_score(row: Size, key: Size, score: Register) -> None:
            k.store(self.scores, row * self.pitch + key, self._scaled(score, query(row), key))

        def finish(row: Size, column: Size, total: Register) -> None:
            self._finish(query(row), row, column, total)

        # In a block of their own, the rows are close together whatever else lies between heads.
        block = k.scratch(self.dtype, height * self.width)
        for row in k.loop(0, height):
            for column in k.vectors(Span.whole(self.width)):
                value = fused.read(self.queries, (*query(row), column))
                k.store(block, row * self.width + column, self._factor(value))
        scoring = self._gemm(height, block, self.width, self.packed_keys, keep_score, 1)
        tile, keys, weighed = scoring.tile(k.machine), Span.whole(self.key_count), self.key_count
        if self.op.is_causal:
            strips = round_up(first + height, tile.columns)
            keys = Span(0, minimum(strips, self.key_count), self.key_count)
            weighed = minimum(round_up(first + height, _EAGER_BLOCK), self.key_count)
        elif self.bounds:
            keys = self._visible(height, query, tile.columns)
            weighed = keys.stop - keys.start
        self._multiply(scoring, keys)
        for row in k.loop(0, height) if self.op.is_causal else ():
            self._fill(self.scores, row, query(row)[-1] + 1, keys.stop, -math.inf)
            self._fill(self.weights, row, strips, round_up(weighed, self.steps), 0)
        for start, count in k.strips(Span.whole(height), _ROWS_AT_ONCE):
            rows = [start + row for row in range(typical(count))]
            for row in rows:
                self._prefetch_next(head, first + row)
            self._softmax(rows, keys)
        summing = self._gemm(
            height, self.weights, self.pitch, self.packed_values, finish, fused.cost, keys.start
        )
        summing = replace(summing, depth=(ceil_divide(weighed, self.steps),))
        self._multiply(summing, Span.whole(self.value_width))

    def _visible(self, height: int, query: Callable[[Size], Index], strip: int) -> Span:
        """The whole strips of keys that some query sees.

        In eager a hidden NaN shows, and so does a score that overflows. Then nothing is skipped.
        """
        k, count = self.k, self.key_count
        ends = [k.variable(k.from_index(n), vector=False) for n in (count, 0)]
        for row in k.loop(0, height):
            for end, bound, extreme in zip(ends, self.bounds, ("at_most", "at_least"), strict=True):
                own = self.fused.read_as(
                    INT64, bound, broadcast_index((*query(row), 0), bound.shape)
                )
                k.assign(end, k.apply(extreme, end, own))
        *head, first = query(0)
        size = self._size(self.queries, tuple(head), first, query(height - 1)[-1] + 1)
        is_clean = maths.term(k, k.apply("add", size, k.load(self.head_size, 0))) < _SAFE_SIZE
        stop = is_clean.pick(maths.term(k, ends[1]), maths.term(k, k.from_index(count)))
        start = is_clean.pick(maths.term(k, ends[0]).call("at_most", stop), 0)
        first, last = (k.to_index(x.value, count + 1, None) for x in (start, stop))
        return Span(first // strip * strip, minimum(round_up(last, strip), count), count)

    def _size(self, x: Node, head: Index, start: Size, stop: Size) -> Register:
        """The sum of the magnitudes in some rows."""
        k = self.k
        total = k.variable(k.immediate(0, FLOAT32), vector=True)
        for row in k.loop(start, stop):
            for column in k.vectors(Span.whole(x.shape[-1])):
                k.assign(
                    total,
                    k.apply("add", total, k.apply("abs", self._read(x, (*head, row, column)))),
                )
        return maths.across(k, "add", total)

    def _multiply(self, p: gemm.Gemm, columns: Span) -> None:
        if self._fits_cache():
            gemm.multiply_block(self.k, p, p.tile(self.k.machine), Span.whole(p.rows), columns)
        else:
            gemm.multiply_by_strips(self.k, p, columns)

    def _attend_alone(self, query: Index) -> None:
        k, head = self.k, query[:-1]
        starts = range(0, typical(self.width), k.machine.lanes)
        own = [self.fused.read(self.queries, (*query, start + k.lane())) for start in starts]
        for key in k.loop(0, self.key_count):
            terms = [self._read(self.keys, (*head, key, start + k.lane())) for start in starts]
            total = k.apply("multiply", own[0], terms[0])
            for a, b in zip(own[1:], terms[1:], strict=True):
                total = maths.multiply_add(k, a, b, total)
            k.store(self.scores, key, self._scaled(maths.across(k, "add", total), query, key))
            for x in (self.keys, self.values):
                self._prefetch_row(x, (*head, key + _KEYS_AHEAD * (x is self.keys)))
        self._softmax([0], Span.whole(self.key_count))
        summing = gemm.Gemm(
            rows=1,
            columns=self.value_width,
            depth=(self.key_count,),
            left=lambda row, step, _: k.load(self.scores, step[0]),
            right=lambda step, column: self._read(self.values, (*head, step[0], column)),
            finish=lambda row, column, total: self._finish(query, 0, column, total),
            finish_cost=self.fused.cost,
        )
        gemm.multiply(k, summing)

    def _read(self, x: Node, index: Index) -> Register:
        return self.fused.read_as(FLOAT32, x, index)

    def _scaled(self, score: Register, query: Index, key: Size) -> Register:
        k, index = self.k, (*query, key)
        bias = [self.fused.read(x, broadcast_index(index, x.shape)) for x in self.bias]
        scaled = k.apply("fma" if bias else "multiply", score, self.op.scale, *bias)
        for x in bias if self.op.masks else ():
            scaled = k.apply("select", k.apply("equal", x, -math.inf), x, scaled)
        return scaled

    def _finish(self, query: Index, row: Size, column: Size, total: Register) -> None:
        reciprocal = self.k.load(self.reciprocals, row)
        self.fused.finish((*query, column), self.k.apply("multiply", total, reciprocal))

    def _fill(self, table: Buffer, row: Size, start: Size, stop: Size, value: float) -> None:
        for key in self.k.loop(start, stop):
            self.k.store(table, row * self.pitch + key, self.k.immediate(value, table.dtype))

    def _gemm(
        self,
        rows: int,
        left: Buffer,
        pitch: Size,
        right: _Panels,
        finish: Callable[[Size, Size, Register], None],
        finish_cost: int,
        start: Size = 0,
    ) -> gemm.Gemm:
        k, skipped = self.k, start // self.steps
        return gemm.Gemm(
            rows=rows,
            columns=right.columns,
            depth=(right.depth,),
            left=lambda row, step, _: k.load(
                left, row * pitch + (skipped + step[0]) * self.steps, self.op.rounds
            ),
            right=lambda step, column: k.load(
                right.buffer, right.offset(skipped + step[0], column)
            ),
            finish=finish,
            finish_cost=finish_cost,
            arithmetic=self.arithmetic,
        )

    def _factor(self, value: Register) -> Register:
        return maths.apply(self.k, "to_bf16", value) if self.op.rounds else value

    def _step(self, values: Sequence[Register]) -> Register:
        """The operand of one GEMM step: a float, or a word of two bf16 values."""
        return maths.to_word(self.k, [*map(self._factor, values)]) if self.op.rounds else values[0]

    def _pack_keys(self, head: Index) -> None:
        """Packs the keys, transposing a square at a time. Lanes past the last key repeat it."""
        k, lanes, panels = self.k, self.k.machine.lanes, self.packed_keys
        for square in k.loop(0, ceil_divide(self.key_count, lanes)):
            keys = [minimum(square * lanes + n, self.key_count - 1) for n in range(lanes)]
            for start, count in k.strips(Span.whole(self.width), lanes):
                column = start + k.lane(count)
                rows = [self._read(self.keys, (*head, key, column)) for key in keys]
                columns = maths.transpose(k, rows)
                for number in range(0, count if isinstance(count, int) else lanes, self.steps):
                    for _ in k.when(count - number):
                        place = panels.offset(
                            (start + number) // self.steps, square * lanes + k.lane()
                        )
                        k.store(panels.buffer, place, self._step(columns[number:][: self.steps]))

    def _pack_values(self, head: Index) -> None:
        """Packs the values. Lanes past the last column are zeroed, as stale ones may be slow."""
        k, panels = self.k, self.packed_values
        for first, keys in k.strips(Span.whole(self.key_count), self.steps):
            for start, count in k.strips(Span.whole(self.value_width), k.machine.lanes):
                rows = [
                    self._read(self.values, (*head, first + number, start + k.lane(count)))
                    for number in range(keys if isinstance(keys, int) else 1)
                ]
                place = panels.offset(first // self.steps, start + k.lane())
                k.store(panels.buffer, place, self._step(rows))

    def _softmax(self, rows: Sequence[Size], keys: Span) -> None:
        """Turns scores into weights, and leaves the division by their sum to the epilogue."""
        k = self.k

        def score(row: Size, key: Size, otherwise: float) -> Register:
            return k.in_use(lane_of(key), k.load(self.scores, row * self.pitch + key), otherwise)

        # A finite start makes a row of minus infinity into zeros, not NaN. A NaN survives the exp.
        lowest = float(np.finfo(FLOAT32).min)
        peaks = [k.variable(k.immediate(lowest, FLOAT32), vector=True) for _ in rows]
        for key in k.vectors(keys):
            for row, peak in zip(rows, peaks, strict=True):
                k.assign(peak, k.apply("at_least", score(row, key, lowest), peak))
        highest = [maths.across(k, "at_least", peak) for peak in peaks]
        totals = [k.variable(k.immediate(0, FLOAT32), vector=True) for _ in rows]
        for start, count in k.strips(keys, k.machine.lanes):
            key = start + k.lane(count)
            for row, top, total in zip(rows, highest, totals, strict=True):
                below = k.apply("subtract", score(row, key, -math.inf), top)
                weight = maths.exp_of_nonpositive(k, below)
                k.store(self.weights, row * self.pitch + start + k.lane(), self._factor(weight))
                k.assign(total, k.apply("add", total, weight))
        for row, total in zip(rows, totals, strict=True):
            # The highest score alone gives 1, so only a row with nothing to attend to is raised.
            divisor = k.apply("at_least", maths.across(k, "add", total), 0.5)
            k.store(self.reciprocals, row, k.apply("divide", 1.0, divisor))

    def _prefetch_next(self, head: Index, row: Size) -> None:
        """Prefetches a row of the next head's operands, which another core may hold."""
        if not head or not isinstance(self.width, int):
            return
        for x in (self.queries, self.keys, self.values):
            self._prefetch_row(x, (*head[:-1], head[-1] + 1, row))

    def _prefetch_row(self, x: Node, row: Index) -> None:
        for column in range(0, typical(x.shape[-1]), 64 // x.dtype.itemsize):
            if place := self.fused.address(x, (*row, column)):
                self.k.prefetch(*place, near=False)
