"""The oracle must refuse what is wrong in any one element, and accept honest rounding."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from oracle import assert_same, check, eager

from tensmith.frontends.torch.aten import RULES


def spoilt(reference, at, change):
    result = reference.eager.copy()
    result[at] = change(result[at])
    return [result]


@pytest.mark.parametrize("change", [lambda x: x * 1.001, lambda x: 0, lambda x: np.nan])
def test_a_wrong_small_element_beside_large_ones_fails(change):
    x, weights = torch.rand(3, 50) * torch.tensor([[1e6], [1], [1e-6]]), torch.rand(4, 50)
    (reference,) = eager(lambda x: F.linear(x, weights), x)
    for given in (reference, reference.eager):
        assert_same([reference.eager], [given])
        with pytest.raises(AssertionError, match=r"1 of 12 are wrong\n  at \(2, 1\)"):
            assert_same(spoilt(reference, (2, 1), change), [given])


def test_an_element_has_the_room_of_its_own_terms():
    x = torch.tensor([[100, -100, 0.001], [0, 0, 0.001], [100, 100, 100]])
    (reference,) = eager(lambda x: x.sum(1), x)
    assert_same(spoilt(reference, 0, lambda x: x + 1e-5), [reference])
    with pytest.raises(AssertionError, match=r"at \(1,\)"):
        assert_same(spoilt(reference, 1, lambda x: x + 1e-5), [reference])


def test_bad_conditioning_does_not_excuse_everything():
    (reference,) = eager(lambda x: x.sum(1), torch.tensor([[1e6, -1e6, 1]]))
    assert reference.spread > 1
    with pytest.raises(AssertionError, match="wrong"):
        assert_same(spoilt(reference, 0, lambda x: x + 1e-3), [reference])


def test_a_jump_gives_no_room():
    (reference,) = eager(torch.floor, torch.tensor([1e9, 3]))
    with pytest.raises(AssertionError, match="wrong"):
        assert_same(spoilt(reference, 1, lambda x: x - 1), [reference])


def test_the_reference_is_float64_through_weights_and_new_tensors():
    weights = torch.tensor([2.0**-30])
    (reference,) = eager(lambda x: x + weights + torch.full((1,), 2.0**-40), torch.ones(1))
    assert (reference.eager, reference.exact) == (1, 1 + 2.0**-30 + 2.0**-40)


def test_an_overflow_must_be_eagers():
    (reference,) = eager(lambda x: x * x / x, torch.tensor([1e30, 2]))
    assert_same([np.float32([np.inf, 2])], [reference])
    with pytest.raises(AssertionError):
        assert_same([np.float32([1e30, 2])], [reference])


def test_a_rule_that_is_wrong_only_for_small_values_is_caught(monkeypatch):
    def rule(g, x):
        return (g.t(x).call("exp") - 1).value

    monkeypatch.setitem(RULES, torch.ops.aten.expm1.default, rule)
    with pytest.raises(AssertionError, match="as imported: 1 of 2 are wrong"):
        check(torch.expm1, torch.tensor([1e-6, 3]))
