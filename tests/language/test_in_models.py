"""A kernel as a custom operator of a compiled model."""

import pytest
import torch
import torch.nn.functional as F
from networks import relative
from oracle import check
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import tensmith
import tensmith.language as tl


@tensmith.jit
def scale_rows(x, y, width, x_row, x_column, y_row, y_column, gain):
    row, columns = tl.program_id(0), tl.arange(0, 32)
    value = tl.load(x + row * x_row + columns * x_column, columns < width)
    tl.store(y + row * y_row + columns * y_column, value * gain + row, columns < width)


def scale(x, y):
    scale_rows[x.shape[0],](x, y, x.shape[1], *x.stride(), *y.stride(), 0.5)
    return y


class Model(nn.Module):
    def __init__(self, examples):
        super().__init__()
        self.first, self.last, self.examples = nn.Linear(20, 512), nn.Linear(1024, 5), examples
        self.gain = nn.Parameter(torch.rand(512))
        self.eval()

    def forward(self, x):
        x = self.examples["layer_norm"](self.first(x), self.gain)
        return self.last(torch.cat([self.examples["softmax"](x), x], -1))


def test_it_is_saved_with_the_model_for_any_batch(examples, tmp_path):
    model, x = Model(examples), torch.randn(7, 20)
    fast = tensmith.compile(model, (x,), dynamic_shapes={"x": {0: Dim("batch", max=99)}})
    (step,) = (step for step in fast.plan if step.name == "softmax_kernel")
    assert step.origins[0].position.startswith("softmax.py:")
    fast.save(tmp_path / "m.tsm")
    loaded = tensmith.load(tmp_path / "m.tsm")
    for batch in (1, 7, 50):
        x = torch.randn(batch, 20)
        hidden = F.layer_norm(model.first(x), (512,), model.gain)
        expected = model.last(torch.cat([hidden.softmax(-1), hidden], -1))
        assert_close(torch.from_numpy(loaded(x.numpy())), expected)
        assert_close(fast(x), expected)


def test_views_in_place_at_every_stage():
    def model(x, image):
        wide, own = torch.ones(9, 14), x + 1
        scale(x.T, wide[2:8:2, 1:6])
        scale(x[:1].expand(5, 3), own)
        scale(own, own)
        halves = torch.zeros(4, 6)
        scale(halves[:, :3], halves[:, 3:])
        planes = F.conv2d(image, torch.ones(8, 8, 1, 1))
        return wide, own, halves, scale(planes.view(8, 9), torch.empty(8, 9)), planes + 1

    check(model, torch.randn(5, 3), torch.randn(1, 8, 3, 3))


def test_it_changes_arguments_and_narrow_floats():
    x = torch.randn(3, 20).half()
    ours, eager = torch.zeros(2, 3, 20).half().unbind()
    tensmith.compile(lambda x, y: scale(x, y) * 2)(x, ours)
    assert torch.equal(ours, scale(x, eager))


@pytest.mark.long
def test_the_other_ways_through_the_compiler(examples):
    model, x = Model(examples), torch.randn(7, 20)
    with torch.no_grad():
        expected = model(x)
        assert_close(torch.compile(model, backend="tensmith")(x), expected)
    assert_close(tensmith.compile(torch.export.export(model, (x,), strict=False))(x), expected)
    fast = tensmith.compile(model, (x,), precision="int8", calibration=[(x,), (-x,)])
    assert relative(fast(x), expected) < 0.05
    assert tensmith.verify(model, (x,))


def test_mistakes_in_a_model():
    x = torch.randn(4, 6)
    with pytest.raises(tensmith.TensmithError, match="y and x of scale_rows overlap"):
        tensmith.compile(lambda x: scale(x[:, :3], x[:, 2:5]), (x,))
    with pytest.raises(
        tensmith.TensmithError, match=r"models.py:\d+:\d+: scale_rows writes outside y"
    ):
        tensmith.compile(lambda x: scale(x, torch.empty(3, 6)))(x)


GAIN = 2.0


@tensmith.jit
def gained(value):
    return value * GAIN


@tensmith.jit
def amplify(x):
    tl.store(x, gained(tl.load(x)))


def test_a_global_that_only_a_kernel_reads_is_followed(monkeypatch):
    def model(x):
        amplify[1,](x := x + 1)
        return x

    fast = tensmith.compile(model)
    assert fast(torch.ones(1)).item() == 4
    monkeypatch.setitem(globals(), "GAIN", 3.0)
    assert fast(torch.ones(1)).item() == 6


@tensmith.jit
def require_positive(x):
    assert tl.load(x) > 0, "it must be positive"


def test_a_kernel_that_only_asserts_is_kept():
    def model(x):
        require_positive[1,](x * 2)
        return x + 1

    fast = tensmith.compile(model)
    assert fast(torch.ones(2)).tolist() == [2, 2]
    with pytest.raises(tensmith.TensmithError, match="it must be positive"):
        fast(-torch.ones(2))


def test_a_kernel_in_a_branch_is_refused_by_name():
    def model(x):
        return torch.cond(x.sum() > 0, lambda x: scale(x, x.clone()), torch.neg, (x,))

    with pytest.raises(tensmith.TensmithError, match="Tensmith kernel"):
        tensmith.compile(model, (torch.ones(2, 3),))
