"""From the MODEL argument to a compiled model that agrees with eager."""

import argparse
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim

import tensmith
from tensmith.cli.calibration.data import read_batches
from tensmith.cli.calibration.selection import read_selection
from tensmith.cli.precision import compile_options, is_exact
from tensmith.cli.terminal import progress, say
from tensmith.core.units import counted
from tensmith.errors import TensmithError
from tensmith.frontends.torch.calling.comparison import disagreement, is_degenerate, peak_error
from tensmith.frontends.torch.calling.effects import undone
from tensmith.frontends.torch.calls import bind, signature_of
from tensmith.frontends.torch.dtypes import to_array, to_tensor
from tensmith.frontends.torch.internals import tree_leaves, tree_map_only
from tensmith.models.blame import blaming
from tensmith.models.loading import load
from tensmith.models.shapes import InputShape, join_sizes, spell_shape
from tensmith.models.sources import ModelSource
from tensmith.models.subject import Inputs, Subject
from tensmith.quant.accuracy import RmsError
from tensmith.quant.quantiser import LARGE_ERROR
from tensmith.quant.range_checks import is_out_of_range


def build_checked(
    source: ModelSource, arguments: argparse.Namespace, allows_optional: bool = True
) -> tuple[Subject, Any]:
    options, shapes = compile_options(arguments), join_sizes(arguments.shapes)
    if arguments.kept:
        raise TensmithError("--keep-output is for an ONNX model")
    verify = getattr(arguments, "verify", False)
    with progress("Loading the model"), warnings.catch_warnings(record=True) as warned:
        subject = load(source, shapes, allows_optional)
        model = subject.exported or subject.eager
        # First, so that inputs which the model rejects are reported in its own words, and soon.
        with (
            blaming(f"the model fails in eager PyTorch on inputs ({_spelled(subject.inputs)})"),
            _state_kept(subject.eager),
        ):
            references = _results(subject.eager, subject.inputs)
        start = time.perf_counter()
        args, kwargs = _copied(subject.inputs)
        example: dict[str, Any] = {"example_kwargs": kwargs}
        example["dynamic_shapes"] = _dynamic_shapes(subject, shapes)
        if selection := read_selection(arguments):
            is_dynamic = bool(example["dynamic_shapes"] or subject.exported)
            options["calibration"] = read_batches(selection, subject, is_dynamic)
        compiled: Any = tensmith.compile(model, args, **example | options)
        seconds = time.perf_counter() - start
        draws = compiled._current("plan").draws  # Then only `verify` can compare it with eager.
        verify = verify or draws
        verdict = verify and tensmith.verify(model, args, threads=arguments.threads, **example)
    for remark in (*subject.remarks, *dict.fromkeys(str(warning.message) for warning in warned)):
        say(remark)
    steps = counted(len(compiled.plan), "step")
    say(f"Compiled for ({_spelled(subject.inputs)}) to {steps} in {seconds:.1f} s.")
    exact = is_exact(arguments)
    results = _results(compiled, subject.inputs) if exact else []
    compiled.reset_state()
    how = disagreement(results, references) if exact and not draws else None
    if how or (verify and not verdict):
        detail = str(verdict) if verify else f"{how}\nTo find the module, add --verify."
        raise TensmithError(f"the compiled model disagrees with eager, and is discarded: {detail}")
    if draws:
        say("It draws random numbers, so it is compared with eager on PyTorch's.")
    if exact and not draws:
        error = max(map(peak_error, results, references), default=0)
        say(f"Peak relative error against eager: {error:.1e}")
    elif not exact:
        _show_accuracy(subject, compiled, arguments.report)
    if verify:
        say(f"Verified{'' if exact else ' in float32'}: {verdict}.")
    if all(map(is_degenerate, references)):
        say("That shows little: on these inputs, eager gives only zeros, infinities or NaNs.")
    return subject, compiled


def _show_accuracy(subject: Subject, compiled: Any, is_ranked: bool) -> None:
    """A lower precision is meant to differ from eager. How much is too much, its user must say."""
    build, rms = compiled._current("error"), RmsError()
    held_out = build.calibration.held_out if build.calibration else ()
    batches = [build.call.arguments.build(map(to_tensor, sample.arrays)) for sample in held_out]
    calls = [Inputs(tuple(args), kwargs) for args, kwargs in map(build.call.unpack, batches)]
    for inputs in calls or [subject.inputs]:
        if build.draws:
            say("The error against eager is not measured: --report gives that against float32.")
            break
        both = []
        try:
            for model in (compiled, subject.eager):
                with _state_kept(subject.eager):
                    both.append([to_array(x.contiguous()) for x in _results(model, inputs)])
                compiled.reset_state()
        except TensmithError as error:
            if not is_out_of_range(error):
                raise
            say(f"The error against eager is not measured: {error}")
            break
        rms.add(both[0], both[1])
    else:
        data = f"{counted(len(calls), 'sample')} kept from calibration" if calls else "the example"
        say(f"Relative RMS error against eager: {rms.value:.1e}, on {data}")
    if is_ranked:
        example = bind(signature_of(subject.eager), *subject.inputs)
        batch = example.arguments.build(iter(example.tensors))
        with progress("Ranking the modules"):
            report = compiled.report(None if calls else [batch])
        for line in str(report).splitlines()[1:]:
            say(line)
    elif not rms.value <= LARGE_ERROR:
        say("That is large. --report finds the modules to blame, and --max-error widens them.")


def _state_kept(model: object) -> AbstractContextManager[object]:
    if not isinstance(model, nn.Module):
        return nullcontext()
    return undone(model.modules(), list(model.buffers()))


def _dynamic_shapes(subject: Subject, shapes: Sequence[InputShape]) -> list[Any] | None:
    """An entry for each of the first arguments. An exported program has its own."""
    ordered = subject.shapes or sorted(shapes, key=lambda shape: shape.name is not None)
    sizes = {size for shape in ordered for _, size in shape.dynamic if size.low < size.high}
    if not sizes:
        return None
    if subject.exported:
        raise TensmithError("a .pt2 file has its own dynamic sizes: give torch.export these")
    dims = {size: Dim(size.name, min=size.low, max=size.high) for size in sizes}
    return [{axis: dims.get(size) for axis, size in shape.dynamic} for shape in ordered]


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
