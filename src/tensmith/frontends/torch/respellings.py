"""Other spellings of calls that torch.export traces badly or not, most for sizes from data."""

from collections.abc import Callable
from functools import partial, reduce
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from tensmith.frontends.torch import internals
from tensmith.frontends.torch.least_squares import least_squares


def _number(x: Any) -> Any:
    return x.item() if isinstance(x, Tensor) else x


def _with_plain_bounds(index: Any) -> Any:
    if type(index) is tuple:
        return tuple(map(_with_plain_bounds, index))
    is_slice = isinstance(index, slice)
    return slice(*map(_number, (index.start, index.stop, index.step))) if is_slice else index


def _assign(x: Tensor, index: Any, value: Any) -> None:
    """The index's parser would ask for the value of a slice's bound."""
    index = _with_plain_bounds(index)
    slices = (s for s in _parts(index) if isinstance(s, slice))
    is_view = not any(isinstance(n, list) or getattr(n, "ndim", 0) for n in _parts(index))
    if is_view and any(internals.depends_on_data(s.start, s.stop) for s in slices):
        x[index].copy_(value) if isinstance(value, Tensor) else x[index].fill_(value)
    else:
        x[index] = value


def _parts(index: Any) -> tuple[Any, ...]:
    return index if type(index) is tuple else (index,)


def _narrow(input: Tensor, dim: int, start: Any, length: Any) -> Tensor:
    start, length = _number(start), _number(length)
    if not internals.depends_on_data(start):
        return input.narrow(dim, start, length)
    extent = input.shape[dim]
    first = torch.sym_ite(start < 0, start + extent, start)  # type: ignore[no-untyped-call]
    internals.assume(first >= 0)
    part: Tensor = torch.ops.aten.slice(input, dim, first, first + length)
    internals.assume(first + length <= extent)
    internals.assume(part.shape[dim] == length)
    return part


def _one_hot(input: Tensor, num_classes: Any = -1) -> Tensor:
    count = _number(num_classes)
    if isinstance(count, int) and count != -1:
        return torch.nn.functional.one_hot(input, count)
    count = _number(input.max() + 1) if isinstance(count, int) else count
    zeros = input.new_zeros((*input.shape, count))
    return zeros.scatter(-1, input[..., None], 1)


def _masked_select(input: Tensor, mask: Tensor) -> Tensor:
    """Export bounds the count by the size of the operand before it is broadcast."""
    return torch.masked_select(*torch.broadcast_tensors(input, mask))  # type: ignore[no-untyped-call]


def _unique_consecutive(input: Tensor, *flags: Any, dim: int | None = None, **named: Any) -> Any:
    """Export gets the shape wrong for a negative `dim`."""
    dim = dim + max(input.ndim, 1) if dim is not None and -max(input.ndim, 1) <= dim < 0 else dim
    return torch.unique_consecutive(input, *flags, dim=dim, **named)


def _random_(x: Tensor, *bounds: Any, **settings: Any) -> Tensor:
    """FX cannot write a call of the overload `random_.from`, whose name is a keyword."""
    if len(bounds) < 2 or bounds[1] is None:
        return x.random_(*bounds, **settings)
    return x.copy_(torch.randint_like(x, *bounds, **settings))


def _frequencies(plain: Callable[..., Tensor], n: Any, d: float = 1.0, **settings: Any) -> Tensor:
    """`fftfreq` and `rfftfreq` would fix a dynamic length."""
    if isinstance(n, Integral):
        return plain(n, d, **settings)
    like, is_half = plain(1, **settings), plain is torch.fft.rfftfreq
    bins = torch.arange(n // 2 + 1 if is_half else n, device=like.device)
    bins = bins if is_half else torch.where(2 * bins < n, bins, bins - n)
    return bins.to(like.dtype) * (1 / (like.new_full((), n, dtype=torch.float64) * d)).to(like)


def _pad_sequence(
    sequences: Any, batch_first: bool = False, fill: float = 0.0, side: Any = "right"
) -> Tensor:
    """PyTorch's own asks which one is the longest."""
    lengths = [x.shape[0] for x in sequences]
    if not any(isinstance(n, torch.SymInt) for n in lengths) or side not in ("left", "right"):
        padded: Tensor = internals.pad_sequence(sequences, batch_first, fill, side)
        return padded
    longest, rows = reduce(torch.sym_max, lengths), []
    for x, length in zip(sequences, lengths, strict=True):
        margins = (0, longest - length) if side == "right" else (longest - length, 0)
        rows.append(torch.nn.functional.pad(x, (0, 0) * (x.ndim - 1) + margins, value=fill))
    return torch.stack([x.to(rows[0].dtype) for x in rows], int(not batch_first))


def _dropout(input: Tensor, p: float, train: bool) -> Tensor:
    """An idle one gives its input, which a later write must reach. Export would make a copy."""
    return input if p == 0 or (not train and 0 < p <= 1) else torch.dropout(input, p, train)


def _functional_dropout(input: Tensor, p: float, training: bool, inplace: bool) -> Tensor:
    if training and p:
        return torch.nn.functional.dropout(input, p, training, inplace)
    return _dropout(input, p, training)


RESPELLINGS: dict[Any, Callable[..., Any]] = {
    Tensor.__setitem__: _assign,
    Tensor.random_: _random_,
    **dict.fromkeys((torch.narrow, Tensor.narrow), _narrow),
    **dict.fromkeys((torch.masked_select, Tensor.masked_select), _masked_select),
    **dict.fromkeys((torch.unique_consecutive, Tensor.unique_consecutive), _unique_consecutive),
    **dict.fromkeys(
        (torch.dropout, torch.ops.aten.dropout, torch.ops.aten.dropout.default), _dropout
    ),
    torch.nn.functional.dropout: _functional_dropout,
    torch.nn.functional.one_hot: _one_hot,
    **{f: partial(_frequencies, f) for f in (torch.fft.fftfreq, torch.fft.rfftfreq)},
    internals.pad_sequence: _pad_sequence,
    torch.linalg.lstsq: least_squares,
}
