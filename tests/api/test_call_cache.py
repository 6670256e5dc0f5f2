"""A repeated call takes a short way, and must still do all that the first one did."""

import pytest
import torch
from torch import nn

import tensmith
from tensmith.frontends.torch.calling import function


def difference(a, b, negate=False):
    return b - a if negate else a - b


def test_a_repeated_call_does_not_bind_its_arguments_again(monkeypatch):
    fast, a, b = tensmith.compile(difference), torch.randn(5), torch.randn(5)
    fast(a, b=b, negate=True)
    monkeypatch.delattr(function, "bind")
    assert torch.equal(fast(b, b=a, negate=True), a - b)


def test_arguments_keep_their_places():
    fast, a, b = tensmith.compile(difference), torch.randn(5), torch.randn(5)
    assert not fast(a, a).any()
    for _ in range(2):
        assert torch.equal(fast(a, b), a - b)
        assert torch.equal(fast(b=a, a=b), b - a)
        assert torch.equal(fast(a=a, b=b), a - b)
        assert torch.equal(fast(a, b, True), b - a)
        assert torch.equal(fast(a, b, False), a - b)


@pytest.mark.parametrize(
    "make",
    [
        lambda x: x.T,
        lambda x: x[:1].expand(4, 4),
        lambda x: x._neg_view(),
        lambda x: torch.cat([x, 2 * x])[4:],
        lambda x: x.clone().requires_grad_(),
        lambda x: nn.Parameter(x),
        lambda x: x.int(),
        lambda x: torch.frombuffer(
            bytearray(b"0" + x.numpy().tobytes()), dtype=x.dtype, offset=1
        ).view(4, 4),
    ],
)
def test_a_tensor_of_the_same_shape_is_read_as_what_it_is(make):
    fast, x = tensmith.compile(lambda x: x + 1), 9 * torch.randn(4, 4)
    fast(x)
    for _ in range(2):
        assert torch.equal(fast(make(x)), make(x) + 1)


@pytest.mark.parametrize(
    "make", [torch.Tensor.to_sparse, torch.Tensor.to_mkldnn, lambda x: x.to("meta")]
)
def test_a_tensor_that_is_refused_at_first_is_refused_later(make):
    fast, x = tensmith.compile(lambda x: x + 1), torch.randn(4, 4)
    fast(x)
    with pytest.raises(tensmith.TensmithError, match="must be a dense tensor"):
        fast(make(x))


def test_a_program_refuses_another_type_each_time():
    model, x = nn.Linear(4, 4).eval(), torch.randn(2, 4)
    fast = tensmith.compile(torch.export.export(model, (x,)))
    fast(x)
    for _ in range(2):
        with pytest.raises(tensmith.TensmithError, match="expected dtype float32"):
            fast(x.int())


def test_the_plan_is_that_of_the_last_call():
    fast, small, large = tensmith.compile(lambda x: x + 1), torch.ones(3), torch.ones(3, 100)
    sizes = [(fast(x), fast.plan[0].bytes)[1] for x in (small, large, small, large)]
    assert sizes == [24, 2400, 24, 2400]
