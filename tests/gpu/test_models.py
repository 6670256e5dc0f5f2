"""Random programs and small whole models against eager, and their kernels as GPU binaries."""

import os
import random

import pytest
import torch
import torch.nn.functional as F
from gpu.harness import BINARIES, assert_same, check, compile_kernels, executable_of
from networks import Convnet, Encoder, images, sentences
from oracle import small_integers
from random_graphs import WHOLE, program_of
from torch import nn
from torch.export import Dim

import tensmith
from examples.kernels.matmul import matmul
from examples.kernels.softmax import softmax

EXAMPLES = int(os.environ.get("RANDOM_GRAPHS", "6"))
HALVES = torch.bfloat16, torch.float16


class Decoder(nn.Module):
    """With rotary positions, shared key heads, a gated layer and tied weights."""

    def __init__(self):
        super().__init__()
        self.words, self.norm = nn.Embedding(50, 32), nn.RMSNorm(32, eps=1e-5)
        self.mix, self.up, self.down = nn.Linear(32, 64), nn.Linear(32, 80), nn.Linear(40, 32)
        self.eval().requires_grad_(False)

    def forward(self, ids):
        x, steps = self.words(ids), torch.arange(ids.shape[1], device=ids.device)
        angles = steps[:, None] * 0.5 ** torch.arange(4, device=ids.device).repeat(2)
        heads = self.mix(self.norm(x)).unflatten(-1, (8, 8)).transpose(1, 2)
        turned = torch.cat([-heads[:, :6, :, 4:], heads[:, :6, :, :4]], -1)
        rotated = heads[:, :6] * angles.cos().to(x.dtype) + turned * angles.sin().to(x.dtype)
        queries, keys = rotated.split([4, 2], 1)
        y = F.scaled_dot_product_attention(
            queries, keys, heads[:, 6:], is_causal=True, enable_gqa=True
        )
        x = x + y.transpose(1, 2).flatten(2)
        gate, value = self.up(self.norm(x)).chunk(2, -1)
        return F.linear(x + self.down(F.silu(gate) * value), self.words.weight).log_softmax(-1)


MODELS = {
    "convnet": lambda: (Convnet(), images(1, 16)),
    "encoder": lambda: (Encoder(), *sentences(2)),
    "decoder": lambda: (Decoder(), torch.randint(50, (2, 9))),
    "lstm": lambda: (
        nn.LSTM(8, 12, bidirectional=True).requires_grad_(False),
        torch.randn(4, 2, 8),
    ),
}


def in_type(name, dtype):
    model, *inputs = MODELS[name]()
    return model.to(dtype), *(x.to(dtype) if x.is_floating_point() else x for x in inputs)


@pytest.mark.parametrize("seed", range(EXAMPLES))
def test_random_programs(seed, device):
    draw = random.Random(seed)
    x = small_integers(draw.randint(1, 2), *(draw.choice([1, 3, 8, 13]) for _ in range(3)))
    # cuDNN may pick an algorithm that transforms its operands, and is not exact on whole numbers.
    with torch.backends.cudnn.flags(enabled=False):
        check(program_of(draw, WHOLE, [x]), x, device=device, tolerance=0)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [*((name, torch.float32) for name in MODELS), *zip(MODELS, HALVES * 2, strict=True)],
    ids=str,
)
def test_whole_models(name, dtype, device):
    fast = check(*in_type(name, dtype), device=device)
    matrices = [x for x in executable_of(fast)._weights if x.ndim > 1 and x.numel() > 150]
    assert {x.dtype for x in matrices} == {dtype}
    if name in ("encoder", "decoder") and dtype != torch.float32:
        assert "dtype=torch.float32" not in fast.source


@pytest.mark.parametrize("name", ["decoder", "lstm"])
def test_one_build_serves_all_lengths(name, device):
    model, x = MODELS[name]()
    axis = int(name == "decoder")
    fast = check(model, x, device=device, dynamic_shapes=({axis: Dim("length", max=500)},))
    source, model = fast.source, model.to(device)
    for length in (1, 2, 7):
        other = x.index_select(axis, torch.arange(length) % x.shape[axis]).to(device)
        assert_same(fast(other), model(other))
    assert fast.source is source and "size0" in source


def test_images_of_any_size(device):
    layers = nn.Conv2d(3, 4, 3, 2, 1), nn.GroupNorm(2, 4), nn.MaxPool2d(3, 2, 1), nn.Flatten(2)
    model, axes = nn.Sequential(*layers).to(device), {0: Dim.AUTO, 2: Dim.AUTO, 3: Dim.AUTO}
    fast = check(model, images(2, 12), device=device, dynamic_shapes=(axes,))
    other = torch.randn(3, 3, 29, 18, device=device)
    assert_same(fast(other), model(other))
    assert len(fast._builds) == 1


@pytest.mark.parametrize("target", BINARIES)
@pytest.mark.parametrize(("name", "dtype"), [("convnet", "float16"), ("decoder", "bfloat16")])
@pytest.mark.sample(2)
def test_every_kernel_compiles(name, dtype, target):
    model, *inputs = in_type(name, getattr(torch, dtype))
    kernels = compile_kernels(tensmith.compile(model, inputs, target="cuda"), target)
    assert len(kernels) > 5 and all(x.asm[BINARIES[target]] for x in kernels.values())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_users_kernels_go_to_triton_with_the_model(device, dtype):
    def model(x, rows=softmax, product=matmul):
        y = rows(x.T + 1)
        return product(y, x * 2), y

    x = torch.randn(20, 9).to(device, dtype)
    axes = {"x": {1: Dim("columns", min=2, max=99)}}
    fast = tensmith.compile(lambda x: model(x), (x,), target="cuda", dynamic_shapes=axes)
    for given in (x, x.repeat(1, 3)):
        expected = model(given, lambda x: x.softmax(-1), torch.mm)
        torch.testing.assert_close(
            fast(given), expected, rtol=1e-5, atol=4 * torch.finfo(dtype).eps
        )
    assert {"softmax_kernel", "matmul_kernel"} < {step.name for step in fast.plan}
