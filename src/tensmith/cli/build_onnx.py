"""From an ONNX file on the command line to a compiled model."""

import argparse
import time
import warnings
from collections.abc import Sequence

import numpy as np

from tensmith.cli.calibration.data import batches_for
from tensmith.cli.calibration.model_inputs import ModelInputs
from tensmith.cli.calibration.selection import read_selection
from tensmith.cli.precision import compile_options, is_exact
from tensmith.cli.terminal import progress, say
from tensmith.core.units import counted
from tensmith.errors import TensmithError
from tensmith.frontends.onnx.inputs import Extent, required_inputs, typical_extent
from tensmith.frontends.onnx.model import CompiledOnnx
from tensmith.frontends.onnx.reading import read
from tensmith.frontends.onnx.verification import verify_onnx
from tensmith.models.shapes import InputShape, checked, join_sizes
from tensmith.models.sources import ModelSource
from tensmith.options import read_options
from tensmith.runtime.manifest import TensorSpec


def build_onnx(
    source: ModelSource, arguments: argparse.Namespace
) -> tuple[CompiledOnnx, list[np.ndarray]]:
    """Also an example of its inputs."""
    options, start = compile_options(arguments), time.perf_counter()
    with progress("Reading the model"), warnings.catch_warnings(record=True) as warned:
        file = read(source.location)
        specs = required_inputs(file.proto)
        given = _by_name(specs, join_sizes(arguments.shapes))
        shapes: dict[str, list[Extent]] = {
            name: [dict(x.dynamic).get(axis, n) for axis, n in enumerate(x.shape)]
            for name, x in given.items()
        }
        example = {x.name: _example(x, given.get(x.name)) for x in specs}
        if selection := read_selection(arguments):
            is_dynamic = any(
                not isinstance(n, int) for x in specs for n in shapes.get(x.name, x.shape)
            )
            inputs = ModelInputs(
                example, lambda each: dict(zip(example, each, strict=True)), is_dynamic
            )
            options["calibration"] = batches_for(inputs, selection)
        model = CompiledOnnx(file, read_options(**options), shapes, arguments.kept or ())
        model.prepare()
        steps, seconds = counted(len(model.plan), "step"), time.perf_counter() - start
        verdict = (
            verify_onnx(file, example, model.output_names, arguments.threads)
            if getattr(arguments, "verify", False)
            else None
        )
    for remark in dict.fromkeys(str(warning.message) for warning in warned):
        say(remark)
    say(f"Compiled to {steps} in {seconds:.1f} s.")
    if verdict is not None:
        if not verdict:
            raise TensmithError(f"the compiled model is wrong, and is discarded: {verdict}")
        say(f"Verified in float32: {verdict}.")
    if not is_exact(arguments):
        calibration = model.options.calibrator.calibration
        lines = str(
            model.report(None if calibration and calibration.held_out else [example])
        ).splitlines()
        for line in lines if arguments.report else lines[:1]:
            say(line)
    return model, list(example.values())


def _by_name(specs: Sequence[TensorSpec], shapes: Sequence[InputShape]) -> dict[str, InputShape]:
    named = {x.name: x for x in shapes if x.name}
    rest, unnamed = (
        [x.name for x in specs if x.name not in named],
        [x for x in shapes if not x.name],
    )
    if len(named) + min(len(rest), len(unnamed)) < len(shapes):
        raise TensmithError(
            f"the model has {counted(len(specs), 'input')}: give each one shape at the most"
        )
    given = named | dict(zip(rest, unnamed, strict=False))
    for spec in specs:
        if spec.name in given and given[spec.name].dtype not in (None, spec.dtype):
            raise TensmithError(f"input {spec.name!r} is {spec.dtype} in the file")
    return given


def _example(spec: TensorSpec, given: InputShape | None) -> np.ndarray:
    """Integers are ones, which suits tokens, masks and lengths."""
    usual = (
        n if isinstance(n, int) else typical_extent(n, axis, len(spec.shape))
        for axis, n in enumerate(spec.shape)
    )
    shape = given.shape if given else tuple(usual)
    checked(InputShape(None, tuple(max(n, 1) for n in shape)))
    if np.dtype(spec.dtype).kind in "biu":
        return np.ones(shape, spec.dtype)
    return np.random.default_rng(0).standard_normal(shape, np.float32).astype(spec.dtype)
