"""A compiled model follows its weights."""

import copy
import gc
import random
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.testing import assert_close

import tensmith
from tensmith.frontends.torch.changes import weights
from tensmith.frontends.torch.changes.weights import WeightGuard


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(autouse=True, scope="module")
def searchable_heap():
    """The suite freezes the heap, and then a weight with other holders is always hashed."""
    gc.unfreeze()
    yield
    gc.freeze()


def network():
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU()).eval()


def fused_step(parameter):
    parameter.grad = torch.ones_like(parameter)
    torch.optim.AdamW([parameter], lr=0.5, fused=True).step()


EDITS = {
    "in place": lambda m: m[0].weight.mul_(2),
    "through a view": lambda m: m[0].weight[1].add_(3),
    "through data": lambda m: m[0].weight.data.add_(1),
    "through NumPy": lambda m: m[0].bias.detach().numpy().fill(2),
    "a fused optimiser": lambda m: fused_step(m[0].bias),
    "a buffer": lambda m: m[1].running_mean.sub_(1),
    "load_state_dict": lambda m: m.load_state_dict(network().state_dict()),
    "assigning state": lambda m: m.load_state_dict(network().state_dict(), assign=True),
    "new data": lambda m: setattr(m[0].weight, "data", torch.randn(4, 4)),
    "transposed": lambda m: m[0].weight.t_(),
    "no bias": lambda m: setattr(m[0], "bias", None),
    "another layer": lambda m: m.__setitem__(2, nn.Tanh()),
    "one more layer": lambda m: m.append(nn.Sigmoid()),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_is_noticed(edit):
    model, x = network(), torch.randn(5, 4)
    fast = tensmith.compile(model)
    before, _ = fast(x), fast(x)
    EDITS[edit](model)
    assert_close(fast(x), model(x))
    assert not torch.allclose(before, model(x))


def test_writes_under_torch_compile_and_in_inference_mode():
    torch.compiler.reset()
    with torch.inference_mode():
        model, x = network(), torch.randn(5, 4)
        for fast in tensmith.compile(model), torch.compile(model, backend="tensmith"):
            for edit in "through data", "load_state_dict", "through NumPy":
                fast(x)
                EDITS[edit](model)
                assert_close(fast(x), model(x))


def test_new_values_are_repacked_with_no_build_and_are_what_is_saved(builds, tmp_path):
    model, x = network(), torch.randn(5, 4)
    fast = tensmith.compile(model, (x,))
    source = fast.source
    model[0].weight.data.neg_()
    fast.save(tmp_path / "m.tsm")
    np.testing.assert_allclose(tensmith.load(tmp_path / "m.tsm")(x.numpy()), model(x), atol=1e-6)
    assert len(builds) == 1 and fast.source == source


def test_two_compiled_models_share_a_weight():
    model, x = network(), torch.randn(5, 4)
    first, second = tensmith.compile(model), tensmith.compile(model)
    for _ in range(2):
        assert_close([first(x), first(x), second(x), second(x)], [model(x)] * 4)
        model[0].weight.data.add_(1)


def test_what_a_function_closes_over_is_watched_too():
    layer, scale, x = nn.Linear(4, 4), torch.ones(4), torch.randn(2, 4)

    def model(x):
        return layer(x) * scale

    fast = tensmith.compile(model, (x,))
    for edit in (
        layer.bias.zero_,
        scale.neg_,
        lambda: setattr(layer, "weight", network()[0].weight),
    ):
        edit()
        assert_close(fast(x), model(x))


def test_a_tensor_attribute_is_watched_even_where_python_reads_its_value():
    class Model(nn.Module):
        def forward(self, x):
            return x * self.scale.tolist()[0] + self.shift

    model, x = Model(), torch.ones(2)
    model.scale, model.shift = torch.tensor([2.0]), torch.zeros(2)
    fast = tensmith.compile(model, (x,))
    for edit in (model.scale.data.neg_, lambda: setattr(model, "shift", torch.ones(2))):
        edit()
        assert_close(fast(x), model(x))


def test_the_weights_of_an_exported_program():
    model, x = network(), torch.randn(5, 4)
    program = torch.export.export(model, (x,))
    fast = tensmith.compile(program, (x,))
    program.state_dict["0.weight"].data.mul_(3)
    assert_close(fast(x), program.module()(x))


def test_freeze_keeps_the_model_of_the_first_build_for_other_shapes_too(tmp_path):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.LeakyReLU(0.1)).eval(), torch.randn(5, 4)
    twin, fast = copy.deepcopy(model), tensmith.compile(model, (x,), freeze=True)
    model[0].weight.data.neg_()
    model[1].negative_slope = 0.5
    edited = model(x)
    assert_close([fast(x), fast(x[:2])], [twin(x), twin(x[:2])])
    fast.save(tmp_path / "m.tsm")
    assert_close(torch.from_numpy(tensmith.load(tmp_path / "m.tsm")(x[:2].numpy())), twin(x[:2]))
    assert_close(model(x), edited)


def from_checkpoint(folder, **options):
    torch.save({"w": torch.randn(300, 300), "other": torch.ones(3)}, folder / "w.pt")
    return torch.load(folder / "w.pt", **options)["w"]


def from_safetensors(folder):
    safetensors.torch.save_file({"a": torch.ones(3), "w": torch.randn(300, 300)}, folder / "w")
    return safetensors.torch.load_file(folder / "w")["w"]


def in_inference_mode(_):
    with torch.inference_mode():
        return torch.randn(300, 300)


# Each with whether its memory can take a write barrier.
SOURCES = {
    "new": (lambda _: torch.randn(300, 300), True),
    "a view": (lambda _: torch.randn(400, 300)[50:350].t(), True),
    "inference mode": (in_inference_mode, True),
    "torch.load": (from_checkpoint, True),
    "mapped": (lambda folder: from_checkpoint(folder, mmap=True), True),
    "safetensors": (from_safetensors, True),
    "NumPy": (lambda _: torch.from_numpy(np.ones((300, 300), np.float32)), False),
    "shared memory": (lambda _: torch.randn(300, 300).share_memory_(), False),
}
HANDLES = {
    "data": lambda x: x.data,
    "a tensor": lambda x: x.detach(),
    "a view": lambda x: x.detach()[:],
    "NumPy": lambda x: x.detach().numpy(),
    "a NumPy view": lambda x: x.detach().numpy()[:],
    "DLPack": lambda x: np.from_dlpack(x.detach()),
    "a tensor over NumPy": lambda x: torch.from_numpy(x.detach().numpy()),
}


class Watched:
    def __init__(self, tensor):
        self.weights = WeightGuard([tensor])
        self.weights.accept(self.weights.read())

    def has_changed(self):
        if self.weights.are_surely_unchanged():
            return False
        if changed := self.weights.have_new_values(prepare=True):
            self.weights.accept(self.weights.read())
        return changed


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.sample(1)
def test_one_element_written_through_any_handle_of_any_age_is_seen(source, tmp_path, monkeypatch):
    # Only collections that find nothing are spared, so that this takes no minutes.
    monkeypatch.setattr("gc.collect", lambda: 0)
    chance, tensor = random.Random(source), SOURCES[source][0](tmp_path)
    handles, watchers = [], [Watched(tensor), Watched(tensor)]
    is_stale = [False, False]
    with torch.inference_mode(tensor.is_inference()):
        for step in range(120):
            action, who = chance.random(), chance.randrange(2)
            if action < 0.15:
                handles.append(chance.choice(list(HANDLES.values()))(tensor))
            elif action < 0.35 and handles:
                handles.pop(chance.randrange(len(handles)))
            elif action < 0.55 and handles:
                chance.choice(handles)[chance.randrange(300), chance.randrange(300)] = 100 + step
                is_stale = [True, True]
            else:
                assert watchers[who].has_changed() == is_stale[who], step
                is_stale[who] = False


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.sample(4)
def test_an_unwritten_weight_is_not_hashed_again(source, tmp_path, monkeypatch):
    make, takes_barrier = SOURCES[source]
    parameter = nn.Parameter(make(tmp_path), requires_grad=False)
    values, state_dict = parameter.clone(), {"w": parameter.detach()}
    watched, hashes, digest = Watched(parameter), [], weights.xxh3_128_digest
    assert not watched.has_changed()
    monkeypatch.setattr(weights, "xxh3_128_digest", lambda x: hashes.append(1) or digest(x))
    assert not any(watched.has_changed() for _ in range(3))
    assert len(hashes) == (0 if takes_barrier else 3)
    assert state_dict["w"].equal(values) and copy.deepcopy(parameter).equal(values)
    with torch.inference_mode(parameter.is_inference()):
        state_dict["w"][7, 7] += 1
    assert watched.has_changed() and parameter[7, 7] == values[7, 7] + 1


def test_swapped_rows_are_a_change():
    tensor = torch.randn(4, 4)
    watched = Watched(tensor)
    tensor.data[[0, 1]] = tensor.data[[1, 0]]
    assert watched.has_changed()


def test_a_call_compares_words_and_reads_no_object(monkeypatch):
    model, x, reads = network(), torch.randn(5, 4), []
    fast = tensmith.compile(model)
    fast(x), fast(x)
    monkeypatch.setattr(WeightGuard, "have_moved", lambda self: reads.append("weights"))
    guards = "tensmith.frontends.torch.changes.guards.Guards._changed_key"
    changed_key = tensmith.frontends.torch.changes.guards.Guards._changed_key
    monkeypatch.setattr(guards, lambda self, x: reads.append(x.label) or changed_key(self, x))
    fast(x)
    # Later Pythons do not count the changes to a dict.
    assert reads == [] or sys.version_info >= (3, 14)
