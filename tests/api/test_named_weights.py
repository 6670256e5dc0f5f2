"""Weights are stored once and in their own type, and new values need no new code."""

import gc
import weakref

import pytest
import torch
from networks import relative
from torch import nn

import tensmith
from tensmith import pipeline
from tensmith.runtime.tsm import read_artifact


class Tied(nn.Module):
    def __init__(self, words=1003, width=70):
        super().__init__()
        self.table, self.head = nn.Embedding(words, width), nn.Linear(width, words, bias=False)
        self.head.weight = self.table.weight

    def forward(self, ids):
        x = self.table(ids)
        return x, self.head(x.tanh())


def stored_bytes(fast, folder):
    fast.save(folder / "m.tsm")
    return read_artifact(folder / "m.tsm").weights.size


def packed(fast):
    return {x.names: x.data for x in fast._latest._runner._code.weights}


@pytest.fixture
def builds(monkeypatch):
    """Counts the runs of the compiler."""
    count, compile = [], pipeline.compile
    monkeypatch.setattr(pipeline, "compile", lambda *args: count.append(1) or compile(*args))
    return count


@pytest.mark.parametrize(
    ("dtype", "precision", "width", "bound"),
    [
        (torch.float32, "fp32", 4, 1e-6),
        (torch.bfloat16, "fp32", 2, 2e-3),
        (torch.float16, "fp32", 2, 3e-4),
        (torch.float32, "bf16", 2, 5e-3),
        (torch.float32, "fp8", 1, 0.05),
        (torch.float32, "int8", 1, 0.02),
    ],
    ids=str,
)
def test_tied_embeddings_stand_once(dtype, precision, width, bound, tmp_path):
    model, ids = Tied().to(dtype), torch.tensor([[0, 17, 1002], [500, 16, 15]])
    fast = tensmith.compile(model, (ids,), precision=precision)
    count = model.table.weight.numel()
    assert count * width <= stored_bytes(fast, tmp_path) < count * width * 1.25
    for got, expected in zip(fast(ids), model(ids), strict=True):
        assert relative(got.float(), expected.float()) < bound
    with pytest.raises(tensmith.TensmithError, match="out of range for a size of 1003"):
        fast(ids + 1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bit_weights_take_two_bytes_and_keep_their_values(dtype, tmp_path):
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.linear = (
                nn.Conv2d(32, 32, 3, bias=False),
                nn.Linear(144, 99, bias=False),
            )
            self.position = nn.Parameter(torch.randn(32, 144))

        def forward(self, x):
            return self.conv(x), self.linear(torch.eye(144, dtype=x.dtype)), self.position * x.sum()

    model, x = Mixed().to(dtype), torch.zeros(1, 32, 14, 14, dtype=dtype)
    x[0, 5, 7, 7] = 1  # So each result is one weight, the smallest included.
    with torch.no_grad():
        info = torch.finfo(dtype)
        model.linear.weight[0, :4] = torch.tensor([info.tiny, -info.tiny, info.max, info.min])
        model.linear.weight[1] *= 2.0**-12
    fast = tensmith.compile(model, (x,))
    assert stored_bytes(fast, tmp_path) < 2.2 * sum(x.numel() for x in model.parameters())
    torch.testing.assert_close(fast(x), model(x), rtol=0, atol=0)


def test_builds_for_other_shapes_share_their_weights_and_let_them_go():
    model = nn.Sequential(nn.Linear(64, 300), nn.ReLU(), nn.Linear(300, 8))
    fast = tensmith.compile(model, (torch.randn(2, 64),))
    first = packed(fast)
    fast(torch.randn(40, 64))
    assert len(fast._builds) == 2 and all(x is first[names] for names, x in packed(fast).items())
    watched = weakref.ref(first["0.weight",])
    del fast, first
    gc.collect()
    assert watched() is None


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_new_values_are_packed_alone_and_run_no_compiler(precision, builds):
    layers = nn.Conv2d(32, 32, 3), nn.BatchNorm2d(32), nn.Flatten(), nn.Linear(32 * 196, 6)
    model, x = nn.Sequential(*layers).eval(), torch.randn(1, 32, 16, 16)
    fast = tensmith.compile(model, (x,), precision=precision)
    before = packed(fast)
    with torch.no_grad():
        model[1].running_var.uniform_(0.1, 4)
    got, after = fast(x), packed(fast)
    assert len(builds) == 1
    for names, data in after.items():
        assert (data is before[names]) != ("1.running_var" in names)
    assert torch.equal(got, tensmith.compile(model, (x,), precision=precision)(x))


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.norm.weight[0].zero_(),  # A scale of 0 would hide the infinity.
        lambda model: model.mask[1].fill_(False),
        lambda model: model.order[0].fill_(9),
    ],
    ids=["scale", "mask", "index"],
)
def test_values_that_the_code_depends_on_get_a_new_build(change, builds):
    class Picky(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4)
            self.mask, self.order = nn.Buffer(torch.ones(4).bool()), nn.Buffer(torch.arange(4))

        def forward(self, x):
            shift = self.norm.bias[self.order]
            return torch.where(self.mask[None], self.norm(self.linear(x)), 1) + shift

    model, x = Picky().eval(), torch.tensor([[1, 2, 3, 4], [torch.inf, 0, 0, 0]])
    fast = tensmith.compile(model, (x,))
    with torch.no_grad():
        change(model)
    if model.order.max() > 3:
        with pytest.raises(tensmith.TensmithError, match="out of range"):
            fast(x)
    else:
        torch.testing.assert_close(fast(x), model(x), equal_nan=True)
    assert len(builds) == 2
