"""Subclasses, modes and Python attributes give a tensor a meaning that a trace does not see."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import tensmith
from tensmith import TensmithError


class Doubling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        return result * 2 if function in (F.linear, torch.relu) else result


class Tagged(nn.Parameter):
    pass


class Swapping(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return (torch.sigmoid if function is torch.relu else function)(*args, **kwargs or {})


class Passing(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return operator(*args, **kwargs or {})


class Weighted(nn.Module):
    def __init__(self, weight, compute):
        super().__init__()
        self.weight, self.compute = weight, compute

    def forward(self, x):
        return self.compute(x, self.weight)


def scaled(x):
    return torch.relu(x) * getattr(x, "scale", 1)


def test_a_subclass_as_an_argument_is_refused_or_left_to_dynamo():
    x = torch.randn(4)
    fast, odd = tensmith.compile(scaled, (x,)), x.as_subclass(Doubling)
    assert_close(fast(nn.Parameter(x)), fast(x))
    for attempt in (lambda: fast(odd), lambda: tensmith.compile(scaled, (odd,))):
        with pytest.raises(TensmithError, match="argument x is a Doubling"):
            attempt()
    result = torch.compile(lambda x: torch.relu(x) + 1, backend="tensmith")(odd)
    assert result.tolist() == (2 * torch.relu(x) + 1).tolist()


def test_an_arguments_subclass_is_refused_only_if_it_matters():
    x = torch.randn(4)
    assert_close(tensmith.compile(scaled)(Tagged(x, False)), torch.relu(x))
    with pytest.raises(TensmithError, match="argument x is a Tagged"):
        tensmith.compile(lambda x: x * isinstance(x, Tagged))(Tagged(x, False))


def test_an_arguments_attribute_is_refused_only_if_it_may_be_read():
    x = torch.randn(4)
    fast = tensmith.compile(scaled)
    assert_close(fast(x), torch.relu(x))
    x.sample_number = 7
    assert_close(fast(x), torch.relu(x))
    x.scale = 3
    with pytest.raises(TensmithError, match="argument x has the Python attribute 'scale'"):
        fast(x)


@pytest.mark.parametrize("mode", [Swapping, Passing])
def test_a_call_under_a_users_mode_is_refused(mode):
    x = torch.randn(4)
    fast = tensmith.compile(scaled)
    fast(x)
    with mode(), pytest.raises(TensmithError, match=f"the mode {mode.__name__} is active"):
        fast(x)
    with torch.device("cpu"), FlopCounterMode(display=False):
        result = fast(x)
    assert_close(result, torch.relu(x))


def test_a_mode_inside_the_model_is_traced():
    def model(x):
        with Swapping():
            return torch.relu(x)

    x = torch.randn(4)
    assert_close(tensmith.compile(model)(x), torch.sigmoid(x))


def test_a_weights_attributes_are_followed():
    x, weight = torch.randn(4), nn.Parameter(torch.randn(4))
    model = Weighted(weight, lambda x, w: x * w * getattr(w, "scale", 1))
    fast = tensmith.compile(model)
    assert_close(fast(x), x * weight)
    for scale in 3, torch.randn(4):
        weight.scale = scale
        assert_close(fast(x), x * weight * scale)
    weight.scale.mul_(2)
    assert_close(fast(x), model(x))


def test_a_count_kept_on_a_weight_is_refused():
    def compute(x, w):
        w.calls += 1
        return x * w * w.calls

    model = Weighted(nn.Parameter(torch.randn(4)), compute)
    model.weight.calls = 0
    with pytest.raises(TensmithError, match="the attribute 'calls' of weight"):
        tensmith.compile(model)(torch.randn(4))
    assert model.weight.calls == 0


def test_a_weights_subclass_is_refused_only_if_it_matters():
    x, w = torch.randn(4), torch.randn(4, 4)
    assert_close(tensmith.compile(Weighted(Tagged(w), F.linear))(x), w @ x)
    for model in (
        Weighted(nn.Parameter(w.as_subclass(Doubling)), F.linear),
        Weighted(Tagged(w), lambda x, w: x * w * isinstance(w, Tagged)),
    ):
        with pytest.raises(TensmithError, match=r"the weight weight is a (Doubling|Tagged)"):
            tensmith.compile(model)(x)
