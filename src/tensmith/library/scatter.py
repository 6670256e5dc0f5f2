"""Writes at positions that tensors give, into a copy that an earlier kernel has made.

The positions are visited in order, so of two writes to one place the later wins. Threads and lanes
share out the free axes, along which nothing can collide: those that are not indexed, and those
along which an index only counts.
"""

from collections.abc import Iterator, Sequence
from functools import partial

from tensmith.core.shapes import Index, broadcast_index
from tensmith.core.symbolic import Size, Symbol, product, symbols, typical
from tensmith.graph import ops
from tensmith.graph.ir import Node
from tensmith.library import maths
from tensmith.library.fused_stage import FusedStage, counted_position
from tensmith.library.loops import Run, merge_axes, should_vectorise, split_into_tasks, sweep

_VECTORS_IN_A_TASK = 16  # at least, as each task reads and checks all the indices


def emit_scatter(fused: FusedStage) -> None:
    k, root = fused.k, fused.stage.root
    assert isinstance(root.op, ops.Scatter)
    _, updates, *indices = root.operands
    placement, function = fused.placements[root], root.op.function
    split = updates.rank - (root.rank - len(indices))
    # The axis of the updates that each free axis of the table follows.
    free = dict(_counted_axes(indices, root, updates.shape[:split]))
    free |= dict(enumerate(range(split, updates.rank), len(indices)))
    order = [axis for axis in placement.order if root.shape[axis] != 1]

    def probe(index: Index) -> list[Size]:
        target = tuple(index[free[axis]] if axis in free else 0 for axis in range(root.rank))
        addresses = fused.probe([updates], index) + fused.probe(indices, index[:split])
        return [placement.offset(target), *addresses]

    def write(index: Index, position: Index) -> None:
        target, value = (*position, *index[split:]), fused.read(updates, index)
        if function:
            old = k.load(placement.buffer, placement.offset(target))
            value = maths.apply(k, function, old, value)
        fused.write(target, value)

    axes = list(dict.fromkeys(free[axis] for axis in order if axis in free))
    runs = merge_axes(updates.shape, axes, probe)
    places = [Run((a,), (updates.shape[a],)) for a in range(split) if a not in axes]
    is_free_inside = bool(order) and order[-1] in free
    vector = is_free_inside and should_vectorise(k, runs)
    count = max(1, typical(product(run.extent for run in places)))
    spans = split_into_tasks(k, runs, fused.cost * count, vector, _VECTORS_IN_A_TASK)
    along_free = partial(sweep, k, runs, vector=vector, spans=spans)
    along_places = partial(sweep, k, places, vector=False)
    # The innermost loop stays in one stretch of the table.
    outer, inner = (along_places, along_free) if is_free_inside else (along_free, along_places)
    is_fixed = is_free_inside and all(axis >= split for axis in axes)
    for start in outer((0,) * updates.rank):
        position = fused.locate(root, indices, root.shape, start[:split]) if is_fixed else ()
        for index in inner(start):
            write(index, position or fused.locate(root, indices, root.shape, index[:split]))


def _counted_axes(indices: Sequence[Node], table: Node, shape: Index) -> Iterator[tuple[int, int]]:
    """Each axis of the table whose index is the position along one axis of `shape`, and that."""
    counters = [Symbol("axis", 0, extent - 1) for extent in shape]
    place = tuple(0 if n == 1 else x.expr for x, n in zip(counters, shape, strict=True))
    for axis, index in enumerate(indices):
        at = counted_position(index, broadcast_index(place, index.shape), table.shape[axis])
        if at and symbols(at[0]) and at[0] in place:
            yield axis, place.index(at[0])
