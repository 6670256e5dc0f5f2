"""The kernels of examples/kernels against PyTorch, and what their code is made of."""

import pytest
import torch
import torch.nn.functional as F
from oracle import small_integers
from torch.testing import assert_close

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
pytestmark = pytest.mark.parametrize("device", DEVICES)


def test_add(examples, either_way, device):
    for length in (0, 1, 1023, 1024, 5003):
        a, b = torch.randn(2, length, device=device)
        assert torch.equal(examples["add"](a, b), a + b)


def test_softmax(examples, either_way, device):
    for shape in ((3, 1), (5, 7), (2, 3, 100), (9, 781), (2, 1024)):
        x = 30 * torch.randn(shape, device=device)
        assert_close(examples["softmax"](x), x.softmax(-1))
    assert_close(examples["softmax"](x.half()), x.half().softmax(-1))


def test_layer_norm(examples, either_way, device):
    for shape in ((3, 2), (5, 255), (2, 3, 256), (4, 1300)):
        x, (gain, bias) = (
            torch.randn(shape, device=device) + 3,
            torch.randn(2, shape[-1], device=device),
        )
        assert_close(examples["layer_norm"](x, gain, bias), F.layer_norm(x, shape[-1:], gain, bias))
    assert_close(examples["layer_norm"](x, gain), F.layer_norm(x, shape[-1:], gain))


def test_matmul(examples, either_way, device):
    for m, k, n in ((128, 64, 128), (129, 65, 131), (3, 200, 17)):
        a, b = small_integers(m, k).to(device), small_integers(k, n).to(device)
        assert torch.equal(examples["matmul"](a, b), a @ b)
    assert torch.equal(examples["matmul"](b.T, a.T), (a @ b).T)
    assert torch.equal(examples["matmul"](a.half(), b.half()), (a @ b).half())


@pytest.mark.parametrize("causal", [False, True])
def test_attention(examples, either_way, causal, device):
    for queries, keys in ((64, 64), (70, 131), (130, 5)):
        q, (k, v) = (
            torch.randn(2, queries, 24, device=device),
            torch.randn(2, 2, keys, 24, device=device),
        )
        expected = F.scaled_dot_product_attention(q, k, v, is_causal=causal)
        assert_close(examples["attention"](q, k, v, causal), expected)


def test_persistent_softmax(examples, either_way, device):
    for shape in ((3, 781), (5, 9, 600)):
        x = 30 * torch.randn(shape, device=device)
        assert_close(examples["persistent_softmax"](x), x.softmax(-1))


@pytest.mark.long
def test_tuned_matmul_in_each_configuration(examples, either_way, device, monkeypatch):
    a, b = small_integers(70, 300).to(device), small_integers(300, 45).to(device)
    kernel = examples["tuned_matmul_kernel"]
    assert torch.equal(examples["tuned_matmul"](a, b), a @ b)
    for config in kernel.configs:
        monkeypatch.setattr(kernel, "configs", [config])
        assert torch.equal(examples["tuned_matmul"](a, b), a @ b)


def test_dropout(examples, either_way, device):
    x = (torch.rand(20_001, device=device) + 1).requires_grad_()
    y, other = (examples["SeededDropout"].apply(x, 0.3, seed) for seed in (5, 6))
    expected = x * (y != 0) / 0.7
    assert_close(y, expected)
    assert_close(*(torch.autograd.grad(z, x, x.detach()) for z in (y, expected)))
    assert abs((y == 0).float().mean() - 0.3) < 0.02
    assert abs(((y == 0) & (other == 0)).float().mean() - 0.09) < 0.02


def test_layer_norm_and_its_gradients(examples, either_way, device):
    for shape in ((3, 256), (5, 13, 200)):
        shapes = shape, shape[-1], shape[-1]
        inputs = [torch.randn(x, device=device, requires_grad=True) for x in shapes]
        ours = examples["LayerNorm"].apply(*inputs)
        theirs = F.layer_norm(inputs[0], shape[-1:], *inputs[1:])
        assert_close(ours, theirs)
        dy = torch.randn_like(ours) / 8
        assert_close(*(torch.autograd.grad(y, inputs, dy) for y in (ours, theirs)))
