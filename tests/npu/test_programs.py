"""Deferred programs in the stock ExecuTorch runtime."""

import pytest
import torch
import torch.nn.functional as F
from networks import Convnet, Encoder, images, relative, sentences
from npu.oracles import delegated, run_program
from torch import nn

from tensmith import TensmithError
from tensmith.frontends.torch.internals import tree_leaves
from tensmith.targets.executorch.summary import read_program

pytestmark = pytest.mark.needs("c++")


def deferred(fast, folder):
    report = fast.export(folder / "m.pte", deferred=True)
    return folder / "m.pte", report


@pytest.mark.long
def test_an_undelegated_operator_in_the_middle(tmp_path):
    model = Convnet()
    model.expand.append(nn.PReLU(40).requires_grad_(False))
    model.expand.append(nn.Softsign())
    fast = delegated(model, lambda: (images(1),), "imxrt700", samples=16)
    path, report = deferred(fast, tmp_path)
    assert report.regions > 1 and "aten::abs.out" in report.operators
    for x in (images(1) for _ in range(5)):
        assert torch.equal(run_program(path, x)[0], fast(x))
        assert relative(fast(x), model(x)) < 0.1


def test_a_transformer(tmp_path):
    model, inputs = Encoder(), sentences(2)
    inputs[1][0, 15:] = inputs[1][1] = 0
    fast = delegated(model, lambda: sentences(2), samples=12)
    assert relative(run_program(deferred(fast, tmp_path)[0], *inputs)[0], fast(*inputs)) < 2e-3
    assert relative(fast(*inputs), model(*inputs)) < 0.05


def test_int8_ends_need_no_operator_and_have_methods_for_their_scales(tmp_path):
    fast, x = delegated(Convnet(), lambda: (images(1),), io="int8"), images(1)
    path, report = deferred(fast, tmp_path)
    assert read_program(path)[1].plans[0].instructions == ["delegate 0: TfliteBackend"]
    (step,), (zero,), (last_step,), (last_zero,) = (
        run_program(path, method=f"{end}0_{name}")
        for end in ("input", "output")
        for name in ("scale", "zp")
    )
    (codes,) = run_program(path, ((x / step).round() + zero).clamp(-128, 127).to(torch.int8))
    assert torch.equal((codes.float() - last_zero) * last_step, fast(x))
    assert f"input0_scale is {step!r}" in str(report) and report.operators == ()


def test_outputs_that_share_their_bytes(tmp_path):
    def model(x, unused):
        y = x.tanh()
        return y, y.flatten(), y, x.flatten(), y.mT, x, torch.ones(2)

    inputs = torch.randn(2, 3, 4), torch.zeros(1)
    fast = delegated(model, lambda: inputs)
    torch.testing.assert_close(
        run_program(deferred(fast, tmp_path)[0], *inputs), list(fast(*inputs)), rtol=0, atol=0
    )
    assert fast.export(tmp_path / "m.pte").regions == 1


PLACES = torch.tensor([[2, 0], [1, -1]])
ON_THE_CPU = {
    "functions": lambda x: [
        f(x.abs() + 1) for f in (torch.sqrt, torch.log, torch.erf, torch.atan, torch.cos)
    ],
    "rounding": lambda x: [
        (x * 3).round(),
        x.floor(),
        x.ceil(),
        x % 0.7,
        (x * 0).signbit(),
        F.gelu(x, approximate="tanh"),
    ],
    "logic": lambda x: [
        (x > 0) ^ (x <= 1),
        ~(x == 0) | (x != x),
        torch.where(x < 0, x, 2),
        (x > 2).any(-1),
    ],
    "integers": lambda x: [
        (n := (x * 9).long()) // 4,
        n << 2,
        n >> 1,
        n & 5,
        n.abs() % 3,
        n.sum(1),
        n.to(torch.int8),
    ],
    "reductions": lambda x: [
        x.sum((0, 2)),
        x.amin(1),
        x.prod(1),
        x.argmax(-1),
        x.cumsum(2),
        x.var(),
        *x.topk(2),
    ],
    "views": lambda x: [
        x.flip(1),
        x[..., 1::2],
        x.flip(3)[..., ::3],
        x.expand(2, *x.shape),
        x.unfold(3, 3, 2),
        x.permute(2, 0, 3, 1),
    ],
    "movement": lambda x: [
        F.pad(x, (1, 2), value=3),
        F.pad(x, (1, 1, 2, 0), "reflect"),
        torch.cat([x, x], 2),
        x[:, PLACES],
        x.index_add(1, PLACES[0], x[:, :2]),
    ],
    "products": lambda x: [
        x @ x.mT,
        x[0, 0] @ x.mT,
        x @ x[0, 0].T,
        F.scaled_dot_product_attention(x, x, x, is_causal=True),
    ],
    "windows": lambda x: [
        F.conv2d(x, x[:, :, :2, :3], None, 2, 1),
        F.conv1d(x[0], x[1, :, :, :2], dilation=2),
        F.max_pool2d(x, 2, 1, 1, 2),
        F.avg_pool1d(x[0], 3, 2, 1),
        F.conv_transpose2d(
            x, x[:, :2, :2, :2].transpose(0, 1)[:, :1].repeat(2, 1, 1, 1)[:3], stride=2
        ),
    ],
    "layers": lambda x: [
        F.layer_norm(x, [6]),
        x.log_softmax(1),
        F.interpolate(x, (7, 9), mode="bicubic"),
        x.half().float(),
        x.double() / 3,
    ],
}


@pytest.mark.parametrize("name", ON_THE_CPU)
@pytest.mark.sample(5)
def test_portable_kernels_agree_with_eager(name, tmp_path):
    class Model(nn.Module):
        def forward(self, x):
            return ON_THE_CPU[name](x)

    model, x = nn.Sequential(Model()), torch.randn(2, 3, 5, 6)
    path, report = deferred(delegated(model, lambda: (x,), samples=1, keep_float=["0"]), tmp_path)
    assert report.regions == 0 and "Nothing runs on the NPU" in str(report)
    torch.testing.assert_close(run_program(path, x), tree_leaves(model(x)))


def test_portable_kernels_are_exact_at_the_edges(tmp_path):
    class Model(nn.Module):
        def forward(self, n, d, x):
            n, pairs = n[:, None], n[:, None] + d
            quotients = n // d, n % d, n.div(d, rounding_mode="trunc"), n.fmod(d)
            sums = pairs.sum(1), pairs.int().sum(0, dtype=torch.int32), pairs.double().sum(1)
            return *quotients, *sums, 1 / x.abs(), x[:, None].atan2(x)

    class Holder(nn.Sequential):
        def forward(self, *inputs):
            return self[0](*inputs)

    model, x = Model(), torch.tensor([0.0, -0.0, 1.0, -1.0])
    n = torch.tensor([0, 1, -1, 6, -7, 2**24 + 1, 2**53 + 1, -(2**53) - 1, 2**59 + 3])
    inputs = n, torch.tensor([1, -1, 2, -3, 2**55 + 1]), x
    fast = delegated(Holder(model), lambda: inputs, samples=1, keep_float=["0"])
    results = run_program(deferred(fast, tmp_path)[0], *inputs)
    for got, expected in zip(results, model(*inputs), strict=True):
        slack = 4 * torch.finfo(got.dtype).eps if got.is_floating_point() else 0
        torch.testing.assert_close(got, expected, rtol=slack, atol=0)


def test_what_fails_in_eager_fails_on_the_board(tmp_path):
    table = torch.randn(5, 2)

    def model(n):
        added = table.index_add(0, n[1], table[:2])
        return F.embedding(n[0], table), added, F.one_hot(n[2], 5), 7 % n[3], table[n[4]]

    good = torch.tensor([[4, 0], [4, 0], [4, 0], [1, 2], [-1, -5]])
    fast = delegated(model, lambda: (good,), samples=1)
    path, _ = deferred(fast, tmp_path)
    torch.testing.assert_close(run_program(path, good), list(model(good)))
    for row, value in ((0, -1), (1, -1), (2, 5), (3, 0), (4, -6)):
        bad = good.clone()
        bad[row, 1] = value
        for way in (model, fast, lambda n: run_program(path, n)):
            with pytest.raises((RuntimeError, IndexError)):
                way(bad)


def test_an_infinity_saturates_on_its_way_to_the_npu(tmp_path):
    def model(x):
        return x.expm1().tanh() + x.sinh().sigmoid()

    fast = delegated(model, lambda: (torch.randn(8),), range_check=False)
    x = torch.tensor([1, -1, 0, 30, 60, 100, 1e30, -100])
    path, report = deferred(fast, tmp_path)
    assert report.regions == 1 and fast(x)[5] > 1.5
    assert torch.equal(run_program(path, x)[0], fast(x))


@pytest.mark.parametrize("after", [torch.clone, torch.sin])
def test_a_nan_on_its_way_to_the_npu_fails_the_call(after, tmp_path):
    linear, x = nn.Linear(8, 4), torch.rand(2, 8)
    fast = delegated(lambda x: linear(after(x.sqrt())), lambda: (torch.rand(2, 8),))
    path, _ = deferred(fast, tmp_path)
    assert torch.equal(run_program(path, x)[0], fast(x))
    for place in (0, 7, 15):
        with pytest.raises(RuntimeError):
            run_program(path, x.put(torch.tensor(place), torch.tensor(-1.0)))


def test_a_max_pool_on_the_cpu_keeps_a_nan(tmp_path):
    model, x = nn.Sequential(nn.MaxPool2d(2, 1, 1, 2)), torch.randn(1, 2, 5, 5)
    path, _ = deferred(delegated(model, lambda: (x,), samples=1), tmp_path)
    x[0, 0, 2, 2], x[0, 1, 1, 1] = torch.nan, torch.inf
    torch.testing.assert_close(run_program(path, x)[0], model(x), equal_nan=True)


def test_a_transform_and_a_complex_result_are_refused_by_name(tmp_path):
    fast = delegated(lambda x: torch.fft.rfft(x), lambda: (torch.randn(3, 4),))
    with pytest.raises(TensmithError, match=r"_fft_r2c.*no portable kernel"):
        fast.save(tmp_path / "m.pte")
    fast = delegated(lambda x: torch.complex(x, x), lambda: (torch.randn(3, 4),))
    with pytest.raises(TensmithError, match=r"aten.complex.*no complex64"):
        fast.save(tmp_path / "m.pte")


def test_a_factorisation_is_refused_by_name(tmp_path):
    fast = delegated(lambda x: torch.linalg.det(x), lambda: (torch.randn(3, 4, 4),))
    with pytest.raises(TensmithError, match=r"_linalg_det.*no portable kernel"):
        fast.save(tmp_path / "m.pte")


def test_what_has_no_portable_kernel_is_listed(tmp_path):
    fast = delegated(lambda x: (x.sort().values, x.cumprod(1)), lambda: (torch.randn(3, 4),))
    with pytest.raises(
        TensmithError, match=r"2 operations\n.*no stable sort\n.*cumprod.*no other scan"
    ):
        fast.save(tmp_path / "m.pte")
    assert not any(tmp_path.iterdir())
