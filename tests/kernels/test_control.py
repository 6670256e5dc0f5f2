"""Branches, loops and recurrent layers."""

import os
import signal
import threading

import pytest
import torch
from oracle import check
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import tensmith


@pytest.mark.parametrize("sign", [1, -1])
def test_cond_with_weights_in_a_branch(sign):
    layer = nn.Linear(6, 6)

    def model(x):
        return torch.cond(
            x.sum() > 0, lambda x: (layer(x), x + 1), lambda x: (x.cos(), -x), (x * 2,)
        )

    assert "branch" in [step.name for step in check(model, sign * torch.rand(3, 6))]


@pytest.mark.parametrize("limit", [0, 1, 40])
def test_while_loop_that_swaps_its_values_and_branches(limit):
    def model(a, b, limit):
        def step(turns, a, b):
            new = torch.cond(turns % 2 == 0, lambda: a + b, lambda: a * 2 + b)
            return turns + 1, b.clone(), new

        return torch.while_loop(lambda _, a, b: a.sum() < limit, step, (torch.tensor(0), a, b))

    check(model, torch.rand(5) / 9, torch.rand(5), torch.tensor(limit))


def test_ctrl_c_stops_an_endless_loop():
    def model(x):
        return torch.while_loop(lambda x: x > 0, lambda x: (x - 1,), (x,))[0]

    fast = tensmith.compile(model, (torch.tensor(3.0),))
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        fast(torch.tensor(torch.inf))
    assert fast(torch.tensor(2.5)) == -0.5


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(5, 7, 2, bidirectional=True, batch_first=True),
        lambda: nn.LSTM(5, 7, proj_size=3, bias=False),
        lambda: nn.GRU(5, 7, 2, dropout=0.5).eval(),
        lambda: nn.RNN(5, 7, nonlinearity="relu"),
    ],
)
def test_recurrent_layers(make):
    check(make(), torch.randn(4, 3, 5))


def test_a_recurrence_is_one_loop_at_any_length():
    model = nn.LSTM(5, 7)
    fast = tensmith.compile(
        model, (torch.randn(300, 2, 5),), dynamic_shapes=({0: Dim("T"), 1: Dim("B")},)
    )
    assert len(fast.plan) < 12 and "aten.lstm.input" in fast.plan[0].ops
    for shape in ((1, 1, 5), (9, 3, 5)):
        x = torch.randn(shape)
        assert_close(fast(x), model(x))


def test_an_exported_recurrence():
    model, x = nn.GRU(5, 7), torch.randn(4, 3, 5)
    assert_close(tensmith.compile(torch.export.export(model, (x,)))(x), model(x))


def test_numbers_taken_from_tensors():
    def model(x, n):
        return x * (n.item() + 1) + torch.full((3,), x.max().item() / 2)

    check(model, torch.randn(3), torch.tensor(4))
