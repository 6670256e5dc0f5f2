"""A module's first build comes from the disk cache, but only if the model is the same function."""

import copy
import os
import random
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import tensmith
from tensmith.frontends.torch.calling import builds

GAIN = 1.0


class Deep(nn.Module):
    def __init__(self, extra=lambda self, x: x):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(8, 8) for _ in range(16)))
        self.norm, self.slope, self.extra = nn.BatchNorm1d(8), 0.1, extra

    def forward(self, x, skip=None):
        y = nn.functional.leaky_relu(self.norm(self.layers(x) + x), self.slope) * GAIN
        return {"y": self.extra(self, y if skip is None else y - skip), "kind": "deep"}


@pytest.fixture(autouse=True)
def traces(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSMITH_CACHE_DIR", str(tmp_path))
    made, capture = [], builds.capture_model
    monkeypatch.setattr(builds, "capture_model", lambda *x: made.append(1) or capture(*x))
    return made


def stored():
    return list(Path(os.environ["TENSMITH_CACHE_DIR"]).glob("models/*"))


def test_a_second_start_traces_nothing_until_it_must(traces, tmp_path):
    model, x, skip = Deep().eval(), torch.randn(4, 8), torch.randn(4, 8)
    tensmith.compile(model)(x, skip)
    twin = copy.deepcopy(model)
    fast = tensmith.compile(twin, (skip, x))
    assert_close(fast(x, skip)["y"], model(x, skip)["y"])
    assert_close(fast(skip=x, x=skip)["y"], model(skip, x)["y"])
    assert fast(x, skip)["kind"] == "deep" and len(traces) == 1

    fast.save(tmp_path / "model.tsm")
    loaded = tensmith.load(tmp_path / "model.tsm")
    assert_close(torch.from_numpy(loaded(x.numpy(), skip.numpy())["y"]), model(x, skip)["y"])
    assert_close(fast(x[:3])["y"], model(x[:3])["y"])
    for change in (lambda: twin.layers[3].bias.data.add_(1), lambda: setattr(twin, "slope", 0.5)):
        tensmith.compile(twin, (x, skip))
        warm = tensmith.compile(twin, (x, skip))
        change()
        assert_close(warm(x, skip)["y"], twin(x, skip)["y"])


def test_whatever_changes_the_function_misses_the_cache(tmp_path, monkeypatch):
    path, relu6 = tmp_path / "offset.txt", nn.functional.relu6
    path.write_text("1")
    model, x = Deep(lambda self, y: y + float(path.read_text())).eval(), torch.randn(4, 8)
    changes = [
        lambda: None,
        lambda: model.norm.running_var.data[3:4].mul_(2),
        lambda: monkeypatch.setitem(globals(), "GAIN", -2.0),
        lambda: path.write_text("3"),
        lambda: monkeypatch.setattr(nn.functional, "leaky_relu", lambda x, _: relu6(x)),
    ]
    for count, change in enumerate(changes, 1):
        change()
        assert_close(tensmith.compile(model)(x)["y"], model(x)["y"])
        assert len(stored()) == count


def test_the_options_and_the_calibration_data_count(traces):
    model, x = Deep().eval(), torch.randn(4, 8)
    for data in ([x], [x], [x * 3]):
        tensmith.compile(model, (x,), precision="int8", calibration=data)
    assert len(traces) == 2
    assert_close(tensmith.compile(model)(x)["y"], model(x)["y"])


def counting(self, y):
    self.calls = getattr(self, "calls", 0) + 1
    return y * (1 + (self.calls > 3))


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (lambda self, y: y + 1 if y.sum() > 1e9 else y, "cannot trace"),
        (lambda self, y: y + (max(y[0].tolist()) > 1e9), "cannot trace"),
        (lambda self, y: y + (random.random() > 2), "gives another value"),
        (counting, "calls"),
    ],
)
def test_a_model_that_is_refused_is_left_as_it_was_and_not_stored(extra, message):
    model = Deep(extra).eval()
    with pytest.raises(tensmith.TensmithError, match=message):
        tensmith.compile(model, (torch.randn(4, 8),))
    assert not stored() and not hasattr(model, "calls")


def test_the_eager_run_changes_no_state_and_no_random_stream():
    model, x = Deep(lambda self, y: y + self.norm.running_mean.add_(1)).eval(), torch.randn(4, 8)
    tensmith.compile(model, (x,))
    with pytest.raises(tensmith.TensmithError, match="eval"):
        tensmith.compile(model.train(), (x,))
    assert not model.norm.running_mean.any() and not model.norm.num_batches_tracked

    noisy = Deep(lambda self, y: y + torch.rand_like(y)).eval()
    state = torch.get_rng_state()
    fast = tensmith.compile(noisy, (x,))
    assert torch.equal(torch.get_rng_state(), state)
    assert not torch.equal(fast(x)["y"], fast(x)["y"]) and not stored()
