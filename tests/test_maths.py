"""The error of each function that we approximate, in units in the last place."""

import numpy as np
import pytest
import torch
from oracle import RUNNABLE, graph_of, native, optimised

import tensmith
from tensmith.graph import ops

LIMITS = {"exp": 3, "log": 2, "tanh": 8, "erf": 8, "sin": 3, "cos": 3, "tan": 5}


@pytest.mark.parametrize("isa", RUNNABLE, ids=lambda isa: isa.name)
def test_errors_over_the_whole_range(isa):
    every = np.arange(0, 1 << 32, 4099, dtype=np.uint32).view(np.float32)
    dense, roots = np.linspace(-12, 12, 1 << 20), np.arange(5000) * np.pi / 2
    x = torch.from_numpy(np.concatenate([every, dense, roots], dtype=np.float32))

    def model(x):
        return [getattr(torch, name)(x) for name in LIMITS]

    results = native(graph_of(model, x), isa).run([x.numpy()])
    for (name, limit), result, exact in zip(
        LIMITS.items(), results, model(x.double()), strict=True
    ):
        rounded = exact.float().numpy()
        finite = np.isfinite(rounded)
        np.testing.assert_array_equal(result[~finite], rounded[~finite], err_msg=name)
        unit = np.spacing(np.minimum(np.abs(rounded[finite]), np.float32(3e38)))
        assert np.max(np.abs(result[finite] - exact.numpy()[finite]) / unit) <= limit, name


@pytest.mark.parametrize("isa", RUNNABLE, ids=lambda isa: isa.name)
def test_sigmoid_and_silu_over_the_whole_range(isa):
    every = np.arange(0, 1 << 32, 4099, dtype=np.uint32).view(np.float32)
    x = np.concatenate([every, np.linspace(-95, 95, 1 << 20), [np.inf, -np.inf]], dtype=np.float32)

    def model(x):
        return x.sigmoid(), torch.nn.functional.silu(x)

    graph = graph_of(model, torch.from_numpy(x))
    assert ops.Elementwise("exp") not in [node.op for node in optimised(graph).nodes]
    for result, wanted in zip(native(graph, isa).run([x]), model(torch.from_numpy(x)), strict=True):
        np.testing.assert_allclose(result, wanted, rtol=6e-7, atol=1e-44)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_power_that_is_whole_is_exact(dtype):
    def powers(bases, exponents):
        return bases**exponents, (bases * bases) ** (exponents / 2), (exponents * 17).exp2()

    bases, exponents = torch.arange(1, 11, dtype=dtype)[:, None], torch.arange(8, dtype=dtype)
    whole = (bases.long() ** exponents.long()).to(dtype)
    doublings = torch.tensor([2.0 ** (17 * n) for n in range(8)], dtype=dtype)
    results = tensmith.compile(powers)(bases, exponents)
    torch.testing.assert_close(results, (whole, whole, doublings), rtol=0, atol=0)
