"""`tensmith.profiler`."""

import asyncio
import contextvars
import gc
import json
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from profiles import TIME, Net, read, rows
from torch import nn
from torch.export import Dim
from torch.utils.flop_counter import FlopCounterMode

import tensmith
from tensmith import TensmithError, builder, profiler
from tensmith.profiler import recording, scope, trace

X = np.ones((8, 32), np.float32)
HOST = "host_time (ns)"


@pytest.fixture
def clock(monkeypatch):
    """Host time passes only when a test adds to the list."""
    ticks = []
    monkeypatch.setattr(recording, "now", lambda: sum(ticks))
    return ticks


def test_steps_sit_under_scopes_and_modules_with_their_work(loaded):
    profiler.start("p")
    with scope("outer"), scope("inner"):
        for _ in range(3):
            loaded(X)
    profiler.finalize()
    inner = read("p")["outer"]["inner"]
    fused, head = inner["block"]["matmul#0"].metrics, inner["head"]["matmul#1"].metrics
    assert (fused["modules"], fused["count"]) == ("block.mix, block.squash", 3)
    assert "aten.tanh.default" in fused["operators"]
    assert head["source"] == f"profiles.py:{Net.forward.__code__.co_firstlineno + 1}"
    assert head["flops"] == head["flops32"] == 3 * 2 * 8 * 64 * 16
    assert (head["bytes"], head["weight_bytes"]) == (3 * 4 * (8 * 64 + 64 * 16 + 8 * 16), 3 * 4096)
    assert head[TIME] > 0 and (head["device_type"], head["device_id"]) == ("CPU", "0")


def test_a_build_is_host_time_and_eager_operators_are_leaves():
    profiler.start("p")
    x = torch.zeros(8, 32)
    with scope("test"):
        fast = tensmith.compile(lambda x: x * 2 + 1, dynamic_shapes=({0: Dim("n", max=9)},))
        fast(x).numpy()
        fast.save("m.tsm")
    profiler.finalize()
    root = read("p")
    assert set(root.children) == {"aten.zeros.default", "test"}
    (step,) = root["test"].children.values()
    assert step.metrics["count"] == 1 and step.metrics["source"].startswith("test_recording.py:")
    assert root["test"].metrics[HOST] > 100 * step.metrics[TIME]
    assert torch._C._len_torch_dispatch_stack() == 0


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_eager_products_have_the_flops_that_pytorch_counts(mode):
    layers = nn.Conv2d(4, 6, 3, groups=2), nn.ConvTranspose2d(6, 2, 2), nn.Linear(8, 5)
    model, x = nn.Sequential(*layers), torch.randn(2, 4, 9, 9)
    with FlopCounterMode(display=False) as counter:
        expected = model(x)
    profiler.start("p")
    with mode():
        result = model(x)
    profiler.finalize()
    torch.testing.assert_close(result, expected)
    assert read("p").total("flops") == counter.get_total_flops()


class Image(torch.Tensor):
    pass


def inferring(function):
    return torch.inference_mode()(function)


def version_after_foreach(x):
    torch._foreach_add_([x], 1)
    return torch.tensor(x._version > 0)


@inferring
def under_autocast(x):
    with torch.autocast("cpu"):
        return torch.einsum("ij,jk", x, x)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.linalg.pinv(torch.complex(x, x.T)),
        inferring(lambda x: torch.linalg.vecdot(*[torch.complex(x, x.T)] * 2)),
        inferring(lambda x: torch.fft.hfft(torch.complex(x, x.T))),
        lambda x: x.as_subclass(Image) + 1,
        lambda x: torch.func.jvp(lambda y: y * x, (x,), (x,))[1],
        version_after_foreach,
        under_autocast,
    ],
)
def test_watching_changes_no_result(function):
    x = torch.randn(4, 4)
    expected = function(x.clone())
    profiler.start("p")
    result = function(x.clone())
    profiler.finalize()
    torch.testing.assert_close(result, expected)
    assert type(result) is type(expected)


def test_a_thread_that_deactivates_has_no_mode():
    profiler.start("p")
    profiler.deactivate()
    image = Image([1.0, 2.0])
    profiler.activate()
    image.neg()
    profiler.finalize()
    assert list(read("p").children) == ["aten.neg.default"]


def test_an_operator_counts_only_the_bytes_that_it_touches():
    x, row, index = torch.ones(100, 100), torch.ones(1, 100), torch.tensor([3])
    profiler.start("p")
    x.t_(), x.new_zeros(1), x.index_copy_(0, index, row), x.view(-1, 100), x + row.expand(100, 100)
    profiler.finalize()
    sizes = {name.split(".")[1]: x.total("bytes") for name, x in read("p").children.items()}
    assert sizes == {
        "t_": 0,
        "new_zeros": 4,
        "index_copy_": 808,
        "view": 0,
        "expand": 0,
        "add": 80_400,
    }


def test_a_scope_does_not_keep_torch_compile_from_compiling():
    @scope("outer")
    def function(x):
        with scope("inner", {"n": 1}):
            return x.sin() + 1

    graphs = []
    torch.compiler.reset()
    torch.compile(function, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)(
        rows()
    )
    assert len(graphs) == 1


def test_steps_of_different_models_stay_apart():
    x = rows()
    models = tensmith.compile(lambda x: x.sin(), (x,)), tensmith.compile(lambda x: x.exp(), (x,))
    profiler.start("p")
    for model in models * 2:
        model(x)
    profiler.finalize()
    assert {x.name: (x.metrics["operators"], x.metrics["count"]) for x in read("p").steps} == {
        "elementwise#0": ("aten.sin.default", 2),
        "elementwise#0 (2)": ("aten.exp.default", 2),
    }


def test_an_idle_thread_adds_nothing_to_a_scope_that_it_inherited(clock):
    profiler.start("p")
    with ThreadPoolExecutor(1) as pool:
        with scope("request"):
            pool.submit(contextvars.copy_context().run, scope("part")(int)).result()
        clock.append(1000)
        profiler.finalize()
    assert (read("p")["request"].total(), read("p").total()) == (0, 1000)


def test_torch_compile_fallback_and_the_builder_are_seen():
    torch.compiler.reset()
    x, ir = rows(), builder.Ir()
    with ir.main_graph:
        total = builder.variable(np.ones(4))
        total += 1
    model = Net()
    profiler.start("p")
    with scope("dynamo"):
        torch.compile(model, backend="tensmith")(x)
    with scope("mixed"), pytest.warns(UserWarning):
        tensmith.compile(lambda x: torch.special.bessel_j0(x.tanh()), fallback=True)(x)
    with scope("by hand"):
        builder.Session(ir).run()
    profiler.finalize()
    root = read("p")
    assert set(root["dynamo"].children) == {"block", "head"}
    assert all(step.metrics["source"].startswith("profiles.py:") for step in root["dynamo"].steps)
    assert (
        root["mixed"]["aten.special_bessel_j0.default"].metrics["count"]
        == len(root["mixed"].steps)
        == 1
    )
    assert root["by hand"].steps


def test_work_follows_the_sizes_in_use_the_turns_of_a_loop_and_the_rows_looked_up():
    fast = tensmith.compile(Net(), (rows(),), dynamic_shapes=({0: Dim("n", max=4096)},))
    table = tensmith.compile(nn.Embedding(5000, 16), (torch.arange(3),))
    recurrent = tensmith.compile(nn.RNN(32, 32), (rows(50),))
    narrow = tensmith.compile(Net(), (rows(),), precision="int8")
    inputs = [rows(n) for n in (2, 5, 50, 8)]
    profiler.start("p")
    fast(inputs[0]), fast(inputs[1])
    for name, call in {
        "table": lambda: table(torch.arange(3)),
        "loop": lambda: recurrent(inputs[2]),
        "int8": lambda: narrow(inputs[3]),
    }.items():
        scope(name)(call)()
    profiler.finalize()
    root = read("p")
    assert root["head"].total("flops") == 2 * (2 + 5) * 64 * 16
    assert root["table"].steps[0].metrics["bytes"] == 3 * 8 + 2 * 3 * 16 * 4
    assert 1 <= root["loop"].total("flops") / (50 * 2 * 2 * 32 * 32) < 1.1
    assert root["int8"]["head"].total("flops8") == 8 * 16 * (2 * 64 + 1)


def test_host_time_belongs_to_the_innermost_scope_and_stops_with_the_profile(clock):
    profiler.start("p")
    clock.append(1)
    with scope("a"):
        clock.append(20)
        with scope("b"):
            clock.append(300)
            profiler.deactivate()
            with scope("unseen", {"n": 1}):
                clock.append(10**9)
                torch.ones(1)
            profiler.activate()
        clock.append(4000)
        profiler.finalize()
    root = read("p")
    assert {x.name: x.metrics[HOST] for x in root.walk()} == {"ROOT": 1, "a": 4020, "b": 300}
    assert root.total() == 4321


def test_steps_operators_and_host_time_add_up_to_the_wall_time(loaded):
    torch.ones(1)
    before = time.monotonic_ns()
    profiler.start("p")
    started = time.monotonic_ns()
    for _ in range(200):
        with scope("request"):
            loaded(rows().numpy())
    stopping = time.monotonic_ns()
    profiler.finalize()
    assert stopping - started <= read("p").total() <= time.monotonic_ns() - before


def test_metrics_add_up_and_decorators_nest():
    @scope("descend", {"visits": np.int64(1), "label": "text", "loss": float("nan")})
    def descend(depth):
        """Its own words."""
        return depth and descend(depth - 1) + 1

    profiler.start("p")
    assert descend(1) + descend(1) == 2 and descend(150) == 150
    with pytest.raises(KeyError), scope("raises"):
        raise KeyError
    with scope("after"):
        profiler.finalize()
    root = read("p")
    assert descend.__doc__ == "Its own words." and set(root.children) == {
        "descend",
        "raises",
        "after",
    }
    assert root["descend"]["descend"].metrics.items() >= {"visits": 3, "label": "text"}.items()
    assert root.metrics["visits"] == 0 and "label" not in root.metrics
    assert len(root["descend"].walk()) == 100


def test_each_thread_and_task_has_its_own_scopes(loaded):
    barrier = threading.Barrier(3)

    def work(name):
        with scope(name):
            barrier.wait()
            loaded(X), torch.ones(1)
            barrier.wait()

    @scope("task")
    async def task(name):
        with scope(name):
            await asyncio.sleep(0)
            loaded(X)

    async def both():
        await asyncio.gather(task("x"), task("y"))

    with ThreadPoolExecutor(1) as earlier:
        earlier.submit(int).result()
        profiler.start("p")
        later = threading.Thread(target=lambda: (torch.zeros(1), work("later")))
        later.start(), earlier.submit(work, "earlier"), work("main"), later.join()
    asyncio.run(both())
    profiler.finalize()
    root = read("p")
    assert set(root.children) == {"main", "earlier", "later", "task", "aten.zeros.default"}
    for name in ("main", "earlier", "later"):
        assert root[name].total("count") == 3
    assert [root["task"][name].total("count") for name in "xy"] == [2, 2]


def test_the_python_context_has_the_users_calls(loaded):
    def infer():
        loaded(X)

    profiler.start("p", context="python")
    with scope("a"):
        infer()
    profiler.finalize()
    (frame,) = (x for x in read("p")["a"].walk() if "head" in x.children)
    assert frame.name == f"{__file__}:{infer.__code__.co_firstlineno + 1}@infer"


@pytest.mark.long
def test_memory_does_not_grow_with_calls_threads_or_loads(saved, loaded):
    def request(model):
        with scope("request", {"n": 1}):
            model(X), torch.ones(1)

    def held_after_more():
        for _ in range(70):
            thread = threading.Thread(target=request, args=(loaded,))
            thread.start(), thread.join()
        for _ in range(128):
            request(tensmith.load(saved))
        for _ in range(3000):
            request(loaded)
        gc.collect()
        ours = [tracemalloc.Filter(True, f"*/tensmith/{x}*") for x in ("profiler", "runtime/exec")]
        return sum(x.size for x in tracemalloc.take_snapshot().filter_traces(ours).traces)

    profiler.start("p")
    tracemalloc.start()
    first, _, third = (held_after_more() for _ in range(3))
    tracemalloc.stop()
    profiler.finalize()
    assert first > 0 and third - first < 20_000
    assert read("p")["request"]["head"].total("count") == 3 * 3198


def test_without_a_profile_nothing_happens(loaded):
    with scope("a", {"n": 1}):
        loaded(X)
    profiler.deactivate(), profiler.activate(), profiler.finalize()
    assert not list(Path().iterdir())


def test_the_file_goes_where_the_name_pointed_at_the_start(monkeypatch):
    Path("out").mkdir()
    profiler.start(Path("out/v1.2"))
    monkeypatch.chdir("out")
    profiler.finalize()
    assert read("v1.2").name == "ROOT"


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: profiler.start("missing/p"), "its folder does not exist"),
        (lambda: profiler.start(""), "path of a file"),
        (lambda: profiler.start("p", data="graph"), "tree or trace"),
        (lambda: profiler.start("p", context="c"), "shadow or python"),
        (lambda: (profiler.start("p"), profiler.start("p.hatchet", context="python")), "already"),
        (lambda: scope(print), "must be a string"),
        (lambda: scope("a", {"count": 1}), "'count' cannot be"),
        (lambda: scope("a", {"n": [None]}), "must be a number"),
        (lambda: scope("a", {"flops": "many"}), "must be a number"),
        (lambda: scope("a", {"Time (ms)": 1}), "cannot be"),
        (lambda: scope("a")(lambda: (yield)), "generator"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(TensmithError, match=message):
        mistake()


def events_of(name):
    events = json.loads(Path(f"{name}.chrome_trace").read_text())["traceEvents"]
    lanes = {x["tid"]: x["args"]["name"] for x in events if x["ph"] == "M"}
    return [x | {"lane": lanes[x["tid"]]} for x in events if x["ph"] == "X"]


def test_a_trace_has_a_lane_for_each_worker():
    model, x = nn.Sequential(nn.Linear(496, 496), nn.Linear(496, 496)), torch.randn(1024, 496)
    fast = tensmith.compile(model, (x,), threads=3)
    expected = fast(x)
    profiler.start("p", data="trace")
    with scope("calls", {"n": 2}):
        results = [fast(x) for _ in range(60)]
        x.sum()
    profiler.finalize()
    assert all(torch.equal(result, expected) for result in results)
    outer, *events = events_of("p")
    steps, shares = ([e for e in events if e["cat"] == kind] for kind in ("step", "tasks"))
    assert (outer["name"], outer["args"], events[-1]["name"]) == (
        "calls",
        {"n": 2},
        "aten.sum.default",
    )
    assert [e["name"] for e in steps] == ["matmul#0", "matmul#1"] * 60
    assert {e["lane"] for e in shares} == {outer["lane"], "worker 1", "worker 2"}

    def is_inside(a, b):
        return b["ts"] <= a["ts"] and a["ts"] + a["dur"] <= b["ts"] + b["dur"] + 1e-6

    tasks = [sum(e["args"]["tasks"] for e in shares if is_inside(e, step)) for step in steps]
    assert len(set(tasks)) == 1 and tasks[0] > 3
    assert all(is_inside(e, outer) for e in events)


def test_scopes_that_do_not_nest_are_traced_apart():
    def generator():
        with scope("first"):
            yield

    profiler.start("p", data="trace")
    next(running := generator())
    with scope("second"):
        list(running)
    with scope("third"):
        pass
    profiler.finalize()
    _, *events = json.loads(Path("p.chrome_trace").read_text())["traceEvents"]
    assert [x["name"] + x["ph"] for x in events] == ["firstX", "secondb", "seconde", "thirdX"]
    assert events[0]["ts"] + events[0]["dur"] < events[2]["ts"] < events[3]["ts"]


def test_a_trace_stops_at_its_limit(loaded, monkeypatch):
    monkeypatch.setattr(trace, "MAX_EVENTS", 50)
    profiler.start("p", data="trace")
    for _ in range(100):
        loaded(X)
    with pytest.warns(UserWarning, match="only the first 50 events"):
        profiler.finalize()
    assert 40 < len(events_of("p")) <= 50
