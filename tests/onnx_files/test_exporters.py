"""Files as exporters and quantisers write them, and published ones."""

from functools import partial

import numpy as np
import onnx
import pytest
import torch
from hub import skipping_without_hub
from huggingface_hub import hf_hub_download
from onnxruntime import quantization
from torch import nn

import tensmith
from onnx_files.making import check, expected, normal


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.SiLU())
        self.up = nn.ConvTranspose2d(16, 16, 4, 2, 1)
        self.norm, self.qkv = nn.LayerNorm(16), nn.Linear(16, 48)

    def forward(self, x):
        small = self.stem(x)
        x = self.up(small) + nn.functional.interpolate(small, scale_factor=2.0, mode="bilinear")
        tokens = self.norm(x.flatten(2).transpose(1, 2))
        q, k, v = self.qkv(tokens).unflatten(2, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        return nn.functional.gelu(mixed + tokens)[:, -3:].mean(1)


def exported(model, x, path, dynamo=False, opset=14):
    axes = {0: "batch", 2: "height", 3: "width"}
    sizes = {"dynamic_shapes": (axes,)} if dynamo else {"dynamic_axes": {"x": axes}}
    options = {"input_names": ["x"], "dynamo": dynamo, "opset_version": opset}
    torch.onnx.export(model.eval(), (torch.from_numpy(x),), path, **options, **sizes)
    return path


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "dynamo, opset",
    [(False, 14), *(pytest.param(True, n, marks=pytest.mark.long) for n in (18, 23))],
)
def test_both_exporters_of_pytorch(dynamo, opset, tmp_path):
    path = exported(Mixed(), normal(2, 3, 8, 8), tmp_path / "m.onnx", dynamo, opset)
    compiled = check(path, {"x": normal(1, 3, 6, 10)}, {"x": normal(3, 3, 9, 4)})
    assert len(compiled._builds) == 1
    assert any("attention" in step.name for step in compiled.plan)


class Batches(quantization.CalibrationDataReader):
    def __init__(self):
        self.rest = ({"x": normal(1, 3, 12, 12, seed=n)} for n in range(8))

    def get_next(self):
        return next(self.rest, None)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["QDQ", "QOperator", "dynamic"])
@pytest.mark.sample(1)
def test_what_onnx_runtime_quantises_runs_in_integers(kind, tmp_path):
    layers = nn.Conv2d(3, 16, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(16, 32, 3, padding=1)
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 16))
    floats, path = exported(model, normal(1, 3, 12, 12), tmp_path / "f.onnx"), tmp_path / "q.onnx"
    if kind == "dynamic":
        quantization.quantize_dynamic(floats, path, weight_type=quantization.QuantType.QUInt8)
    else:
        options = {"per_channel": True, "reduce_range": True}
        options["activation_type"] = quantization.QuantType.QUInt8
        quantization.quantize_static(
            floats, path, Batches(), quantization.QuantFormat[kind], **options
        )
    compiled, feed = tensmith.compile(path, dump=tmp_path / "dump"), {"x": normal(3, 3, 12, 14)}
    (got,), (wanted,) = compiled.run(feed), expected(path, feed)
    # A tie that rounds the other way moves a result by one level of 255.
    assert np.abs(got - wanted).max() <= 1.01 * np.ptp(wanted) / 200
    last = sorted((tmp_path / "dump").glob("*update_in_place*"))[-1].read_text()
    products = [line for line in last.splitlines() if "narrow=" in line]
    assert len(products) == 3 and all("int32[" in line for line in products)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.sample(1)
def test_a_quantised_lstm_is_nearer_the_float_one_than_in_onnx_runtime(per_channel, tmp_path):
    feed, floats, path = {"x": normal(7, 1, 8)}, tmp_path / "f.onnx", tmp_path / "q.onnx"
    model, example = nn.LSTM(8, 16, bidirectional=True), (torch.from_numpy(feed["x"]),)
    torch.onnx.export(model, example, floats, input_names=["x"], dynamo=False)
    quantization.quantize_dynamic(floats, path, per_channel=per_channel, reduce_range=True)
    assert "DynamicQuantizeLSTM" in {x.op_type for x in onnx.load(path).graph.node}
    exact, theirs = expected(floats, feed)[0], expected(path, feed)[0]
    ours = tensmith.compile(path).run(feed)[0]
    assert distance(ours, theirs) < distance(theirs, exact) > distance(ours, exact)


def downloaded(repository, name):
    with skipping_without_hub():
        return hf_hub_download(repository, name)


def tokens(length, high):
    return np.random.default_rng(length).integers(1, high, (1, length))


def sentences(ids):
    return {"input_ids": ids, "attention_mask": ids // ids, "token_type_ids": ids * 0}


def distance(a, b):
    return np.linalg.norm(a - b) / np.linalg.norm(b)


@pytest.mark.long
def test_minilm():
    path = downloaded("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    compiled = check(path, sentences(tokens(7, 9999)), sentences(tokens(90, 9999).reshape(3, 30)))
    assert len(compiled._builds) == 1


@pytest.mark.long
def test_minilm_from_onnx_runtimes_optimiser():
    from onnxruntime.transformers.optimizer import optimize_model

    path = downloaded("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    model = optimize_model(path, "bert", 12, 384, opt_level=0).model
    assert {"Attention", "SkipLayerNormalization"} <= {x.op_type for x in model.graph.node}
    feed = sentences(tokens(90, 9999).reshape(3, 30))
    feed["attention_mask"][1, 20:] = 0
    check(model, feed)


@pytest.mark.long
def test_the_quantised_minilm_is_as_near_the_float_one_as_in_onnx_runtime():
    """One value that rounds the other way changes all later layers, so only the first is equal."""
    floats, path = (
        downloaded("Xenova/all-MiniLM-L6-v2", f"onnx/model{x}.onnx") for x in ("", "_quantized")
    )
    feeds = [sentences(tokens(n, 9999)) for n in range(20, 100, 10)]
    compiled = tensmith.compile(path)
    ours, theirs, exact = (
        np.concatenate([run(feed)[0] for feed in feeds], axis=1)
        for run in (compiled.run, partial(expected, path), partial(expected, floats))
    )
    assert distance(ours, exact) < 1.05 * distance(theirs, exact)
    assert distance(ours, theirs) < distance(theirs, exact)
    model = onnx.load(path)
    first = next(x for x in model.graph.node if x.op_type == "Softmax").output[0]
    model.graph.output[0].CopyFrom(onnx.helper.make_empty_tensor_value_info(first))
    check(model, feeds[0])


@pytest.mark.long
def test_kokoro():
    """It takes the phase of a spectrum's rounding noise, so it is compared on each side of that."""
    model = onnx.load(downloaded("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"))
    stft = next(x for x in model.graph.node if x.op_type == "STFT")
    name, graph = stft.output[0], model.graph
    feed = {"input_ids": tokens(14, 150), "style": normal(1, 256) / 10, "speed": np.float32([1])}
    graph.output.append(onnx.helper.make_empty_tensor_value_info(name))
    sound, spectrum = expected(model, feed)
    # Its source is the sine of a running sum of the pitch, in which rounding errors add up.
    assert distance(tensmith.compile(model, outputs=[name])(**feed), spectrum) < 1e-2
    graph.node.remove(stft)
    graph.output.pop()
    graph.input.append(onnx.helper.make_tensor_value_info(name, 1, [1, "frames", 11, 2]))
    assert distance(tensmith.compile(model)(**feed, **{name: spectrum}), sound) < 1e-4


@pytest.mark.long
def test_a_piper_voice():
    def feed(n):
        return {
            "input": tokens(n, 99),
            "input_lengths": np.array([n]),
            "scales": np.float32([0, 1, 0]),
        }

    path = downloaded("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
    assert len(check(path, feed(3), feed(40), tolerance=2e-4)._builds) == 1
