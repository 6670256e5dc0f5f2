"""Positions and lengths that a call takes from its data, and those that constants decide."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import tensmith
from tensmith import TensmithError


def assigned(x, index, value):
    y = x.clone()
    y[index] = value
    return y


def checked_write(x, n, k):
    start = n.item()
    torch._check(start >= 0)
    torch._check(start + 2 <= 6)
    y = x.clone()
    y.narrow(0, start, 2).copy_(x[:2] * 2)
    return y


# Each takes 6 rows of 4, an integer, and 6 small counts.
PROGRAMS = {
    "argmax": lambda x, n, k: x[x[:, 0].argmax()],
    "table": lambda x, n, k: (x[n], x[:, n.item()]),
    "end": lambda x, n, k: x[: n.item()] * 2,
    "start": lambda x, n, k: x[n:].sum(0),
    "window": lambda x, n, k: x[n : n + 3 : 2],
    "narrow": lambda x, n, k: x.narrow(0, n, 2),
    "head of a mask": lambda x, n, k: (x[k > 0][:2], x[k > 0][-3:], x[k > 0][1:]),
    "write a row": lambda x, n, k: assigned(x, n.item(), x[0] * 2),
    "write a window": lambda x, n, k: assigned(x, slice(n, n + 2), x[:2] * 2),
    "write a tail": lambda x, n, k: assigned(x, (slice(None), slice(n, None)), 9),
    "checked write": checked_write,
    "zeros": lambda x, n, k: torch.zeros(n.item(), 2) + torch.arange(n)[:, None],
    "assumed length": lambda x, n, k: torch.zeros(n.item()) + x[:3, 0],
    "pad": lambda x, n, k: F.pad(x, (0, n.item())),
    "topk": lambda x, n, k: x.topk(n.item()).values,
    "roll": lambda x, n, k: x.roll(n.item(), 0),
    "length mask": lambda x, n, k: torch.arange(k.max()) < k[:, None],
    "one_hot": lambda x, n, k: F.one_hot(k),
    "unique": lambda x, n, k: k.unique(return_inverse=True, return_counts=True),
    "unique rows": lambda x, n, k: (x > 0)[:, :2].unique(True, True, True, 0),
    "unique columns": lambda x, n, k: k.view(2, 3).float().unique(dim=1),
    "runs of columns": lambda x, n, k: k[None].unique_consecutive(dim=-1, return_counts=True),
    "runs": lambda x, n, k: k.unique_consecutive(return_counts=True),
    "repeat": lambda x, n, k: x.repeat_interleave(k, 0).cumsum(0),
    "bincount": lambda x, n, k: (k.bincount(minlength=2), k.bincount(x[:, 0])),
    "split": lambda x, n, k: x.split([n.item(), 6 - n.item()]),
    "tensor_split": lambda x, n, k: x.tensor_split(k[:2]),
    "mask and index": lambda x, n, k: (x[k > 0, k[:1]], assigned(x, (k > 0, k[:1]), 5.0)),
    "broadcast mask": lambda x, n, k: x[0].masked_select(x > 0),
    "static nonzero": lambda x, n, k: torch.nonzero_static(k.view(2, 3), size=4),
}


@pytest.mark.sample(12)
@pytest.mark.parametrize("name", PROGRAMS)
def test_one_build_agrees_with_eager_or_raises_where_it_does(name, builds):
    program, x = PROGRAMS[name], torch.randn(6, 4)
    fast = tensmith.compile(program, (x, torch.tensor(3), torch.ones(6, dtype=torch.int64)))
    for n in (3, 0, 2, 4, 5, 6, 9, -2, -5, -9):
        inputs = torch.randn(6, 4), torch.tensor(n), torch.randint(4, (6,)) * (n != 0)
        try:
            expected = program(*inputs)
        except (RuntimeError, IndexError):
            with pytest.raises(TensmithError, match=r"test_positions.py:\d+"):
                fast(*inputs)
        else:
            if name != "checked write" or n >= 0:
                assert_close(fast(*inputs), expected, msg=lambda text, n=n: f"at {n}: {text}")
    assert len(builds) == 1


class Stretch(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls, self.conv = nn.Buffer(torch.zeros(2)), nn.Conv1d(3, 2, 3, padding=1)

    def forward(self, x, durations):
        self.calls[0] += 1
        return self.conv(x.repeat_interleave(durations, 2))


def test_memory_grows_for_a_size_with_no_bound_and_the_state_changes_once(tmp_path):
    model, x = Stretch(), torch.randn(1, 3, 4)
    tensmith.compile(model, (x, torch.ones(4, dtype=torch.int64))).save(tmp_path / "m.tsm")
    loaded = tensmith.load(tmp_path / "m.tsm")
    for count, each in enumerate((2, 5000, 1), 1):
        durations = torch.tensor([each, 0, 1, each])
        result = loaded(x.numpy(), durations.numpy())
        assert_close(torch.from_numpy(result), model(x, durations))
        assert loaded.state["calls"][0] == count
    for bad, why in ((2**40, "over 134217728"), (2**62, "over 134217728"), (-1, "negative")):
        with pytest.raises(TensmithError, match=why):
            loaded(x.numpy(), np.full(4, bad))
    assert loaded.state["calls"][0] == 3


def test_a_microcontroller_asks_for_a_bound():
    def model(x, counts, most=None):
        y = x.repeat_interleave(counts)
        if most:
            torch._check(y.shape[0] <= most)
        return y

    inputs = torch.randn(3), torch.tensor([2, 0, 3])
    with pytest.raises(TensmithError, match=r"(?s)no heap.*test_positions.py.*torch._check"):
        tensmith.compile(model, inputs, target="cortex-m33")
    fast = tensmith.compile(model, (*inputs, 8), target="cortex-m33")
    assert_close(fast(*inputs, 8), model(*inputs))
    with pytest.raises(TensmithError, match="over 8"):
        fast(inputs[0], inputs[1] * 2, 8)


class Cache(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows, self.at = nn.Buffer(torch.zeros(2, 4096, 8)), nn.Buffer(torch.tensor(0))

    def forward(self, fresh):
        at = self.at.item()
        self.rows[:, at : at + 3] = fresh
        self.at += 3
        return self.rows[:, : at + 3].sum(1)


def test_a_cache_is_written_in_place_at_a_position():
    eager, fast = Cache(), tensmith.compile(Cache())
    for fresh in torch.randn(3, 2, 3, 8):
        assert_close(fast(fresh), eager(fresh))
    assert fast._latest._runner.plan.arena_bytes < eager.rows.nbytes / 8


class Padded(nn.Module):
    """As audio codecs pad: by arithmetic on integer buffers."""

    def __init__(self, branches):
        super().__init__()
        self.stride, self.total = nn.Buffer(torch.tensor(4)), nn.Buffer(torch.tensor(3))
        self.kept, self.branches = nn.Buffer(torch.tensor([True, False, True])), branches
        self.conv = nn.Conv1d(2, 2, 3)

    def forward(self, x):
        extra = torch.ceil(x.shape[-1] / self.stride).long() * self.stride - x.shape[-1]
        x = x[:, self.kept]
        if self.branches and max(self.total, extra) < x.shape[-1] and len(x[0]) == 2:
            x = -x
        return self.conv(F.pad(x, (self.total, extra)))


@pytest.mark.parametrize("branches", [False, True])
def test_sizes_from_constants_are_static_and_follow_new_values(branches):
    model, x = Padded(branches), torch.randn(1, 3, 10)
    fast = tensmith.compile(model, (x,))
    for total, kept in ((3, [1, 0, 1]), (12, [1, 0, 1]), (12, [0, 1, 1])):
        model.total.fill_(total), model.kept.copy_(torch.tensor(kept))
        assert_close(fast(x), model(x))
        assert not fast._latest._runner.signature.computed and "COUNTER(1)" not in fast.source


def test_a_branch_on_state_is_not_taken_for_a_constant():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.step = nn.Buffer(torch.tensor(0))

        def forward(self, x):
            y = x if self.step < 1 else -x
            self.step += 1
            return y

    with pytest.raises(TensmithError, match="cannot trace"):
        tensmith.compile(Counter(), (torch.ones(2),))


def test_what_reads_only_constants_needs_no_kernel(builds):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(4, 4))

        def forward(self, x):
            window = torch.special.bessel_j0(torch.arange(4.0))
            dense = self.weight.to_sparse().coalesce().to_dense()
            return x @ dense * window + torch.linalg.eigvals(self.weight).abs().max()

    model, x = Model(), torch.randn(2, 4)
    fast = tensmith.compile(model, (x,))
    for _ in range(2):
        assert_close(fast(x), model(x))
        model.weight.data.mul_(-2)
    assert len(builds) == 1 and len(fast.plan) == 1
