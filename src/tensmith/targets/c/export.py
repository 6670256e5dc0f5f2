"""Checks a request for the C interface, and runs the model for its test vector."""

from collections.abc import Callable, Sequence

import numpy as np

from tensmith.core.dtypes import FLOAT32, Array
from tensmith.errors import TensmithError
from tensmith.runtime.executable import Executable
from tensmith.targets.c.files import paths_for, write_c
from tensmith.targets.c.footprint import Footprint
from tensmith.targets.cpu.generated import Generated
from tensmith.targets.cpu.platform import Platform
from tensmith.targets.npu.vendor import Settings
from tensmith.targets.target import Export


def export_c(
    generate: Callable[[Platform], Generated],
    platform: Platform,
    state: Sequence[Array],
    request: Export,
) -> Footprint | None:
    for name, limit in (("ram", request.ram), ("flash", request.flash)):
        if limit and not platform.part:
            raise TensmithError(f"{name} is a limit for a microcontroller, not for {platform.name}")
    if request.deferred or request.settings != Settings():
        raise TensmithError("deferred and Vela's settings are for a model with delegate=True")
    paths_for(request.path, platform, request.test_inputs is not None)
    model, vector = generate(platform), None
    if request.test_inputs is not None:
        inputs = [np.array(x, order="C") for x in request.test_inputs]
        for number, x in enumerate(inputs):
            if number in model.scales and x.dtype == FLOAT32:
                inputs[number] = model.scales[number].quantize(x)
        here = model if platform.runs_here else generate(platform.stand_in())
        results = Executable(here.artifact_for_here()).run([*inputs, *state])
        vector = [*inputs, *results[: len(model.manifest.outputs)]]
    first = [x.tobytes() for x in state]
    return write_c(model, first, request.path, request.ram, request.flash, vector)
