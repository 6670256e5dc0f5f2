"""PopTorch's options that decide results, against eager on each micro-batch."""

import copy
import itertools
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from tensmith import TensmithError
from tensmith.compat.batching import Batching
from tensmith.compat.poptorch import AnchorMode, CommGroupType, Options, OutputMode, inferenceModel


def centred(x, *, shift):
    return {"rows": x - x.mean(0) + shift["by"], "peak": x.max(), "name": "centred"}


class Total(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(1))

    def forward(self, x):
        self.total += x.mul_(2).sum()
        return self.total


def test_the_model_sees_one_micro_batch_at_a_time(builds):
    x, by = torch.randn(12, 3), torch.randn(6)
    fast = inferenceModel(centred, Options().deviceIterations(3).replicationFactor(2))
    parts = [centred(a, shift={"by": b}) for a, b in zip(x.chunk(6), by.chunk(6), strict=True)]
    got = fast(x, shift={"by": by})
    assert_close(got["rows"], torch.cat([part["rows"] for part in parts]))
    assert_close(got["peak"], torch.stack([part["peak"] for part in parts]))
    assert got["name"] == "centred" and len(builds) == 1


def test_each_output_mode():
    def result(mode, period=None):
        options = Options().deviceIterations(4).anchorMode(mode, period)
        return inferenceModel(torch.sum, options)(torch.arange(8, dtype=torch.int32)).tolist()

    assert result(OutputMode.All) == [1, 5, 9, 13]
    assert result(OutputMode.EveryN, 2) == [5, 13]
    assert (result(AnchorMode.Final), result(OutputMode.Sum, 3)) == (13, 28)


@given(
    *[st.integers(1, 3)] * 5,
    st.sampled_from(OutputMode),
    st.sampled_from([CommGroupType.Consecutive, CommGroupType.Orthogonal]),
)
def test_batching_equals_a_loop_over_devices(turns, period, groups, size, rows, mode, grouping):
    iterations, replicas = turns * period, groups * size
    options = Options().outputMode(mode, period).inputReplicaGrouping(size, grouping)
    batching = options.deviceIterations(iterations).replicationFactor(replicas)._use()
    members = torch.arange(replicas)
    is_consecutive = grouping is CommGroupType.Consecutive
    members = members.view(groups, size) if is_consecutive else members.view(size, groups).T
    x = torch.randint(99, (iterations * groups * rows, 2))
    feed, seen = iter(x.split(rows)), torch.empty(iterations, replicas, rows, 2, dtype=x.dtype)
    for iteration, group in itertools.product(range(iterations), members):
        seen[iteration, group] = next(feed).flip(0)
    expected = {
        OutputMode.Final: seen[-1],
        OutputMode.Sum: seen.sum(0),
        OutputMode.EveryN: seen[[n for n in range(iterations) if (n + 1) % period == 0]],
    }.get(mode, seen)
    results = [part.flip(0) for (part,) in batching.split(["x"], [x])]
    assert batching.join(results).equal(expected.reshape(-1, 2))


def test_state_and_arguments_are_updated_by_each_iteration():
    model, x = Total(), torch.arange(6.0)
    assert inferenceModel(model, Options().deviceIterations(3))(x).tolist() == [2, 12, 30]
    assert model.total.item() == 30 and x.equal(2 * torch.arange(6.0))
    replicated = inferenceModel(model, Options().replicationFactor(2))
    for _ in range(2):
        with pytest.raises(TensmithError, match="each replica would need its own"):
            replicated(x)
    assert model.total.item() == 30


@pytest.mark.long
def test_replicas_may_have_buffers_of_their_own():
    model, x = Total(), torch.arange(8.0)
    twins = [Total(), Total()]
    options = Options().deviceIterations(2).replicationFactor(2).broadcastBuffers(False)
    fast = inferenceModel(model, options)
    for _ in range(2):
        parts = zip(twins * 2, x.clone().chunk(4), strict=True)
        assert_close(fast(x.clone()), torch.cat([twin(part).clone() for twin, part in parts]))
    assert model.total.equal(twins[0].total)
    with pytest.raises(TensmithError, match="make it a buffer"):
        inferenceModel(model.forward, options)(x)


def test_the_seed_is_pytorchs():
    torch.manual_seed(7)
    expected = nn.Linear(3, 2).weight
    Options().randomSeed(7)
    assert nn.Linear(3, 2).weight.equal(expected)


def test_an_argument_that_is_passed_twice_stays_one():
    x = torch.ones(4)
    assert all(a is b for a, b in Batching(iterations=2).split(["a", "b"], [x, x]))


@pytest.mark.parametrize("x", [torch.ones(6), torch.ones(())])
def test_a_batch_that_does_not_divide(x):
    fast = inferenceModel(lambda image: -image, Options().deviceIterations(4))
    with pytest.raises(TensmithError, match=r"argument image .* multiple of 4"):
        fast(x)
    assert not fast.isCompiled()


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        (lambda o: o.deviceIterations(0), "positive integer, got 0"),
        (lambda o: o.replicationFactor(2.0), "positive integer, got 2.0"),
        (lambda o: o.randomSeed("7"), "must be an integer"),
        (lambda o: o.outputMode("Sum"), "takes one of OutputMode.Final"),
        (lambda o: o.outputMode(OutputMode.EveryN), "period .* got None"),
        (lambda o: o.outputMode(OutputMode.EveryN, 2).deviceIterations(3), "must divide"),
        (lambda o: o.inputReplicaGrouping(2, CommGroupType.Consecutive), "must divide"),
        (lambda o: o.inputReplicaGrouping(2, CommGroupType.All), "cannot form groups"),
        (lambda o: o.Training.gradientAccumulation(4), "must be 1 for inference"),
        (lambda o: o.Precision.enableFloatingPointExceptions(True), "not supported"),
        (lambda o: o._Popart.set("replicatedGraphCount", 2), "use Options.replicationFactor"),
    ],
)
def test_what_cannot_be_honoured_is_refused(setting, message):
    options = Options()
    with pytest.raises(TensmithError, match=message):
        setting(options)
        inferenceModel(torch.neg, options)


def test_options_in_use_are_fixed_and_their_copies_are_not():
    options = Options().deviceIterations(2)
    inferenceModel(torch.neg, options)
    for twin in (options.clone(), copy.deepcopy(options), pickle.loads(pickle.dumps(options))):
        assert twin.replicationFactor(3).device_iterations == 2
    with pytest.raises(TensmithError, match="would not see the change"):
        options.replicationFactor(3)
    with pytest.raises(AttributeError):
        options.deviceIterations = 4
    with pytest.raises(AttributeError, match="no option 'gradientAcumulation'"):
        options.Training.gradientAcumulation(4)
    assert options.replication_factor == 1


def test_options_from_a_file(tmp_path):
    (path := tmp_path / "ipu.conf").write_text(
        "\ufeff# inference\r\n  deviceIterations(4).replicationFactor(2)  # two IPUs\r\n\r\n"
        "outputMode(poptorch.OutputMode.EveryN, output_return_period=2)\r\n"
        "Training.gradientAccumulation(1)\r\nsetExecutionStrategy(poptorch.ShardedExecution())"
    )
    with pytest.warns(UserWarning, match="setExecutionStrategy is an IPU option"):
        options = Options().loadFromFile(path)
    assert options._use() == Batching(iterations=4, replicas=2, mode=OutputMode.EveryN, period=2)
    for line in ("deviceIterations(", "deviceIterations(n)", "x = 1", "__class__()", "print(1)"):
        path.write_text(f"replicationFactor(2)\n{line}")
        with pytest.raises(TensmithError, match=r"ipu\.conf:2: "):
            (options := Options()).loadFromFile(path)
        assert options.replication_factor == 1
    with pytest.raises(TensmithError, match="No such file"):
        Options().loadFromFile(tmp_path / "none")
