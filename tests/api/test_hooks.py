import pytest
import torch
from torch import nn
from torch.testing import assert_close

import tensmith
from tensmith import TensmithError, register_post_compile_hook, register_pre_compile_hook
from tensmith.compat import poptorch

X = torch.ones(2, 3)


def test_hooks_run_in_order_once_around_each_build_cached_or_not():
    events = []
    with (
        register_post_compile_hook(lambda: events.append("c")),
        register_pre_compile_hook(lambda: events.append("a")),
        register_pre_compile_hook(lambda: events.append("b")) as second,
        register_post_compile_hook(lambda: events.append("d")),
    ):
        tensmith.compile(torch.neg, (X,))(X)
        second.remove()
        tensmith.compile(torch.neg, (X,))
    tensmith.compile(torch.neg, (X,))
    assert "".join(events) == "abcdacd"


def test_post_hooks_run_after_a_failed_build_and_after_a_failed_hook():
    events = []
    with register_post_compile_hook(lambda: events.append("build")), pytest.raises(TensmithError):
        tensmith.compile(torch.binomial, (X, X))
    with (
        register_post_compile_hook(lambda: 1 / 0),
        register_post_compile_hook(lambda: events.append("hook")),
        pytest.raises(ZeroDivisionError),
    ):
        tensmith.compile(torch.neg, (X,))
    assert events == ["build", "hook"]


@pytest.mark.parametrize(
    "register",
    [register_pre_compile_hook, poptorch.registerPreCompileHook, poptorch.registerPostCompileHook],
)
def test_a_hook_must_be_callable(register):
    with pytest.raises(RuntimeError, match="must be callable"):
        register("text")


def test_poptorch_builds_once_for_one_shape(builds):
    model = nn.Linear(3, 2)
    wrapped = poptorch.inferenceModel(model, poptorch.Options())
    assert not wrapped.isCompiled()
    wrapped.compile(X)
    assert wrapped.isCompiled() and wrapped.weight is model.weight
    assert_close(wrapped(X), model(X))
    model.weight.data.zero_()
    wrapped.copyWeightsToDevice()
    assert_close(wrapped(X), model(X))
    with pytest.raises(TensmithError, match=r"input: .* shape \(2, 3\) .* got shape \(1, 3\)"):
        wrapped(X[:1])
    assert len(builds) == 1


def test_an_ipu_option_says_that_it_has_no_meaning():
    options = poptorch.Options()
    with pytest.warns(UserWarning, match="useIpuId is an IPU option with no meaning"):
        assert options.useIpuId(4) is options
    with pytest.warns(UserWarning, match="Precision.setPartialsType"):
        options.Precision.setPartialsType(torch.half)
    with pytest.raises(AttributeError, match="deviceIteration"):
        options.deviceIteration(4)
