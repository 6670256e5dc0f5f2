"""Running reductions along one axis."""

from tensmith.core import functions
from tensmith.core.dtypes import FLOAT32, FLOAT64
from tensmith.core.shapes import Index, replaced
from tensmith.core.symbolic import typical
from tensmith.graph import ops
from tensmith.kernel.builder import Span
from tensmith.kernel.ir import Register
from tensmith.library import maths
from tensmith.library.fused_stage import FusedStage
from tensmith.library.loops import merge_axes, should_vectorise, split_into_tasks, sweep


def emit_scan(fused: FusedStage) -> None:
    k, root = fused.k, fused.stage.root
    assert isinstance(root.op, ops.Scan)
    axis, function, placement = root.op.axis, root.op.function, fused.placements[root]
    rows = merge_axes(
        root.shape,
        [other for other in placement.order if other != axis],
        lambda index: [placement.offset(index), *fused.probe(root.operands, index)],
    )
    vector = placement.order[-1] != axis and should_vectorise(k, rows)
    rounds = root.dtype == FLOAT32 and function in ("add", "multiply")
    dtype = FLOAT64 if rounds else root.dtype  # as PyTorch accumulates
    spans = split_into_tasks(k, rows, max(1, typical(root.shape[axis])) * fused.cost, vector)
    is_long = typical(root.shape[axis]) >= k.machine.lanes > 1
    for start in sweep(k, rows, (0,) * root.rank, vector, spans):
        if placement.strides[axis] == 1 and not vector and is_long and dtype.itemsize == 4:
            _scan_in_vectors(fused, root.op, start)
            continue
        running = k.variable(k.immediate(functions.identity(function, dtype), dtype), vector)
        for position in k.loop(0, root.shape[axis]):
            index = replaced(start, axis, position)
            value = k.cast(fused.read(root.operands[0], index), dtype)
            k.assign(running, maths.apply(k, function, running, value))
            fused.write(index, k.cast(running, root.dtype))


def _scan_in_vectors(fused: FusedStage, op: ops.Scan, start: Index) -> None:
    """Hillis and Steele's scan of each vector: the lanes take in ever more distant ones."""
    k, root, lanes = fused.k, fused.stage.root, fused.k.machine.lanes
    identity = k.immediate(functions.identity(op.function, root.dtype), root.dtype)
    nothing, carry = (k.variable(identity, vector=True) for _ in range(2))
    for position in k.vectors(Span.whole(root.shape[op.axis])):
        index = replaced(start, op.axis, position)
        value: Register = k.variable(fused.read(root.operands[0], index), vector=True)
        for distance in (1 << n for n in range((lanes - 1).bit_length())):
            earlier = k.shuffle(nothing, value, range(lanes - distance, 2 * lanes - distance))
            value = maths.apply(k, op.function, earlier, value)
        value = maths.apply(k, op.function, carry, value)
        fused.write(index, value)
        k.assign(carry, k.shuffle(value, value, [lanes - 1] * lanes))
