"""What the programs of decoders and of encoder-decoders share."""

import functools
import operator
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from tensmith.core.constants import Data
from tensmith.core.progress import log
from tensmith.errors import TensmithError
from tensmith.frontends.torch.calls import bind, signature_of
from tensmith.frontends.torch.capture import capture_model
from tensmith.frontends.torch.dtypes import dtype_of
from tensmith.frontends.torch.dynamic import read_axes
from tensmith.frontends.torch.program import CapturedEntry, import_program
from tensmith.frontends.torch.weights import NamedWeights
from tensmith.graph import ops
from tensmith.graph.folding import folded
from tensmith.graph.program import Program
from tensmith.options import Options

Example = Sequence[tuple[Tensor, Mapping[int, Any]]]  # each argument, with its dynamic axes


class _NarrowestWeights(NamedWeights):
    """The model computes in float32, and its matrices go back to the 16 bits that they came in."""

    def __init__(self) -> None:
        super().__init__()
        self._narrow: dict[Data, Data] = {}

    def data_of(self, name: str, tensor: Tensor) -> Data:
        data = super().data_of(name, tensor)
        if data not in self._narrow:
            is_matrix = tensor.dtype == torch.float32 and tensor.ndim > 1
            holds = functools.partial(_holds, tensor.detach())
            dtype = next(filter(holds, (torch.bfloat16, torch.float16) * is_matrix), None)
            self._narrow[data] = folded(ops.Cast(dtype_of(dtype)), data) if dtype else data
        return self._narrow[data]


def _holds(tensor: Tensor, dtype: torch.dtype) -> bool:
    return all(torch.equal(x.to(dtype).float(), x) for x in torch.split(tensor.flatten(), 1 << 18))


def program_of(
    module: nn.Module, examples: Mapping[str, Example], options: Options, narrows: bool = True
) -> Program:
    """An entry for each of these methods. Narrow weights pay only where few rows read them."""
    log.info("Tracing the model")
    entries = []
    for name, example in examples.items():
        method, (tensors, shapes) = operator.attrgetter(name)(module), zip(*example, strict=True)
        call = bind(signature := signature_of(method), tensors, {})
        capture = capture_model(method, call, read_axes(shapes, call, signature))
        if state := capture.boundary.named_state:
            raise refusal(module.network, f"it updates {next(iter(state))} as it runs")
        entries.append(CapturedEntry(name, method, call.without_data(), capture.without_replay()))
    return import_program(entries, options, _NarrowestWeights() if narrows else NamedWeights())


@contextmanager
def attending_by(network: Any, implementation: str) -> Iterator[None]:
    """The network may be the user's own, and so is left as it was."""
    config, modes = network.config, {x: x.training for x in network.modules()}
    before, config._attn_implementation = config._attn_implementation, implementation
    try:
        with torch.no_grad():
            network.eval()
            yield
    finally:
        config._attn_implementation = before
        for module, mode in modes.items():
            module.training = mode


def refusal(network: Any, reason: str) -> TensmithError:
    return TensmithError(f"a {type(network).__name__} cannot be compiled to generate: {reason}")


def agree(ours: Tensor, theirs: Tensor) -> bool:
    """Within what sums in another order do to logits."""
    return bool((ours - theirs).abs().max() <= 2e-4 * theirs.abs().max())
