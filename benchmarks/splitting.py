"""Works out on paper how evenly a model's steps split over many threads, at batch 1.

A step's time on one core is taken from its arithmetic and its bytes. Its tasks count as equal.
"""

import argparse
import math

from benchmarks import models
from tensmith import pipeline
from tensmith.core.symbolic import typical
from tensmith.frontends.torch.calls import bind, signature_of
from tensmith.frontends.torch.capture import capture_model
from tensmith.frontends.torch.importer import import_graph
from tensmith.graph.ir import Graph
from tensmith.graph.rewrite import everywhere
from tensmith.kernel import ir
from tensmith.library.lowering import lower
from tensmith.schedule.steps import schedule
from tensmith.targets.cpu.costs import costs_of
from tensmith.targets.cpu.isa import native_isa
from tensmith.targets.cpu.pipeline import CpuTarget, last_passes

THREADS = 16, 64
FLOPS_PER_BYTE = 3  # that a core does in the time that it moves one


def evenness(graph: Graph, threads: int) -> tuple[float, float]:
    """The share of the threads' time that is work, and that of the work in steps of one task."""
    machine = native_isa().machine(threads)
    for change in (*pipeline.FIRST_PASSES, *CpuTarget.further_passes, *last_passes(machine)):
        graph = everywhere(change, graph)
    code = lower(plan := schedule(graph, machine), machine)
    work = waited = serial = 0.0
    for cost, launches in zip(costs_of(plan, code), code.steps, strict=True):
        if counts := [typical(x.count) for x in launches if isinstance(x, ir.Kernel)]:
            alone, tasks = typical(cost.flops + FLOPS_PER_BYTE * cost.bytes), max(1, *counts)
            work, serial = work + alone, serial + alone * (tasks == 1)
            waited += alone / tasks * math.ceil(tasks / threads) * threads
    return work / waited, serial / work


def main() -> None:
    everything = models.MODELS | models.UNTUNED
    parser = argparse.ArgumentParser(prog="python -m benchmarks.splitting", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=everything, default=list(everything))
    print(f"| Model | {' | '.join(f'{n} threads: busy, serial' for n in THREADS)} |\n|---|---|---|")
    for name in parser.parse_args().models:
        workload = models.load(name)
        call = bind(signature_of(workload.module), workload.example, {})
        graph = import_graph(capture_model(workload.module, call))
        cells = ("{:.0%}, {:.2%}".format(*evenness(graph, count)) for count in THREADS)
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
