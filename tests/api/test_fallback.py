"""Leaving work to PyTorch: `fallback=True`, and the backend of torch.compile."""

import subprocess
import sys
import warnings

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.special import bessel_j0
from torch.testing import assert_close

import tensmith
from tensmith import TensmithError


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(4, 4), nn.Linear(3, 2)

    def forward(self, x):
        y = self.first(x).relu()
        spectrum = torch.fft.rfft(y).abs()
        return self.last(spectrum) + y[y > 0.1].sum(), y.nonzero(), bessel_j0(y.T).T.reshape(-1), x


@pytest.mark.parametrize("axes", [None, ({0: Dim("B")},)])
def test_fallback_shows_in_the_plan_warns_once_and_cannot_be_saved(axes, tmp_path):
    model = Mixed()
    fast = tensmith.compile(model, fallback=True, dynamic_shapes=axes)
    with pytest.warns(UserWarning) as caught:
        for rows in (5, 5, 2):
            x = torch.randn(rows, 4)
            assert_close(fast(x), model(x))
    assert len(caught) == 1 and "aten.nonzero" in str(caught[0].message)
    assert [step.name for step in fast.plan].count("matmul") == 2
    assert any(
        step.name == "pytorch" and step.ops == ("aten.special_bessel_j0.default",)
        for step in fast.plan
    )
    with pytest.raises(TensmithError, match=r"(?s)cannot be saved.*bessel_j0"):
        fast.save(tmp_path / "m.tsm")
    assert not list(tmp_path.iterdir())


@pytest.fixture
def dynamo():
    torch.compiler.reset()
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("error", ".*in PyTorch")
        yield lambda model, **options: torch.compile(model, backend="tensmith", **options)


@pytest.mark.long
def test_the_backend_is_found_with_no_import():
    script = (
        "import torch; print(torch.compile(torch.neg, backend='tensmith')(torch.ones(())).item())"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "-1.0"


def test_parameters_are_folded_and_followed_and_each_model_has_its_own(dynamo, tmp_path):
    models = [
        nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU()).eval() for _ in range(2)
    ]
    x = torch.randn(1, 3, 8, 8)
    for model in models:
        fast = dynamo(model, options={"dump": tmp_path})
        assert_close(fast(x), model(x))
        model[1].running_mean.add_(0.3)
        assert_close(fast(x), model(x))
    (plan,) = tmp_path.glob("1.*plan.txt")
    assert [line[:6] for line in plan.read_text().splitlines() if line[0] != " "] == ["0 conv"]


def test_changing_shapes_and_graph_breaks(dynamo, builds):
    layer = nn.Linear(4, 4)

    def model(x):
        y = layer(x).reshape(x.shape[0] * 2, 2)
        return y.tanh() if y.abs().sum() > 0 else y

    fast = dynamo(model)
    for rows in (2, 3, 9, 17):
        x = torch.randn(rows, 4)
        assert_close(fast(x), model(x))
    assert len(builds) == 4  # each of two graphs, static and then dynamic


def test_results_share_memory_across_a_graph_break_as_in_eager(dynamo):
    @torch.compiler.disable
    def edit(part, view):
        part.zero_()
        view.add_(5)

    def model(x):
        y = x.T + 1
        edit(y.T.view(-1)[2:5], x[0])
        return y

    x = torch.randn(3, 4)
    same = x.clone()
    assert_close((dynamo(model)(x), x), (model(same), same))


def test_gradients_are_never_lost(dynamo):
    model, x = nn.Linear(3, 1), torch.randn(2, 3)
    fast = dynamo(model)
    with torch.enable_grad():
        for _ in range(2):
            fast(x).sum().backward()
    assert_close(model.weight.grad[0], 2 * x.sum(0))
    assert not fast(x).requires_grad


def test_a_graph_that_cannot_be_built_runs_in_pytorch_unless_told_not_to(dynamo):
    model, x = nn.BatchNorm1d(3), torch.randn(9, 3)
    with pytest.warns(UserWarning, match=r"(?s)runs in PyTorch.*\.eval\(\)"):
        assert_close(dynamo(model)(x).mean(0), torch.zeros(3))
    assert model.num_batches_tracked == 1
    with pytest.raises(TensmithError, match="bessel_j0"):
        dynamo(lambda x: bessel_j0(x), options={"fallback": False})(x)
