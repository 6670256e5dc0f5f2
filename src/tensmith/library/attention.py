"""Attention, with the scores of only a few queries in existence at a time.

A thread packs one head's keys and values into its scratch, and keeps them while its tasks stay on
that head. A task is one tile of queries: scores, softmax, and the weighted sum of values.
"""

import math
from dataclasses import dataclass

import numpy as np

from tensmith.core.dtypes import FLOAT32
from tensmith.core.shapes import Index, broadcast_index
from tensmith.core.symbolic import Size, ceil_divide, minimum, round_up
from tensmith.graph import ops
from tensmith.graph.ir import Node
from tensmith.kernel.builder import Span
from tensmith.kernel.ir import Buffer, Register, lane_of
from tensmith.library import gemm, maths
from tensmith.library.site import Site
from tensmith.library.tiles import choose_tile


@dataclass(frozen=True)
class _Panels:
    """A matrix in scratch, in the format of packed weights."""

    buffer: Buffer
    depth: Size

    def offset(self, step: Size, column: Size) -> Size:
        return (column // ops.PANEL * self.depth + step) * ops.PANEL + column % ops.PANEL


def emit_attention(site: Site) -> None:
    k, node = site.k, site.stage.anchor
    assert node is not None and isinstance(node.op, ops.Attention)
    scale = node.op.scale
    queries, keys, values, *bias = node.operands
    *heads, query_count, width = queries.shape
    key_count, value_width = values.shape[-2:]
    line = None if isinstance(query_count, int) else query_count  # Every tile may overhang then.
    tile = choose_tile(k.machine, query_count, key_count, width, line)
    *head, part = k.tasks(*heads, ceil_divide(query_count, tile.rows))

    packed_keys = _Panels(k.scratch(FLOAT32, round_up(key_count, ops.PANEL) * width), width)
    packed_values = _Panels(
        k.scratch(FLOAT32, round_up(value_width, ops.PANEL) * key_count), key_count
    )
    for _ in k.when(1 - k.continues(part)):
        _pack(site, keys, tuple(head), packed_keys, transposed=True)
        _pack(site, values, tuple(head), packed_values, transposed=False)

    pitch = round_up(key_count, k.machine.lanes)
    scores = k.scratch(FLOAT32, tile.rows * pitch)
    shares = k.scratch(FLOAT32, tile.rows)  # what each row of weights still has to be scaled by

    def attend(first: Size, height: int) -> None:
        def query(row: Size) -> Index:
            number = first + row  # rows that overhang a dynamic length repeat the last one
            return (
                *head,
                number if isinstance(query_count, int) else minimum(number, query_count - 1),
            )

        def keep_score(row: Size, key: Size, score: Register) -> None:
            offsets = [site.read(x, broadcast_index((*query(row), key), x.shape)) for x in bias]
            scaled = k.apply("fma" if bias else "multiply", score, scale, *offsets)
            k.store(scores, row * pitch + key, scaled)

        def finish(row: Size, column: Size, total: Register) -> None:
            site.finish((*query(row), column), k.apply("multiply", total, k.load(shares, row)))

        gemm.multiply(
            k,
            gemm.Product(
                rows=height,
                columns=key_count,
                depth=(width,),
                left=lambda row, step, _: site.read(queries, (*query(row), *step)),
                right=lambda step, key: k.load(
                    packed_keys.buffer, packed_keys.offset(step[0], key)
                ),
                finish=keep_score,
            ),
        )
        _softmax(site, scores, shares, height, key_count, pitch)
        gemm.multiply(
            k,
            gemm.Product(
                rows=height,
                columns=value_width,
                depth=(key_count,),
                left=lambda row, step, _: k.load(scores, row * pitch + step[0]),
                right=lambda step, c: k.load(
                    packed_values.buffer, packed_values.offset(step[0], c)
                ),
                finish=finish,
                finish_cost=site.cost,
            ),
        )

    for first, height, _ in gemm.row_tiles(k, Span.part(query_count, tile.rows, part), tile.rows):
        attend(first, height)


def _pack(site: Site, matrix: Node, head: Index, panels: _Panels, transposed: bool) -> None:
    """Lanes past the last column become zero, so that no stale number can slow a product down."""
    k = site.k
    for start, count in k.strips(
        Span.whole(matrix.shape[-2 if transposed else -1]), k.machine.lanes
    ):
        for step in k.loop(0, panels.depth):
            column = start + k.lane(count)
            value = site.read(
                matrix, (*head, column, step) if transposed else (*head, step, column)
            )
            k.store(panels.buffer, panels.offset(step, start + k.lane()), value)


def _softmax(
    site: Site, scores: Buffer, shares: Buffer, rows: int, length: Size, pitch: Size
) -> None:
    """Turns scores into weights in place, all but the division. The rows' latencies overlap."""
    k = site.k
    # A finite start makes a row of minus infinity into zeros, not NaN. A NaN survives the exp.
    lowest = float(np.finfo(FLOAT32).min)
    peaks = [k.variable(k.immediate(lowest, FLOAT32), vector=True) for _ in range(rows)]
    for key in k.vectors(Span.whole(length)):
        for row, peak in enumerate(peaks):
            score = k.in_use(lane_of(key), k.load(scores, row * pitch + key), lowest)
            k.assign(peak, k.apply("at_least", score, peak))
    for row, peak in enumerate(peaks):
        k.store(shares, row, maths.across(k, "at_least", peak))
    for number in k.loop(0, rows):
        highest = k.load(shares, number)
        total = k.variable(k.immediate(0, FLOAT32), vector=True)
        for start, count in k.strips(Span.whole(length), k.machine.lanes):
            key = start + k.lane(count)
            score = k.in_use(lane_of(key), k.load(scores, number * pitch + key), -math.inf)
            weight = maths.exp_of_nonpositive(k, k.apply("subtract", score, highest))
            k.store(scores, number * pitch + start + k.lane(), weight)
            k.assign(total, k.apply("add", total, weight))
        # The highest score alone gives 1, so only a row with nothing to attend to is raised.
        divisor = k.apply("at_least", maths.across(k, "add", total), 0.5)
        k.store(shares, number, k.apply("divide", 1.0, divisor))
