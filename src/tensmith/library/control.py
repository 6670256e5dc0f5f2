"""The copies that carry values into, around and out of a loop."""

from dataclasses import replace

from tensmith.core.machine import Machine
from tensmith.core.shapes import Shape
from tensmith.core.symbolic import Size
from tensmith.kernel import ir
from tensmith.kernel.builder import KernelBuilder
from tensmith.library.fused_stage import Placement
from tensmith.library.loops import merge_axes, should_vectorise, split_into_tasks, sweep


def copy_kernel(
    machine: Machine,
    source: Placement,
    target: Placement,
    shape: Shape,
    row: tuple[ir.Buffer, Size] | None = None,
) -> ir.Kernel:
    """With `row`, a counter and its limit, it fills only that row of the target."""
    k = KernelBuilder("copy", machine)
    if 0 in shape or source == target:
        return k.finish()
    inner = replace(target, strides=target.strides[1:], corner=target.corner[1:]) if row else target
    runs = merge_axes(shape, source.order, lambda i: [source.offset(i), inner.offset(i)])
    vector = should_vectorise(k, runs)
    spans = split_into_tasks(k, runs, 1, vector)
    leading = (k.to_index(k.load(row[0], 0), row[1], None),) if row else ()
    for index in sweep(k, runs, (0,) * len(shape), vector, spans):
        value = k.load(source.buffer, source.offset(index))
        k.store(target.buffer, target.offset((*leading, *index)), value)
    return k.finish()
