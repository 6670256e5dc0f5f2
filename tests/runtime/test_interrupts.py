"""Ctrl-C during a call. Each long one here would take hours."""

import _thread
import contextlib
import signal

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from runtime.handmade import counter_model, make_artifact
from torch import nn
from torch.export import Dim

import tensmith
import tensmith.language as tl
from tensmith.runtime.executable import Executable
from tensmith.runtime.interrupts import commit, guess_from_earlier
from tensmith.runtime.manifest import Step, TensorSpec


@contextlib.contextmanager
def on_alarm(handler, interval=0):
    earlier = signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, 0.1, interval)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, earlier)


@contextlib.contextmanager
def interrupted():
    with pytest.raises(KeyboardInterrupt), on_alarm(signal.default_int_handler):
        yield


class AllPairs(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls.add_(1)
        return (x[:, None] - x).sin().sum(1).mean() + self.calls


@pytest.mark.parametrize("threads", [1, 2])
def test_a_first_long_call_stops_and_changes_no_state(threads, tmp_path):
    model, short, long = AllPairs(), torch.zeros(8), torch.zeros(1 << 23)
    shapes = ({0: Dim("n", min=2, max=len(long))},)
    fast = tensmith.compile(model, (short,), dynamic_shapes=shapes, threads=threads)
    fast.save(tmp_path / "m.tsm")
    for call in (fast, tensmith.load(tmp_path / "m.tsm")):
        assert call(short) == 1
        with interrupted():
            call(long)
        assert call(short) == 2


def test_attention_stops():
    x = torch.ones(1, 1, 1 << 22, 4)
    fast = tensmith.compile(lambda x: F.scaled_dot_product_attention(x, x, x), (x,), threads=1)
    with interrupted():
        fast(x)


@tensmith.jit
def halve(x, turns):
    value = tl.load(x)
    for _ in range(turns):
        value = value * 0.5 + 1.0
    tl.store(x, value)


def test_a_kernel_stops_although_its_earlier_launches_were_short():
    x = np.zeros(1)
    halve[1,](x, 2)
    with interrupted():
        halve[100_000,](x, 2**31 - 1)
    assert x == 1.5
    halve[1,](x, 2)
    assert x == 1.875


def old_model(launches):
    """As code was before it tested for interrupts. Each launch takes 10 ms, and adds one."""
    text = f"""
    static void wait(tsm_context *context, void *const *buffers, tsm_int task, tsm_int thread,
                     tsm_int follows) {{
      for (tsm_int end = context->clock() + 10000000; context->clock() < end;) {{}}
      ++*(tsm_int *)buffers[0];
    }}
    tsm_int tensmith_run(tsm_context *context) {{
      *(tsm_int *)context->tensors[0] = 0;
      for (int n = 0; n < {launches}; n++)
        context->parallel_for(context, wait, context->tensors, 1);
      return context->failure;
    }}
    tsm_int tensmith_measure(const tsm_int *sizes, tsm_int *out) {{
      return out[0] = out[1] = 0;
    }}"""
    outputs, steps = (TensorSpec("count", "int64", ()),), (Step("wait", (), 10**12, 0),)
    return Executable(make_artifact(text, (), outputs, costs=f"out[0] = {10**12};", steps=steps))


def test_code_that_never_tests_for_it_stops_between_launches():
    model = old_model(1_000_000)
    with interrupted():
        model.run([])


def test_a_handler_that_returns_runs_meanwhile_and_the_call_goes_on():
    model, handled = old_model(40), []
    with interrupted():
        model.run([])
    with on_alarm(lambda *_: handled.append(len(model._idle)), interval=0.05):
        assert model.run([]) == [40]
    assert 0 in handled  # A call had the workspace.


def test_only_a_call_that_may_be_long_starts_a_thread(monkeypatch):
    started, start = [], _thread.start_new_thread
    monkeypatch.setattr(_thread, "start_new_thread", lambda *x: started.append(start(*x)))
    for flops, expected in ((10**6, 0), (10**12, 1)):
        model = Executable(counter_model(flops=flops))
        assert model.run([np.int64(0)], [np.array(100)]) == [101] and len(started) == expected
    (sizes,) = model._sizes.values()
    assert sizes.seconds < 10  # It is measured now, and no longer guessed.


def test_a_kernel_is_guessed_to_grow_with_its_numbers():
    assert guess_from_earlier(2.0, (4, 0, 10, -5), (8, 3, 1, 5)) == 12


def test_a_change_is_made_whole():
    made = {}

    def change():
        is_first, made["a"] = not made, 1
        if is_first:
            raise KeyboardInterrupt
        made["b"] = 2

    with pytest.raises(KeyboardInterrupt):
        commit(change)
    assert made == {"a": 1, "b": 2}
