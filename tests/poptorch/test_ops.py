"""Loops, branches, dynamic slices and hints, against plain PyTorch."""

import pytest
import torch
from poptorch_models import Weighted, assert_same_weights, batch, eager_step, twins
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import tensmith.compat.poptorch as poptorch


class Recurrence(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.count, self.cell = count, nn.Linear(3, 3)

    def forward(self, x, y):
        def body(state, total):
            total += state * y[0, 0]
            return self.cell(state).tanh(), total

        state, total = poptorch.for_loop(self.count, body, [x, x])
        return state, total, poptorch.identity_loss(total, "mean")

    def plainly(self, x, y):
        state = total = x
        for _ in range(self.count):
            state, total = self.cell(state).tanh(), total + state * y[0, 0]
        return state, total, total.mean()


@pytest.mark.parametrize("count", [3, *(pytest.param(x, marks=pytest.mark.long) for x in (0, 40))])
def test_a_loop(count):
    model, (x, y) = Recurrence(count), batch()
    expected = model.plainly(x, y)
    assert_close(model(x, y), expected)
    assert_close(poptorch.inferenceModel(model)(x, y), expected)


@pytest.mark.long
def test_a_loop_is_trained():
    (model, twin), (x, y) = twins(Recurrence(33)), batch()
    poptorch.trainingModel(model)(x, y)
    eager_step(twin.plainly, torch.optim.SGD(twin.parameters(), 0.01), x, y)
    assert_same_weights(model, twin)


def branches(flag, x, y):
    def inner(a):
        return poptorch.cond(a.sum() > 0, lambda: a, [], lambda b: b * y, [a])

    return *poptorch.cond(flag, lambda a, b: a.add_(b), [x, y], inner, [x]), x + 0


@pytest.mark.long
def test_branches_work_on_copies(builds):
    fast, y = poptorch.inferenceModel(branches), torch.tensor([2.0, 3.0])
    for flag, x, expected in ((True, y, y + y), (False, y, y), (False, -y, -y * y)):
        for function in (fast, branches):
            assert_close(function(torch.tensor([flag]), x.clone(), y), (expected, x))
    assert len(builds) == 1


@pytest.mark.long
def test_dynamic_slices():
    def moved(x, start):
        part = poptorch.dynamic_slice(x, 1, start, 4, 2)
        return part, poptorch.dynamic_update(x, -part, 1, start, 2)

    fast, x = poptorch.inferenceModel(moved), torch.randn(2, 7)
    for start in (0, 3):
        part = x[:, start : start + 4 : 2]
        expected = part, x.slice_scatter(-part, 1, start, start + 2)
        assert_close(fast(x, torch.tensor([start])), expected)


def hinted(out, y):
    poptorch.Block.useAutoId()
    with poptorch.Block("a", ipu_id=1), poptorch.NameScope("b"), poptorch.MultiConv().planType(0):
        out, y = poptorch.recomputationCheckpoint(poptorch.nop(out), y)
        out = poptorch.serializedMatMul(out, y.T, poptorch.MatMulSerializationMode.ReducingDim, 2)
    out = poptorch.BlockFunction("c")(torch.tanh)(poptorch.set_available_memory(out, 0.2))
    out = poptorch.set_overlap_for_output(out, poptorch.OverlapMode.NoOverlap)
    return torch.tensor(poptorch.isRunningOnIpu()), F.mse_loss(out, y @ y.T)


def test_hints_change_nothing():
    (model, twin), (x, y) = twins(Weighted(hinted)), batch()
    twin.function = lambda out, y: (torch.tensor(True), F.mse_loss((out @ y.T).tanh(), y @ y.T))
    strategy = poptorch.SerialPhasedExecution(poptorch.Phase(poptorch.Stage("a").ipu(0)))
    strategy.phase(0).ipus(0)
    with pytest.warns(UserWarning, match="setExecutionStrategy is an IPU option"):
        options = poptorch.Options().setExecutionStrategy(strategy)
    training = poptorch.trainingModel(poptorch.BeginBlock(model, ipu_id=0), options)
    assert_close(training(x, y), eager_step(twin, torch.optim.SGD(twin.parameters(), 0.01), x, y))
    assert_same_weights(model, twin)
    assert not model(x, y)[0] and not poptorch.ipuHardwareIsAvailable()


def branch_in_training():
    model = Weighted(lambda out, y: poptorch.cond(y[0, 0] > 0, abs, [out], abs, [y]))
    poptorch.trainingModel(model)(*batch())


X = torch.ones(2)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: poptorch.for_loop(-1, abs, [X]), "an integer from 0"),
        (lambda: poptorch.for_loop(2, abs, X), "must be a list of tensors"),
        (lambda: poptorch.for_loop(2, torch.sum, [X]), "tensors like those it takes"),
        (lambda: poptorch.cond(X, abs, [X], abs, [X]), "one element"),
        (branch_in_training, "only for inference"),
        (lambda: poptorch.dynamic_slice(X, 0, 1, 1, 1), "a tensor of one integer"),
        (lambda: poptorch.dynamic_slice(X, 0, X[0].long(), 0, 1), "size .* positive integer"),
        (lambda: poptorch.recomputationCheckpoint(X, 1), "takes a tensor, got int"),
        (lambda: poptorch.BeginBlock(1), "an nn.Module or a function"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(poptorch.Error, match=message):
        mistake()
