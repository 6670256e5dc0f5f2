"""Checks a request for the C interface, and runs the model for its test vector."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from tensmith.core.dtypes import FLOAT32, INT64, Array
from tensmith.core.trees import entry_of
from tensmith.core.warnings import warn_caller
from tensmith.errors import TensmithError
from tensmith.runtime.artifact import Artifact
from tensmith.runtime.keys import Keys
from tensmith.runtime.signature import bind_sizes
from tensmith.runtime.traces import Traces
from tensmith.targets.c.files import TestVector, paths_for, write_c
from tensmith.targets.c.footprint import Footprint
from tensmith.targets.c.header import TEST_SEED
from tensmith.targets.c.signature import CModel
from tensmith.targets.cpu.generated import Generated
from tensmith.targets.cpu.platform import Platform
from tensmith.targets.npu.vendor import Settings
from tensmith.targets.target import Export


def export_c(
    generate: Callable[[Platform], Mapping[str, Generated]],
    platform: Platform,
    state: Mapping[str, Array],
    threads: int | None,
    request: Export,
) -> Footprint | None:
    for name, limit in (("ram", request.ram), ("flash", request.flash)):
        if limit and not platform.part:
            raise TensmithError(f"{name} is a limit for a microcontroller, not for {platform.name}")
    if request.deferred or request.settings != Settings():
        raise TensmithError("deferred and an NPU's settings are for a model with delegate=True")
    paths_for(request.path, platform, request.test_inputs is not None)
    entries, vector = _callable(generate(platform)), None
    if request.test_inputs is not None:
        if len(set(map(entry_of, entries))) > 1:
            raise TensmithError("a test vector is for a model with one entry")
        here = entries if platform.runs_here else _callable(generate(platform.stand_in()))
        vector = _vector(here, request.test_inputs, state)
    model = CModel(request.path.stem, platform, entries, state, threads)
    return write_c(model, request.path, request.ram, request.flash, vector)


def _callable(entries: Mapping[str, Generated]) -> dict[str, Generated]:
    """One C function stands for all traces of an entry, so they must take the same arguments."""

    def outline(entry: Generated) -> object:
        x = entry.signature
        tensors = [(y.name, y.dtype, len(y.shape)) for y in x.native_inputs + x.native_outputs]
        return tensors, x.updates, x.computed, len(x.rooms), entry.scales

    kept = {k: x for k, x in entries.items() if outline(x) == outline(entries[entry_of(k)])}
    if len(kept) < len(entries):
        warn_caller(
            "at some sizes the model has other results, state or random draws, as when squeeze() "
            "drops another axis. One C function cannot, and returns an error there."
        )
    return dict(sorted(kept.items(), key=lambda pair: list(entries).index(entry_of(pair[0]))))


def _vector(
    entries: Mapping[str, Generated], given: Sequence[Array], state: Mapping[str, Array]
) -> TestVector:
    """The inputs as the C interface takes them, and its outputs. The state stays as it is."""
    name, entry = next(iter(entries.items()))
    signature, inputs = entry.signature, [np.array(x, order="C") for x in given]
    if len(inputs) != (count := len(signature.inputs)):
        raise TensmithError(
            f"test_vector must be a tuple of the model's input tensors: {count} here"
        )
    for number, x in enumerate(inputs):
        if number in entry.scales and x.dtype == FLOAT32:
            inputs[number] = entry.scales[number].quantize(x)
    traces = Traces(Artifact({key: x.for_here() for key, x in entries.items()}), None, name)
    executable = traces.executables[traces.choose(inputs)]
    first = [state[spec.name].copy() for spec in signature.state]
    first += [Keys(TEST_SEED).take()] * signature.draws
    outputs = executable.run([x.copy() for x in inputs], first)
    extents = np.array([outputs[n].shape[axis] for n, axis in signature.computed], INT64)
    sizes = bind_sizes(signature, [x.shape for x in inputs]) + executable.rooms
    return sizes, [*inputs, *outputs, *[extents] * bool(signature.computed)]
