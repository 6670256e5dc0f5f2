"""Fourier transforms. PyTorch decomposes `torch.fft` and `stft` into the first three."""

from collections.abc import Sequence
from typing import Any

from tensmith.core.complex import Complex
from tensmith.core.dtypes import FLOAT64, PART
from tensmith.core.shapes import dense_strides
from tensmith.core.symbolic import Size, ceil_divide, maximum, minimum, product
from tensmith.core.terms import Term
from tensmith.frontends.torch.aten.complex import imports_complex, joined, split
from tensmith.frontends.torch.aten.complex_maths import divide, modulus
from tensmith.frontends.torch.aten.table import Builder, imports
from tensmith.frontends.torch.problems import Unsupported
from tensmith.graph import ops
from tensmith.graph.ir import Node
from tensmith.graph.pairs import paired, unpaired

_BY_ROOT, _BY_LENGTH = 1, 2  # ATen's numbers for the ways to normalise
_LEAST_ENVELOPE = 1e-11  # as in eager
_GAP = "the squares of the overlapping windows add up to zero somewhere"


def _normalised(g: Builder, parts: Sequence[Node], how: int, points: Size) -> list[Node]:
    """An operand is scaled, and not the result, because the transform's kernel takes that in."""
    count = g.t(points, FLOAT64)
    factor = (1 / (count.call("sqrt") if how == _BY_ROOT else count)).to(parts[0].dtype)
    return [(g.term(x) * factor).value if how else x for x in parts]


def _parts(z: Complex) -> list[Node]:
    return [x.value for x in z.parts]


def _along(g: Builder, parts: list[Node], axes: Sequence[int], is_inverse: bool) -> Node:
    """Complex transforms along one axis or more."""
    *others, axis = axes
    parts = _parts(unpaired(g, _along(g, parts, others, is_inverse))) if others else parts
    return g.add(ops.Fourier(axis, parts[0].shape[axis], is_inverse), *parts)


@imports_complex("_fft_c2c")
def _complex(g: Builder, z: Node, axes: Sequence[int], how: int, is_forward: bool) -> Node:
    if not axes:
        return z
    parts = _normalised(g, _parts(split(g, z)), how, product(z.shape[axis] for axis in axes))
    return g.add(ops.AsComplex(), _along(g, parts, axes, not is_forward))


@imports_complex("_fft_r2c")
def _from_real(g: Builder, x: Node, axes: Sequence[int], how: int, is_onesided: bool) -> Node:
    *others, axis = axes
    length = x.shape[axis]
    (x,) = _normalised(g, [x], how, product(x.shape[axis] for axis in axes))
    pairs = g.add(ops.Fourier(axis, length, is_real=True), x)
    if not is_onesided:
        rest = length - pairs.shape[axis]
        mirrored = unpaired(g, g.slice(pairs, axis, rest, rest, -1)).conjugate()
        halves = zip(_parts(unpaired(g, pairs)), _parts(mirrored), strict=True)
        pairs = paired(g, Complex(*(g.term(g.concat(both, axis)) for both in halves)))
    pairs = _along(g, _parts(unpaired(g, pairs)), others, False) if others else pairs
    return g.add(ops.AsComplex(), pairs)


@imports_complex("_fft_c2r")
def _to_real(g: Builder, z: Node, axes: Sequence[int], how: int, length: Size) -> Node:
    *others, axis = axes
    op = ops.Fourier(axis, length, is_inverse=True, is_real=True)
    parts = [g.slice(x, axis, 0, op.bins) for x in _parts(split(g, z, PART[z.dtype]))]
    parts = _normalised(g, parts, how, length * product(z.shape[axis] for axis in others))
    return g.add(op, *(_parts(unpaired(g, _along(g, parts, others, True))) if others else parts))


@imports("istft")  # so that it stays whole
@imports_complex("istft")
def _istft(g: Builder, z: Node, size: int, hop: int | None, width: int | None, *more: Any) -> Any:
    """PyTorch's decomposition has a scatter for each sample of a frame, and checks no envelope."""
    given, is_centred, is_normalised, _, _, gives_complex = more
    hop, width, dtype = hop or size // 4, width or size, PART[z.dtype]
    margins = [((size - width) // 2, (size - width + 1) // 2)]
    bare = split(g, g.full([width], 1, dtype) if given is None else given)
    window = Complex(*(g.term(g.pad(x, margins)) for x in _parts(bare)))
    op = ops.Fourier(z.rank - 1, size, is_inverse=True, is_real=not gives_complex)
    bins = (g.slice(x, x.rank - 2, 0, op.bins) for x in _parts(split(g, z, dtype)))
    rows = [g.move_axis(x, -2, -1) for x in bins]
    frames = g.add(op, *_normalised(g, rows, _BY_ROOT if is_normalised else _BY_LENGTH, size))
    count, start = z.shape[-1], size // 2 * is_centred
    kept = minimum(g.shape[-1], size + hop * (count - 1) - start)

    def summed(x: Term) -> Term:
        whole = _overlap_add(g, g.broadcast(x.value, (*x.value.shape[:-2], count, size)), hop)
        return g.term(g.slice(whole, whole.rank - 1, start, kept))

    def padded(x: Term) -> Term:
        return g.term(g.pad(x.value, [(0, maximum(g.shape[-1] - kept, 0))]))

    if not gives_complex:
        if given is not None and given.dtype in PART:
            raise Unsupported("a complex window needs return_complex=True")
        envelope = summed(window.real * window.real)
        g.insist((~(abs(envelope) < _LEAST_ENVELOPE)).value, _GAP)
        return padded(summed(g.t(frames) * window.real) / envelope).value
    envelopes = Complex(*map(summed, (window * window).parts))
    g.insist((~(modulus(envelopes) < _LEAST_ENVELOPE)).value, _GAP)
    signal = Complex(*map(summed, (split(g, g.add(ops.AsComplex(), frames)) * window).parts))
    return joined(g, Complex(*map(padded, divide(signal, envelopes).parts)))


def _overlap_add(g: Builder, frames: Node, hop: int) -> Node:
    """Each stretch of `hop` samples gathers its share of the frames that reach it."""
    *batch, count, size = frames.shape
    reach = int(ceil_divide(size, hop))
    padded = g.pad(frames, [(reach - 1, reach - 1), (0, reach * hop - size)])
    *steps, pitch, _ = dense_strides(padded.shape, range(padded.rank))
    shape = (*batch, count + reach - 1, reach, hop)
    shares = g.add(ops.Strided(shape, (*steps, pitch, pitch - hop, 1), (reach - 1) * hop), padded)
    return g.reshape(g.reduce("add", shares, [len(batch) + 1]), (*batch, (count + reach - 1) * hop))
