"""`tensmith.verify` for ONNX: where does native code first part from the NumPy interpreter?"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tensmith.core.dtypes import FLOAT64, NARROW_FLOATS, Array
from tensmith.core.trees import FORWARD
from tensmith.core.verdict import Verdict
from tensmith.errors import TensmithError
from tensmith.frontends.onnx.inputs import bind, required_inputs
from tensmith.frontends.onnx.model import CompiledOnnx
from tensmith.frontends.onnx.reading import OnnxFile, Source, read
from tensmith.frontends.onnx.structure import in_order
from tensmith.options import read_options
from tensmith.runtime.signature import as_input

_TOLERANCE, _NARROW_TOLERANCE = 1e-3, 2e-2  # of the largest element
_MOST_TAPS = 64
_TAPPED = ("Conv", "Gemm", "MatMul", "LSTM", "GRU", "RNN", "Attention", "LayerNormalization")


def verify_source(
    source: Source,
    args: Any,
    kwargs: Any,
    outputs: Sequence[str] = (),
    threads: int | None = None,
    **others: Any,
) -> Verdict:
    if others:
        raise TensmithError(f"an ONNX model is verified without the option {next(iter(others))}")
    file = read(source)
    return verify_onnx(
        file, bind(required_inputs(file.proto), args, kwargs or {}), outputs, threads
    )


def verify_onnx(
    file: OnnxFile, feed: Mapping[str, Any], outputs: Sequence[str] = (), threads: int | None = None
) -> Verdict:
    """It compares the outputs. If one differs, a second build gives the layers' results too."""
    graph = file.proto.graph
    outputs = outputs or [x.name for x in graph.output]
    verdict = _compare(file, feed, outputs, threads)
    if verdict:
        return verdict
    nodes = in_order(graph, outputs, {x.name for x in (*graph.input, *graph.initializer)})
    layers = [
        x.output[0]
        for x in nodes
        if x.op_type.startswith(_TAPPED) and x.output[0] not in ("", *outputs)
    ]
    tapped = _compare(file, feed, [*layers[:: 1 + len(layers) // _MOST_TAPS], *outputs], threads)
    return replace(tapped, first_divergence=tapped.first_divergence or verdict.first_divergence)


def _compare(
    file: OnnxFile, feed: Mapping[str, Any], names: Sequence[str], threads: int | None
) -> Verdict:
    model = CompiledOnnx(file, read_options(threads=threads), outputs=names)
    build = model.run_with_build(feed)[1]
    entry = build.compiled.program.entries[FORWARD]
    arrays = [as_input(feed[x.name], x) for x in build.executable.signature.inputs]
    key = [np.array(0, np.int64)] * entry.draws  # Both draw the same numbers.
    pairs = list(
        zip(build.executable.run(arrays, key), entry.interpret([*arrays, *key])[0], strict=True)
    )
    errors = {name: _peak_error(*pair) for name, pair in zip(names, pairs, strict=True)}
    limits = (_NARROW_TOLERANCE if x.dtype in NARROW_FLOATS else _TOLERANCE for x, _ in pairs)
    first = next(
        (name for name, limit in zip(names, limits, strict=True) if not errors[name] <= limit), None
    )
    return Verdict(errors, first, "tensor", "the interpreter")


def _peak_error(got: Array, expected: Array) -> float:
    if got.shape != expected.shape or (got.dtype.kind in "biu" and (got != expected).any()):
        return np.inf
    a, b = got.astype(FLOAT64), expected.astype(FLOAT64)
    is_finite = np.isfinite(b)
    if not np.array_equal(a[~is_finite], b[~is_finite], equal_nan=True):
        return np.inf
    return float(
        np.abs(a[is_finite] - b[is_finite]).max(initial=0)
        / (np.abs(b[is_finite]).max(initial=0) or 1)
    )
