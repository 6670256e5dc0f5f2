"""Sizes that a call computes from its data."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from oracle import check
from torch import nn

import tensmith
from tensmith import TensmithError

WEIGHTS = torch.arange(24.0 * 40).reshape(40, 24) % 5 - 2
FILTERS = torch.arange(8.0 * 9).reshape(8, 1, 3, 3) % 3 - 1


def assign(x, keep):
    y = x.clone()
    y[keep] = F.linear(x[keep], WEIGHTS)[:, :24]
    return y


# Each takes 19 rows of 24, and a mask of the rows.
PROGRAMS = {
    "nonzero": lambda x, keep: (x * keep[:, None]).nonzero(),
    "where": lambda x, keep: torch.where((x > 0) & keep[:, None]),
    "rows": lambda x, keep: x[keep] * 2,
    "columns": lambda x, keep: x.T[:, keep] + 1,
    "elements": lambda x, keep: x[(x > 0) & keep[:, None]],
    "masked_select": lambda x, keep: x.masked_select(keep[:, None]),
    "twice": lambda x, keep: (y := x[keep])[y[:, 0] > 0],
    "same mask": lambda x, keep: x[keep] + (x * 2)[keep],
    "two masks": lambda x, keep: torch.cat([x[keep], x[:2], x[~keep] + 1]),
    "beside": lambda x, keep: torch.cat([x.T + 1, x.T[:, keep]], 1),
    "sums": lambda x, keep: (x[keep].sum(), x[keep].sum(0), x[keep].sum(1), x[keep].mean(0)),
    "linear": lambda x, keep: F.linear(x[keep], WEIGHTS).relu(),
    "gram": lambda x, keep: (x[keep] @ x[keep].T, x[keep].T @ x[keep]),
    "conv": lambda x, keep: F.conv2d(x.view(19, 1, 4, 6)[keep], FILTERS, padding=1),
    "norms": lambda x, keep: (F.layer_norm(x[keep], [24]), x[keep].softmax(0)),
    "scan and sort": lambda x, keep: (x[keep].cumsum(0), x[keep].sort(0).values),
    "count": lambda x, keep: torch.arange(n := keep.nonzero().shape[0]) + x[0, 0] * n,
    "gather": lambda x, keep: x[keep.nonzero()[:, 0]].flip(0),
    "pad": lambda x, keep: F.pad(x[keep], (1, 1, 2, 0), value=7),
    "assign": assign,
    "assign columns": lambda x, keep: x.T.index_put((torch.arange(24) < 5,), x.T[:5] * 2)[:, keep],
}


def masks():
    """Of no row, of one, of some and of all."""
    return [torch.randperm(19) < count for count in (0, 1, 7, 18, 19)]


def numbers():
    return torch.randint(-3, 4, (19, 24)).float()


@pytest.mark.sample(7)
@pytest.mark.parametrize("name", PROGRAMS)
def test_one_build_serves_every_count(name):
    program, x = PROGRAMS[name], numbers()
    fast = tensmith.compile(program, (x, masks()[2]))
    for keep in masks():
        torch.testing.assert_close(fast(x, keep), program(x, keep), equal_nan=True)


def test_each_stage_agrees_with_eager():
    check(lambda x, keep: x[keep].sum(0) + x[~keep].amax(1).sum(), numbers(), masks()[2])


def test_a_file_gives_results_of_such_sizes_within_a_dynamic_bound(tmp_path):
    class Detector(nn.Module):
        def forward(self, boxes, scores):
            keep = scores > 0.5
            return {"boxes": boxes[keep], "index": keep.nonzero()}

    rows = {0: torch.export.Dim("rows", max=1000)}
    example = torch.rand(9, 4), torch.rand(9)
    tensmith.compile(Detector(), example, dynamic_shapes=(rows, rows)).save(tmp_path / "m.tsm")
    loaded = tensmith.load(tmp_path / "m.tsm")
    for count in (1, 300, 2):
        boxes, scores = torch.rand(count, 4), torch.rand(count)
        expected = {name: x.numpy() for name, x in Detector()(boxes, scores).items()}
        np.testing.assert_equal(loaded(boxes.numpy(), scores.numpy()), expected)


@pytest.mark.parametrize(
    ("program", "good", "bad"),
    [
        (lambda x, keep: x[keep] + x[:7], 2, 3),
        (lambda x, keep: x[keep].amax(0), 1, 0),
        (lambda x, keep: x[keep][torch.tensor([0])], 1, 0),
        (lambda x, keep: x[keep].max(), 1, 0),
        (lambda x, keep: x[keep][3], 2, 1),
        (lambda x, keep: keep.nonzero().squeeze(), 2, 1),
    ],
)
def test_a_count_that_the_graph_cannot_take_fails_the_call(program, good, bad):
    x, keeps = numbers(), masks()
    fast = tensmith.compile(program, (x, keeps[good]))
    with pytest.raises(TensmithError, match=r"test_computed_sizes.py:\d+"):
        fast(x, keeps[bad])
    torch.testing.assert_close(fast(x, keeps[good]), program(x, keeps[good]))
