"""Judges results that are random: many of ours beside many of eager's, by two-sample tests.

Each element is compared by itself, and then all of them together, which shows a small error that
they share. The limits are those that right code passes in all but one of a million comparisons.
"""

import math

import torch

RUNS = 400
_MOST_ELEMENTS = 4096  # of a tensor that are looked at
_FALSE_ALARMS = 1e-6


def draws(function):
    with torch.random.fork_rng(devices=[]):
        before = torch.get_rng_state()
        function()
        return not torch.get_rng_state().equal(before)


def compare(ours, theirs, relative=0, absolute=0):
    """Each is a list of one tensor's values. Numbers within the tolerances count as equal."""
    kinds = {(x.shape, x.dtype) for x in (*ours, *theirs)}
    assert len(kinds) == 1, f"the shapes or types differ: {kinds}"
    if not ours[0].numel():
        return
    ours, theirs = _by_element(ours), _by_element(theirs)
    _compare_support(ours, theirs)
    ours, theirs = ours.nan_to_num(), theirs.nan_to_num()
    ordered = theirs.sort().values
    slack = relative * ours.abs() + absolute
    below = torch.searchsorted(ordered, ours - slack) / RUNS
    up_to = torch.searchsorted(ordered, ours + slack, right=True) / RUNS
    # Kolmogorov and Smirnov's distance, which is 1 where the two have nothing in common.
    steps = torch.arange(RUNS) / RUNS
    gaps = below.sort().values - steps, steps + 1 / RUNS - up_to.sort().values
    distance, limit = max(x.max() for x in gaps), math.log(2 * len(ours) / _FALSE_ALARMS) / RUNS
    assert distance < math.sqrt(limit), f"an element's distribution differs by {distance:.2f}"
    _compare_pooled(ours, theirs, relative, absolute)


def _by_element(tensors):
    table = torch.stack([x.flatten() for x in tensors], 1).double()
    assert table.shape[1] == RUNS
    return table[:: -(-len(table) // _MOST_ELEMENTS)].contiguous()


def _compare_support(ours, theirs):
    """What always holds of eager's numbers must hold of ours, if chance cannot explain it."""
    properties = {
        "finite": torch.isfinite,
        "whole": lambda x: x == x.round(),
        "at least 0": lambda x: x >= 0,
    }
    for name, holds in properties.items():
        exceptions = int((~holds(ours)).sum())
        assert not holds(theirs).all() or 0.5**exceptions > _FALSE_ALARMS, f"not all are {name}"


def _compare_pooled(ours, theirs, relative, absolute):
    """The mean of the elements' ranks in a run, and of their spread. Runs are independent."""
    both = torch.cat([ours, theirs], 1)
    ordered, slack = both.sort().values, relative * both.abs() + absolute
    ends = (torch.searchsorted(ordered, both + s * slack, right=s > 0) for s in (-1, 1))
    ranks = sum(ends).double() / (4 * RUNS) - 0.5
    for name, scores in (("level", ranks.mean(0)), ("spread", ranks.abs().mean(0))):
        a, b = scores.split(RUNS)
        error = ((a.var() + b.var()) / RUNS).sqrt()
        assert abs(a.mean() - b.mean()) <= 5 * error + 1e-4, f"the {name} of the values differs"
