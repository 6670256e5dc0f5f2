"""Times what the comparison with peers leaves out: other models, dynamic shapes, torch.compile."""

import argparse
import itertools
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.export import Dim

import tensmith
from benchmarks import models, zoo
from benchmarks.peak import peak_multiply_adds
from tensmith import builder
from tensmith.cli.timing import burst, wait_until_idle
from tensmith.frontends.torch.calling.backend import compile_graph
from tensmith.frontends.torch.calling.comparison import peak_error
from tensmith.frontends.torch.internals import tree_leaves
from tensmith.runtime.threads import default_threads
from tensmith.targets.cpu.isa import ISAS

TURNS = 5


def show(label: str, names: tuple[str, str], calls: list[Callable[[], Any]]) -> None:
    """Checks the second call against the first, and prints the ratio of their times."""
    references, results = ([x for x in tree_leaves(c()) if isinstance(x, Tensor)] for c in calls)
    error = max(map(peak_error, results, references))
    # Bursts next to each other meet the same noise, so the ratio is taken pair by pair.
    pairs = [[statistics.median(_quietly(call)) for call in calls] for _ in range(TURNS)]
    first, second = map(statistics.median, zip(*pairs, strict=True))
    ratio = statistics.median(b / a for a, b in pairs)
    print(
        f"{label:18} {names[0]} {first * 1e3:8.2f} ms   {names[1]} {second * 1e3:8.2f} ms   "
        f"ratio {ratio:.2f}   error {error:.0e}",
        flush=True,
    )


def _quietly(call: Callable[[], Any]) -> list[float]:
    wait_until_idle()
    return burst(call)


def architectures(names: list[str]) -> None:
    for name in names or zoo.ARCHITECTURES:
        model, inputs = zoo.load(name, small=False)
        fast = tensmith.compile(model, example_kwargs=inputs)
        show(name, ("eager", "tensmith"), [partial(f, **inputs) for f in (model, fast)])


def dynamic(names: list[str]) -> None:
    encoder, example, *_ = models.load("minilm")
    axes = {0: Dim("B", min=1, max=32), 1: Dim("L", min=1, max=512)}
    any_length = tensmith.compile(encoder, example, dynamic_shapes=(axes, axes))
    for length in (77, 128, 197):
        inputs = torch.randint(1000, (1, length)), torch.ones(1, length, dtype=torch.int64)
        builds = tensmith.compile(encoder, inputs), any_length
        show(f"minilm {length}", ("static", "dynamic"), [partial(f, *inputs) for f in builds])
    classifier, example, *_ = models.load("resnet50")
    axes = {2: Dim("H", min=32, max=1024), 3: Dim("W", min=32, max=1024)}
    any_size = tensmith.compile(classifier, example, dynamic_shapes=(axes,))
    for side in (224, 320):
        x = torch.randn(1, 3, side, side)
        builds = tensmith.compile(classifier, (x,)), any_size
        show(f"resnet50 {side}", ("static", "dynamic"), [partial(f, x) for f in builds])


def backend(names: list[str]) -> None:
    model, (x,), *_ = models.load("mobilenetv2")
    calls = []

    def observed(graph: Any, examples: Any) -> Any:
        runner = compile_graph(graph, examples)
        return lambda *arguments: calls.append(partial(runner, *arguments)) or runner(*arguments)

    direct = partial(tensmith.compile(model, (x,)), x)
    torch.compile(model, backend=observed, fullgraph=True)(x)
    show("without Dynamo", ("tensmith.compile", "the backend"), [direct, calls[0]])
    whole = partial(torch.compile(model, backend="tensmith"), x)
    show("with Dynamo", ("tensmith.compile", "torch.compile"), [direct, whole])


def fp8(names: list[str]) -> None:
    """One token, for which a decoder does little but read its weights."""
    model, (ids,), *_ = models.load("distilgpt2")
    builds = [tensmith.compile(model, (ids[:, :1],), precision=x) for x in ("fp32", "fp8")]
    show("distilgpt2 1", ("fp32", "fp8"), [partial(f, ids[:, :1]) for f in builds])
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, name) for name in ("fp32", "fp8")]
        for build, path in zip(builds, paths, strict=True):
            build.save(path)
        print(*(f"{path.name} {path.stat().st_size / 1e6:.0f} MB" for path in paths), sep="   ")


def depth(names: list[str]) -> None:
    """Cold builds of a graph, and of one ten times as long."""
    tensmith.compile(nn.ReLU(), (torch.ones(1),))  # imports what tracing needs
    seconds = []
    for layers in (100, 1000):
        widths = [16 + n % 50 for n in range(layers + 1)]
        blocks = ([nn.Linear(a, b), nn.Tanh()] for a, b in itertools.pairwise(widths))
        model = nn.Sequential(*(layer for block in blocks for layer in block))
        with tempfile.TemporaryDirectory() as os.environ["TENSMITH_CACHE_DIR"]:
            start = time.perf_counter()
            tensmith.compile(model, (torch.ones(4, 16),))
            seconds.append(time.perf_counter() - start)
    short, long = seconds
    print(f"100 layers {short:.1f} s   1000 layers {long:.1f} s   ratio {long / short:.1f}")


def by_hand(names: list[str]) -> None:
    """A product with weights, and one of two inputs, from PyTorch and from the builder."""
    x, y = torch.randn(2, 512, 512)
    for label, inputs in (("x @ weights", (x,)), ("x @ y", (x, y))):
        ir = builder.Ir()
        with ir.main_graph:
            feed = {builder.h2d_stream(z.shape, builder.float32): z.numpy() for z in inputs}
            a, b, *_ = (*map(builder.ops.host_load, feed), builder.variable(y))
            result = builder.d2h_stream(x.shape, builder.float32)
            builder.ops.host_store(result, a @ b)
        session = builder.Session(ir)
        fast = tensmith.compile(lambda a, b=y: a @ b, inputs)
        calls = [partial(fast, *inputs), partial(_first_output, session, feed)]
        show(label, ("PyTorch's graph", "the builder's"), calls)


def _first_output(session: builder.Session, feed: dict[Any, Any]) -> Tensor:
    return torch.from_numpy(next(iter(session.run(feed).values())))


def gemm(names: list[str]) -> None:
    """A large product on each of this CPU's widths, against the peak of that width."""
    layer, x, threads = nn.Linear(2048, 2048).eval(), torch.randn(1024, 2048), default_threads()
    for isa in (isa for isa in ISAS if isa.runs_here() and isa.base is None and isa.architecture):
        with mock.patch.dict(os.environ, TENSMITH_ISA=isa.name):
            call = partial(tensmith.compile(layer, (x,)), x)
        # The peak is that of its best trial, so each turn's best call is what compares with it.
        shares = [
            x.numel() * 2048 / min(_quietly(call)) / peak_multiply_adds(threads, 5, isa.flags)
            for _ in range(TURNS)
        ]
        print(f"{isa.name:18} {statistics.median(shares):.0%} of its peak")


def tuned(names: list[str]) -> None:
    for name in ("mobilenetv2", "resnet50", "minilm"):
        model, example, *_ = models.load(name)
        builds = (tensmith.compile(model, example, tune=tune) for tune in (False, True))
        show(name, ("default", "tuned"), [partial(f, *example) for f in builds])


PARTS = {
    part.__name__: part
    for part in (architectures, dynamic, backend, by_hand, fp8, depth, gemm, tuned)
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.coverage", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--architectures", nargs="+", choices=zoo.ARCHITECTURES, default=[])
    arguments = parser.parse_args()
    with torch.no_grad():
        for part in arguments.parts:
            PARTS[part](arguments.architectures)


if __name__ == "__main__":
    main()
