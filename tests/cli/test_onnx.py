"""`tensmith compile` and `bench` on an ONNX file."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx_files.making import assert_same, expected, normal, parsed

import tensmith

TEXT = "g (float[N, 3, H, W] x) => (y) { t = Conv(x, w)  r = Relu(t)  y = GlobalAveragePool(r) }"


@pytest.fixture
def model(cli):
    model = parsed(TEXT, w=normal(16, 3, 3, 3))
    onnx.save(model, "m.onnx")
    return model


def test_sizes_are_dynamic_unless_they_are_given(cli, model):
    x = normal(2, 3, 9, 7)
    assert "Verified" in cli.succeeds("compile", "m.onnx", "--verify")
    assert_same([tensmith.load("m.tsm")(x)], expected(model, {"x": x}))
    cli.succeeds("compile", "m.onnx", "--input-shape", "B:1..2,3,9,7", "--keep-output", "t")
    assert tensmith.load("m.tsm")(x).shape == (2, 16, 7, 5)
    with pytest.raises(tensmith.TensmithError, match="from 1 to 2"):
        tensmith.load("m.tsm")(normal(3, 3, 9, 7))
    assert "a call" in cli.succeeds("bench", "m.onnx", "--input-shape", "1x3x8x8")


@pytest.mark.parametrize(
    "output, options",
    [("m.c", ["--target", "cortex-m55"]), ("m.pte", ["--target", "ethos-u55-128", "--delegate"])],
)
@pytest.mark.sample(1)
def test_calibrated_for_a_small_target(cli, model, output, options):
    np.save("data.npy", normal(20, 3, 8, 8))
    calibrated = "--precision", "int8", "--calibration", "data.npy", "--input-shape", "1x3x8x8"
    assert "error" in cli.succeeds("compile", "m.onnx", "-o", output, *calibrated, *options)
    assert Path(output).stat().st_size > 16 * 27


def test_mistakes(cli, model):
    assert "expected shape" in cli.fails("compile", "m.onnx", "--input-shape", "1x4x8x8")
    assert "a shape for 'z'" in cli.fails("compile", "m.onnx", "--input-shape", "z=1x3x8x8")
    assert "is float32" in cli.fails("compile", "m.onnx", "--input-shape", "1x3x8x8:int64")
    assert "no tensor 'z'" in cli.fails("compile", "m.onnx", "--keep-output", "z")
