"""Fourier transforms. A complex tensor has its two parts along its last axis."""

from typing import Any

from tensmith.core.shapes import dense_strides
from tensmith.core.symbolic import Size, maximum
from tensmith.frontends.onnx.builder import Builder, Ints
from tensmith.frontends.onnx.operators.shapes import squeeze, unsqueeze
from tensmith.frontends.onnx.operators.table import axis_in, choose, imports
from tensmith.graph import ops
from tensmith.graph.ir import Node


def _transform(
    g: Builder, x: Node, axis: int, length: Size, is_inverse: bool, is_onesided: bool
) -> Node:
    is_complex = choose("last axis", x.shape[-1], {1: False, 2: True})
    op = ops.Fourier(axis, length, is_inverse, is_onesided and (is_inverse or not is_complex))
    given = op.bins if is_inverse else length
    margins = [(0, maximum(given - x.shape[axis], 0)), *[(0, 0)] * (x.rank - 1 - axis)]
    x = g.slice(g.pad(x, margins), axis, 0, given)
    parts = [squeeze(g, g.slice(x, x.rank - 1, n, 1), [-1]) for n in range(1 + is_complex)]
    if not is_complex and (is_inverse or not op.is_real):
        parts.append(g.full(parts[0].shape, 0, x.dtype))
    result = g.add(op, *parts)
    if not is_inverse:
        return g.slice(result, axis, 0, length // 2 + 1) if is_onesided else result
    return g.apply("divide", unsqueeze(g, result, [-1]) if op.is_real else result, length)


@imports("DFT")
def _dft(
    g: Builder, x: Node, length: Node | None = None, axis: Ints = -2, *, inverse: int, onesided: int
) -> Node:
    along = axis_in(x.rank - 1, axis_in(x.rank, *g.ints(axis)))
    usual = 2 * (x.shape[along] - 1) if inverse and onesided else x.shape[along]
    return _transform(
        g, x, along, g.sizes(length)[0] if length else usual, bool(inverse), bool(onesided)
    )


@imports("STFT")
def _stft(
    g: Builder,
    x: Node,
    step: Node,
    window: Any = None,
    length: Node | None = None,
    *,
    onesided: int,
) -> Node:
    x = unsqueeze(g, x, [2]) if x.rank == 2 else x
    (batch, samples, parts), hop = x.shape, g.item(step)
    size = g.item(length) if length else window.shape[0] if window else samples
    g.assume(samples - size, "the signal is shorter than a frame")
    g.assume(hop - 1, "the step must be positive")
    first, second, _ = dense_strides(x.shape, range(3))
    shape = batch, (samples - size) // hop + 1, size, parts
    frames = g.add(ops.Strided(shape, (first, hop * second, second, 1)), x)
    frames = (
        g.apply("multiply", frames, unsqueeze(g, g.fitted(window, [size]), [1]))
        if window
        else frames
    )
    return _transform(g, frames, 2, size, False, bool(onesided))
