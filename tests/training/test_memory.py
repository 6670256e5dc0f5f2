"""What a step keeps, computes again and overwrites."""

import random

import pytest
import torch
from torch import nn, optim
from torch.testing import assert_close
from trainees import Classifier, Twin

import tensmith
from tensmith.runtime.tsm import read_artifact


def arena_of(compiled, folder):
    compiled.save(folder / "model.tsm")
    return read_artifact(folder / "model.tsm").entries["forward"].variants[0].plan.arena_bytes


def test_activations_are_computed_again_and_not_kept(tmp_path):
    x, arenas = torch.randn(2048, 32), []
    for depth in (2, 5):
        layers = [y for _ in range(depth) for y in (nn.Linear(32, 32), nn.SiLU(), nn.LayerNorm(32))]
        optimizer = optim.SGD((model := Classifier(*layers)).parameters(), 0.1)
        twin, step = Twin(model, optimizer), tensmith.train_step(model, optimizer)
        twin.follow(step, x, torch.randint(32, (2048,)))
        arenas.append(arena_of(step, tmp_path))
    assert (arenas[1] - arenas[0]) / 3 < 1.2 * x.nbytes  # Eager keeps three for each layer.


def test_adams_new_values_take_no_memory(tmp_path):
    optimizer = optim.Adam((model := Classifier(nn.Linear(512, 512))).parameters())
    step = tensmith.train_step(model, optimizer, (torch.randn(2, 512), torch.arange(2)))
    assert arena_of(step, tmp_path) < 1.1 * model.layers[0].weight.nbytes


def test_a_large_tensor_is_overwritten_by_its_last_reader(tmp_path):
    def model(x, y):
        scores = x @ y
        best = scores.T.amax(1)
        return (scores * best).softmax(1) @ y.T

    x, y = torch.randn(2048, 4), torch.randn(4, 2048)
    fast = tensmith.compile(model, (x, y))
    assert_close(fast(x, y), model(x, y), rtol=1e-3, atol=1e-3)
    assert arena_of(fast, tmp_path) < 1.1 * 4 * 2048**2


@pytest.mark.sample(3)
@pytest.mark.parametrize("seed", range(16))
def test_updates_that_read_each_other_see_eagers_values(seed):
    views = (lambda x: x, lambda x: x, torch.t, lambda x: x.flip(1), lambda x: x[:1], torch.amax)
    pick = random.Random(seed).choice
    plan = [[(pick(range(3)), pick(views)) for _ in range(2)] for _ in range(3)]

    def model(state):
        old = [x.clone() for x in state]
        for x, ((a, first), (b, second)) in zip(state, plan, strict=True):
            x += first(old[a]) - 2 * second(state[b].clone())
        return old[0] + 1

    ours = [torch.randint(-9, 9, (24, 24)).float() for _ in range(3)]
    theirs, fast = [x.clone() for x in ours], tensmith.compile(model)
    for _ in range(2):
        assert_close((fast(ours), ours), (model(theirs), theirs), rtol=0, atol=0)
