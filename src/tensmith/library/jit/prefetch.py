"""Finds the rows that a program can prefetch while a sweep only computes.

A kernel such as softmax loads a row, computes, and stores a row. By itself, a core would wait for
memory twice, and leave memory idle in between.
"""

from collections.abc import Iterator
from contextlib import suppress

from tensmith.core.symbolic import Symbol, stride
from tensmith.graph import ops
from tensmith.graph.ir import Node
from tensmith.graph.ops import tiles
from tensmith.library.jit.addresses import AffineAnalysis, NotAffine
from tensmith.library.jit.sweeps import RowPrefetch, Sweeper


def plan_prefetches(sweeper: Sweeper) -> Iterator[RowPrefetch]:
    """The rows that this program will store, and that the next one will load."""
    k, program = sweeper.k, sweeper.program
    first, nodes = program.place[0], [x for x in program.body if isinstance(x, Node)]
    known, moving = {*program.numbers, *program.grid, *program.place}, {first}
    for node in nodes:
        is_plain = isinstance(node.op, ops.Source | ops.View | ops.Cast | ops.Elementwise)
        if is_plain and known.issuperset(node.operands):
            known.add(node)
        if not moving.isdisjoint(node.operands):
            moving.add(node)
    for node in nodes:
        if (
            isinstance(node.op, tiles.Access)
            and node.rank == 1
            and node.operands[0] in known & moving
        ):
            reader = Sweeper(k, program, sweeper.arrays)
            column = Symbol("column", 0, node.shape[0] - 1)
            step = int(isinstance(node.op, tiles.TileLoad))
            reader.held = sweeper.held | {first: k.apply("add", sweeper.held[first], step)}
            with suppress(NotAffine):
                offset = AffineAnalysis(k, column, reader.read, {}).value(
                    node.operands[0], (column.expr,)
                )
                if stride(offset, column) == 1:
                    yield RowPrefetch(sweeper.arrays[node.op.array], offset, column)
