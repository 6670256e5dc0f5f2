"""Python state that a model reads, or writes, gives eager's results or a refusal."""

import collections
import contextvars
import copy
import dataclasses
import enum
import functools
import gc
import itertools
import logging
import random
import signal
import sys
import threading
import time
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import tensmith
from tensmith import TensmithError

SCALE = 2.0
SETTINGS = types.ModuleType("settings")
VARIABLE = contextvars.ContextVar("scale", default=2.0)
Mode = enum.Enum("Mode", {"TWO": 2.0, "THREE": 3.0})


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def module(forward, **attributes):
    """An instance of a class of its own, whose `forward` this is."""
    model = type("Model", (nn.Module,), {"forward": forward})()
    for name, value in attributes.items():
        setattr(model, name, value)
    return model.eval()


@dataclasses.dataclass(slots=True)
class Slotted:
    scale: float = 2.0

    @property
    def factor(self):
        return self.scale


def scaled_by_global(x):
    return x * SCALE


def closure():
    scale = 2.0

    def change(model):
        nonlocal scale
        scale = 3.0

    return (lambda x: x * scale), change


def in_branch_of_cond(self, x):
    return torch.cond(x.sum() > 0, lambda x: x * self.k, lambda x: x - 1, (x,))


def holding(value, read, change):
    return module(lambda self, x: x * read(self.k), k=value), lambda model: change(model.k)


def assigning(name, value, model):
    return model, lambda model: setattr(model, name, value)


def thread_local():
    local = threading.local()
    local.scale = 2.0
    return local


def put(key):
    return lambda x: x.__setitem__(key, 3.0)


def scale_up(target):
    target.scale = 3.0


def double():
    return nn.Sequential(module(lambda self, x: x * 2.0))


# Each gives a model that doubles its input, and a change that makes it triple that.
CHANGES = {
    "attribute": lambda _: assigning("k", 3.0, module(lambda self, x: x * self.k, k=2.0)),
    "new attribute": lambda _: assigning("k", 3.0, module(lambda s, x: x * getattr(s, "k", 2.0))),
    "computed name": lambda _: assigning(
        "k_1", 3.0, module(lambda self, x: x * getattr(self, f"k_{x.ndim}"), k_1=2.0)
    ),
    "enum": lambda _: assigning("k", Mode.THREE, module(lambda s, x: x * s.k.value, k=Mode.TWO)),
    "branch of cond": lambda _: assigning("k", 3.0, module(in_branch_of_cond, k=2.0)),
    "hidden from Dynamo": lambda _: assigning(
        "k", 3.0, module(torch.compiler.disable(lambda self, x: x * self.k), k=2.0)
    ),
    "forward of the instance": lambda _: assigning("forward", lambda x: x * 3.0, double()),
    "forward of the class": lambda _: (
        double(),
        lambda model: setattr(type(model[0]), "forward", lambda self, x: x * 3.0),
    ),
    "class": lambda _: (
        double(),
        lambda model: setattr(model[0], "__class__", type(module(lambda self, x: x * 3.0))),
    ),
    "list": lambda _: holding([1.0, 2.0], lambda k: k[1], put(1)),
    "longer list": lambda _: holding([2.0], sum, lambda k: k.append(1.0)),
    "dict": lambda _: holding({"a": 2.0}, lambda k: k["a"], put("a")),
    "order": lambda _: holding(
        collections.OrderedDict(a=2.0, b=3.0),
        lambda k: next(iter(k.values())),
        lambda k: k.move_to_end("a"),
    ),
    "set": lambda _: holding({"a", "b"}, lambda k: float(len(k)), lambda k: k.add("c")),
    "member of a set": lambda _: holding(
        {"a"}, lambda k: 2.0 + ("b" in k), lambda k: k.__ixor__({*"ab"})
    ),
    "empty set": lambda _: holding(set(), lambda k: 2.0 + len(k), lambda k: k.add(7)),
    "empty list": lambda _: holding([], lambda k: 2.0 + len(k), lambda k: k.append(7)),
    "hook with keywords": lambda _: (
        double(),
        lambda m: m[0].register_forward_hook(lambda m, a, k, y: y * 1.5, with_kwargs=True),
    ),
    "nested": lambda _: holding(
        ({"a": [2.0]},), lambda k: k[0]["a"][0], lambda k: put(0)(k[0]["a"])
    ),
    "array": lambda _: holding(np.array([2.0]), lambda k: float(k[0]), put(0)),
    "object": lambda _: holding(types.SimpleNamespace(scale=2.0), lambda k: k.scale, scale_up),
    "slots and property": lambda _: holding(Slotted(), lambda k: k.factor, scale_up),
    "thread local": lambda _: holding(thread_local(), lambda k: k.scale, scale_up),
    "closure": lambda _: closure(),
    "global of a helper": lambda patch: (
        lambda x: scaled_by_global(x),
        lambda _: patch.setitem(globals(), "SCALE", 3.0),
    ),
    "patched helper": lambda patch: (
        lambda x: scaled_by_global(x),
        lambda _: patch.setitem(globals(), "scaled_by_global", lambda x: x * 3.0),
    ),
    "attribute of a module": lambda patch: (
        lambda x: x * getattr(SETTINGS, "scale", 2.0),
        lambda _: patch.setattr(SETTINGS, "scale", 3.0, raising=False),
    ),
    "environment": lambda patch: (
        lambda x: x * float(__import__("os").environ.get("MODEL_SCALE", 2)),
        lambda _: patch.setenv("MODEL_SCALE", "3"),
    ),
    "context variable": lambda _: (lambda x: x * VARIABLE.get(), lambda _: VARIABLE.set(3.0)),
    "partial": lambda _: (
        functools.partial(lambda x, k: x * k, k=2.0),
        lambda model: model.keywords.update(k=3.0),
    ),
    "default": lambda _: assigning("__defaults__", (3.0,), lambda x, k=2.0: x * k),
    "hook": lambda _: (double(), lambda m: m[0].register_forward_hook(lambda m, a, y: a[0] * 3.0)),
    "pre-hook": lambda _: (
        double(),
        lambda m: m.register_forward_pre_hook(lambda m, a: a[0] * 1.5),
    ),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.sample(16)
def test_a_changed_value_counts_from_the_next_call(change, monkeypatch):
    def check():
        (model, apply), x = CHANGES[change](monkeypatch), torch.ones(2)
        fast = tensmith.compile(model)
        assert_close([fast(x), fast(x)], [x * 2] * 2)
        apply(model)
        assert_close(fast(x), x * 3)

    contextvars.copy_context().run(check)


def test_a_hook_on_all_modules_comes_and_goes():
    fast, x = tensmith.compile(double()), torch.ones(2)
    assert_close(fast(x), x * 2)
    with nn.modules.module.register_module_forward_hook(lambda module, args, y: y + 1):
        assert_close(fast(x), x * 2 + 2)
    assert_close(fast(x), x * 2)


def test_a_setting_that_comes_back_finds_its_build(builds):
    model, x = module(lambda self, x: x * self.k, k=2.0), torch.ones(2)
    fast = tensmith.compile(model)
    for model.k in 2.0, 3.0, 2.0, 3.0:
        assert_close(fast(x), model(x))
    assert len(builds) == 2


def test_what_the_model_does_not_read_causes_no_build(builds, monkeypatch):
    model, x = module(lambda self, x: scaled_by_global(x) * self.k[0], k=[1.0]), torch.ones(2)
    fast = tensmith.compile(model, (x,))
    model.remark, model.k = "unread", [1.0]
    monkeypatch.setitem(globals(), "UNREAD", 1)
    assert_close(fast(x), x * 2)
    model.k[0] = 1.5
    assert len(builds) == 1
    assert_close(fast(x), x * 3)


def counter(self, x):
    self.n += 1
    return x + self.n


def late_counter(self, x):
    self.n += 1
    return x * 2 if self.n > 100 else x


def first_call(self, x):
    y, self.n = x * 2 if self.n else x, 1
    return y


def previous_input(self, x):
    y, self.box.last = x - self.box.last, x
    return y


def history(self, x):
    self.items.append(x)
    return torch.stack(self.items).sum(0)


def running_array(self, x):
    self.array += 1
    return x * float(self.array[0])


def global_counter(self, x):
    global SCALE
    SCALE += 1
    return x * SCALE


def toggle(self, x):
    self.n = not self.n
    return -x if self.n else x


def first_input(self, x):
    self.origin = x.clone() if self.origin is None else self.origin
    return x - self.origin


REFUSED = {
    counter: "Model.n",
    late_counter: "Model.n",
    first_call: "Model.n",
    toggle: "Model.n",
    previous_input: "last",
    first_input: "Model.origin",
    history: "Model.items",
    running_array: "Model.array",
    global_counter: "SCALE",
    lambda self, x: x + np.random.rand(): "numpy.random.rand",
    lambda self, x: x + torch.from_numpy(self.generator.random(2)): "Model.generator",
    lambda self, x: x * 2 if random.random() < 0.01 else x: "random.random",
    lambda self, x: x + time.time(): "time.time",
    lambda self, x: x + next(self.steps): "Model.steps",
}


def with_state(forward):
    return module(
        forward,
        n=0,
        origin=None,
        items=[],
        array=np.zeros(1),
        box=types.SimpleNamespace(last=torch.zeros(2)),
        generator=np.random.default_rng(0),
        steps=itertools.count(),
    )


@pytest.mark.parametrize("forward", REFUSED, ids=lambda x: f"{x.__name__}-{REFUSED[x]}")
@pytest.mark.sample(8)
def test_state_that_feeds_a_later_result_is_refused_by_name_and_left_as_it_was(forward):
    model = with_state(forward)
    with pytest.raises(TensmithError, match=REFUSED[forward]):
        tensmith.compile(model)(torch.ones(2))
    assert (model.n, model.origin, model.items, model.array[0], SCALE) == (0, None, [], 0, 2)
    assert type(model.box.last) is torch.Tensor and type(time.time()) is float


def counts_calls(self, x):
    self.n += 1
    if self.n % 100 == 0:
        logging.getLogger(__name__).debug("%d calls", self.n)
    return x * 2


def times_itself(self, x):
    start = time.perf_counter()
    y = x * 2
    self.seconds = time.perf_counter() - start
    return y


def fills_a_cache(self, x):
    if self.origin is None or self.n < len(x):
        self.origin, self.n = torch.full((len(x),), 2.0), len(x)
    return x * self.origin[: len(x)]


def warns_once(self, x):
    if not self.n:
        print("first call", file=sys.stderr)
        self.n = 1
    return x * 2


@functools.lru_cache
def twos(length):
    return torch.full((length,), 2.0)


@pytest.mark.parametrize(
    "forward",
    [counts_calls, times_itself, fills_a_cache, warns_once, lambda self, x: x * twos(len(x))],
)
def test_harmless_side_effects_compile_once_and_leave_eager_working(forward, builds):
    model, x = with_state(forward), torch.randn(2)
    fast = tensmith.compile(model)
    assert_close([fast(x), fast(x)], [x * 2] * 2)
    assert len(builds) == 1
    assert_close([model(x), fast(x)], [x * 2] * 2)


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_weight_norm_compiles_and_follows_its_parameters(builds):
    model, x = nn.utils.weight_norm(nn.Linear(4, 4)).eval(), torch.randn(2, 4)
    fast = tensmith.compile(model)
    for _ in range(2):
        assert_close(fast(x), model(x))
        model.weight_g.data.mul_(2)
    assert len(builds) == 1


def test_hooks_that_keep_features_get_each_calls(builds, tmp_path):
    model, latest, every = nn.Sequential(nn.Linear(4, 4), nn.ReLU()).eval(), {}, []
    model[0].register_forward_hook(lambda module, args, y: latest.update(y=y))
    model[0].register_forward_hook(lambda module, args, y: every.append(y.detach()))
    fast, inputs = tensmith.compile(model), torch.randn(3, 2, 4)
    expected = [nn.functional.linear(x, model[0].weight, model[0].bias) for x in inputs]
    for x, features in zip(inputs, expected, strict=True):
        assert_close((fast(x), latest["y"]), (features.relu(), features))
    assert_close(every, expected)
    assert len(builds) == 1
    fast.save(tmp_path / "m.tsm")
    assert_close(torch.from_numpy(tensmith.load(tmp_path / "m.tsm")(x.numpy())), features.relu())


def test_a_buffer_whose_data_is_assigned_is_state():
    def forward(self, x):
        self.mean.data = 0.5 * self.mean + 0.5 * x
        return x - self.mean

    model = module(forward)
    model.register_buffer("mean", torch.zeros(2))
    twin, fast = copy.deepcopy(model), tensmith.compile(model)
    for x in torch.randn(3, 2):
        assert_close((fast(x), model.mean), (twin(x), twin.mean))


def test_a_cache_that_makes_results_depend_on_earlier_lengths_is_refused():
    def forward(self, x):
        if len(x) > self.n:
            self.n, self.origin = len(x), torch.arange(len(x)) / len(x)
        return x + self.origin[: len(x)]

    fast = tensmith.compile(with_state(forward), (torch.ones(4),))
    with pytest.raises(TensmithError, match="carries a value"):
        fast(torch.ones(2))


def test_a_generator_that_is_only_named_costs_no_further_trace(monkeypatch):
    def model(x, noisy=False):
        return x + np.random.normal() if noisy else x * 2

    traces, export = [], torch.export.export
    monkeypatch.setattr(torch.export, "export", lambda *a, **k: traces.append(1) or export(*a, **k))
    x = torch.randn(3)
    assert_close(tensmith.compile(model)(x), x * 2)
    assert len(traces) == 1
    for drawing in (
        functools.partial(model, noisy=True),
        lambda x: x + np.random.default_rng().normal(),
        lambda x: x + random.Random().random(),
    ):
        with pytest.raises(TensmithError, match="another value each time"):
            tensmith.compile(drawing, (x,))


def test_a_shared_module_beside_one_that_sets_attributes_by_any_name():
    """Export then wraps modules in proxies, which are handed their base's own dict."""

    class Open(nn.Linear):
        def __setattr__(self, name, value):
            super().__setattr__(name, getattr(value, "unwrapped", value))

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList([Open(3, 3), *[nn.Tanh()] * 2])

        def forward(self, x):
            return self.layers[1](self.layers[0](x))

    model, x = Model(), torch.randn(2, 3)
    assert_close(tensmith.compile(model)(x), model(x))


def test_a_profiler_of_python_goes_on_after_a_build():
    import cProfile

    with cProfile.Profile() as profile:
        tensmith.compile(double(), (torch.ones(2),))
        scaled_by_global(1)
    assert any(getattr(x.code, "co_name", "") == "scaled_by_global" for x in profile.getstats())


def test_finalisers_and_signal_handlers_are_no_part_of_the_model():
    moments, start = [], time.perf_counter()

    def note(*_):
        moments.append(float(time.perf_counter() - start))

    class Garbage:
        __del__ = note

    def model(x):
        signal.raise_signal(signal.SIGUSR1)
        return x * len([[] for _ in range(200_000)])  # enough to start the collector

    def litter(phase, _):
        garbage = Garbage()
        garbage.circle = garbage

    previous = signal.signal(signal.SIGUSR1, note)
    gc.callbacks.append(litter)
    try:
        assert tensmith.compile(model)(torch.ones(1)).item() == 200_000
    finally:
        gc.callbacks.remove(litter)
        signal.signal(signal.SIGUSR1, previous)
    assert moments and gc.isenabled()
