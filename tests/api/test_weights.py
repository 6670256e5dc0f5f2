"""A compiled model follows its weights."""

import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import tensmith
from tensmith.frontend.watch import Watch


def network():
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU()).eval()


EDITS = {
    "in place": lambda m: m[0].weight.mul_(2),
    "through a view": lambda m: m[0].weight[1].add_(3),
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
@torch.no_grad()
def test_an_edit_is_noticed(edit):
    model, x = network(), torch.randn(5, 4)
    fast = tensmith.compile(model)
    before = fast(x)
    EDITS[edit](model)
    assert_close(fast(x), model(x))
    assert not torch.allclose(before, model(x))


@torch.no_grad()
def test_new_values_are_repacked_with_no_build_and_are_what_is_saved(builds, tmp_path):
    model, x = network(), torch.randn(5, 4)
    fast = tensmith.compile(model, (x,))
    source = fast.source
    model[0].weight.neg_()
    fast.save(tmp_path / "m.tsm")
    np.testing.assert_allclose(tensmith.load(tmp_path / "m.tsm")(x.numpy()), model(x), atol=1e-6)
    assert len(builds) == 1 and fast.source == source


@torch.no_grad()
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
    for edit in (model.scale.neg_, lambda: setattr(model, "shift", torch.ones(2))):
        edit()
        assert_close(fast(x), model(x))


@torch.no_grad()
def test_the_weights_of_an_exported_program():
    model, x = network(), torch.randn(5, 4)
    program = torch.export.export(model, (x,))
    fast = tensmith.compile(program, (x,))
    program.state_dict["0.weight"].mul_(3)
    assert_close(fast(x), program.module()(x))


def test_weights_made_in_inference_mode():
    with torch.inference_mode():
        model, x = network(), torch.randn(5, 4)
        assert_close(tensmith.compile(model)(x), model(x))


CHANGES = {
    "in place": lambda m: m[0].weight.mul_(2),
    "through a view": lambda m: m[0].weight[0].zero_(),
    "new data": lambda m: setattr(m[0].bias, "data", torch.randn(4)),
    "other data of the same memory": lambda m: setattr(m[0].bias, "data", m[0].weight.data[1]),
    "swapped": lambda m: torch.utils.swap_tensors(m[0].bias, nn.Parameter(torch.randn(4))),
    "replaced": lambda m: setattr(m[0], "bias", None),
    "grown": lambda m: m.append(nn.Tanh()),
    "training": lambda m: m[0].train(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_fingerprint_spares_the_look_and_misses_no_change(change, monkeypatch):
    model, looks = nn.Sequential(nn.Linear(4, 4)).eval(), []
    watch, look = Watch([model], []), Watch._look
    monkeypatch.setattr(Watch, "_look", lambda self: looks.append(1) or look(self))
    assert [watch.change() for _ in range(3)] == [None] * 3
    # Later Pythons do not count the changes to a dict.
    assert len(looks) == (1 if sys.version_info < (3, 14) else 3)
    with torch.no_grad():
        CHANGES[change](model)
    assert watch.change() and watch.change()
