"""Handles strided and aliased arguments, which a trace takes for contiguous and distinct."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from tensmith.errors import TensmithError
from tensmith.frontends.torch.calling.comparison import disagreement
from tensmith.frontends.torch.calling.probing import probe, run_in_pytorch
from tensmith.frontends.torch.calls import Call
from tensmith.frontends.torch.capture import Capture

_FEW_PAIRS = range(2, 7)  # Each costs a trace.


def as_laid_out(call: Call, capture: Capture) -> Call | None:
    """The call with its aliases and strides, unless `capture` is sure to be right for it."""
    first: dict[int, int] = {}
    places = [first.setdefault(id(x), number) for number, x in enumerate(call.tensors)]
    aliases = {number: place for number, place in enumerate(places) if place != number}
    is_strided = capture.depends_on_strides and not all(map(is_row_major, call.tensors))
    strides = tuple(x.stride() for x in call.tensors) if is_strided else ()
    if not aliases and not strides:
        return None
    return replace(call.without_data(), aliases=aliases, strides=strides)


def is_row_major(tensor: Tensor) -> bool:
    """`is_contiguous` would overlook the stride of an axis of length 1."""
    return tensor.stride() == torch.empty(tensor.shape, device="meta").stride()


def column_major(call: Call) -> Call:
    """A call for trying whether strides matter. A vector gets gaps."""
    shapes = ((*reversed(x.shape), 2 if _is_vector(x) else 1) for x in call.tensors)
    strides = (torch.empty(shape, device="meta").stride()[-2::-1] for shape in shapes)
    return replace(call, strides=tuple(strides))


def with_repeats(call: Call) -> list[Call]:
    """Calls for trying whether identity matters: each pair that could be one tensor, and all."""
    kinds = [(x.shape, x.dtype) for x in call.tensors]
    pairs = [{n: m} for n, kind in enumerate(kinds) for m in range(n) if kinds[m] == kind]
    together = {n: kinds.index(kind) for n, kind in enumerate(kinds) if kinds.index(kind) != n}
    each = pairs if len(pairs) in _FEW_PAIRS else []
    return [replace(call, aliases=aliases) for aliases in (together, *each) if aliases]


def agree(plain: Capture, special: Capture, call: Call, with_updates: bool) -> bool:
    """Whether two traces give the same for some data, laid out as the second was traced."""
    probes = [probe(x, x.shape, seed).to(call.device) for seed, x in enumerate(call.tensors)]
    tensors = [probes[call.aliases.get(number, number)] for number in range(len(probes))]
    laid_out = list(map(_with_strides, tensors, call.strides)) if call.strides else tensors
    if plain.results != special.results:
        return False
    if with_updates and plain.boundary.updates != special.boundary.updates:
        return False
    outputs = []
    for capture, inputs in (plain, tensors), (special, laid_out):
        boundary = capture.without_replay().boundary
        try:
            with torch.no_grad(), torch.random.fork_rng(devices=[]):
                results = run_in_pytorch(boundary, [*inputs, *boundary.state])
        except (RuntimeError, IndexError):  # Such data is not valid, so nothing can be shown.
            return False
        outputs.append(results[: None if with_updates else len(results) - len(boundary.updates)])
    return not disagreement(*outputs)


def unlike_file(call: Call) -> TensmithError:
    how = "the same tensor twice" if call.aliases else "a tensor that is not contiguous"
    return TensmithError(
        f"the model was last given {how}, and takes another path for that, which a file cannot "
        "do. To save the usual path, compile or call it with separate, contiguous tensors."
    )


def _is_vector(tensor: Tensor) -> bool:
    """With one long axis at most, a tensor is contiguous in either order."""
    return sum(length > 1 for length in tensor.shape) <= 1


def _with_strides(tensor: Tensor, strides: Sequence[int]) -> Tensor:
    """Elements that share memory keep the last of their values."""
    span = 1 + sum(max(0, n - 1) * step for n, step in zip(tensor.shape, strides, strict=True))
    places = torch.arange(span, device=tensor.device).as_strided(tensor.shape, strides)
    memory = tensor.new_zeros(span).index_put_((places,), tensor)
    tensor.copy_(memory[places])
    return memory.as_strided(tensor.shape, strides)
