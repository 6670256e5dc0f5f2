"""`trainingModel` against eager: losses, batching, replicas and modes."""

import copy
import re
import runpy
from pathlib import Path

import pytest
import torch
from poptorch_models import Regression, Weighted, assert_same_weights, batch, eager_step, twins
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import tensmith.compat.poptorch as poptorch
from tensmith.compat.batching import Batching
from tensmith.compat.poptorch import CommGroupType, Options, OutputMode, ReductionType
from tensmith.compat.poptorch import identity_loss as mark


def test_the_manual_classifies_digits_as_well_as_eager(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/poptorch.md").read_text("utf-8")
    monkeypatch.chdir(tmp_path)
    Path("manual.py").write_text("\n".join(re.findall(r"```python\n(.*?)```", page, re.S)))
    names = runpy.run_path("manual.py")
    torch.manual_seed(0)
    twin = names["Classifier"]()
    optimizer = torch.optim.AdamW(twin.parameters(), lr=0.01)
    loader = torch.utils.data.DataLoader(names["dataset"], 128, shuffle=True, drop_last=True)
    for _ in range(10):
        for x, y in loader:
            for part in zip(x.split(32), y.split(32), strict=True):
                eager_step(twin, optimizer, *part)
    expected = (twin(names["images"][1500:]).argmax(1) == names["labels"][1500:]).float().mean()
    assert expected > 0.88 and names["accuracy"] == expected


def test_the_default_is_sgd_and_inference_sees_each_update(builds):
    (model, twin), (x, y) = twins(Regression()), batch()
    training, optimizer = poptorch.trainingModel(model), torch.optim.SGD(twin.parameters(), 0.01)
    inference = poptorch.inferenceModel(training)
    training.compile(x, y=y)
    assert_same_weights(model, twin)
    for _ in range(3):
        assert_close(inference(x), twin(x))
        assert_close(training(x, y), eager_step(twin, optimizer, x, y))
    training.copyWeightsToHost()
    assert_same_weights(training, twin)
    assert len(builds) == 2 and inference.model is model and repr(training) == repr(model)


def changed_in_place(out, y):
    loss = F.l1_loss(out, y)
    loss += out.sum()
    return loss


def with_a_metric(out, y):
    return F.l1_loss(out.detach(), y), mark(out**2, "sum")


LOSSES = {
    "nested": (
        lambda out, y: mark(mark(out - y, "none").square().mean() + F.l1_loss(out, y), "sum"),
        lambda out, y: F.mse_loss(out, y) + F.l1_loss(out, y),
    ),
    "not returned": (lambda out, y: (mark(out * y, "mean"), out)[1], lambda a, b: (a * b).mean()),
    "not reduced": (lambda out, y: mark(out * y, "none"), lambda out, y: (out * y).sum()),
    "first": (lambda out, y: (nn.HuberLoss()(out, y), out.sum()), F.huber_loss),
    "then scaled": (lambda out, y: 5 * F.cross_entropy(out, y), F.cross_entropy),
    "logits": (F.binary_cross_entropy_with_logits, F.binary_cross_entropy_with_logits),
    "changed in place": (changed_in_place, F.l1_loss),
    "with a metric": (with_a_metric, lambda out, y: out.square().sum()),
}


@pytest.mark.sample(1)
@pytest.mark.parametrize("name", LOSSES)
def test_the_final_loss_is_minimised(name):
    (model, twin), (x, y) = twins(Weighted(LOSSES[name][0])), batch()
    expected = twin(x, y)
    assert_close(poptorch.trainingModel(model)(x, y), expected)
    twin.function = lambda *args: [LOSSES[name][1](*args)]
    eager_step(twin, torch.optim.SGD(twin.parameters(), 0.01), x, y)
    assert_same_weights(model, twin)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda out, y: (out - y).square().mean(), "computes no loss"),
        (lambda out, y: F.l1_loss(out, y) + mark(out, "sum"), r"\(l1_loss, identity_loss\)"),
        (lambda out, y: mark(out, "max"), '"sum", "mean" or "none"'),
    ],
)
def test_there_must_be_one_final_loss(function, message):
    training = poptorch.trainingModel(Weighted(function))
    with pytest.raises(poptorch.Error, match=message):
        training(*batch())
    assert not training.isCompiled()


class Normed(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.head = nn.BatchNorm1d(3), Regression()
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x, y):
        self.seen += x.mean()
        return self.seen.clone(), self.head(self.norm(x), y)[1]


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("reduction", "group_size"), [(ReductionType.Mean, 1), (ReductionType.Sum, 2)]
)
def test_replicas_share_weights_and_keep_their_own_buffers(reduction, group_size):
    options = Options().deviceIterations(2).replicationFactor(4).outputMode(OutputMode.All)
    options.inputReplicaGrouping(group_size, CommGroupType.Consecutive)
    options.Training.gradientAccumulation(3).accumulationAndReplicationReductionType(reduction)
    model, first = twins(Normed())
    shared = {id(x): x for x in first.parameters()}
    replicas = [first, *(copy.deepcopy(first, dict(shared)) for _ in range(3))]
    training = poptorch.trainingModel(
        model, options, torch.optim.SGD(model.parameters(), 0.01, 0.9)
    )
    optimizer = torch.optim.SGD(first.parameters(), 0.01, 0.9)
    for call in range(3):
        if call == 2:  # A write reaches every replica.
            for owner in (model, *replicas):
                owner.seen.fill_(7)
        x, y = batch(2 * 3 * 4 // group_size * 5)
        xs, ys, results = x.view(2, 3, -1, 5, 3), y.view(2, 3, -1, 5, 2), []
        for iteration in range(2):
            optimizer.zero_grad()
            for turn in range(3):
                for number, replica in enumerate(replicas):
                    place = iteration, turn, number // group_size
                    results.append(replica(xs[place], ys[place]))
                    (results[-1][1] / (12 if reduction is ReductionType.Mean else 1)).backward()
            optimizer.step()
        assert_close(training(x, y), tuple(map(torch.stack, zip(*results, strict=True))))
        assert_same_weights(model, first)


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        (OutputMode.Final, [14, 15]),
        (OutputMode.Sum, [56, 64]),
        (OutputMode.EveryN, [4, 5, 6, 7, 12, 13, 14, 15]),
        (OutputMode.All, list(range(16))),
    ],
)
def test_output_modes_with_accumulation(mode, expected):
    batching = Batching(iterations=4, accumulation=2, replicas=2, mode=mode, period=2)
    assert batching.join(list(torch.arange(16))).tolist() == expected


class Lookup(nn.Embedding):
    def forward(self, ids):
        rows = super().forward(ids)
        return rows, mark(rows.square(), "mean")


def test_the_last_result_is_the_default_and_a_failure_leaves_no_gradients():
    options = Options()
    options.Training.gradientAccumulation(2)
    (model, twin), ids = twins(Lookup(4, 2)), torch.tensor([0, 1, 2, 1])
    training = poptorch.trainingModel(model, options)
    with pytest.raises(poptorch.Error, match="2 of gradientAccumulation"):
        training(ids[:3])
    with pytest.raises((poptorch.Error, IndexError)):
        training(torch.tensor([3, 3, 3, 9]))
    assert_close(training(ids), twin(ids[2:]))
    eager_step(twin, torch.optim.SGD(twin.parameters(), 0.01), ids)
    assert_same_weights(model, twin)


@pytest.mark.long
def test_modes_are_those_of_compile_time_until_destroy():
    (model, twin), (x, y) = twins(Normed()), batch()
    training, optimizer = poptorch.trainingModel(model), torch.optim.SGD(twin.parameters(), 0.01)
    training.compile(x, y)
    inference = poptorch.inferenceModel(model.eval())
    inference.compile(x, y)
    assert_close(training(x, y), eager_step(twin, optimizer, x, y))
    assert not model.norm.training
    model.train()
    assert_close(inference(x, y), twin.eval()(x, y))
    assert model.norm.training
    training.destroy()
    model.eval()
    assert_close(training(x[:2], y[:2]), eager_step(twin, optimizer, x[:2], y[:2]))
    assert_same_weights(model, twin)


@pytest.mark.long
def test_a_seed_gives_a_model_random_numbers_of_its_own():
    def masks(training):
        torch.seed()
        return torch.stack([training(x, torch.ones(64))[0] for _ in range(2)])

    def wrapped(seed):
        model = Weighted(lambda out, y: (F.dropout(y), mark(out, "sum")))
        return poptorch.trainingModel(model, Options().randomSeed(seed).replicationFactor(2))

    x, one = torch.ones(2, 3), wrapped(1)
    first = masks(one)
    assert len(first.view(4, 32).unique(dim=0)) == 4 and first.unique().tolist() == [0, 2]
    assert masks(wrapped(1)).equal(first) and not masks(wrapped(2)).equal(first)
    state = one.rng_state
    second = masks(one)
    one.rng_state = state
    assert masks(one).equal(second) and not second.equal(first)
    one.options.randomSeed(1)
    assert masks(one).equal(first)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: poptorch.trainingModel(torch.neg), "needs an nn.Module"),
        (lambda: poptorch.trainingModel(nn.ReLU()), "has parameters"),
        (lambda: poptorch.trainingModel(Regression(), {}), "must be an Options"),
        (lambda: poptorch.trainingModel(Regression()).detachFromDevice(), "is compiled"),
        (lambda: setattr(poptorch.inferenceModel(torch.neg), "rng_state", [1]), "has given"),
        (lambda: Options().Training.setAutomaticLossScaling(True), "not supported"),
        (lambda: Options().Distributed.configureProcessId(1, 2), "process 1 of 2"),
        (
            lambda: Options().Training.accumulationAndReplicationReductionType(
                ReductionType.NoReduction
            ),
            "takes ReductionType.Mean or",
        ),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(poptorch.Error, match=message):
        mistake()
