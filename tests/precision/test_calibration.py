"""Calibration data, and the ranges that come of it."""

import copy
import tracemalloc
import weakref

import ml_dtypes
import numpy as np
import pytest
import torch
from networks import Convnet, Encoder, images, relative, sentences
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import tensmith
from tensmith import TensmithError
from tensmith.quant import scales
from tensmith.quant.statistics import RangeObserver


def quantised(model, example, data):
    return tensmith.compile(model, example, precision="int8", calibration=data)


def small():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 4, 1)).requires_grad_(False)


def test_every_form_of_the_same_data_gives_the_same_model():
    model, data, x = small(), images(10), images(1)
    forms = [
        DataLoader(TensorDataset(data, torch.arange(10)), batch_size=4),
        iter([data[:1], data[1:]]),
        list(data),
        [{"input": data, "label": "cat"}],
        [(data.double().numpy(), ["a"] * 10)],
    ]
    first, *others = (quantised(model, (x,), form)(x) for form in forms)
    assert relative(first, model(x)) < 0.03
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn])
def test_arrays_of_narrow_floats_are_data_too(dtype):
    model, data, x = small(), images(4).numpy().astype(dtype), images(1)
    narrow, wide = (quantised(model, (x,), [form])(x) for form in (data, data.astype(np.float32)))
    assert torch.equal(narrow, wide)


def test_texts_may_vary_in_length_and_come_as_dicts():
    model, inputs = Encoder(), sentences(1)
    data = [dict(zip(("ids", "mask"), sentences(n, 5 * n), strict=True), y=n) for n in range(1, 12)]
    assert relative(quantised(model, inputs, data)(*inputs), model(*inputs)) < 0.03


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "calibration data is empty"),
        ([torch.ones(0, 3, 32, 32)], "calibration data is empty"),
        ([torch.ones(1, 3, 32, 32), torch.full((1, 3, 32, 32), torch.nan)], "batch 1: .* a NaN"),
        ([torch.full((1, 3, 32, 32), torch.inf)], "batch 0: .*infinite"),
        ([torch.ones(1, 3, 32, 32), torch.ones(1, 4, 32, 32)], r"batch 1 has .*\(1, 4, 32, 32\)"),
        ([torch.ones(32)], r"batch 0: input 'input' has shape \(32,\)"),
        ([torch.ones(1, 3, 32, 32, dtype=torch.uint8)], "batch 0: .* got uint8"),
        (["cat.jpg"], "batch 0: .* must be a tensor"),
        ([{"image": torch.ones(1, 3, 32, 32)}], "batch 0: it has nothing for input 'input'"),
    ],
)
def test_bad_data_names_its_batch(data, message):
    with pytest.raises(TensmithError, match=message):
        quantised(small(), (images(1),), data)


@pytest.mark.parametrize("value", [0.0, 2.5, -1e-30])
def test_constant_data_and_dead_layers_break_no_scale(value):
    model, x = small(), torch.full((1, 3, 8, 8), value)
    model[0].weight[:3], model[0].bias[:2] = 0, 0
    assert relative(quantised(model, (x,), [x, x])(x), model(x)) < 0.02
    model[0].weight.zero_(), model[0].bias.zero_()
    assert relative(quantised(model, (x,), [x, x])(x), model(x)) < 0.02


@pytest.mark.parametrize("freak", [lambda x: x[5, 1, 7, 7].fill_(1e4), lambda x: x[5].mul_(1e3)])
@pytest.mark.long
def test_an_outlier_in_the_data_costs_little(freak):
    model, data, x = Convnet(), images(32), images(8)
    clean = relative(quantised(model, (x[:1],), [data])(x), model(x))
    freak(data)
    with pytest.warns(UserWarning, match="Left out of the ranges"):
        assert relative(quantised(model, (x[:1],), [data])(x), model(x)) < 1.5 * clean


def test_new_weights_are_calibrated_again_on_what_an_iterator_gave(monkeypatch):
    model, data, x = small(), images(4), images(1)
    buffer = torch.empty_like(x)
    fast = quantised(model, (x,), (buffer.copy_(row) for row in data))
    monkeypatch.setattr("tensmith.quant.calibrator._MOST_KEPT_BYTES", data.nbytes - 1)
    forgetful = quantised(model, (x,), iter(data))
    model[0].weight.mul_(20)
    assert torch.equal(fast(x), quantised(model, (x,), [data])(x))
    for _ in range(2):
        with pytest.raises(TensmithError, match="used up: compile again, with a list"):
            forgetful(x)


def test_a_loud_minority_is_no_outlier():
    model, data = small(), images(32)
    data[12:] /= 20
    assert relative(quantised(model, (data[:1],), [data])(data[:1]), model(data[:1])) < 0.03


def test_state_is_carried_from_sample_to_sample():
    class Leaky(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b, self.h = nn.Linear(8, 8), nn.Linear(8, 8), nn.Buffer(torch.zeros(4, 8))

        def forward(self, x):
            return self.b(self.h.copy_(0.95 * self.h + self.a(x)))

    model, data = Leaky().requires_grad_(False), list(torch.randn(40, 4, 8))
    twin, fast = copy.deepcopy(model), quantised(model, (data[0],), data)
    assert not model.h.any()
    assert max(relative(fast(x), twin(x)) for x in data) < 0.04


def test_only_channels_get_scales_of_their_own():
    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b, self.c = nn.Linear(8, 16), nn.Linear(8, 16), nn.Conv1d(16, 4, 1)

        def forward(self, x):
            y = nn.functional.silu(self.a(x)) * self.b(x)
            return self.c(y.mT + y.flatten(1).tanh().view_as(y).mT)

    model, axes = Gated(), {1: torch.export.Dim("L", max=99)}
    data = [torch.randn(8, length, 8) for length in (30, 20, 50)]
    fast = tensmith.compile(model, precision="int8", calibration=data, dynamic_shapes=(axes,))
    x = torch.randn(2, 1, 8).repeat(1, 41, 1)
    assert torch.equal(fast(x), fast(x)[..., :1].expand(-1, -1, 41))
    assert relative(fast(data[0][:2]), model(data[0][:2])) < 0.04


def test_a_loop_is_quantised_inside_and_a_model_with_nothing_to_quantise_warns():
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.memory, self.head = nn.GRU(8, 16, batch_first=True), nn.Linear(16, 4)

        def forward(self, x):
            return self.head(self.memory(x)[0])

    model, data = (
        Tagger(),
        np.random.default_rng(0).standard_normal((8, 5, 8)).astype(np.longdouble),
    )
    fast = quantised(model, (torch.ones(1, 5, 8),), [data])
    assert 0 < fast.report().error < 0.03
    assert {x.module for x in fast.report().modules} == {"memory", "head"}
    x, memory = torch.randn(3, 5, 8), model.memory
    memory.weight_ih_l0.data[:] = 0  # So only the loop's product rounds.
    errors = [
        relative(tensmith.compile(model, (x,), precision="int8", keep_float=kept)(x), model(x))
        for kept in (["head"], ["memory"])
    ]
    assert 1e-5 < errors[0] < 0.01 and errors[1] < 0.01
    with pytest.warns(UserWarning, match="nothing became int8"):
        tensmith.compile(model.head.double(), (torch.ones(16).double(),), precision="int8")


def test_bias_correction_takes_out_the_mean_of_the_error():
    """Beside one large weight, the others all round to 0."""
    model, x = nn.Linear(600, 8).requires_grad_(False), torch.rand(64, 600) + 1
    model.weight[:], model.weight[:, 0] = 0.0035, 1
    lost = 599 * 0.0035 * 1.5
    assert (quantised(model, (x,), [x])(x) - model(x)).mean().abs() < lost / 20


def test_data_is_streamed():
    alive, most = weakref.WeakSet(), 0

    def batches():
        nonlocal most
        for _ in range(50):
            alive.add(batch := images(1))
            most = max(most, len(alive))
            yield batch

    quantised(small(), (images(1),), batches())
    assert 0 < most <= 3


def test_the_memory_of_statistics_does_not_grow():
    observer, rng, sizes = RangeObserver(1), np.random.default_rng(0), []
    tracemalloc.start()
    for _ in range(2):
        for number in range(200):
            observer.add(number, rng.standard_normal((1, 8, 40, 40), np.float32))
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert sizes[1] < 1.02 * sizes[0]


@pytest.mark.parametrize("seed", range(20))
def test_weights_come_back_within_half_a_step_and_pairs_fit_in_16_bits(seed):
    rng = np.random.default_rng(seed)
    shape = rng.integers(1, 9, rng.integers(2, 5))
    weights = (rng.standard_normal(shape) * 10.0 ** rng.integers(-9, 9)).astype(np.float32)
    codes, steps = scales.to_int8(weights, pairs=True)
    assert (np.abs(codes * steps - weights) <= 0.5001 * steps).all()
    assert np.abs(codes[:, :-1:2].astype(int) + codes[:, 1::2]).max(initial=0) * 255 < 2**15


@pytest.mark.parametrize("seed", range(5))
def test_weights_that_are_rounded_together_err_less_on_related_inputs(seed):
    rng = np.random.default_rng(seed)
    inputs = rng.standard_normal((500, 4)) @ rng.standard_normal((4, 25))
    inputs += 0.1 * rng.standard_normal(inputs.shape)
    weights = rng.standard_normal((40, 25)).astype(np.float32)
    errors = []
    for known in (None, inputs):
        codes, steps = scales.to_int8(weights, True, known)
        assert np.abs(codes[:, :-1:2].astype(int) + codes[:, 1::2]).max() <= 128
        errors.append(np.linalg.norm(inputs @ (codes * steps - weights).T))
    assert errors[1] < errors[0] / 2
