"""Joins a partition's steps, with int8 between regions and floats around what the CPU does.

The ExecuTorch program and the host's simulation are both made by this, and so agree.
"""

from collections.abc import Mapping, Sequence
from typing import Protocol, TypeVar

from tensmith.graph.ir import Node
from tensmith.passes.quantised_values import Scale
from tensmith.targets.npu.network import Network
from tensmith.targets.npu.partition import Partition, Region

Value = TypeVar("Value")


class Writer(Protocol[Value]):
    def compute(self, node: Node, operands: Sequence[Value]) -> Value: ...

    def convert(self, node: Node, x: Value, scale: Scale) -> Value:
        """Quantises the node's value, or dequantises it."""

    def delegate(self, network: Network, inputs: Sequence[Value]) -> Sequence[Value]: ...


def stitch(
    partition: Partition,
    writer: Writer[Value],
    inputs: Sequence[Value],
    io_scales: Mapping[int, Scale],
) -> list[Value]:
    """Writes all steps. `io_scales` has the int8 inputs and then outputs, by position."""
    graph = partition.graph
    held: dict[Node, dict[Scale | None, Value]] = {}  # None is the graph's own type

    def get(node: Node, scale: Scale | None = None) -> Value:
        """A value at this scale. One not yet held is a constant, or inside this operation."""
        if node not in held:
            held[node] = {None: writer.compute(node, list(map(get, node.operands)))}
        forms = held[node]
        if scale not in forms and scale:
            forms[scale] = writer.convert(node, get(node), scale)
        elif scale not in forms:
            own, quantised = next(iter(forms.items()))
            assert own is not None
            forms[None] = writer.convert(node, quantised, own)
        return forms[scale]

    for position, (node, value) in enumerate(zip(graph.inputs, inputs, strict=True)):
        held[node] = {io_scales.get(position): value}
    for step in partition.steps:
        if not isinstance(step, Region):
            get(step.result)
            continue
        network = step.network
        results = writer.delegate(network, [get(n, x.scale) for n, x in network.inputs.items()])
        for (node, x), y in zip(network.outputs.items(), results, strict=True):
            held[node] = {x.scale: y}
    outputs = enumerate(graph.outputs, len(graph.inputs))
    return [get(node, io_scales.get(position)) for position, node in outputs]
