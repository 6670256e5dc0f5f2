"""State and inputs that are updated in place, behind an undo log."""

import copy
import random

import numpy as np
import pytest
import torch
from torch import nn

import tensmith
from tensmith import TensmithError

SHAPE = (3, 4, 24, 20)  # layers, heads, positions, width


def row(x, count=1):
    return x[:, :count]


# Each takes the cache, new values for two positions of a layer, and those positions.
WRITES = {
    "index": lambda c, x, at: c.__setitem__((1, slice(None), at), x),
    "index_copy": lambda c, x, at: c[2].index_copy_(1, at, x),
    "all layers": lambda c, x, at: c.index_copy_(2, at, x.expand(3, -1, -1, -1)),
    "index_add": lambda c, x, at: c[0].index_add_(1, at, x),
    "slice": lambda c, x, at: c[0, :, 3:5].copy_(x),
    "strided": lambda c, x, at: c[1, :, 2:9:6].copy_(x),
    "column": lambda c, x, at: c[2, 1, :20, 7].copy_(x[0, 0]),
    "add": lambda c, x, at: c[1, 2, 5].add_(x[0, 1]),
    "scatter": lambda c, x, at: c[0].scatter_(1, at[None, :, None].expand(x.shape), x),
    "transposed": lambda c, x, at: c[1].transpose(0, 1).__setitem__(at, x.transpose(0, 1)),
    "shift": lambda c, x, at: c[0, 0, 1:4].copy_(c[0, 0, :3].clone()),
    "swap": lambda c, x, at: c[2, 3].__setitem__(at, c[2, 3, at.flip(0)]),
    "flat": lambda c, x, at: c.view(-1, 20).__setitem__(at * 7, x[0]),
}
READS = [
    lambda c, at: c[:, :, at].clone(),
    lambda c, at: c[1].clone(),
    lambda c, at: c.float().sum(2),
    lambda c, at: (c[0].float() @ c[2].float().mT)[:, 3],
    lambda c, at: c[0, 0, :6] + 1,
]


class Cache(nn.Module):
    def __init__(self, actions, dtype=torch.float32):
        super().__init__()
        self.actions, self.cache = actions, nn.Buffer(torch.randint(-3, 4, SHAPE).to(dtype))

    def forward(self, x, at, last):
        reads = [self.cache[0, 0, 0, 0].clone()]
        for action in self.actions:
            if isinstance(action, str):
                WRITES[action](self.cache, x, at)
            else:
                reads.append(READS[action](self.cache, at))
        # It may fail after every write, and it needs the first read after them too.
        return reads, self.cache[2, 0, last] + reads[0]


def inputs(dtype=torch.float32, last=0):
    return torch.randint(-3, 4, (4, 2, 20)).to(dtype), torch.randperm(24)[:2], torch.tensor([last])


def is_in_place(fast):
    """With no copy of the whole, which would have to lie in the arena."""
    plan = fast._latest._runner.plan
    return "undo" in fast.source and plan.arena_bytes < fast.__wrapped__.cache.nbytes


def check(model, dtype=torch.float32):
    eager, fast = copy.deepcopy(model), tensmith.compile(model, inputs(dtype))
    for _ in range(2):
        given = inputs(dtype)
        torch.testing.assert_close(fast(*given), eager(*given), rtol=0, atol=0)
        with pytest.raises(TensmithError, match="out of range"):
            fast(*inputs(dtype, last=24))
        assert torch.equal(model.cache, eager.cache)
    return fast


@pytest.mark.sample(5)
@pytest.mark.parametrize("write", WRITES)
def test_a_part_is_written_in_place_and_restored_if_the_call_fails(write):
    assert is_in_place(check(Cache([write, 0])))


@pytest.mark.sample(1)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.int8], ids=str)
def test_a_cache_of_another_type(dtype):
    assert is_in_place(check(Cache(["index", "slice", 0, "index_copy"], dtype), dtype))


@pytest.mark.sample(4)
@pytest.mark.parametrize("seed", range(60))
def test_random_reads_and_writes_see_what_they_do_in_eager(seed):
    draw = random.Random(seed)
    actions = [draw.choice(draw.choice([list(WRITES), range(len(READS))])) for _ in range(7)]
    dtype = draw.choice([torch.float32, torch.float32, torch.bfloat16])
    check(Cache(actions, dtype), dtype)


def test_an_argument_is_written_in_place_whatever_its_strides(tmp_path):
    def append(cache, x, at):
        cache[at] = x
        return cache[at - 1] + cache[0]

    cache, x, at = torch.zeros(50, 16), torch.ones(1, 16), torch.tensor([7])
    fast = tensmith.compile(append, (cache, x, at))
    fast.save(tmp_path / "m.tsm")
    assert "undo" in fast.source
    for model, convert in (fast, lambda x: x), (tensmith.load(tmp_path / "m.tsm"), np.asarray):
        for cache in torch.zeros(50, 16), torch.zeros(16, 50).T:
            model(*map(convert, (cache, x, at)))
            with pytest.raises(TensmithError, match="out of range"):
                model(*map(convert, (cache, x, torch.tensor([-50]))))
            assert cache.sum(1).tolist() == [0] * 7 + [16] + [0] * 42


def test_autograd_sees_that_a_buffer_has_changed():
    model, weight = Cache(["slice"]), torch.ones(1, requires_grad=True)
    fast, loss = tensmith.compile(model, inputs()), (weight * model.cache).sum()
    fast(*inputs())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_many_writes_through_reshapes_store_nothing_of_the_size_of_the_cache():
    def write(cache, x, at):
        for n in range(40):
            cache = cache.view(-1).index_put((at + n,), x[0, :2])
            cache = cache.view(-1, 16).index_put((at * (n + 1),), x)
        return cache.view(-1, 4096)

    def model(cache, x, at):
        cache.copy_(write(cache, x, at))

    cache, x, at = torch.zeros(64, 4096), torch.randn(2, 16), torch.tensor([7, 1])
    expected, fast = write(cache, x, at), tensmith.compile(model)
    fast(cache, x, at)
    assert torch.equal(cache, expected)
    assert fast._latest._runner.plan.arena_bytes < cache.nbytes
