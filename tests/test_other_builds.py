"""One model with every kind of kernel: on NEON, under sanitizers, and through other compilers."""

import pytest
import torch
import torch.nn.functional as F
from oracle import RUNNABLE, assert_same, eager, graph_of, native
from standalone import FOR_ARM, SANITIZING, UNRANDOMISED, ZIG, needs_arm, run_standalone
from torch import nn

from tensmith.targets.cpu.isa import NEON


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(3, 18, 3, 2, 1),
            nn.ReLU6(),
            nn.Conv2d(18, 18, 3, 1, 1, groups=18),
            nn.Conv2d(18, 10, 1),
            nn.MaxPool2d(3, 2, 1),
        )
        self.words, self.norm, self.mix = nn.Embedding(7, 10), nn.LayerNorm(10), nn.Linear(10, 30)

    def forward(self, image, ids):
        tokens = torch.cat([self.features(image).flatten(2).mT, self.words(ids)], 1)
        y = F.scaled_dot_product_attention(
            *self.mix(self.norm(tokens)).chunk(3, -1), is_causal=True
        )
        picked = torch.where(ids.to(torch.int8) > 3, ids * 1.5, -1e9)
        return F.gelu(y).log_softmax(-1), y.abs().sqrt().tanh().argmax(1), ids.cumsum(1) > 9, picked


@pytest.fixture(scope="module")
def case():
    torch.manual_seed(0)
    model, inputs = Everything(), (torch.randn(2, 3, 30, 27), torch.randint(7, (2, 19)))
    return graph_of(model, *inputs), [x.numpy() for x in inputs], eager(model, *inputs)


@needs_arm
def test_neon(case, tmp_path):
    graph, arrays, references = case
    assert_same(run_standalone(graph, NEON, arrays, tmp_path, *FOR_ARM), references)
    assert "fmla" in (tmp_path / "neon.c").read_text()


@pytest.mark.parametrize("isa", RUNNABLE, ids=lambda isa: isa.name)
@pytest.mark.sample(1)
def test_no_access_leaves_its_tensor(case, isa, tmp_path):
    graph, arrays, references = case
    results = run_standalone(graph, isa, arrays, tmp_path, SANITIZING, UNRANDOMISED)
    assert_same(results, references)


@pytest.mark.parametrize("isa", RUNNABLE, ids=lambda isa: isa.name)
def test_clang_builds_the_same_source(case, isa, monkeypatch):
    graph, arrays, references = case
    monkeypatch.setenv("CC", " ".join(ZIG))
    assert_same(native(graph, isa).run(arrays), references)


def test_the_number_of_threads_changes_no_bit(case):
    graph, arrays, _ = case
    executable = native(graph, RUNNABLE[0], threads=3)
    expected = executable.run(arrays)
    executable.threads, executable._idle = 1, []
    assert_same(executable.run(arrays), expected, tolerance=0)
