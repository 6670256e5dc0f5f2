"""Gradients through `torch.compile(backend="tensmith")`, and through `tensmith.compile`."""

import copy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.special import bessel_j0
from torch.testing import assert_close
from trainees import convolutional, images, loss_of, perceptron, published, rows

import tensmith
from tensmith import TensmithError


@pytest.fixture
def strictly():
    """Compiles so that nothing is left to PyTorch."""
    torch.compiler.reset()
    return lambda model, **more: torch.compile(
        model, backend="tensmith", options={"fallback": False}, **more
    )


def gradients_of(model):
    return {name: x.grad for name, x in model.named_parameters()}


def test_live_weights_batch_statistics_and_dynamic_sizes(strictly, builds):
    twin, fast = copy.deepcopy(model := convolutional()), strictly(model, dynamic=True)
    for batch in map(images, (4, 6, 5)):
        for network, run in ((model, fast), (twin, twin)):
            network.zero_grad()
            run(*batch)[1].backward()
            torch.optim.SGD(network.parameters(), 0.1).step()
        assert_close(gradients_of(model), gradients_of(twin))
        assert_close(model.state_dict(), twin.state_dict())
    assert len(builds) == 2  # forward and backward


@pytest.mark.long
@pytest.mark.parametrize("kind", ["resnet", "vit", "bert", "llama"])
def test_published_architectures_leave_nothing_to_pytorch(kind, strictly):
    model, arguments = published(kind, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    twin, fast = copy.deepcopy(model), strictly(model)
    for batch in map(arguments, (4, 3, 5)):
        for run in (fast, twin):
            loss_of(run(**batch)).backward()
        assert_close(gradients_of(model), gradients_of(twin), rtol=1e-3, atol=1e-4)
    batch = arguments(4)
    model, _ = published(
        kind, hidden_dropout_prob=0.1, attention_probs_dropout_prob=0.1, attention_dropout=0.1
    )
    with torch.autocast("cpu"):
        loss_of(strictly(model)(**batch)).backward()
    assert all(x.isfinite().all() for x in gradients_of(model).values())


def test_dropout_and_autocast(strictly):
    x = torch.ones(4000, requires_grad=True)
    (kept := strictly(nn.Dropout(0.25))(x)).sum().backward()
    assert x.grad.equal(kept) and 0.72 < kept.count_nonzero() / 4000 < 0.78
    twin, batch = copy.deepcopy(model := perceptron()), rows()
    with torch.autocast("cpu"):
        results = strictly(model)(*batch), twin(*batch)
    assert_close(*results, rtol=1e-2, atol=1e-2)
    for _, loss in results:
        loss.backward()
    assert_close(gradients_of(model), gradients_of(twin), rtol=0, atol=4e-3)


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.long)])
def test_views_strides_and_changed_arguments_are_eagers(dynamic, strictly):
    def model(x, counter):
        counter.add_(1)
        y = x.T.sin()
        return y, y[1:, 0], *y.split(2), x[0], y.sum(0).expand(2, -1)

    def outcome(run):
        x, counter = torch.arange(12.0).view(3, 4).requires_grad_(), torch.zeros(())
        results = run(x, counter)
        sum((y * y).sum() for y in results).backward()
        results[1].detach().fill_(7)
        return [y.detach() for y in results], x.grad, counter

    assert_close(outcome(strictly(model, dynamic=dynamic)), outcome(model), check_stride=True)


def test_what_has_no_kernel_is_left_to_pytorch():
    torch.compiler.reset()
    x, model = torch.rand(5, requires_grad=True), lambda x: (bessel_j0(x.detach()) * x).sin().sum()
    with pytest.warns(UserWarning, match="bessel_j0"):
        ours = torch.autograd.grad(torch.compile(model, backend="tensmith")(x), x)
    assert_close(ours, torch.autograd.grad(model(x), x))


def test_a_frozen_backbone_may_follow_a_trained_layer(builds):
    adapter, backbone = nn.Conv2d(3, 3, 1), convolutional().layers.eval()
    fast = tensmith.compile(backbone)
    for x, _ in map(images, (4, 4)):
        ours, eagers = (
            torch.autograd.grad(run(adapter(x)).square().sum(), adapter.weight)
            for run in (fast, backbone)
        )
        assert_close(ours, eagers)
    fast(adapter(x)).sum().backward()
    assert len(builds) == 2 and all(x.grad is None for x in backbone.parameters())


def test_each_argument_gets_its_own_share_of_the_results_in_use():
    def model(a, b, *, ids, unused):
        return {"sum": (a * b.exp())[ids], "best": a.argmax(), "other": b * 2}

    x, unused = torch.randn(4, requires_grad=True), torch.ones(1, requires_grad=True)
    results = (
        run(x, x, ids=torch.tensor([0, 0, 2]), unused=unused)
        for run in (tensmith.compile(model), model)
    )
    ours, eagers = (
        torch.autograd.grad(y["sum"].sum(), (x, unused), allow_unused=True) for y in results
    )
    assert_close(ours, eagers)


@pytest.mark.parametrize("freeze", [False, True])
def test_a_gradient_is_that_of_the_weights_which_gave_the_result(freeze):
    model, x = nn.Linear(4, 1), torch.ones(4, requires_grad=True)
    fast, before = tensmith.compile(model, freeze=freeze), model.weight[0].detach().clone()
    y = fast(x)
    with torch.no_grad():
        model.weight += 1
    if not freeze:
        fast(x)
        with pytest.raises(TensmithError, match="changed since the call"):
            y.backward()
    (y if freeze else fast(x)).backward()
    assert_close(x.grad, before if freeze else before + 1)


def test_a_gradient_that_cannot_be_served_raises():
    x = torch.ones(4, requires_grad=True)
    with pytest.raises(TensmithError, match="random numbers"):
        tensmith.compile(lambda x: x * torch.rand(4))(x).sum().backward()
    (slope,) = torch.autograd.grad(tensmith.compile(torch.sin)(x).sum(), x, create_graph=True)
    assert_close(slope, x.cos())
    with pytest.raises(TensmithError, match="that of a gradient"):
        (slope + x).sum().backward()


@pytest.mark.long
def test_two_processes_train_as_one_with_both_their_batches(tmp_path):
    script = Path(__file__).with_name("distributed.py")
    command = [sys.executable, script, tmp_path]
    workers = [subprocess.Popen([*command, str(rank)]) for rank in range(2)]
    assert [x.wait(300) for x in workers] == [0, 0]
