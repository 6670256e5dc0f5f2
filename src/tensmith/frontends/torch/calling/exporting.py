"""Writes a build for C programs, or for an NPU."""

import os
from collections.abc import Sequence
from numbers import Integral
from pathlib import Path

import numpy as np
from torch import Tensor

from tensmith.core.dtypes import FLOAT32, Array
from tensmith.errors import TensmithError
from tensmith.frontends.torch.calling.build import Build
from tensmith.frontends.torch.calls import is_ordinary
from tensmith.frontends.torch.dtypes import to_array
from tensmith.runtime.executable import Executable
from tensmith.targets.c.files import paths_for, write_c
from tensmith.targets.c.footprint import Footprint
from tensmith.targets.cpu.generated import Generated
from tensmith.targets.npu.files import Request, write_for_npu
from tensmith.targets.npu.report import NpuReport
from tensmith.targets.npu.vendor import Settings


def export(
    build: Build,
    path: str | os.PathLike[str],
    ram: int | None,
    flash: int | None,
    test_inputs: Sequence[Tensor] | None,
    deferred: bool,
    settings: Settings,
) -> Footprint | NpuReport | None:
    target, npu = build.options.target, build.options.npu
    for name, limit in (("ram", ram), ("flash", flash)):
        if limit is not None and not (target.part or npu):
            raise TensmithError(f"{name} is a limit for a microcontroller, not for {target.name}")
        if limit is not None and (
            limit is True or not isinstance(limit, Integral) or int(limit) < 1
        ):
            raise TensmithError(f"{name} must be a positive number of bytes, got {limit!r}")
    if not isinstance(path, str | os.PathLike) or "\0" in os.fspath(path):
        raise TensmithError(f"expected the path of a file, got {path!r}")
    if npu is None:
        if deferred or settings != Settings():
            raise TensmithError("deferred and Vela's settings are for a model with delegate=True")
        return _export_c(build, Path(path), ram, flash, test_inputs)
    if test_inputs is not None:
        raise TensmithError("a test vector is for C programs, not for an NPU")
    built = build.whole()
    assert built.delegated is not None
    names = [x.name for x in (*built.artifact.manifest.inputs, *built.artifact.manifest.outputs)]
    return write_for_npu(
        built.delegated, names, Request(npu, Path(path), ram, flash, deferred, settings)
    )


def _export_c(
    build: Build,
    path: Path,
    ram: int | None,
    flash: int | None,
    test_inputs: Sequence[Tensor] | None,
) -> Footprint | None:
    target = build.options.target
    count = len(build.call.tensors)
    if test_inputs is not None and not (
        isinstance(test_inputs, tuple | list)
        and len(test_inputs) == count
        and all(isinstance(x, Tensor) and is_ordinary(x) for x in test_inputs)
    ):
        raise TensmithError(
            f"test_vector must be a tuple of the model's input tensors: {count} here"
        )
    paths_for(path, target, test_inputs is not None)
    model = build.whole().generated
    model = build.on_codes(target) if build.recipe.int8_ends else model
    vector = None if test_inputs is None else _vector(build, model, test_inputs)
    return write_c(model, build.state(), path, ram, flash, vector)


def _vector(build: Build, model: Generated, tensors: Sequence[Tensor]) -> list[Array]:
    """The inputs as the model takes them, and its outputs. The state stays as it is."""
    inputs = [np.array(to_array(tensor), order="C") for tensor in tensors]
    artifact, target = build.whole().artifact, model.target
    if model.scales:
        for number, x in enumerate(inputs):
            if number in model.scales and x.dtype == FLOAT32:
                inputs[number] = model.scales[number].quantize(x)
        here = model if target.runs_here else build.on_codes(target.stand_in())
        artifact = here.artifact_for_here()
    results = Executable(artifact).run([*inputs, *map(to_array, build.capture.boundary.state)])
    return [*inputs, *results[: len(model.manifest.outputs)]]
