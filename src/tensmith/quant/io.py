"""Makes a model's float inputs and outputs int8, with one scale and one zero point each.

    model(x)   ->   dequantize(quantize(model(dequantize(quantize(x)))))

Where the model quantises too, `passes/lower_to_integers.py` makes one step of the two. For a caller
that deals in int8, the first `quantize` and the last `dequantize` are left out.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

import numpy as np

from tensmith.core.dtypes import BYTES, FLOAT32, INT8, INT32, UINT8
from tensmith.core.origin import Origin
from tensmith.errors import TensmithError
from tensmith.graph import ops
from tensmith.graph.builder import GraphBuilder
from tensmith.graph.ir import Graph, Node
from tensmith.graph.program import Entry
from tensmith.graph.rewrite import rewrite
from tensmith.passes.quantised_values import TO_INT8, Quantised, Scale, known
from tensmith.quant import scales
from tensmith.quant.recipe import Recipe


def float_io(graph: Graph) -> Iterator[tuple[int, Node]]:
    """The float inputs and outputs, each with its position among both."""
    tensors = enumerate((*graph.inputs, *graph.outputs))
    return ((position, node) for position, node in tensors if node.dtype == FLOAT32)


def choose_scales(entry: Entry, recipe: Recipe) -> dict[int, Scale]:
    """By position, for what only goes in or only comes out. A quantised model keeps its own."""
    if not recipe.int8_io:
        return {}
    graph = entry.graph
    names = dict([*enumerate(entry.input_names), *enumerate(entry.output_names, len(graph.inputs))])
    chosen, users = {}, graph.users()
    for position, node in float_io(graph):
        if position not in names or position in entry.updates:
            continue
        is_input = position < len(graph.inputs)
        own = {_scale_of(x) for x in _readers(node, users)} if is_input else {_scale_of(node)}
        if len(own) == 1 and (scale := own.pop()):
            chosen[position] = scale
        elif node.type.size == 0:
            chosen[position] = Scale(1, 0)
        elif stats := recipe.statistics.get((entry.name, position)):
            # Clipping a result would tie the classes that matter most.
            qparams = scales.choose_qparams(stats, 0, np.inf) if is_input else scales.cover(stats)
            chosen[position] = Scale(float(qparams.steps[0]), qparams.zero - 128)
        else:
            raise TensmithError(
                f"int8 inputs and outputs need a scale for {names[position]!r}: pass calibration "
                "data on which it is finite"
            )
    return chosen


def with_int8_io(graph: Graph, chosen: Mapping[int, Scale], takes_int8: bool) -> Graph:
    if not chosen:
        return graph
    positions = {node: position for position, node in enumerate(graph.inputs)}
    origin = next((x.origins[0] for x in graph.nodes if x.origins), Origin(""))

    def quantised(g: GraphBuilder, x: Node, scale: Scale) -> Quantised:
        step, zero = np.asarray(scale.step, FLOAT32), g.literal(scale.zero, INT32)
        if x.dtype != INT8:
            x = g.add(TO_INT8, x, g.constant(np.asarray(1 / step)), zero)
        return Quantised(x, g.constant(step), zero)

    def rule(g: GraphBuilder, node: Node, _: tuple[Node, ...]) -> Node | None:
        if not isinstance(node.op, ops.Input) or positions[node] not in chosen:
            return None
        g.origins = (replace(origin, op="quantize"),)
        x = g.input(node.op.name, INT8 if takes_int8 else FLOAT32, node.shape)
        return quantised(g, x, chosen[positions[node]]).build(g)

    graph = rewrite(graph, rule)
    g, outputs = GraphBuilder.continuing(graph), list(graph.outputs)
    for number, node in enumerate(graph.outputs):
        if scale := chosen.get(len(graph.inputs) + number):
            g.origins = node.origins or (origin,)
            result = quantised(g, node, scale)
            outputs[number] = result.q if takes_int8 else result.build(g)
    return g.finish(outputs, graph.dimensions, graph.conditions)


def viewed(node: Node) -> Node:
    return viewed(node.operands[0]) if isinstance(node.op, ops.View) else node


def _readers(node: Node, users: Mapping[Node, Collection[Node]]) -> Iterator[Node]:
    for user in users[node]:
        yield from _readers(user, users) if isinstance(user.op, ops.View) else [user]


def _scale_of(node: Node) -> Scale | None:
    """That of a `Quantize` or a `Dequantize` of bytes, if it is one for the whole tensor."""
    node = viewed(node)
    if not isinstance(node.op, ops.Quantize | ops.Dequantize):
        return None
    is_down = isinstance(node.op, ops.Quantize)
    dtype, (factor, zero) = (
        (node if is_down else node.operands[0]).dtype,
        map(known, node.operands[1:]),
    )
    if dtype not in BYTES or factor is None or zero is None or factor.size * zero.size != 1:
        return None
    return Scale((1 / factor if is_down else factor).item(), zero.item() - 128 * (dtype == UINT8))
