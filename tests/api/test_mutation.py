"""Changes in place: to inputs, and to the buffers that are a model's state."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import tensmith
from tensmith import TensmithError


def edit(a, b):
    a[1:].mul_(2)
    a.T[0] += b[:, 0]
    return a + b


class Memory(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.tensor(0))
        self.register_buffer("recent", torch.zeros(4, 3), persistent=False)

    def forward(self, x):
        self.recent.index_copy_(0, self.calls[None] % 4, x.sum(0, keepdim=True))
        self.calls = self.calls + 1
        return self.recent.sum(0), self.calls


def test_an_input_is_changed_through_its_views(tmp_path):
    whole, b = torch.randn(3, 8), torch.randn(3, 4)
    expected, array = whole.clone(), whole.numpy().copy()
    fast = tensmith.compile(edit)
    assert_close(fast(whole[:, ::2], b), edit(expected[:, ::2], b))
    fast.save(tmp_path / "m.tsm")
    tensmith.load(tmp_path / "m.tsm")(array[:, ::2], b.numpy())
    assert_close([whole, torch.from_numpy(array)], [expected, expected])


def test_overlap_is_refused_by_name_and_changes_nothing(tmp_path):
    x = torch.ones(4, 4)
    fast = tensmith.compile(edit, (x[:3], x[1:]))
    fast.save(tmp_path / "m.tsm")
    loaded, frozen = tensmith.load(tmp_path / "m.tsm"), np.ones((3, 4), np.float32)
    frozen.flags.writeable = False
    for call, message in (
        (lambda: fast(x[:3], x[1:]), "changes 'a' in place, but it overlaps 'b'"),
        (lambda: loaded(x.numpy()[:3], x.numpy()[1:]), "overlaps 'b'"),
        (lambda: fast(x[:1].expand(3, 4), x[1:]), "elements share memory"),
        (lambda: loaded(frozen, x.numpy()[1:]), "can be written to"),
    ):
        with pytest.raises(TensmithError, match=message):
            call()
    assert x.sum() == 16
    interleaved = torch.ones(3, 8)
    fast(interleaved[:, ::2], interleaved[:, 1::2])


@pytest.mark.filterwarnings("error:one build does not serve")
def test_state_lasts_and_can_be_reset_in_the_process_and_in_a_file(tmp_path, builds):
    model = Memory()
    reference, inputs = copy.deepcopy(model), torch.randn(6, 2, 3)
    fast = tensmith.compile(model, (inputs[0],), dynamic_shapes=({0: Dim("rows")},))
    fast.save(tmp_path / "m.tsm")
    loaded = tensmith.load(tmp_path / "m.tsm")
    expected = [reference(x) for x in inputs]
    for _ in range(2):
        assert_close([fast(x) for x in inputs], expected)
        assert_close([tuple(map(torch.from_numpy, loaded(x.numpy()))) for x in inputs], expected)
        assert_close(model.recent, reference.recent)
        fast.reset_state()
        loaded.reset_state()
    assert len(builds) == 1


def test_calls_on_a_model_with_state_take_turns(tmp_path):
    x = torch.ones(5000, 3)
    fast = tensmith.compile(Memory(), (x,))
    fast.save(tmp_path / "m.tsm")
    for model, argument in ((fast, x), (tensmith.load(tmp_path / "m.tsm"), x.numpy())):
        with ThreadPoolExecutor(4) as pool:
            counts = [int(count) for _, count in pool.map(model, [argument] * 400)]
        assert sorted(counts) == list(range(1, 401))


def test_a_failed_call_changes_no_state():
    class Counter(nn.Embedding):
        def forward(self, ids):
            self.calls.add_(1)
            return super().forward(ids)

    model = Counter(3, 2)
    model.register_buffer("calls", torch.tensor(0))
    with pytest.raises(TensmithError, match="out of range"):
        tensmith.compile(model)(torch.tensor([3]))
    assert model.calls == 0


class Running(nn.Module):
    def forward(self, x):
        self.total = x if self.total is None else self.total + x
        return self.total


class Growing(nn.Module):
    def forward(self, x):
        self.total.append(x * 2)
        return sum(self.total)


@pytest.mark.parametrize(
    ("kind", "start"), [(Running, None), (Running, torch.zeros(2)), (Growing, [])]
)
def test_state_that_is_no_buffer_is_refused(kind, start):
    model = kind()
    model.total = copy.copy(start)
    with pytest.raises(TensmithError, match=r"ing\.total .* register_buffer"):
        tensmith.compile(model, (torch.ones(2),))
    assert repr(model.total) == repr(start)


def test_a_tensor_that_is_only_noted_or_cached_is_no_state():
    class Model(nn.Module):
        table = None

        def forward(self, x):
            self.table = torch.arange(3) if self.table is None else self.table
            self.last = x + self.table
            return self.last

    model, x = Model(), torch.randn(3)
    result = tensmith.compile(model)(x)
    assert model.table is None
    assert_close(result, model(x))


@pytest.mark.parametrize(
    ("model", "bad", "message"),
    [
        (lambda x, i: x[i], -4, "out of range"),
        (lambda x, i: x.gather(0, i), -1, "out of range"),
        (lambda x, i: x.scatter(0, i, 1), 3, "out of range"),
        (lambda x, i: x.index_add(0, i, i), 2**33, "out of range"),
        (lambda x, i: x[0] // i, 0, "division by zero"),
        (lambda x, i: 7 % i, 0, "division by zero"),
        (lambda x, i: nn.functional.one_hot(i, 3), 3, "class|Class"),
    ],
)
def test_a_bad_value_is_an_error_on_any_thread(model, bad, message):
    x, good = torch.arange(3), torch.randint(1, 3, (100_003,))
    fast = tensmith.compile(model, threads=2)
    for place in (0, -1):
        broken = good.clone()
        broken[place] = bad
        with pytest.raises(TensmithError, match=message):
            fast(x, broken)
    assert_close(fast(x, good), model(x, good))
