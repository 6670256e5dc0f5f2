"""`autotune`, `heuristics`, `warmup` and `launch_metadata`. Tests say which trial is fastest."""

import contextlib
import math
import re

import numpy as np
import pytest
import torch
from torch.export import Dim

import tensmith
import tensmith.language as tl
from tensmith import Config, TensmithError, profiler
from tensmith.runtime import driver
from tensmith.runtime.launch_hooks import launch_hooks


@tensmith.jit
def increase(x, n, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK <= 32, "too wide")
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + i, tl.load(x + i, i < n) + 1, i < n)


def grid(arguments):
    return (tensmith.cdiv(arguments["n"], arguments["BLOCK"]),)


def tuned(blocks=(16, 32), **options):
    """The later a trial, the faster it is."""
    trials = []

    def bench(launch, quantiles):
        launch()
        launch()
        trials.append(launch)
        return [1 / len(trials)] * len(quantiles)

    configs = [x if isinstance(x, Config) else Config({"BLOCK": x}) for x in blocks]
    return tensmith.autotune(configs, **{"key": ["n"], "do_bench": bench} | options)(increase)


@pytest.mark.parametrize("make", [np.zeros, torch.zeros])
def test_an_effect_is_applied_once_and_each_key_is_tuned_once(make):
    kernel, x = tuned(), make(50)
    kernel[grid](x, 50)
    first = kernel.configs_timings
    kernel[grid](x, n=50)
    assert kernel.configs_timings is first and kernel.best_config == Config({"BLOCK": 32})
    kernel[grid](x, 20)
    assert x.tolist() == [3] * 20 + [2] * 30
    assert list(kernel.cache) == [(50, str(x.dtype)), (20, str(x.dtype))]


def test_its_own_timer_and_the_gaps_of_a_view():
    kernel, x = tuned(do_bench=None, warmup=0, rep=1), torch.zeros(9)
    kernel[grid](x[::2], 9)
    assert x.tolist() == [1] * 9
    assert all(0 < low <= mid <= high for mid, low, high in kernel.configs_timings.values())


def test_hooks_see_the_callers_values_in_every_trial():
    events = []
    own = Config({"BLOCK": 32}, pre_hook=lambda named: events.append(("own", named["BLOCK"])))
    kernel = tuned(
        [16, own],
        pre_hook=lambda named, reset_only=False: events.append((reset_only, named["x"].item())),
        post_hook=lambda named, exception: events.append((exception, named["x"].item())),
    )
    kernel[grid](torch.full((1,), 5.0), 1)
    trial = [(False, 5), (None, 6)]
    assert events == 2 * trial + 2 * [("own", 32), *trial] + [(True, 5), ("own", 32)]


def test_reset_to_zero_is_only_for_a_launch_that_tunes():
    kernel, x = tuned(reset_to_zero=["x"]), torch.full((3,), 5.0)
    kernel[grid](x, 3)
    assert x.tolist() == [1] * 3
    kernel[grid](x, 3)
    assert x.tolist() == [2] * 3


def test_a_false_static_assertion_rules_a_configuration_out():
    kernel, x = tuned([16, 64]), torch.zeros(3)
    kernel[grid](x, 3)
    assert x.tolist() == [1] * 3 and kernel.best_config.kwargs == {"BLOCK": 16}
    assert kernel.configs_timings[Config({"BLOCK": 64})][0] == math.inf
    with pytest.raises(TensmithError, match="too wide"):
        tuned([64, 128])[grid](x, 3)


def test_a_failed_trial_is_undone():
    x = torch.zeros(3)
    with pytest.raises(TensmithError, match="outside x"):
        tuned()[grid](x, 4)
    assert x.tolist() == [0] * 3


def test_pruning():
    def early(configs, positional, n):
        assert list(positional) == ["x"]
        return [x for x in configs if x.kwargs["BLOCK"] >= n]

    pruning = {"early_config_prune": early, "perf_model": lambda BLOCK, **_: BLOCK, "top_k": 0.5}
    kernel = tuned([8, 128, 16, 64, 32], prune_configs_by=pruning)
    kernel[grid](torch.zeros(9), n=9)
    assert [x.kwargs["BLOCK"] for x in kernel.configs_timings] == [16, 32]


def test_heuristics_above_and_below_tuning(either_way):
    x = torch.zeros(40)
    tensmith.heuristics({"n": lambda named: len(named["x"])})(tuned())[grid](x)
    inner = tensmith.heuristics({"n": lambda named: named["BLOCK"] // 2})(increase)
    kernel = tensmith.autotune([Config({"BLOCK": 16}, num_warps=w) for w in (1, 2)], [], rep=0)
    kernel(inner)[grid](x)
    assert x.tolist() == [2] * 8 + [1] * 32


class Wrapper(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def test_a_model_takes_what_was_tuned_or_the_first_that_builds():
    kernel = tuned([64, 16, 32])

    def model(x):
        kernel[grid](x := x * 2, x.shape[0])
        return x

    x, axes = torch.ones(50), {"x": {0: Dim("n", min=2, max=99)}}
    torch.export.export(Wrapper(model), (x,), strict=False)
    assert kernel.best_config.kwargs == {"BLOCK": 16} and not kernel.cache
    model(x)
    fast = tensmith.compile(model, (x,), dynamic_shapes=axes)
    assert kernel.best_config.kwargs == {"BLOCK": 32}
    assert fast(torch.ones(70)).tolist() == [3] * 70


@pytest.mark.long
def test_tuning_under_dynamo():
    kernel = tuned()

    def model(x):
        kernel[grid](x := x * 2, 5)
        return x + 1

    assert torch.compile(model, backend="tensmith")(torch.ones(5)).tolist() == [4] * 5


def test_warmup_builds_and_does_not_run():
    kernel, x, builds = tensmith.jit(increase.fn), torch.zeros(20), []
    with tensmith.register_pre_compile_hook(lambda: builds.append(None)):
        built = kernel.warmup(torch.float32, 20, BLOCK=16, num_warps=8, grid=(1,))
        kernel.warmup(x, 20, BLOCK=16, num_warps=8, grid=(1,))
        assert len(builds) == 1 and not x.any()
        built[2, 1, 1](x, 20, 16)
    assert len(builds) == 1 and x.tolist() == [1] * 20
    assert (built.metadata.num_warps, built.metadata.shared) == (8, 16 * 4)
    properties = driver.CpuDriver().utils.get_device_properties(None)
    assert 0 < built.n_regs < properties["max_num_regs"]
    assert [x.name for x in tuned().warmup(x, 20, grid=grid)] == ["increase"] * 2


def test_a_profilers_hook_gets_the_metadata_of_each_launch_but_no_trial(tmp_path):
    def describe(extents, metadata, named):
        return {"name": f"{metadata.name} {extents}", "bytes": named["x"].nbytes}

    seen, x = [], torch.zeros(20)
    kernel = tensmith.jit(launch_metadata=describe, do_not_specialize=["n"])(increase.fn)
    launch_hooks.append(lambda metadata: contextlib.nullcontext(seen.append(metadata)))
    try:
        kernel[grid](x, 20, 16)
        profiler.start(str(tmp_path / "profile"))
        kernel[grid](x, 20, 16)
        tuned()[grid](x, 20)
    finally:
        profiler.finalize()
        launch_hooks.pop()
    assert seen == [{"name": "increase (2,)", "bytes": 80}, {"name": "increase"}]
    assert x.tolist() == [3] * 20


X = np.zeros(4)
MISTAKES = {
    "key must be a list of parameters of increase": lambda: tuned(key=["size"]),
    "restore_value must be a list": lambda: tuned(restore_value="x"),
    "resets or restores n of increase": lambda: tuned(reset_to_zero=["n"])[grid](X, 4),
    "autotuning chooses BLOCK": lambda: tuned()[grid](X, 4, 16),
    "must be a tensmith.Config": lambda: tensmith.autotune([{}], [])(increase),
    "a Config takes a dict": lambda: Config(16),
    "goes above @tensmith.jit": lambda: tensmith.heuristics({})(grid),
    "must be a dict of functions": lambda: tensmith.heuristics({"n": 4})(increase),
    "not 'topk'": lambda: tuned(prune_configs_by={"topk": 1}),
    "top_k must be": lambda: tuned(prune_configs_by={"top_k": 1.5}),
    "must keep at least one": lambda: tuned(
        prune_configs_by={"early_config_prune": lambda *_: []}
    ).warmup(X, 4),
    "needs a grid": lambda: tuned()(X, 4),
    "not inline": lambda: tensmith.jit(inline=True),
    "launch_metadata must be a function": lambda: tensmith.jit(launch_metadata={}),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes(message):
    with pytest.raises(TensmithError, match=re.escape(message)):
        MISTAKES[message]()
