"""Compares a dynamic build with eager at the lowest sizes, which torch.export never traces."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from tensmith.core.shapes import Shape
from tensmith.core.symbolic import Symbol, evaluate, product, typical
from tensmith.frontends.torch import internals
from tensmith.frontends.torch.boundary import Boundary
from tensmith.frontends.torch.calling.comparison import disagreement
from tensmith.frontends.torch.calling.effects import overwrite, undone
from tensmith.frontends.torch.calling.unchecked import checked_indices
from tensmith.frontends.torch.calls import Call
from tensmith.frontends.torch.capture import Capture
from tensmith.frontends.torch.changes.weights import digest_of
from tensmith.frontends.torch.trees import flatten

Shapes = tuple[torch.Size, ...]
Compute = Callable[[Sequence[Tensor]], list[Tensor]]


def differing_sizes(
    capture: Capture,
    model: Callable[..., Any],
    call: Call,
    serves: Callable[[Shapes], bool],
    compute: Compute,
) -> list[Mapping[Symbol, int]]:
    """Those that the build `serves`, where eager gives other results than `compute`, or none."""
    corners = (*capture.sizes.lowest(), *capture.sizes.emptiest())
    return [
        sizes
        for sizes, shapes in _shapes_at(capture, call, corners)
        if serves(shapes)
        and any(
            differs(capture, model, call, compute, x) for x in _both_signs(_probes(call, shapes))
        )
    ]


def failing_sizes(capture: Capture, model: Any, call: Call) -> list[Mapping[Symbol, int]]:
    """Those with an empty axis at which eager raises."""
    return [
        sizes
        for sizes, shapes in _shapes_at(capture, call, capture.sizes.emptiest())
        if not _runs(capture, model, call, _probes(call, shapes))
    ]


def _shapes_at(
    capture: Capture, call: Call, corners: Iterable[Mapping[Symbol, int]]
) -> Iterator[tuple[Mapping[Symbol, int], Shapes]]:
    expected = capture.sizes.input_shapes[: len(call.tensors)]
    for sizes in corners:
        shapes = tuple(torch.Size(evaluate(n, sizes) for n in shape) for shape in expected)
        if all(n >= 0 for shape in shapes for n in shape):
            yield sizes, shapes


def _both_signs(tensors: list[Tensor]) -> list[list[Tensor]]:
    """A path that only these sizes take may branch on the data."""
    signed = [x.numel() and x.is_floating_point() and x.itemsize > 1 for x in tensors]
    negated = [-x if is_signed else x.clone() for x, is_signed in zip(tensors, signed, strict=True)]
    return [tensors, *[negated] * any(signed)]


def _probes(call: Call, shapes: Iterable[torch.Size]) -> list[Tensor]:
    return [x.to(call.device) for x in map(probe, call.tensors, shapes)]


def eager_takes(capture: Capture, model: Callable[..., Any], call: Call) -> bool | None:
    """Whether the model runs on made-up arguments of these shapes. None if they are too large."""
    sizes = sum(x.numel() for x in call.tensors), sum(map(_elements, capture.sizes.input_shapes))
    if sizes[0] > 4 * sizes[1] + 1024:
        return None
    return _runs(capture, model, call, _probes(call, [x.shape for x in call.tensors]))


def _runs(capture: Capture, model: Callable[..., Any], call: Call, tensors: list[Tensor]) -> bool:
    with _without_effects(capture, call), _other_buffers_kept(capture):
        try:
            args, kwargs = call.unpack(call.arguments.build(iter(tensors)))
            model(*args, **kwargs)
        except Exception:
            return False
    return True


def _elements(shape: Shape) -> int:
    return typical(product(shape))


@contextmanager
def _without_effects(capture: Capture, call: Call) -> Iterator[Callable[[], Sequence[Tensor]]]:
    """For running the model itself. It gives a function that reads the state meanwhile."""
    with (
        capture.watch.reach.preserved(),
        undone(capture.watch.reach.modules, capture.boundary.state) as state,
        torch.no_grad(),
        torch.autocast(call.device.type, enabled=False),
        torch.random.fork_rng(devices=[]),
        warnings.catch_warnings(action="ignore"),
        checked_indices(capture.boundary.module),
    ):
        yield state


@contextmanager
def _other_buffers_kept(capture: Capture) -> Iterator[Callable[[], bool]]:
    """At other sizes a model may write a buffer that its trace only reads. This tells if it has."""
    state = set(map(internals.memory_of, capture.boundary.state))
    held = [
        (module, name, x, x.detach().clone(), digest_of(x))
        for module in capture.watch.reach.modules
        for name, x in module.named_buffers(recurse=False)
        if x.is_cpu and internals.has_memory(x) and internals.memory_of(x) not in state
    ]
    try:
        yield lambda: any(
            getattr(m, name) is not x or digest_of(x) != d for m, name, x, _, d in held
        )
    finally:
        written = [(x, old) for _, _, x, old, digest in held if digest_of(x) != digest]
        overwrite([x for x, _ in written], [old for _, old in written])


def run_in_pytorch(boundary: Boundary, tensors: Sequence[Tensor]) -> list[Tensor]:
    """What a captured graph gives: the results, and then the updates."""
    given: dict[Any, Any] = {node: value for node, (_, value) in boundary.weights.items()}
    given |= {node: tensor for (_, node), tensor in zip(boundary.inputs, tensors, strict=True)}
    placeholders = boundary.module.graph.find_nodes(op="placeholder")
    results = boundary.module.forward(*map(given.get, placeholders))
    return [results[place].clone() for place in boundary.output_places]


def differs(
    capture: Capture,
    model: Callable[..., Any],
    call: Call,
    compute: Compute,
    tensors: Sequence[Tensor],
) -> bool:
    boundary, references = capture.boundary, list[Tensor]()
    with _without_effects(capture, call) as state, _other_buffers_kept(capture) as have_changed:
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
        is_alike = structure == capture.results and not disagreement(results, references)
        return not is_alike or (have_changed() and not capture.withholds)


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
