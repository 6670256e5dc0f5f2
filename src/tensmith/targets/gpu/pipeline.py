"""The way from a graph to Triton kernels and the vendor's libraries, stage by stage."""

from functools import partial

from tensmith import pipeline
from tensmith.core.dtypes import FLOAT8S, FLOATS
from tensmith.core.origin import Origin, Problem, refusal
from tensmith.graph import ops
from tensmith.graph.ir import Graph, Node
from tensmith.graph.ops.control import with_inner_nodes
from tensmith.graph.printer import format_graph
from tensmith.graph.rewrite import everywhere
from tensmith.options import Options
from tensmith.passes.fold_constants import fold_constants
from tensmith.passes.share import share_subexpressions
from tensmith.passes.simplify import simplify
from tensmith.targets.cpu.describe import format_plan
from tensmith.targets.dump import Dump
from tensmith.targets.gpu.choose_calls import choose_calls
from tensmith.targets.gpu.emit import emit
from tensmith.targets.gpu.module import GpuModule
from tensmith.targets.gpu.narrow import keep_narrow
from tensmith.targets.gpu.placement import plan_stages

# Folding narrows the weights that the calls take, and simplifying cancels the casts between calls.
_LAST_PASSES = (simplify, fold_constants, keep_narrow, simplify, share_subexpressions)


def build(graph: Graph, options: Options, dump: Dump) -> GpuModule:
    return offload(pipeline.prepare(graph, options, dump), dump)


def offload(graph: Graph, dump: Dump) -> GpuModule:
    """From a graph that has been through the first passes."""
    _check_offloadable(graph)
    graph = choose_calls(graph)
    dump.write("choose_calls.txt", partial(format_graph, graph))
    for rewrite in _LAST_PASSES:
        graph = everywhere(rewrite, graph)
        dump.write(f"{rewrite.__name__}.txt", partial(format_graph, graph))

    pipeline.log.info("Generating kernels")
    module = emit(plan_stages(graph))
    dump.write("plan.txt", partial(format_plan, module.steps))
    dump.write("model.py", partial(str, module.source))
    return module


def _check_offloadable(graph: Graph) -> None:
    problems = [
        Problem(node.origins[0] if node.origins else Origin("return"), reason)
        for node in with_inner_nodes(graph.nodes)
        if (reason := _obstacle(node))
    ]
    if problems:
        raise refusal("{count} cannot be compiled for a GPU", problems)


def _obstacle(node: Node) -> str | None:
    if isinstance(node.op, ops.Quantize | ops.Dequantize):
        return "it is quantised; pass the float model"
    if node.operands and any(x.dtype in FLOAT8S for x in (node, *node.operands)):
        return "FP8 is not supported there"
    if isinstance(node.op, ops.Conv) and (node.dtype not in FLOATS or node.rank > 5):
        return "cuDNN convolves only floats, along one to three axes"
    return None
