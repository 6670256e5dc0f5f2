"""The host's simulation against LiteRT's reference kernels, and against eager."""

import os

import pytest
import torch
from hub import skipping_without_hub
from networks import Convnet, block, images, relative
from npu.oracles import LiteRT, assert_equals_litert, delegated, run_program
from npu.random_networks import random_network
from references import expected_errors
from torch import nn

from tensmith.models.example import example

SEEDS = range(int(os.environ.get("RANDOM_GRAPHS", 12)))


@pytest.mark.long
def test_mobilenetv2(tmp_path):
    subject = example(())
    fast = delegated(subject.eager, lambda: (images(1, 224),), samples=2, io="int8")
    (codes,) = assert_equals_litert(fast, subject.inputs.args, tmp_path)
    assert len(set(codes.flat)) > 100


@pytest.mark.long
def test_a_pretrained_resnet(tmp_path):
    from transformers import AutoModelForImageClassification

    with skipping_without_hub():
        model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").eval()
    fast = delegated(lambda x: model(x).logits, lambda: (images(1, 96),), io="int8")
    x = images(1, 96)
    (codes,) = assert_equals_litert(fast, [x], tmp_path)
    assert len(set(codes.flat)) > 30 and relative(fast(x), model(x).logits) < 0.1


@pytest.mark.parametrize("target", ["ethos-u55-128", "imxrt700"])
def test_a_keyword_spotter(target, tmp_path):
    """The DS-CNN of MLPerf Tiny, with 16 words so that Neutron takes its softmax."""
    stem = nn.ZeroPad2d((1, 1, 4, 5)), nn.Conv2d(1, 64, (10, 4), 2), nn.ReLU()
    pairs = [layer for _ in range(4) for layer in (block(64, 64, 3, groups=64), block(64, 64))]
    head = nn.AvgPool2d((25, 5)), nn.Flatten(), nn.Linear(64, 16), nn.Softmax(-1)
    model = nn.Sequential(*stem, *pairs, *head).requires_grad_(False)

    def sound(count=1):
        return (torch.randn(count, 1, 49, 10) + torch.randn(count, 1, 1, 10),)

    model(*sound(16))
    model.eval()[-2].weight.mul_(4)
    fast = delegated(model, sound, target, samples=16, io="int8")
    for inputs in (sound() for _ in range(5)):
        assert_equals_litert(fast, inputs, tmp_path)
        assert relative(fast(*inputs), model(*inputs)) < 0.1
    if target != "imxrt700":
        fast.save(tmp_path / "m.pte")  # Vela must take all that the rules allow.


@pytest.mark.needs("c++")
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.sample(3)
def test_a_random_network(seed, tmp_path):
    network, make = random_network(seed)
    target = ("ethos-u85-256", "ethos-u55-128", "ethos-u85-256", "imxrt700")[seed % 4]
    *data, inputs = (make() for _ in range(7))
    fast = delegated(network, iter(data).__next__, target, io=[None, "int8"][seed % 2 == 0])
    # A sample that calibration saw is hardly clipped, so rounding must explain its error.
    # The constant is for scales that TFLite fixes or shares, which are coarser than need be.
    seen, errors = data[0], expected_errors(network, data[0], "int8")
    for result, reference, error in zip(fast(*seen), network(*seen), errors, strict=True):
        assert relative(result, reference) < 3 * error + 0.025
    results = fast(*inputs)
    for result, reference in zip(results, network(*inputs), strict=True):
        assert relative(result, reference) < 0.3  # Five samples leave much of a new one clipped.
    if seed % 2:
        fast.export(tmp_path / "m.pte", deferred=True)
        torch.testing.assert_close(run_program(tmp_path / "m.pte", *inputs), results)
    elif not fast.left_on_cpu:
        assert_equals_litert(fast, inputs, tmp_path)
    if target != "imxrt700":
        fast.save(tmp_path / "m.pte")  # Vela must take all that the rules allow.


def test_a_tflite_file_has_float_ends_and_the_models_names(tmp_path):
    model, x = Convnet(), images(1)
    fast = delegated(model, lambda: (images(1),), samples=16)
    fast.save(tmp_path / "m.tflite")
    litert = LiteRT((tmp_path / "m.tflite").read_bytes())
    assert [end["name"] for end in (*litert.inputs, *litert.outputs)] == ["image", "output"]
    assert torch.equal(torch.from_numpy(litert(x.numpy())[0]), fast(x))
    assert relative(fast(x), model(x)) < 0.05


@pytest.mark.long
def test_the_error_is_ranked_by_module_and_can_be_bounded():
    model = Convnet()
    data = [(images(1),) for _ in range(16)]
    report = delegated(model, iter(data).__next__, samples=16).report()
    assert 0 < report.modules[-1].error < report.modules[0].error < 2 * report.error
    fast = delegated(model, iter(data).__next__, samples=16, max_error=report.error * 0.7)
    assert fast.report().error <= report.error * 0.7
    assert any("max_error" in problem.reason for problem in fast.left_on_cpu)
