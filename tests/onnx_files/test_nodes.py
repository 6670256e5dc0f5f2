"""ONNX's node tests, as they are and with every size dynamic. `make test` draws a few of each."""

import math
import os

import numpy as np
import pytest
import rotation
from onnx import helper

from onnx_files import nodes
from tensmith.compat import onnx_backend

_IS_WHOLE = bool(os.environ.get("ALL_OPERATORS"))
_PARTS = 8 if _IS_WHOLE else 1


@pytest.mark.parametrize("part", range(_PARTS))
@pytest.mark.parametrize("is_dynamic", [False, True], ids=["static", "dynamic"])
def test_a_case_is_right_or_known_to_be_refused(is_dynamic, part):
    names, gaps = sorted(nodes.cases()), nodes.known_gaps()
    assert len(names) == gaps["cases"]
    taken = names[part::_PARTS] if _IS_WHOLE else rotation.drawn(f"{is_dynamic}", names, 24)
    refused = {name: reason for name in taken if (reason := nodes.refusal_of(name, is_dynamic))}
    assert refused.keys() == gaps["refused"].keys() & taken, refused


def test_the_cases_that_expect_rounding_errors_agree_with_float64():
    for name in filter(nodes.ROUNDED.fullmatch, nodes.cases()):
        case = nodes.cases()[name]
        inputs = nodes.arrays(case.data_sets[0][0])
        (got,), x = onnx_backend.run_model(case.model, inputs), inputs[0].astype(float)
        if "dft" in name:
            z = np.fft.ifft(x[..., 0] + 1j * x[..., 1], axis=1)
            exact, largest = np.stack([z.real, z.imag], -1), np.abs(x).max()
        else:
            largest = np.abs(x * inputs[1])
            exact = x * inputs[1] * np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2
        assert (np.abs(got - exact) <= 4 * np.finfo(np.float32).eps * largest).all(), name


def test_the_backend_runs_a_lone_node():
    x = np.array([-1, 2], np.float32)
    results = onnx_backend.run_node(helper.make_node("Relu", ["x"], ["y"]), [x])
    assert results["y"].tolist() == [0, 2]
    assert onnx_backend.supports_device("CPU") and not onnx_backend.supports_device("CUDA")
