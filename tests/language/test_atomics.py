"""Atomic updates: their values against Triton's, and their atomicity across threads."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from oracle import check, small_integers
from torch.testing import assert_close

import tensmith
import tensmith.language as tl
from tensmith.targets.gpu.without_gpu import interpret

TRITON = "import triton as tensmith\nimport triton.language as tl\n"
FUNCTIONS = {
    "int32": ("add", "max", "min", "and", "or", "xor", "xchg"),
    "float32": ("add", "max", "min"),
    "float16": ("add",),
    "int64": ("add", "max", "min", "and", "or", "xor", "xchg"),
    "uint32": ("add", "max", "min", "and", "or", "xor", "xchg"),
    "float64": ("add", "max", "min"),
}


def bits(x):
    return x.view(torch.uint8).tolist()


@pytest.mark.parametrize("dtype", FUNCTIONS)
@pytest.mark.sample(2)
def test_old_and_new_values_are_tritons(dtype, define, monkeypatch):
    text = """
@tensmith.jit
def kernel(cells, values, olds):
    i = tl.arange(0, 32)
    value, wanted = tl.load(values + i), i % 5 != 0
"""
    for n, function in enumerate(FUNCTIONS[dtype]):
        text += f"    old = tl.atomic_{function}(cells + {16 * n} + i // 2, value, wanted)\n"
        text += f"    tl.store(olds + {32 * n} + i, old, wanted)\n"
    count, kind = len(FUNCTIONS[dtype]), getattr(torch, dtype)
    cells, values = 100 * torch.randn(count, 16), 100 * torch.randn(32)
    cells[:, :4] = torch.tensor([0.0, -0.0, -1, 3])
    values[:8] = torch.tensor([-9, -0.0, 0.0, 0.0, -2, -9, 3, 3])
    # Two values meet in each cell. Triton would take a positive float before a negative one.
    values[1::2] = values[1::2].copysign(values[::2])
    if not kind.is_floating_point:
        cells, values = cells.long(), values.long()

    def results(launch):
        arrays = [x.to(kind, copy=True) for x in (cells, values, torch.zeros(count, 32))]
        launch(*arrays)
        return list(map(bits, arrays))

    expected = results(lambda *x: interpret(define(text, TRITON)["kernel"], (1,), x, {}))
    for setting in "01":
        monkeypatch.setenv("TENSMITH_INTERPRET", setting)
        assert results(define(text)["kernel"][1,]) == expected


@tensmith.jit
def swap(cells, expected, olds):
    i = tl.arange(0, 4)
    tl.store(olds + i, (cells + i).atomic_cas(tl.load(expected + i), 7))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int16", "float64"])
@pytest.mark.sample(2)
def test_a_swap_compares_bits(dtype, either_way):
    kind = getattr(torch, dtype)
    before = torch.tensor([1, 2, 0.0, torch.nan if kind.is_floating_point else 4]).to(kind)
    cells, expected, olds = before.clone(), before.clone(), torch.empty_like(before)
    expected[1:3] = torch.tensor([5, -0.0])
    swap[1,](cells, expected, olds)
    assert cells.tolist() == [7, 2, 0 if kind.is_floating_point else 7, 7]
    assert bits(olds) == bits(before)


@tensmith.jit
def contend(counter, tickets, sums, highest, lock, guarded, TURNS: tl.constexpr):
    i = tl.arange(0, 16)
    for _ in range(TURNS):
        ticket = tl.atomic_add(counter, 1)
        tl.atomic_add(tickets + ticket, 1, sem="relaxed")
        tl.atomic_add(sums + i % 2, 1.0)
        tl.atomic_max(highest, ticket)
        while tl.atomic_cas(lock, 0, 1) == 1:
            pass
        tl.store(guarded + i, tl.load(guarded + i) + i)
        tl.debug_barrier()
        tl.atomic_xchg(lock, 0)


def contended(start, programs, turns):
    counter, lock = start.int(), start.int() * 2
    tickets, guarded = start.int().repeat(programs * turns), start.int().repeat(16)
    sums, highest = start.repeat(2), start - 1
    contend[programs,](counter, tickets, sums, highest, lock, guarded, turns)
    return counter, tickets, sums, highest, lock, guarded


def assert_none_lost(results, count):
    counter, tickets, sums, highest, lock, guarded = (x.tolist() for x in results)
    assert (counter, sums, highest, lock) == ([count], [8 * count] * 2, [count - 1], [0])
    assert set(tickets) == {1} and guarded == [count * i for i in range(16)]


def test_no_update_is_lost_between_threads(monkeypatch):
    monkeypatch.setenv("TENSMITH_THREADS", "4")
    assert_none_lost(contended(torch.zeros(1), 64, 2000), 128_000)


def test_a_lock_in_the_interpreter(monkeypatch):
    monkeypatch.setenv("TENSMITH_INTERPRET", "1")
    assert_none_lost(contended(torch.zeros(1), 5, 3), 15)


def test_a_lock_in_a_model_at_every_stage():
    check(lambda start: contended(start, 5, 3), torch.zeros(1))


@pytest.mark.long
def test_a_lock_in_a_model_on_threads_and_called_again():
    fast = tensmith.compile(lambda start: contended(start, 64, 2000), threads=4)
    for _ in range(2):
        assert_none_lost(fast(torch.zeros(1)), 128_000)


@pytest.mark.long
def test_the_gradients_of_layer_norm_in_a_model(examples):
    def model(x, gain, bias, dy):
        _, means, scales = examples["normalise"](x, gain, bias)
        return examples["gradients"](x, gain, means, scales, dy)

    inputs = [torch.randn(x, requires_grad=True) for x in ((50, 70), 70, 70)]
    dy = torch.randn(50, 70) / 8
    expected = torch.autograd.grad(F.layer_norm(inputs[0], (70,), *inputs[1:]), inputs, dy)
    assert_close(tensmith.compile(model)(*(x.detach() for x in inputs), dy), expected)


@tensmith.jit
def add_product(a, c, olds):
    i = tl.arange(0, 16)
    square = i[:, None] * 16 + i[None, :]
    old = tl.zeros((16, 16), tl.float32)
    for _ in range(2):
        old = tl.atomic_add(c + square, tl.dot(tl.load(a + square), old + 1))
    tl.store(olds + square, old + old.T + tl.sum(old, 1)[:, None])


def test_a_result_that_is_carried_and_read_often_comes_from_one_update(either_way):
    a, before = small_integers(16, 16), small_integers(16, 16)
    c, olds = before.clone(), torch.empty(16, 16)
    add_product[1,](a, c, olds)
    middle = before + a @ torch.ones(16, 16)
    assert torch.equal(c, middle + a @ (before + 1))
    assert torch.equal(olds, middle + middle.T + middle.sum(1, keepdim=True))


def test_a_stray_update_fails_and_ends_a_wait(either_way):
    @tensmith.jit
    def wait(lock, offset):
        while tl.atomic_cas(lock + offset, 5, 1) != 5:
            pass

    memory = np.full(4, 5, np.int32)
    with pytest.raises(tensmith.TensmithError, match="wait writes outside lock"):
        wait[2,](memory[:2], 2)
    assert memory.tolist() == [5] * 4
