"""Lower precisions, as a user asks for them."""

import numpy as np
import pytest
import torch
import transformers
from networks import Convnet, Encoder, images, relative, sentences
from torch import nn
from torch.export import Dim

import tensmith
from tensmith import TensmithError
from tensmith.models.example import example

ERRORS = {"int8": 0.03, "bf16": 0.01, "fp8": 0.07}  # a few roundings of each


def names(fast):
    return [step.name for step in fast.plan]


def assert_all_integer(fast):
    first, *middle, last = names(fast)
    assert (first, last) == ("quantize", "dequantize")
    assert all(name.endswith("_int8") for name in middle), middle


def test_a_network_stays_in_integers_through_adds_concats_and_pools():
    model, x = Convnet(), images(4)
    fast = tensmith.compile(model, (x,), precision="int8", calibration=[images(64)])
    assert_all_integer(fast)
    assert [step.modules.count("stem.2") for step in fast.plan].count(1) == 1
    assert 1e-4 < relative(fast(x), model(x)) < ERRORS["int8"]


@pytest.mark.long
def test_mobilenetv2_is_one_quantize_integer_steps_and_one_dequantize():
    subject = example(())
    (x,) = subject.inputs.args
    assert_all_integer(tensmith.compile(subject.eager, (x,), precision="int8", calibration=[x]))


@pytest.mark.parametrize("precision", ERRORS)
@pytest.mark.long
def test_a_convolutional_network_takes_dynamic_shapes(precision):
    model, axes = (
        Convnet(),
        {0: Dim("B", max=8), 2: Dim("H", min=16, max=64), 3: Dim("W", min=16, max=64)},
    )
    data = [images(8), images(8, 20), images(8, 48)] if precision == "int8" else None
    fast = tensmith.compile(
        model, (images(2),), precision=precision, calibration=data, dynamic_shapes=(axes,)
    )
    for x in (images(3, 23), images(1, 41)):
        assert 1e-5 < relative(fast(x), model(x)) < 2 * ERRORS[precision]
        assert torch.equal(fast(x)[:1], fast(x[:1]))


@pytest.mark.parametrize("precision", ERRORS)
def test_a_transformer_needs_no_data(precision):
    model, inputs = Encoder(), sentences(2)
    fast = tensmith.compile(model, inputs, precision=precision)
    assert names(fast).count(f"matmul_{precision}") == 3
    assert 1e-4 < relative(fast(*inputs), model(*inputs)) < ERRORS[precision]


def test_precision_is_not_lowered_unless_asked_for():
    fast = tensmith.compile(Encoder(), sentences(2))
    assert names(fast).count("matmul") == 3


def test_smoothing_tames_a_channel_of_outliers():
    model, data = Encoder(), [sentences(2) for _ in range(8)]
    model.norm.weight[5], model.norm.bias[5] = 100, 300
    model.up.weight[:, 5] /= 100
    inputs = sentences(2)
    plain, smoothed = (
        relative(tensmith.compile(model, precision="int8", calibration=x)(*inputs), model(*inputs))
        for x in (None, data)
    )
    assert smoothed < ERRORS["int8"] < plain / 3


@pytest.mark.parametrize("precision", ERRORS)
@pytest.mark.long
def test_a_row_of_minilm_depends_on_neither_its_batch_nor_its_padding(precision, tmp_path):
    """MiniLM's layers, with random weights and two of the six."""
    config = transformers.BertConfig(
        vocab_size=200, hidden_size=384, num_hidden_layers=2, intermediate_size=1536
    )
    model = transformers.BertModel(config, add_pooling_layer=False).eval().requires_grad_(False)
    axes = {0: Dim("B", max=8), 1: Dim("L", max=64)}
    data = [sentences(2, 9), sentences(3, 30)] if precision == "int8" else None
    fast = tensmith.compile(
        model, sentences(2), precision=precision, calibration=data, dynamic_shapes=(axes, axes)
    )
    fast.save(tmp_path / "m.tsm")
    loaded = tensmith.load(tmp_path / "m.tsm")
    ids, mask = sentences(3, 37)
    mask[1, 11:] = 0
    together = loaded(ids.numpy(), mask.numpy())["last_hidden_state"]
    alone = loaded(ids[1:2, :11].numpy(), mask[1:2, :11].numpy())["last_hidden_state"]
    np.testing.assert_array_equal(together[1:2, :11], alone)
    assert relative(together, model(ids, mask).last_hidden_state) < ERRORS[precision]


def test_narrow_weights_shrink_the_file(tmp_path):
    model, sizes = nn.Sequential(nn.Linear(1024, 2048), nn.Linear(2048, 512)), {}
    for precision in ("fp32", *ERRORS):
        tensmith.compile(model, (torch.ones(1, 1024),), precision=precision).save(tmp_path / "m")
        sizes[precision] = (tmp_path / "m").stat().st_size
    assert max(sizes["fp8"], sizes["int8"], sizes["bf16"] / 2) < 0.26 * sizes["fp32"]


def test_a_row_with_a_nan_spoils_only_itself():
    model, x = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 8)), torch.randn(3, 32)
    x[1, 4] = torch.nan
    for precision in ERRORS:
        result = tensmith.compile(model, precision=precision)(x)
        assert torch.equal(result.isnan(), model(x).isnan())


def test_keep_float_exempts_modules_and_refuses_a_slip():
    model, x = Convnet(), images(2)
    options = {"precision": "int8", "calibration": [images(16)]}
    fast = tensmith.compile(model, (x,), keep_float=["stem", "cl*"], **options)
    for step in fast.plan:
        if {"stem.0", "classifier", "head.0"} & set(step.modules) and "quantize" not in step.name:
            assert step.name.endswith("_int8") == ("head.0" in step.modules)
    assert relative(fast(x), model(x)) < ERRORS["int8"]
    with pytest.raises(TensmithError, match="'stme' matches no module"):
        tensmith.compile(model, (x,), keep_float=["stme"], **options)


@pytest.fixture
def fragile():
    """The rows of one layer hold a large weight, for an input that is always 0."""
    model = nn.Sequential(*(nn.Linear(32, 32) for _ in range(4))).requires_grad_(False)
    model[1].weight[0], model[1].bias[0], model[2].weight[:, 0] = 0, 0, 300
    return model, [torch.randn(8, 32) for _ in range(12)]


def test_the_report_names_the_fragile_module(fragile):
    model, data = fragile
    fast = tensmith.compile(model, (data[0],), precision="int8", calibration=data)
    report, unseen = fast.report(), torch.randn(8, 32)
    assert report.samples == 2
    assert [x.module for x in report.modules][:1] == ["2"]
    assert report.modules[0].error > 2 * report.modules[1].error
    assert str(report).splitlines()[2].endswith("int8  2")
    assert fast.report([unseen]).error == pytest.approx(relative(fast(unseen), model(unseen)), 1e-3)


def test_max_error_widens_only_what_it_must(fragile):
    model, data = fragile
    fast = tensmith.compile(model, (data[0],), calibration=iter(data), max_error=0.03)
    report = fast.report()
    assert report.error <= 0.03
    assert {x.module: x.precision for x in report.modules} == {
        "0": "int8", "1": "int8", "2": "bf16", "3": "int8"
    }  # fmt: skip
    with pytest.raises(TensmithError, match=r"max_error=1e-09: the closest.* error of 0\.00"):
        tensmith.compile(model, (data[0],), calibration=data, max_error=1e-9)


def test_new_weights_are_calibrated_again():
    model, data = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), [torch.randn(64, 8)]
    fast, x = tensmith.compile(model, precision="int8", calibration=data), data[0]
    fast(x)
    with torch.no_grad():
        model[0].weight.mul_(50)
    assert relative(fast(x), model(x)) < ERRORS["int8"]


def test_torch_compile_takes_a_precision():
    model, inputs = Encoder(), sentences(2)
    torch.compiler.reset()
    fast = torch.compile(model, backend="tensmith", options={"precision": "int8"})
    assert 1e-4 < relative(fast(*inputs), model(*inputs)) < ERRORS["int8"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "int3"}, "one of fp32, bf16, fp8, int8, int4"),
        ({"precision": "int8"}, "convolutions in int8 need data"),
        ({"calibration": [torch.ones(1)]}, "needs a lower precision"),
        ({"max_error": 0.1}, "needs calibration data"),
        ({"max_error": float("nan"), "calibration": []}, "a number from 0 up"),
        ({"precision": "bf16", "keep_float": "stem"}, "a list of patterns"),
        ({"precision": "int8", "calibration": torch.ones(1)}, "an iterable of batches"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(TensmithError, match=message):
        tensmith.compile(Convnet(), (images(1),), **options)
