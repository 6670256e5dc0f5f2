"""Stand-ins for library functions that torch.export cannot trace, or traces wrongly.

    torchvision's batched_nms   branches on the number of boxes, and loops over the classes
    torchvision's nms           tells the tracer that at least two boxes stay
    packed sequences            take the batch's size and the longest length from a tensor

A packed sequence is traced as `padded[mask]`, and its `batch_sizes` remember that mask.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import rnn
from torch.nn.utils.rnn import PackedSequence

from tensmith.frontends.torch import internals
from tensmith.frontends.torch.recurrent import OPAQUE

MOST_SHIFTED = 4000  # coordinates, up to which torchvision suppresses all classes in one go
_BOXES = "torchvision.ops.boxes"
_NMS = "tensmith::batched_nms"
_MASK = "tensmith_mask"  # `[time, batch]`


@contextmanager
def traceable_libraries() -> Iterator[None]:
    stand_ins: dict[Any, Callable[..., Any]] = {
        rnn.pack_padded_sequence: _pack,
        rnn.pad_packed_sequence: _pad,
        **dict.fromkeys((nn.LSTM.forward, nn.GRU.forward, nn.RNN.forward), _recur),
    }
    if _BOXES in sys.modules:
        stand_ins[sys.modules[_BOXES].batched_nms] = _batched_nms
    if fake := getattr(sys.modules.get("torchvision._meta_registrations"), "meta_nms", None):
        stand_ins[fake] = lambda _, *arguments: _kept_like(*arguments)
    with ExitStack() as stack:
        for function, stand_in in stand_ins.items():
            stack.enter_context(_redirected(function, stand_in))
        yield


@contextmanager
def _redirected(function: FunctionType, stand_in: Callable[..., Any]) -> Iterator[None]:
    """Swaps the function's code, since a model may have imported it under any name.

    The stand-in gets the plain function first. Other threads may call it too, on real tensors.
    """

    def redirect(*args: Any, _target: Any, **kwargs: Any) -> Any:
        return _target(*args, **kwargs)

    code, keywords = function.__code__, function.__kwdefaults__
    if code.co_freevars:  # Something else has wrapped it.
        yield
        return
    plain = FunctionType(code, function.__globals__, None, function.__defaults__)
    plain.__kwdefaults__ = keywords
    function.__kwdefaults__ = (keywords or {}) | {"_target": partial(stand_in, plain)}
    function.__code__ = redirect.__code__
    try:
        yield
    finally:
        function.__code__, function.__kwdefaults__ = code, keywords


def _batched_nms(_: Any, boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Any:
    return torch.ops.tensmith.batched_nms(boxes, scores, idxs, iou_threshold)


def _run_nms(boxes: Tensor, *others: Any) -> Any:
    are_few = boxes.numel() <= (MOST_SHIFTED if boxes.is_cpu else 100_000)
    way = "coordinate_trick" if are_few else "vanilla"
    return getattr(sys.modules[_BOXES], f"_batched_nms_{way}")(boxes, *others)


def _kept_like(boxes: Tensor, scores: Tensor, *_: Any) -> Tensor:
    if (boxes.ndim, scores.ndim) != (2, 1) or boxes.shape[1] != 4:
        raise ValueError(f"nms takes [N, 4] and [N], but got {boxes.shape} and {scores.shape}")
    internals.assume(boxes.shape[0] == scores.shape[0])
    return boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


torch.library.define(_NMS, "(Tensor boxes, Tensor scores, Tensor idxs, float limit) -> Tensor")
torch.library.impl(_NMS, ("CPU", "CUDA"), _run_nms)
torch.library.register_fake(_NMS, _kept_like)


def _pack(
    plain: Callable[..., Any],
    input: Tensor,
    lengths: Any,
    batch_first: bool = False,
    enforce_sorted: bool = True,
) -> Any:
    if not internals.is_traced(input) or not input.is_cpu:
        return plain(input, lengths, batch_first, enforce_sorted)
    x, order = input.transpose(0, 1) if batch_first else input, None
    lengths = torch.as_tensor(lengths).long()
    internals.assume(lengths.shape[0] == x.shape[1])
    if not enforce_sorted:
        lengths, order = lengths.sort(descending=True)
        x = x.index_select(1, order)
    fits = (lengths > 0) & (lengths <= x.shape[0]) & (lengths == lengths.cummin(0).values)
    internals.insist(fits.all(), "lengths must be from 1 to the padded one, and sorted if enforced")
    mask = torch.arange(x.shape[0])[:, None] < lengths
    counts = mask.sum(1)
    batch_sizes = counts[counts > 0]
    setattr(batch_sizes, _MASK, mask)
    return PackedSequence(x[mask], batch_sizes, order)


def _padded(data: Tensor, mask: Tensor, fill: float) -> Tensor:
    rows = data[(mask.flatten().cumsum(0) - 1).view(mask.shape)]
    return rows.masked_fill(~mask[(..., *[None] * (data.ndim - 1))], fill)


def _pad(
    plain: Callable[..., Any],
    sequence: PackedSequence,
    batch_first: bool = False,
    padding_value: float = 0.0,
    total_length: int | None = None,
) -> Any:
    if (mask := getattr(sequence.batch_sizes, _MASK, None)) is None:
        return plain(sequence, batch_first, padding_value, total_length)
    lengths = mask.sum(0)
    steps = sequence.batch_sizes.shape[0] if total_length is None else total_length
    internals.insist((lengths <= steps).all(), "total_length is less than the longest length")
    x = _padded(sequence.data, torch.arange(steps)[:, None] < lengths, padding_value)
    if (order := sequence.unsorted_indices) is not None:
        x, lengths = x.index_select(1, order), lengths[order]
    return x.transpose(0, 1) if batch_first else x, lengths


def _recur(plain: Callable[..., Any], layer: Any, input: Any, hx: Any = None) -> Any:
    if (mask := getattr(getattr(input, "batch_sizes", None), _MASK, None)) is None:
        return plain(layer, input, hx)
    is_lstm, count = layer.mode == "LSTM", layer.num_layers * (1 + layer.bidirectional)
    widths = (layer.proj_size or layer.hidden_size, layer.hidden_size)[: 1 + is_lstm]
    shapes = [(count, mask.shape[1], width) for width in widths]
    if hx is None:
        states = [input.data.new_zeros(shape) for shape in shapes]
    else:
        for state, shape in zip(hx if is_lstm else [hx], shapes, strict=True):
            layer.check_hidden_size(state, shape)
        hx = layer.permute_hidden(hx, input.sorted_indices)
        states = list(hx) if is_lstm else [hx]
    layer.check_input(input.data, input.batch_sizes)
    settings = layer.bias, layer.num_layers, layer.dropout, layer.training, layer.bidirectional
    x, *states = OPAQUE[getattr(torch, layer.mode.lower())](
        *(_padded(input.data, mask, 0), states if is_lstm else states[0]),
        *(internals.recurrent_weights(layer), *settings, False, mask),
    )
    final = layer.permute_hidden(tuple(states) if is_lstm else states[0], input.unsorted_indices)
    return PackedSequence(x[mask], *input[1:]), final
