"""Compares a dynamic build with eager at the lowest sizes, which torch.export never traces."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from tensmith.core.symbolic import Symbol, evaluate
from tensmith.frontends.torch.boundary import Boundary
from tensmith.frontends.torch.calling.comparison import disagreement
from tensmith.frontends.torch.calling.effects import undone
from tensmith.frontends.torch.calls import Call
from tensmith.frontends.torch.capture import Capture
from tensmith.frontends.torch.trees import flatten

Shapes = tuple[torch.Size, ...]


def differing_sizes(
    capture: Capture,
    model: Callable[..., Any],
    call: Call,
    serves: Callable[[Shapes], bool],
    compute: Callable[[Sequence[Tensor]], list[Tensor]],
) -> list[Mapping[Symbol, int]]:
    """Those that the build `serves`, where eager gives other results than `compute`, or none."""
    expected, found = capture.sizes.input_shapes[: len(call.tensors)], list[Mapping[Symbol, int]]()
    for sizes in capture.sizes.lowest():
        shapes = tuple(torch.Size(evaluate(n, sizes) for n in shape) for shape in expected)
        if any(n < 0 for shape in shapes for n in shape) or not serves(shapes):
            continue
        tensors = [x.to(call.device) for x in map(probe, call.tensors, shapes)]
        if _differs(capture, model, call, compute, tensors):
            found.append(sizes)
    return found


def run_in_pytorch(boundary: Boundary, tensors: Sequence[Tensor]) -> list[Tensor]:
    """What a captured graph gives: the results, and then the updates."""
    given: dict[Any, Any] = {node: value for node, (_, value) in boundary.weights.items()}
    given |= {node: tensor for (_, node), tensor in zip(boundary.inputs, tensors, strict=True)}
    placeholders = boundary.module.graph.find_nodes(op="placeholder")
    results = boundary.module.forward(*map(given.get, placeholders))
    return [results[place].clone() for place in boundary.output_places]


def _differs(
    capture: Capture,
    model: Callable[..., Any],
    call: Call,
    compute: Callable[[Sequence[Tensor]], list[Tensor]],
    tensors: Sequence[Tensor],
) -> bool:
    boundary, references = capture.boundary, list[Tensor]()
    with (
        capture.watch.reach.preserved(),
        undone(capture.watch.reach.modules, boundary.state) as state,
        torch.no_grad(),
        torch.autocast(call.device.type, enabled=False),
    ):
        random_state = torch.get_rng_state()
        try:
            results = compute([*tensors, *boundary.state])
            torch.set_rng_state(random_state)
            args, kwargs = call.unpack(call.arguments.build(iter(tensors)))
            structure = flatten(model(*args, **kwargs), references, "result")
        except Exception:
            return True
        del results[len(references) : len(results) - len(boundary.updates)]  # those to be stored
        references += [[*tensors, *state()][number] for number in boundary.updates]
        return structure != capture.results or bool(disagreement(results, references))


def probe(example: Tensor, shape: torch.Size, seed: int = 0) -> Tensor:
    """The example cut or repeated to a shape. Noise keeps zeros from hiding a difference."""
    if example.is_meta or not example.numel():
        example = torch.zeros(shape, dtype=example.dtype, device="cpu")
    data = example.detach().cpu()
    for axis, extent in enumerate(shape):
        places = torch.arange(extent, device="cpu") % max(1, data.shape[axis])
        data = data.index_select(axis, places)
    if data.is_floating_point() and data.numel() and data.min() == data.max():
        noise = torch.rand(shape, generator=torch.Generator().manual_seed(seed), device="cpu")
        data = data + noise.to(data.dtype)
    return data.clone(memory_format=torch.contiguous_format)
