"""Sorting and selection, on each of their paths: counting, radix, threshold and insertion."""

import math

import numpy as np
import pytest
import torch
from oracle import RUNNABLE, check_graph, graph_of, native, optimised
from torch.export import Dim

import tensmith
from tensmith.kernel import ir
from tensmith.kernel.interpreter import _Interpreter, interpret
from tensmith.library.lowering import lower
from tensmith.schedule.steps import schedule
from tensmith.targets.cpu.isa import ARM_DSP, AVX512

SPECIAL = torch.tensor([0.0, -0.0, math.inf, -math.inf, math.nan, -math.nan, 1e-45, -1e-45])


def awkward_rows(length, dtype):
    """Random, full of ties, constant, rising, falling, periodic, and with extreme values."""
    ramp, noise = torch.arange(length), torch.randn(length) * 50
    rows = [noise, noise // 40, noise * 0, ramp, -ramp, ramp % 48 * 2 + noise / 500]
    if dtype.is_floating_point:
        extreme = SPECIAL.to(dtype)
    else:
        extreme = torch.tensor([torch.iinfo(dtype).min, torch.iinfo(dtype).max, 0], dtype=dtype)
    rows = [row.double() if dtype.is_floating_point else row.long() for row in rows]
    return torch.stack(
        [*(x.to(dtype) for x in rows), extreme[torch.randint(len(extreme), (length,))]]
    )


def orders(x, k):
    """Eager leaves the order of ties open in all but a stable sort, and ours is that one."""
    return x.topk(k)[1], x.topk(k, largest=False)[1], x.kthvalue(k)[1], x.argsort(stable=True)


def stable_orders(x, k):
    rising, falling = (x.argsort(stable=True, descending=way) for way in (False, True))
    return falling[..., :k], rising[..., :k], rising[..., k - 1], rising


@pytest.mark.parametrize(
    ("length", "k", "dtype"),
    [
        (1, 1, torch.float32),
        (21, 3, torch.uint8),
        (300, 7, torch.float32),
        (3000, 400, torch.float64),
        (700, 50, torch.int64),
        (700, 699, torch.int32),
    ],
)
def test_orders_are_those_of_a_stable_sort(length, k, dtype):
    x = awkward_rows(length, dtype)
    graph, expected = graph_of(lambda x: orders(x, k), x), [y.numpy() for y in stable_orders(x, k)]
    isas = RUNNABLE if length == 300 else RUNNABLE[:1]
    check_graph(graph, [x.numpy()], expected, interpret=length <= 300, isas=isas)


def test_the_length_and_k_may_be_dynamic():
    def model(x, y):
        return orders(x, y.shape[0])

    shapes = {1: Dim.DYNAMIC}, {0: Dim.DYNAMIC}
    fast = tensmith.compile(model, (torch.randn(7, 40), torch.ones(5)), dynamic_shapes=shapes)
    for length, k in [(2, 2), (17, 16), (96, 3), (97, 3), (257, 129), (4001, 50), (4001, 1900)]:
        x = awkward_rows(length, torch.float32)
        torch.testing.assert_close(fast(x, torch.ones(k)), stable_orders(x, k))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_medians_along_a_strided_axis(dtype):
    def model(x):
        return x.median(0)[0], x.nanmedian(0)[0], x[:9].nanmedian(0)[0], x.nanmedian()

    x = awkward_rows(500, dtype).T.contiguous()
    torch.testing.assert_close(tensmith.compile(model)(x), model(x), rtol=0, atol=0, equal_nan=True)


def test_a_microcontroller_spends_no_scratch_on_the_row_for_a_few():
    x, machine = awkward_rows(200, torch.float32), ARM_DSP.machine(1)
    results = native(graph_of(lambda x: orders(x, 5), x), ARM_DSP, 1).run([x.numpy()])
    for result, expected in zip(results, stable_orders(x, 5), strict=True):
        np.testing.assert_array_equal(result, expected)
    (kernel,) = lower(schedule(graph_of(lambda x: x.topk(5)[1], x), machine), machine).kernels
    assert {x.size for x in kernel.buffers if x.space is ir.Space.SHARED} == {5}


def test_the_top_of_a_long_row_takes_a_few_stores_for_each_vector():
    """A sort would store each element several times."""
    x, machine, stores = torch.randn(8000), AVX512.machine(1), []
    program = lower(schedule(optimised(graph_of(lambda x: x.topk(50)[1], x)), machine), machine)
    with pytest.MonkeyPatch.context() as patch:
        store = _Interpreter._store
        patch.setattr(_Interpreter, "_store", lambda *args: stores.append(store(*args)))
        (result,) = interpret(program, [x.numpy()], {})
    np.testing.assert_array_equal(result, x.topk(50)[1])
    assert len(stores) < len(x) / 2
