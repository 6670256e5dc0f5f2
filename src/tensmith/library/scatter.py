"""Writes at positions that tensors give, into a copy that an earlier kernel has made.

The positions are visited in order, so of two writes to one place the later wins. Threads and lanes
share out the axes that are not indexed, along which nothing can collide.
"""

from tensmith.core.symbolic import product, typical
from tensmith.graph import ops
from tensmith.library import maths
from tensmith.library.fused_stage import FusedStage
from tensmith.library.loops import merge_axes, should_vectorise, split_into_tasks, sweep


def emit_scatter(fused: FusedStage) -> None:
    k, root = fused.k, fused.stage.root
    assert isinstance(root.op, ops.Scatter)
    _, updates, *indices = root.operands
    placement = fused.placements[root]
    split = updates.rank - (root.rank - len(indices))
    places = updates.shape[:split]
    start = (0,) * len(indices)
    runs = merge_axes(
        updates.shape,
        range(split, updates.rank),
        lambda i: [placement.offset((*start, *i[split:])), *fused.probe([updates], i)],
    )
    vector = should_vectorise(k, runs)
    spans = split_into_tasks(k, runs, fused.cost * max(1, typical(product(places))), vector)
    for place in k.nest(places):
        position = fused.locate(root, indices, root.shape, place)
        for index in sweep(k, runs, (*place, *(0,) * (updates.rank - split)), vector, spans):
            target = (*position, *index[split:])
            value = fused.read(updates, index)
            if root.op.function:
                old = k.load(placement.buffer, placement.offset(target))
                value = maths.apply(k, root.op.function, old, value)
            fused.write(target, value)
