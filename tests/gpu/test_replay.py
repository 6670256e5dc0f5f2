"""CUDA graphs, streams and events: against a double of `torch.cuda`, and on a GPU."""

import gc
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext

import pytest
import torch
from gpu.harness import assert_same, executable_of
from torch import nn
from torch.export import Dim
from torch.nn.attention import SDPBackend, sdpa_kernel

import tensmith
from benchmarks.gpu import ENGINES, compare, main
from tensmith.core.origin import Origin
from tensmith.graph.ops.tiles import TileProgram
from tensmith.profiler.hatchet import read_hatchet
from tensmith.runtime import observing
from tensmith.targets.gpu import running
from tensmith.targets.gpu.loading import interpreted_run
from tensmith.targets.gpu.replay import CudaGraph, StreamUses


class Cuda:
    """Does all work at once, and logs it by stream. Each piece takes a millisecond."""

    def __init__(self):
        self.log, self.state, self.clock = [], threading.local(), 0
        cuda = self

        class Stream:
            def __init__(self, name="side"):
                self.name = name

            def wait_stream(self, other):
                cuda.log.append(f"{self.name} waits for {other.name}")

            def wait_event(self, event):
                cuda.log.append(f"{self.name} waits for {event.stream.name}")

        class Event:
            def __init__(self, enable_timing=False):
                self.is_timed = enable_timing

            def record(self, stream=None):
                cuda.clock += 1
                self.stream, self.time = stream or cuda.current_stream(), cuda.clock

            def synchronize(self):
                cuda.log.append("host waits")

            def elapsed_time(self, end):
                assert self.is_timed and cuda.log[-1] == "host waits"
                return end.time - self.time

        class CUDAGraph:
            def replay(self):
                cuda.log.append(f"replay on {cuda.current_stream().name}")
                for output, value in zip(self.outputs, self.again(), strict=True):
                    output.copy_(value)

        self.Stream, self.Event, self.CUDAGraph = Stream, Event, CUDAGraph

    def current_stream(self):
        return getattr(self.state, "stream", None) or self.Stream("default")

    def is_current_stream_capturing(self):
        return getattr(self.state, "graph", None) is not None

    @contextmanager
    def stream(self, stream):
        before, self.state.stream = self.current_stream(), stream
        yield
        self.state.stream = before

    @contextmanager
    def graph(self, graph, stream=None, capture_error_mode="global"):
        with self.stream(stream):
            self.state.graph = graph
            yield
            self.state.graph = None

    def adopt(self, fast):
        """Has a compiled model's launches go to the interpreter, and into the log."""
        executable = executable_of(fast)
        run = interpreted_run(executable.module, executable.names)

        def logged(*arguments):
            graph, outputs = getattr(self.state, "graph", None), run(*arguments)
            self.log.append(f"{'capture' if graph else 'run'} on {self.current_stream().name}")
            if graph:  # A capture computes nothing.
                graph.outputs, graph.again = [x.fill_(0) for x in outputs], lambda: run(*arguments)
            return outputs

        executable.names["run"] = logged
        return fast


@pytest.fixture
def cuda(monkeypatch):
    double = Cuda()
    names = "Stream", "Event", "CUDAGraph", "stream", "graph", "current_stream"
    for name in (*names, "is_current_stream_capturing"):
        monkeypatch.setattr(torch.cuda, name, getattr(double, name))
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Double")
    monkeypatch.setattr(running, "is_gpu", lambda device: True)
    return double


class Listener:
    def __init__(self):
        self.timings = []
        self.record, self.paused = self.timings.append, nullcontext

    def detail(self):
        return observing.Detail.STEPS


@contextmanager
def listening():
    observing.observers.append(Listener())
    try:
        yield observing.observers[0].timings
    finally:
        observing.observers.clear()


def network():
    return nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 6), nn.Softmax(-1)).requires_grad_(False)


def ids(count=5):
    return torch.randint(9, (count,))


def built(cuda, **options):
    model = network()
    return model, cuda.adopt(tensmith.compile(model, (ids(),), target="cuda", **options))


def test_a_static_model_is_captured_once(cuda):
    (model, fast), inputs = built(cuda), [ids() for _ in range(3)]
    with torch.inference_mode():
        results = [fast(inputs[0])]
    with cuda.stream(cuda.Stream("other")):
        results.append(fast(inputs[1]))
    results.append(fast(inputs[2]))
    assert_same(results, list(map(model, inputs)))
    assert cuda.log == [
        *("side waits for default", "run on side", "capture on side"),
        *("default waits for side", "replay on default"),
        *("other waits for default", "replay on other"),
        *("default waits for other", "replay on default"),
    ]
    with pytest.raises(tensmith.TensmithError, match="out of range"):
        fast(inputs[0] + 9)
    assert_same(fast(inputs[0]), results[0])


def test_threads_take_turns(cuda):
    (model, fast), inputs = built(cuda), [ids() for _ in range(12)]
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(fast, inputs)), list(map(model, inputs)))
    assert cuda.log.count("capture on side") == 1


def test_a_change_of_the_libraries_settings_is_followed(cuda):
    (_, fast), matmul = built(cuda), torch.backends.cuda.matmul

    @contextmanager
    def setting(owner, name, value):
        before = getattr(owner, name)
        setattr(owner, name, value)
        try:
            yield
        finally:
            setattr(owner, name, before)

    changes = (
        setting(matmul, "fp32_precision", "tf32"),
        setting(matmul, "allow_fp16_accumulation", True),
        setting(matmul, "allow_bf16_reduced_precision_reduction", False),
        torch.backends.cudnn.flags(None, None, None, True, None, None),  # deterministic
        sdpa_kernel(SDPBackend.MATH),
    )
    fast(ids())
    with ExitStack() as stack:
        for captures, change in enumerate(changes, 2):
            stack.enter_context(change)
            fast(ids()), fast(ids())
            assert cuda.log.count("capture on side") == captures


@pytest.mark.parametrize("fails", [False, True])
def test_the_graph_has_a_blas_workspace_of_its_own(fails, cuda, monkeypatch):
    cached, in_graph = {}, []  # As in PyTorch, a stream keeps the workspace of its first product.
    monkeypatch.setattr(torch._C, "_cuda_clearCublasWorkspaces", cached.clear, raising=False)

    def product(tensors):
        is_capturing = cuda.is_current_stream_capturing()
        pool = cached.setdefault(cuda.current_stream(), "graph's" if is_capturing else "common")
        in_graph.extend([pool] * is_capturing)
        return [tensors[0] * (1 // (not (fails and is_capturing)))]

    with pytest.raises(ZeroDivisionError) if fails else nullcontext():
        CudaGraph(product, [torch.ones(2)])
    assert in_graph == ["graph's"] and not cached


def test_memory_is_not_reused_while_another_stream_reads_it(cuda, monkeypatch):
    (_, fast), other, uses = built(cuda), cuda.Stream("other"), []
    executable = executable_of(fast)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda x, on: uses.append((id(x), on)))
    executable._uses = StreamUses(executable._weights)
    with cuda.stream(other):
        executable.run([ids()], {}), executable.run([ids()], {})
    held = [*executable._weights, *executable._replay[1]._inputs]
    assert len(held) == 4 and uses == [(id(x), other) for x in held]


def test_a_callers_graph_takes_only_frozen_weights_and_keeps_them(cuda, monkeypatch):
    monkeypatch.setattr(running, "_IN_CALLERS_GRAPHS", set())
    x = torch.ones(2, 3)
    fast = cuda.adopt(tensmith.compile(nn.Linear(3, 2), (x,), target="cuda"))
    with cuda.graph(cuda.CUDAGraph()), pytest.raises(tensmith.TensmithError, match="freeze=True"):
        fast(x)
    executable_of(fast).is_frozen = True
    weight = weakref.ref(executable_of(fast)._weights[0])
    with cuda.graph(cuda.CUDAGraph()):
        fast(x)
    del fast
    gc.collect()
    assert weight() is not None


def test_checks_cannot_be_in_a_callers_graph(cuda):
    _, fast = built(cuda)
    with cuda.graph(cuda.CUDAGraph()), pytest.raises(tensmith.TensmithError, match="captured"):
        fast(ids())


def test_dynamic_sizes_are_launched_and_timed_step_by_step(cuda):
    (model, fast), x = built(cuda, dynamic_shapes=({0: Dim("count", max=99)},)), ids(7)
    assert_same(fast(x), model(x))
    assert cuda.log == ["run on default"]
    with listening() as timings:
        assert_same(fast(x), model(x))
    ((workload, nanoseconds, *_),) = timings
    assert (workload.gpu, workload.steps) == ("Double", fast.plan)
    assert nanoseconds.tolist() == [1_000_000] * 3
    assert workload.costs[1] == (7 * 6 * (2 * 8 + 1), 4 * (7 * 8 + 54 + 7 * 6), 4 * 54, 32)


@pytest.mark.gpu
def test_replay_from_threads_and_streams():
    model, inputs = network().cuda(), [ids().cuda() for _ in range(64)]
    fast = tensmith.compile(model, (inputs[0],))
    torch.cuda.synchronize()

    def call(x):
        with torch.cuda.stream(torch.cuda.Stream()):
            return fast(x).cpu()

    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(call, inputs)), [model(x).cpu() for x in inputs])
    assert executable_of(fast)._replay is not None


@pytest.mark.gpu
def test_replay_outlives_pytorchs_blas_workspaces():
    model, x = nn.Linear(32768, 64).cuda().half(), torch.randn(64, 32768).cuda().half()
    fast = tensmith.compile(model, (x,))
    before = fast(x)
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    others = [torch.ones(1 << 23, device="cuda") for _ in range(4)]
    assert fast(x).equal(before) and all(other.eq(1).all() for other in others)


@pytest.mark.gpu
def test_steps_are_timed_on_the_device():
    x = ids().cuda()
    fast = tensmith.compile(network().cuda(), (x,))
    with listening() as timings:
        fast(x)
    ((workload, nanoseconds, *_),) = timings
    assert workload.gpu == torch.cuda.get_device_name()
    assert len(nanoseconds) == len(fast.plan) and (nanoseconds > 0).all()


def test_the_benchmark_checks_results(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr("benchmarks.gpu.median_seconds", lambda calls: [0.001] * len(calls))
    monkeypatch.setitem(ENGINES, "reduce-overhead", lambda module: torch.sin)
    assert not compare(nn.Tanh(), [torch.randn(9)], [torch.randn(9)], 1e-4)
    verdicts = [line.split()[1] for line in capsys.readouterr().out.splitlines()]
    assert verdicts == ["1.000", "wrong", "1.000"]


def test_the_benchmark_needs_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(sys, "argv", ["gpu"])
    with pytest.raises(SystemExit, match="sees no GPU"):
        main()


def test_a_profile_of_a_model_and_of_a_kernel_names_the_gpu(cuda, tmp_path):
    x, launches = torch.randn(4, 4), []
    fast = cuda.adopt(tensmith.compile(lambda x: (x @ x).relu(), (x,), target="cuda"))
    kernel = TileProgram(Origin("jit.own_kernel"), (), (), (), (), ())
    tensmith.profiler.start(tmp_path / "p")
    fast(x)
    running.launch_alone(kernel, lambda: launches.append(1), [x])
    tensmith.profiler.finalize()
    profile = read_hatchet(tmp_path / "p.hatchet")
    steps = {
        x.name: x.metrics for x in profile.root.walk() if x.metrics.get("device_type") == "CUDA"
    }
    assert {name: metrics["time (ns)"] for name, metrics in steps.items()} == dict.fromkeys(
        ("matmul#0", "elementwise#1", "own_kernel"), 1_000_000
    )
    assert profile.device == "Double" and launches == [1]
