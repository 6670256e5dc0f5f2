"""Makes an ExecuTorch program of a partition, and then has a vendor compile its regions.

In between, each delegate's payload is its TFLite file. That is what a deferred `.pte` file holds.
"""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace

from tensmith.core.dtypes import INT8
from tensmith.core.origin import Problem, refusal
from tensmith.errors import TensmithError
from tensmith.graph import ops
from tensmith.graph.ir import Node
from tensmith.passes.coded import Scale
from tensmith.targets.executorch.container import (
    IN_SEGMENT,
    SCALAR_TYPES,
    Program,
    spec_tables,
    specs_of,
)
from tensmith.targets.executorch.plan import PlanBuilder, Tensor
from tensmith.targets.executorch.portable import NotPortable, write_coding, write_node
from tensmith.targets.npu.network import Network
from tensmith.targets.npu.partition import Partition
from tensmith.targets.npu.stitching import stitch
from tensmith.targets.npu.vendor import Payload, Vendor

DEFERRED = "TfliteBackend"


def deferred_program(
    partition: Partition, ends: Mapping[int, Scale], target: str
) -> tuple[Program, list[tuple[int, str]]]:
    """It also tells what fills the arena."""
    graph, inputs = partition.graph, []
    for position, node in enumerate(graph.inputs):
        dtype = INT8 if position in ends else node.dtype
        assert isinstance(node.op, ops.Input)
        if dtype.name not in SCALAR_TYPES:
            raise TensmithError(f"ExecuTorch cannot take the input {node.op.name!r}, of {dtype}")
        inputs.append(Tensor.new(dtype, node.shape, f"{dtype} input {node.op.name!r}"))
    writer = _Writer(PlanBuilder(inputs), target)
    outputs = stitch(partition, writer, inputs, ends)
    if writer.problems:
        headline = "neither the NPU nor ExecuTorch's portable kernels can compute {count}"
        raise refusal(headline, writer.problems)
    # These are the names that ExecuTorch's own passes give such methods.
    numbers: dict[str, float] = {}
    for position, (step, zero) in ends.items():
        end = f"input{position}" if position < len(inputs) else f"output{position - len(inputs)}"
        numbers |= {f"{end}_scale": step, f"{end}_zp": zero}
    return writer.plan.finish(outputs, numbers), list(writer.plan.at_peak())


def check_deferred(program: Program, name: str, target: str) -> None:
    for delegate in (x for plan in program.root["plans"] for x in plan["delegates"]):
        specs = specs_of(delegate)
        if (delegate["id"], delegate["payload"]["location"]) != (DEFERRED, IN_SEGMENT):
            raise TensmithError(f"{name} is not deferred: it has a delegate {delegate['id']!r}")
        if specs.get("target") != target:
            raise TensmithError(
                f"{name} follows the rules of {specs.get('target')!r}, not {target}"
            )
        if specs != _specs(program.payload(delegate), target):
            raise TensmithError(f"{name} is damaged: a region does not match its checksum")


def finished_program(
    program: Program, vendor: Vendor, scratch: int
) -> tuple[Program, list[Payload]]:
    segments, payloads, plans = list(program.segments), [], []
    final = {"id": vendor.backend, "specs": spec_tables(vendor.specs)}
    for plan in program.root["plans"]:
        for delegate in plan["delegates"]:
            payloads.append(vendor.compile(bytes(program.payload(delegate)), scratch))
            segments[delegate["payload"]["index"]] = payloads[-1].data
        plans.append(plan | {"delegates": [delegate | final for delegate in plan["delegates"]]})
    return Program(program.root | {"plans": plans}, segments), payloads


def _specs(network: bytes | memoryview, target: str) -> dict[str, str]:
    return {"target": target, "crc32": f"{zlib.crc32(network):08x}"}


class _Writer:
    def __init__(self, plan: PlanBuilder, target: str) -> None:
        self.plan, self._target = plan, target
        self.problems: list[Problem] = []

    def compute(self, node: Node, operands: Sequence[Tensor]) -> Tensor:
        try:
            return write_node(self.plan, node, operands)
        except NotPortable as reason:
            self.problems += [Problem(origin, str(reason)) for origin in node.origins[-1:]]
            return Tensor.new(
                node.dtype if node.dtype.name in SCALAR_TYPES else INT8, node.shape, ""
            )

    def convert(self, node: Node, x: Tensor, scale: Scale) -> Tensor:
        return write_coding(self.plan, x, *scale, _label(node))

    def delegate(self, network: Network, inputs: Sequence[Tensor]) -> list[Tensor]:
        from tensmith.targets.npu.tflite_file import serialise

        # A vendor's compiler would merge twins, and leave the call with an argument too many.
        tensors, twins = dict(zip(network.inputs, inputs, strict=True)), network.twins()
        distinct = {node: x for node, x in network.outputs.items() if node not in twins}
        tensors |= {x: Tensor.new(INT8, x.shape, f"int8 {_label(x)}") for x in distinct}
        needed = replace(network, outputs=distinct).pruned()
        data, arguments = serialise(needed), [tensors[x] for x in (*needed.inputs, *distinct)]
        self.plan.delegate(DEFERRED, data, _specs(data, self._target), arguments)
        return [tensors[twins.get(x, x)].reshaped(*x.shape) for x in network.outputs]


def _label(node: Node) -> str:
    if isinstance(node.op, ops.Input):
        return f"input {node.op.name!r}"
    return f"result of {node.origins[-1] if node.origins else 'a constant'}"
