"""A layer that repeats is lowered once, to the code that it would have had by itself."""

import pytest
import torch
from oracle import AVX512, graph_of, optimised
from torch import nn

from tensmith.library import repeats
from tensmith.library.counting import find_sites
from tensmith.library.lowering import lower
from tensmith.quant.recipe import Recipe
from tensmith.schedule.steps import origins, schedule
from tensmith.targets.cpu.emit import emit
from tensmith.targets.cpu.storage import allocate


class Nearly(nn.Module):
    """Its layers differ in a literal, in the sign of a zero, and in which tensors are the same."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(9))

    def forward(self, x):
        earlier = x = self.layers[0](x)
        for layer, bound in zip(self.layers[1:5], (0.0, 0.0, -0.0, 2.0), strict=True):
            x = layer(x).clamp(min=bound)
        for number, layer in enumerate(self.layers[5:]):
            x = layer(x) + (earlier if number == 2 else x)
        return x


def stack():
    layer = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
    return nn.TransformerEncoder(layer, 3, enable_nested_tensor=False), torch.randn(1, 9, 32)


@pytest.mark.parametrize(
    ("make", "precision"), [(lambda: (Nearly(), torch.randn(5, 16)), "fp32"), (stack, "int8")]
)
def test_copies_are_what_lowering_would_give(make, precision, monkeypatch):
    (model, x), machine = make(), AVX512.machine(2)
    plan = schedule(optimised(graph_of(model.eval(), x), recipe=Recipe(precision)), machine)
    sources = list(map(origins, plan.steps))

    def outcome(code):
        text = emit(code, allocate(code), AVX512, sources, ()).source.text
        return text, list(find_sites(code, sources))

    copied = lower(plan, machine)
    monkeypatch.setattr(repeats, "_PLAIN", ())
    afresh = lower(plan, machine)
    assert copied.originals and not afresh.originals
    assert outcome(copied) == outcome(afresh)
