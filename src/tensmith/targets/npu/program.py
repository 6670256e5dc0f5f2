"""Makes an ExecuTorch program of a partition, and then has a vendor compile its regions.

In between, each delegate's payload is its TFLite file. That is what a deferred `.pte` file holds.
"""

import re
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace

from tensmith.core.dtypes import INT8
from tensmith.core.origin import Problem, refusal
from tensmith.errors import TensmithError
from tensmith.graph import ops
from tensmith.graph.ir import Node
from tensmith.passes.quantised_values import Scale
from tensmith.targets.executorch.container import (
    IN_SEGMENT,
    SCALAR_TYPES,
    PteFile,
    spec_tables,
    specs_of,
)
from tensmith.targets.executorch.flatbuffer import Table
from tensmith.targets.executorch.plan import Allocation, PlanBuilder, PteTensor
from tensmith.targets.executorch.portable import (
    NotPortable,
    write_conversion,
    write_guard,
    write_node,
)
from tensmith.targets.npu.network import Network
from tensmith.targets.npu.partition import Partition
from tensmith.targets.npu.stitching import stitch
from tensmith.targets.npu.vendor import Payload, Vendor

DEFERRED = "TfliteBackend"
_KEPT = ("ram", "flash", "fetch_constants_to_sram")  # a deferred region's specs, if they were given
_BOUNDED = [ops.Elementwise(name) for name in ("sin", "cos", "atan", "tanh", "erf")]


def deferred_program(
    partition: Partition, io_scales: Mapping[int, Scale], target: str, kept: Mapping[str, int]
) -> tuple[PteFile, list[tuple[int, str]]]:
    """The program, and what fills its arena. The `kept` options are for when it is finished."""
    graph, inputs = partition.graph, []
    for position, node in enumerate(graph.inputs):
        dtype = INT8 if position in io_scales else node.dtype
        assert isinstance(node.op, ops.Input)
        if dtype.name not in SCALAR_TYPES:
            raise TensmithError(f"ExecuTorch cannot take the input {node.op.name!r}, of {dtype}")
        inputs.append(PteTensor.new(dtype, node.shape, f"{dtype} input {node.op.name!r}"))
    writer = _PteWriter(PlanBuilder(inputs), {"target": target} | {x: str(kept[x]) for x in kept})
    outputs = stitch(partition, writer, inputs, io_scales)
    if writer.problems:
        headline = "neither the NPU nor ExecuTorch's portable kernels can compute {count}"
        raise refusal(headline, writer.problems)
    # These are the names that ExecuTorch's own passes give such methods.
    numbers: dict[str, float] = {}
    for position, (step, zero_point) in io_scales.items():
        name = f"input{position}" if position < len(inputs) else f"output{position - len(inputs)}"
        numbers |= {f"{name}_scale": step, f"{name}_zp": zero_point}
    return writer.plan.finish(outputs, numbers), list(writer.plan.at_peak())


def check_deferred(program: PteFile, name: str, target: str) -> dict[str, int]:
    """Checks a deferred program, and returns the options that it was deferred with."""
    kept: dict[str, int] = {}
    for delegate in _delegates(program):
        specs = specs_of(delegate)
        if (delegate["id"], delegate["payload"]["location"]) != (DEFERRED, IN_SEGMENT):
            raise TensmithError(f"{name} is not deferred: it has a delegate {delegate['id']!r}")
        if specs.get("target") != target:
            raise TensmithError(
                f"{name} follows the rules of {specs.get('target')!r}, not {target}"
            )
        for option in _KEPT:
            if re.fullmatch("[0-9]{1,30}", specs.get(option, "")):
                kept[option] = int(specs.pop(option))
        if specs != {"target": target, "crc32": _checksum(program.payload(delegate))}:
            raise TensmithError(f"{name} is damaged: a region does not match its checksum")
    return kept


def networks_of(program: PteFile) -> list[bytes]:
    """The TFLite file of each deferred region."""
    return [bytes(program.payload(delegate)) for delegate in _delegates(program)]


def finished_program(program: PteFile, vendor: Vendor, payloads: Sequence[Payload]) -> PteFile:
    """The program with a vendor's payload in the place of each of `networks_of(program)`."""
    segments, remaining = list(program.segments), iter(payloads)

    def finished(delegate: Table) -> Table:
        payload = next(remaining)
        segments[delegate["payload"]["index"]] = payload.data
        specs = spec_tables({**vendor.specs, **payload.specs})
        return delegate | {"id": vendor.backend, "specs": specs}

    plans = [x | {"delegates": list(map(finished, x["delegates"]))} for x in program.root["plans"]]
    return PteFile(program.root | {"plans": plans}, segments)


def _delegates(program: PteFile) -> list[Table]:
    return [delegate for plan in program.root["plans"] for delegate in plan["delegates"]]


def _checksum(network: bytes | memoryview) -> str:
    return f"{zlib.crc32(network):08x}"


class _PteWriter:
    def __init__(self, plan: PlanBuilder, specs: Mapping[str, str]) -> None:
        self.plan, self._specs = plan, specs
        self.problems: list[Problem] = []
        self._unsafe: set[Allocation] = set()  # of results on the CPU that may be huge, or NaN

    def compute(self, node: Node, operands: Sequence[PteTensor]) -> PteTensor:
        try:
            result = write_node(self.plan, node, operands)
        except NotPortable as reason:
            self.problems += [Problem(origin, str(reason)) for origin in node.origins[-1:]]
            return PteTensor.new(
                node.dtype if node.dtype.name in SCALAR_TYPES else INT8, node.shape, ""
            )
        is_tame = isinstance(node.op, ops.View) or node.op in _BOUNDED
        if not is_tame or any(x.storage in self._unsafe for x in operands):
            self._unsafe.add(result.storage)
        return result

    def convert(self, node: Node, x: PteTensor, scale: Scale) -> PteTensor:
        if x.storage in self._unsafe:
            x = write_guard(self.plan, node, x, *scale)
        return write_conversion(self.plan, x, *scale, _label(node))

    def delegate(self, network: Network, inputs: Sequence[PteTensor]) -> list[PteTensor]:
        from tensmith.targets.npu.tflite_file import serialise

        # A vendor's compiler would merge aliases, and leave the call with an argument too many.
        tensors, aliases = dict(zip(network.inputs, inputs, strict=True)), network.aliases()
        distinct = {node: x for node, x in network.outputs.items() if node not in aliases}
        tensors |= {x: PteTensor.new(INT8, x.shape, f"int8 {_label(x)}") for x in distinct}
        needed = replace(network, outputs=distinct).pruned()
        data, arguments = serialise(needed), [tensors[x] for x in (*needed.inputs, *distinct)]
        self.plan.delegate(DEFERRED, data, {**self._specs, "crc32": _checksum(data)}, arguments)
        return [tensors[aliases.get(x, x)].reshaped(*x.shape) for x in network.outputs]


def _label(node: Node) -> str:
    if isinstance(node.op, ops.Input):
        return f"input {node.op.name!r}"
    return f"result of {node.origins[-1] if node.origins else 'a constant'}"
