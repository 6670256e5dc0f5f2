"""Several entry points over one set of weights and one state, and sessions of a loaded model."""

import copy
import pickle
import warnings

import numpy as np
import pytest
import torch
from networks import relative
from torch import nn

import tensmith
from tensmith import TensmithError
from tensmith.cli import main
from tensmith.runtime.tsm import read_artifact

WIDTH, LENGTH = 64, 12


class Decoder(nn.Module):
    """`encode` fills the memory, `step` appends to a cache, and `total` only reads both."""

    def __init__(self):
        super().__init__()
        self.project, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 5)
        self.memory = nn.Buffer(torch.zeros(WIDTH))
        self.cache = nn.Buffer(torch.zeros(LENGTH, WIDTH))
        self.position = nn.Buffer(torch.zeros(1, dtype=torch.int64))

    def encode(self, x):
        self.memory.copy_(self.project(x).mean(0))
        self.position.zero_()

    def step(self, token, gain=1.0):
        self.cache[self.position] = self.project(token) * gain + self.memory
        self.position += 1
        return self.head(self.cache.sum(0))

    def total(self):
        return self.cache.sum() + self.position


def examples():
    return {"encode": (torch.randn(3, WIDTH),), "step": (torch.randn(1, WIDTH),), "total": ()}


def script(steps=3):
    tokens = [("step", (torch.randn(1, WIDTH),)) for _ in range(steps)]
    return [("encode", (torch.randn(3, WIDTH),)), *tokens, ("total", ())]


def follow(calls, model):
    with torch.no_grad():
        return [getattr(model, name)(*args) for name, args in calls][1:]


def play(calls, compiled, convert=lambda x: x):
    return [torch.as_tensor(compiled.entries[x](*map(convert, args))) for x, args in calls[1:]]


def start(calls, compiled, convert=lambda x: x):
    assert compiled.entries["encode"](*map(convert, calls[0][1])) is None
    return play(calls, compiled, convert)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    torch.manual_seed(0)
    model, path = Decoder().eval(), tmp_path_factory.mktemp("entries") / "decoder.tsm"
    fast = tensmith.compile(copy.deepcopy(model), entries=examples())
    fast.save(path)
    return model, fast, path


def test_entries_share_their_state_in_the_process_and_in_a_file(built):
    model, fast, path = built
    calls = script()
    expected = follow(calls, copy.deepcopy(model))
    torch.testing.assert_close(start(calls, fast), expected)
    torch.testing.assert_close(start(calls, tensmith.load(path), torch.Tensor.numpy), expected)
    fast.reset_state()
    assert fast.entries["total"]() == 0
    assert list(fast.entries) == list(tensmith.load(path).entries) == ["encode", "step", "total"]


def test_a_weight_that_two_entries_read_is_stored_once(built):
    artifact = read_artifact(built[2])
    weights = [x for entry in artifact.entries.values() for x in entry.variants[0].weights]
    assert [x.names for x in weights].count(("project.weight",)) == 2
    assert artifact.weights.size < 1.5 * 4 * WIDTH * WIDTH


def test_sessions_are_independent_and_their_state_can_be_moved(built, tmp_path):
    loaded, calls = tensmith.load(built[2]), script()
    first, second = loaded.session(), loaded.session()
    start(calls, first, torch.Tensor.numpy)
    assert first.state["position"] == 3 and not second.state["cache"].any()
    assert not loaded.state["cache"].any() and set(loaded.state) == {"memory", "cache", "position"}

    kept = first.state.copy()
    np.savez(tmp_path / "state.npz", **first.state)
    second.state = first.state
    twins = [second, loaded.session(), loaded.session(), pickle.loads(pickle.dumps(first))]
    twins[1].state = np.load(tmp_path / "state.npz")
    expected = play(calls, first, torch.Tensor.numpy)
    for name, value in kept.items():  # which the calls since have not changed
        twins[2].state[name] = value
    for twin in twins:
        torch.testing.assert_close(play(calls, twin, torch.Tensor.numpy), expected, rtol=0, atol=0)
    first.reset_state()
    assert first.state["position"] == 0 and second.state["position"] == 6


def test_a_failed_call_and_a_wrong_assignment_change_no_state(built):
    session = tensmith.load(built[2])
    start(script(LENGTH), session, torch.Tensor.numpy)
    before, zeros = session.state.copy(), np.zeros(WIDTH, np.float32)
    for mistake, message in [
        (lambda: session.entries["step"](zeros[None]), "out of range"),
        (lambda: session.state.update(memory=zeros, cache=zeros), "state 'cache': expected shape"),
        (lambda: session.state.update(memory=zeros.astype(float)), "expected dtype float32"),
        (lambda: session.state.update(position=1.5), "expected dtype int64, got float64"),
        (lambda: session.state.update(memory=zeros, other=zeros), "no state 'other'"),
        (lambda: setattr(session, "state", {"memory": zeros}), "lacks"),
        (lambda: session(zeros), "no entry 'forward'. Its entries are 'encode', 'step'"),
        (lambda: session.entries["stop"], "no entry 'stop'"),
    ]:
        with pytest.raises(TensmithError, match=message):
            mistake()
    with pytest.raises(ValueError, match="read-only"):
        session.state["memory"][0] = 1
    np.testing.assert_equal(session.state.copy(), before)


def test_an_entry_follows_new_weights_and_new_shapes():
    model, batch = Decoder().eval(), torch.export.Dim("batch", max=8)
    fast = tensmith.compile(model, entries=examples(), dynamic_shapes={"encode": ({0: batch},)})
    with torch.no_grad():
        model.project.weight.mul_(2)
    calls = [("encode", (torch.randn(7, WIDTH),)), ("step", (torch.randn(1, WIDTH), 0.5))]
    expected = follow(calls, copy.deepcopy(model))
    torch.testing.assert_close(start(calls, fast), expected)


def test_entries_are_calibrated_together_and_share_their_quantised_weights(tmp_path):
    model, data = Decoder().eval(), [call for _ in range(5) for call in script()]
    eager, calls = copy.deepcopy(model), script()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        fast = tensmith.compile(
            model, entries=examples(), precision="int8", calibration=data, keep_float=["head"]
        )
    assert not model.cache.any() and 1e-4 < fast.report().error < 0.05
    assert [x.module for x in fast.report().modules] == ["project"]
    fast.save(tmp_path / "int8.tsm")
    assert read_artifact(tmp_path / "int8.tsm").weights.size < 2.5 * WIDTH * WIDTH
    got = start(calls, tensmith.load(tmp_path / "int8.tsm"), torch.Tensor.numpy)
    assert 0 < relative(got[2], follow(calls, eager)[2]) < 0.03


def test_the_commands_take_an_entry(built, tmp_path, capsys):
    path, result = str(built[2]), tmp_path / "y.npy"
    assert main(["inspect", path]) == 0 and "Entry step" in capsys.readouterr().out
    assert main(["run", path, "-o", str(result)]) == 1 and "'encode'" in capsys.readouterr().err
    assert main(["run", path, "--entry", "total", "-o", str(result)]) == 0
    assert np.load(result) == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"entries": {}}, "must be a dict"),
        ({"entries": {"head": ()}}, "'head' is not a method of Decoder"),
        ({"entries": {"total": ()}, "example_inputs": ()}, "the example goes there too"),
        ({"entries": {"total": ()}, "dynamic_shapes": (None,)}, "a dict by their names"),
        ({"entries": {"step": ()}}, "missing a required argument"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(TensmithError, match=message):
        tensmith.compile(Decoder(), **options)
