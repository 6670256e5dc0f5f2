"""From the MODEL argument to a compiled model that agrees with eager."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import tensmith
from tensmith.cli.models.blame import blaming
from tensmith.cli.models.example import example
from tensmith.cli.models.exported import from_pt2
from tensmith.cli.models.factory import from_factory
from tensmith.cli.models.subject import Inputs, Subject
from tensmith.cli.shapes import InputShape, spell_shape
from tensmith.cli.sources import ModelSource
from tensmith.cli.terminal import counted, progress, say
from tensmith.errors import TensmithError
from tensmith.frontend.internals import tree_leaves, tree_map_only
from tensmith.interface.comparison import disagreement, is_degenerate, relative_error


def build_checked(
    source: ModelSource, shapes: Sequence[InputShape], threads: int | None
) -> tuple[Subject, Any]:
    with progress("Loading the model"):
        subject = load(source, shapes)
        # First, so that inputs which the model rejects are reported in its own words, and soon.
        with blaming(f"the model fails in eager PyTorch on inputs ({_spelled(subject.inputs)})"):
            references = _results(subject.eager, subject.inputs)
        start = time.perf_counter()
        args, kwargs = _copied(subject.inputs)
        compiled = tensmith.compile(
            subject.exported or subject.eager, args, example_kwargs=kwargs, threads=threads
        )
        seconds = time.perf_counter() - start
    for remark in subject.remarks:
        say(remark)
    steps = counted(len(compiled.plan), "step")
    say(f"Compiled for ({_spelled(subject.inputs)}) to {steps} in {seconds:.1f} s.")
    results = _results(compiled, subject.inputs)
    compiled.reset_state()
    if how := disagreement(results, references):
        raise TensmithError(f"the compiled model disagrees with eager, and is discarded: {how}")
    error = max(map(relative_error, results, references), default=0.0)
    say(f"Relative error against eager: {error:.1e}")
    if all(map(is_degenerate, references)):
        say("That shows little: on these inputs, eager gives only zeros, infinities or NaNs.")
    return subject, compiled


def load(source: ModelSource, shapes: Sequence[InputShape]) -> Subject:
    match source.kind:
        case "example":
            return example(shapes)
        case "exported":
            return from_pt2(source.location, shapes)
        case "file" | "module":
            return from_factory(source, shapes)
        case "transformers":
            from tensmith.cli.models.huggingface import from_transformers

            return from_transformers(source.location, shapes)


def _results(model: Callable[..., Any], inputs: Inputs) -> list[Tensor]:
    args, kwargs = _copied(inputs)
    with torch.no_grad():
        return _tensors(model(*args, **kwargs))


def _copied(inputs: Inputs) -> Inputs:
    """A model may write to its inputs."""
    copied: Inputs = tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), inputs)
    return copied


def _tensors(nested: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(nested) if isinstance(leaf, Tensor)]


def _spelled(inputs: Inputs) -> str:
    labelled = [("", inputs.args), *((f"{name}=", each) for name, each in inputs.kwargs.items())]
    return ", ".join(
        f"{label}{spell_shape(tensor.shape)}:{str(tensor.dtype).removeprefix('torch.')}"
        for label, nested in labelled
        for tensor in _tensors(nested)
    )
