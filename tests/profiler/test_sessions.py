"""Sessions, states and the other parts of Proton's interface."""

import asyncio
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from profiles import TIME, read

import tensmith
import tensmith.language as tl
from tensmith import TensmithError, profiler
from tensmith.profiler import recording, scope
from tensmith.runtime.launch_hooks import is_hooked

ONES = "aten.ones.default"


def work(name):
    with scope(name):
        torch.ones(1)


def test_sessions_pause_and_end_one_at_a_time():
    first, second = profiler.start("a"), profiler.start("b", backend="cupti")
    assert second == first + 1
    work("both")
    profiler.deactivate(first, flushing=True)
    work("second only")
    profiler.activate(first)
    profiler.finalize(second, "hatchet")
    assert not Path("a.hatchet").exists()
    work("first only")
    profiler.finalize(first)
    profiler.finalize(first)
    for name, own in (("a", "first only"), ("b", "second only")):
        counts = {key: x[ONES].metrics["count"] for key, x in read(name).children.items()}
        assert counts == {"both": 1, own: 1}
    with pytest.raises(TensmithError, match=f"not been initialized: {first}"):
        profiler.activate(first)


def test_a_decorated_function_is_recorded_in_all_its_calls_and_only_there():
    @profiler.profile(name="p")
    def descend(depth):
        if depth < 0:
            raise KeyError
        if depth:
            descend(depth - 1)
        work("inside")

    descend(2)
    with pytest.raises(KeyError):
        descend(-1)
    work("outside")
    descend(0)

    @profiler.profile
    async def wait():
        await asyncio.sleep(0)
        work("awaited")

    asyncio.run(wait())
    profiler.finalize()
    assert list(read("p").children) == ["inside"] and read("p").total("count") == 4
    assert list(read(profiler.DEFAULT_PROFILE_NAME).children) == ["awaited"]


def test_scopes_without_a_block():
    assert profiler.exit_scope() is None and profiler.context.depth() is None
    session = profiler.start("p")
    for _ in range(2):
        outer = profiler.enter_scope("outer", metrics={"n": 1})
        inner = profiler.enter_scope("inner")
        assert profiler.context.depth(session) == 2
        with pytest.raises(TensmithError, match="the innermost is 'inner'"):
            profiler.exit_scope("outer")
        assert profiler.exit_scope("inner", metrics={"rows": torch.tensor([3])}) == inner
        assert profiler.exit_scope(metrics={"n": 10}) == outer != inner
    profiler.finalize()
    outer = read("p")["outer"]
    assert (outer.metrics["n"], outer.metrics["entries"]) == (22, 2)
    assert outer["inner"].metrics["rows"] == 6


def test_the_kinds_of_metrics():
    profiler.start("p")
    for n in (1, 2):
        with scope("a", {"sum (inc)": n, "own (exc)": n, "last (pty)": n, "bins": [n, 0.5]}):
            pass
    profiler.finalize()
    root = read("p")
    assert root["a"].metrics.items() >= {"sum": 3, "own": 3, "last": 2}.items()
    assert root["a"].metrics["bins"] == [3, 1]
    assert root.metrics.keys() & {"sum", "own", "last", "bins"} == {"sum"}


def test_a_timed_scope_includes_what_is_inside(monkeypatch):
    ticks = []
    monkeypatch.setattr(recording, "now", lambda: sum(ticks))

    @profiler.cpu_timed_scope("f")
    def descend(depth):
        ticks.append(10**depth)
        if depth:
            descend(depth - 1)

    profiler.start("p")
    profiler.start("p", data="trace")
    descend(1)
    profiler.finalize()
    root, name = read("p"), "cpu_time (ns)"
    assert [x.metrics.get(name) for x in root.walk()] == [None, 11, 1]
    events = json.loads(Path("p.chrome_trace").read_text())["traceEvents"]
    assert [x["args"] for x in events if x["ph"] == "X"] == [{name: 11}, {name: 1}]


def test_the_innermost_state_stands_below_all_scopes(loaded):
    profiler.start("p")
    with scope("a"), profiler.state("outer"), scope("b", {"n": 1}):
        profiler.state("inner")(loaded)(np.ones((8, 32), np.float32))
        torch.ones(1)
    work("after")
    profiler.finalize()
    root = read("p")
    assert list(root["a"].children) == ["b"] and list(root["after"].children) == [ONES]
    assert list(root["a"]["b"]["outer"].children) == [ONES]
    assert root["a"]["b"]["outer"].metrics == {"n": 1}
    assert len(root["a"]["b"]["inner"].steps) == 2


def describe(grid, metadata, arguments):
    return {"name": "twice", "flops32": arguments["size"], "bytes": 5, "layout": object()}


@tensmith.jit(launch_metadata=describe)
def double(x, size: tl.constexpr):
    places = x + tl.arange(0, size)
    tl.store(places, tl.load(places) * 2)


def test_only_a_session_with_the_hook_has_a_launchs_metadata():
    x = np.ones(4, np.float32)

    def launch():
        double[(1,)](x, 4)

    profiler.start("plain")
    launch()
    assert not is_hooked()
    profiler.start("p", hook="triton")
    profiler.start("p", hook="triton", data="trace")
    launch(), launch()
    assert is_hooked()
    profiler.finalize()
    root = read("p")
    assert root["twice"].metrics.items() >= {"count": 2, "flops32": 8, "bytes": 10}.items()
    assert root["twice"].metrics[TIME] > 0 and "layout" not in root["twice"].metrics
    assert read("plain")["double"].metrics["count"] == 3
    events = json.loads(Path("p.chrome_trace").read_text())["traceEvents"]
    assert [x["name"] for x in events if x.get("cat") == "step"] == ["twice"] * 2


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: profiler.start("p", hook="cuda"), "None or 'triton'"),
        (lambda: profiler.start("p", backend="instrumentation"), "no backend"),
        (lambda: profiler.start("p", mode="pcsampling"), "no mode"),
        (lambda: profiler.finalize(profiler.start("p"), "hatchet_msgpack"), "cannot be written"),
        (lambda: profiler.finalize(profiler.start("p") + 1), "not been initialized"),
        (lambda: profiler.deactivate("p"), "not been initialized: 'p'"),
        (lambda: (profiler.start("p"), profiler.exit_scope()), "no enter_scope"),
        (lambda: profiler.cpu_timed_scope("a", {"cpu_time": 1}), "itself"),
        (lambda: profiler.profile("name"), "only a function"),
        (lambda: profiler.state(3), "must be a string"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(TensmithError, match=message):
        mistake()
