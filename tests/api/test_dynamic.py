"""One build for a range of sizes."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import tensmith
from tensmith import TensmithError

B, L = Dim("B", min=1, max=8), Dim("L", min=1, max=64)
pytestmark = pytest.mark.filterwarnings("error:.*will refuse")


def saved(fast, folder):
    fast.save(folder / "m.tsm")
    return tensmith.load(folder / "m.tsm")


@pytest.mark.parametrize("kind", ["Bert", "GPT2", "Llama"])
@pytest.mark.long
def test_a_text_model_from_an_example_of_size_one(kind, builds, tmp_path):
    sizes = {"hidden_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 30}
    config = getattr(transformers, f"{kind}Config")(intermediate_size=40, use_cache=False, **sizes)
    model = getattr(transformers, f"{kind}Model")(config).eval()

    def inputs(batch, length):
        mask = (torch.arange(length) <= torch.randint(length, (batch, 1))).long()
        return {"input_ids": torch.randint(30, (batch, length)), "attention_mask": mask}

    axes = ({0: B, 1: L},) * 2
    fast = tensmith.compile(model, example_kwargs=inputs(1, 1), dynamic_shapes=axes)
    loaded = saved(fast, tmp_path)
    for shape in ((1, 1), (1, 17), (8, 1), (3, 3), (2, 64)):
        given = inputs(*shape)
        expected = model(**given).last_hidden_state
        from_file = loaded(**{name: x.numpy() for name, x in given.items()})["last_hidden_state"]
        assert_close([fast(**given).last_hidden_state, torch.from_numpy(from_file)], [expected] * 2)
    assert len(builds) == 1


def test_images_of_any_size(builds):
    model = nn.Sequential(
        *(nn.Conv2d(3, 16, 3, 2, 1), nn.ReLU(), nn.Conv2d(16, 16, 3, 1, 1, groups=16)),
        *(nn.MaxPool2d(3, 2, 1), nn.Conv2d(16, 24, 3, padding=1), nn.GroupNorm(2, 24)),
        *(nn.Upsample(scale_factor=2, mode="bilinear"), nn.ConvTranspose2d(24, 4, 3, 2)),
        nn.AdaptiveAvgPool2d((2, 3)),
    )
    axes = ({0: B, 2: Dim("H", max=99), 3: Dim("W", max=99)},)
    fast = tensmith.compile(model, (torch.randn(1, 3, 64, 64),), dynamic_shapes=axes)
    for batch, height, width in ((1, 1, 1), (2, 5, 99), (8, 32, 2), (1, 61, 47)):
        x = torch.randn(batch, 3, height, width)
        assert_close(fast(x), model(x), rtol=1e-4, atol=1e-5)
    assert len(builds) == 1


def test_tall_tiles_at_every_number_of_rows():
    model = nn.Sequential(nn.Linear(200, 64), nn.GELU(), nn.Linear(64, 160))
    fast = tensmith.compile(model, (torch.ones(128, 200),), dynamic_shapes=({0: Dim("rows")},))
    for rows in range(1, 45):
        x = torch.randn(rows, 200)
        assert_close(fast(x), model(x))


def test_arithmetic_on_sizes(builds):
    def model(x):
        n = x.shape[1]
        joined = torch.cat([x[:, 1:], x.flip(1)], 1) / n**0.5
        return (
            *(joined.softmax(1), x.T @ x, x.mean(), x.reshape(-1).cumsum(0), x.sort().values),
            *(
                torch.arange(n) * n,
                F.pad(x, (0, 64 - n)),
                x[:, ::2],
                x[:, -1],
                x.tril(),
                x.argmax(1),
            ),
        )

    fast = tensmith.compile(model, dynamic_shapes=({0: B, 1: L},))
    for shape in ((3, 20), (1, 3), (8, 33), (2, 17)):
        x = torch.randn(shape)
        assert_close(fast(x), model(x))
    assert len(builds) == 1


def test_sizes_outside_the_range_are_refused_by_name(tmp_path):
    fast = tensmith.compile(torch.add, (torch.ones(2, 3),) * 2, dynamic_shapes=({0: B}, {0: B}))
    for model, make in (
        (fast, torch.ones),
        (saved(fast, tmp_path), lambda s: np.ones(s, np.float32)),
    ):
        with pytest.raises(
            TensmithError, match=r"dimension 0 .*\(B\): expected from 1 to 8, got 9"
        ):
            model(make((9, 3)), make((9, 3)))
        with pytest.raises(TensmithError, match=r"dimension 0 .*expected"):
            model(make((2, 3)), make((1, 3)))


def test_memory_follows_the_size_in_use(tmp_path):
    model = nn.Sequential(nn.Linear(8, 64), nn.Linear(64, 8))
    fast = tensmith.compile(model, (torch.ones(4, 8),), dynamic_shapes=({0: Dim("rows")},))
    measure = saved(fast, tmp_path)._traces["forward"].first._measure
    assert [measure(((rows, 8),)).arena_bytes for rows in (1, 100)] == [256, 25600]


def test_derived_automatic_and_exported_sizes(builds):
    class Model(nn.Module):
        def forward(self, pairs, x):
            return pairs.view(-1, 2).sum(1) + x[1:]

    model, example, axes = Model(), (torch.ones(6), torch.ones(4)), ({0: 2 * B}, {0: B + 1})
    wide = Dim("wide", min=2, max=8)
    program = torch.export.export(model, example, dynamic_shapes=({0: 2 * wide}, {0: wide + 1}))
    for fast in (
        tensmith.compile(model, example, dynamic_shapes=axes),
        tensmith.compile(model, example, dynamic_shapes={"pairs": [Dim.AUTO], "x": [Dim.DYNAMIC]}),
        tensmith.compile(program),
    ):
        for n in (2, 7):
            inputs = torch.randn(2 * n), torch.randn(n + 1)
            assert_close(fast(*inputs), model(*inputs))
    assert len(builds) == 3


@pytest.mark.parametrize(
    ("axes", "message"),
    [
        ({"y": {0: B}}, "names 'y'"),
        (({2: B},), "within its 2 dimensions"),
        (({0: "B"},), "expected a torch.export.Dim"),
        (({1: B},), r"\(B\): expected from 1 to 8, got 9"),
        ((None, None), "must have an entry for each"),
    ],
)
def test_mistakes(axes, message):
    with pytest.raises(TensmithError, match=message):
        tensmith.compile(lambda x: x, (torch.ones(2, 9),), dynamic_shapes=axes)


def test_a_size_that_the_code_fixes_is_named():
    with pytest.raises(TensmithError, match=r"dimension 0 of input 'x' \(B\) cannot be dynamic"):
        tensmith.compile(lambda x: x / len(x), (torch.ones(3),), dynamic_shapes=({0: B},))


@pytest.mark.long
def test_a_divisor_that_is_zero_at_the_lowest_sizes():
    def model(x):
        return torch.nn.functional.pixel_unshuffle(x, 2)

    axes = (dict.fromkeys(range(4), Dim.AUTO),)
    fast = tensmith.compile(model, (torch.randn(2, 3, 8, 12),), dynamic_shapes=axes)
    for x in (torch.randn(3, 2, 6, 4), torch.randn(1, 1, 2, 2)):
        assert torch.equal(fast(x), model(x))
