"""Writes a delegated model as a `.pte` or a `.tflite` file, whole or not at all."""

import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tensmith.core.extras import require
from tensmith.core.origin import Problem, refusal
from tensmith.core.units import spell_bytes
from tensmith.errors import TensmithError
from tensmith.passes.quantised_values import Scale
from tensmith.runtime.files import check_writable, write_together
from tensmith.targets.budget import Budget, check_fit
from tensmith.targets.executorch import container
from tensmith.targets.executorch.container import PteFile
from tensmith.targets.executorch.summary import Summary, read_program, summarise
from tensmith.targets.npu.devices import Npu
from tensmith.targets.npu.partition import Partition
from tensmith.targets.npu.program import (
    DEFERRED,
    check_deferred,
    deferred_program,
    finished_program,
    networks_of,
)
from tensmith.targets.npu.report import NpuReport
from tensmith.targets.npu.vendor import Payload, Vendor, total_estimates
from tensmith.targets.target import Export


@dataclass(frozen=True)
class Delegated:
    """A partition whose networks are quantised."""

    partition: Partition
    io_scales: Mapping[int, Scale]  # as `stitch` has them


def check_request(npu: Npu, request: Export) -> Vendor | None:
    """Raises now what would be raised after long work. It gives any vendor that is needed."""
    suffix = request.path.suffix.lower()
    check_writable(request.path, ".pte", ".tflite", purpose=f"the NPU of {npu.name}")
    if request.test_inputs is not None:
        raise TensmithError("a test vector is for C programs, not for an NPU")
    for package in ("flatbuffers", "tflite"):
        require(package, "npu", "writing a file for an NPU")
    prefetches = request.settings.fetch_constants_to_sram
    if prefetches and npu.reads_flash:
        raise TensmithError(
            f"fetch_constants_to_sram is for Neutron: on {npu.name}, the memory mode decides that"
        )
    if suffix == ".pte" and not request.deferred:
        return npu.vendor(npu.name, request.settings)
    if request.settings.has_vela_options:
        raise TensmithError("Vela does not run for this file, so its settings have no effect")
    if suffix == ".tflite" and (request.deferred or request.ram):
        raise TensmithError("a .tflite file has no plan to defer, nor one for its RAM")
    if suffix == ".tflite" and prefetches:
        raise TensmithError("a .tflite file has no microcode: ask NXP's converter for the prefetch")
    return None


def write_for_npu(
    model: Delegated, names: Sequence[str], npu: Npu, request: Export
) -> NpuReport | None:
    """`names` are those of the inputs and then the outputs."""
    vendor = check_request(npu, request)
    if request.path.suffix.lower() == ".tflite":
        data, has = _whole_network(model, names), npu.memory.limited(None, request.flash)
        check_fit(npu.name, has, Budget(0, len(data)), len(data), ())
        write_together({request.path: data})
        return None
    program, peak = deferred_program(model.partition, model.io_scales, npu.name, _kept(request))
    return _write_program(program, npu, request, vendor, peak, model.partition.left_on_cpu)


def finish_deferred(source: Path, npu: Npu, request: Export) -> NpuReport:
    vendor, (program, summary) = check_request(npu, request), read_program(source)
    if vendor is None:
        raise TensmithError("a deferred .pte file can only be finished, as another .pte file")
    if not any(plan.delegates for plan in summary.plans):
        raise TensmithError(f"{str(source)!r} has no region to finish")
    kept = check_deferred(program, repr(str(source)), npu.name) | _kept(request)
    settings = replace(request.settings, fetch_constants_to_sram="fetch_constants_to_sram" in kept)
    if settings != request.settings:
        vendor = npu.vendor(npu.name, settings)
    request = replace(request, ram=kept.get("ram"), flash=kept.get("flash"), settings=settings)
    peak = [(_arena(summary), "the planned arena")]
    return _write_program(program, npu, request, vendor, peak, ())


def _kept(request: Export) -> dict[str, int]:
    """The options that a deferred program keeps for when it is finished."""
    options = {
        "ram": request.ram,
        "flash": request.flash,
        "fetch_constants_to_sram": request.settings.fetch_constants_to_sram,
    }
    return {name: int(value) for name, value in options.items() if value}


def require_whole(left_on_cpu: Sequence[Problem], purpose: str) -> None:
    if left_on_cpu:
        raise refusal(purpose + ", but {count} would stay on the CPU", left_on_cpu)


def _whole_network(model: Delegated, names: Sequence[str]) -> bytes:
    from tensmith.targets.npu.tflite_file import serialise, with_float_io

    require_whole(model.partition.left_on_cpu, "a .tflite file holds only what the NPU takes")
    graph, networks = model.partition.graph, [x.network for x in model.partition.regions]
    if len(networks) != 1:
        raise TensmithError(f"a .tflite file holds one region, and the model has {len(networks)}")
    (network,) = networks
    has_inputs = set(network.inputs) == set(graph.inputs)
    if not has_inputs or Counter(list(network.outputs)) != Counter(graph.outputs):
        raise TensmithError(
            "in a .tflite file, each input must be used, and each output computed once"
        )
    inputs, outputs = (
        {x: own[x] for x in nodes}
        for own, nodes in ((network.inputs, graph.inputs), (network.outputs, graph.outputs))
    )
    network = replace(network, inputs=inputs, outputs=outputs)
    return serialise(network if model.io_scales else with_float_io(network), names)


def _write_program(
    program: PteFile,
    npu: Npu,
    request: Export,
    vendor: Vendor | None,
    peak: Sequence[tuple[int, str]],
    left_on_cpu: Sequence[Problem],
) -> NpuReport:
    summary, has = summarise(program), npu.memory.limited(request.ram, request.flash)
    arena, networks, payloads = _arena(summary), networks_of(program), list[Payload]()
    if vendor:
        payloads = _compile_within(has.ram - arena, vendor, networks)
        program = finished_program(program, vendor, payloads)
        in_ram, notes = _in_ram(vendor, payloads), vendor.describe(payloads)
    else:
        from tensmith.targets.npu.tflite_file import constant_bytes

        constants = sum(map(constant_bytes, networks))
        in_ram, notes = 0 if npu.reads_flash else constants, [_to_finish(npu, request.path)]
        if request.settings.fetch_constants_to_sram:
            in_ram = 0
            notes.append("The buffer for prefetched weights is counted when it is finished")
        elif constants and not in_ram:
            notes.append(
                f"In some memory modes the NPU's weights need RAM too: {spell_bytes(constants)} "
                "before compression. That is counted when it is finished"
            )
    estimates = total_estimates(payloads)
    scratch = max((x.scratch for x in payloads), default=0)
    fast_scratch = max((x.fast_scratch for x in payloads), default=0)
    notes += [f"{x.name} is {x.outputs[0].value!r}" for x in summary.plans[1:] if x.outputs]
    data = container.serialise(program)
    report = NpuReport(
        backend=vendor.backend if vendor else DEFERRED,
        regions=len(summary.plans[0].delegates),
        flash=len(data),
        arena=arena,
        scratch=scratch,
        fast_scratch=fast_scratch,
        weights_in_ram=in_ram,
        cycles=round(estimates["cycles"]) if estimates else None,
        operators=tuple(summary.plans[0].operators),
        left_on_cpu=left_on_cpu,
        notes=tuple(notes),
    )
    peak = [
        *peak,
        (scratch, "scratch of the NPU"),
        (fast_scratch, "fast scratch of the NPU"),
        (in_ram, "weights of the NPU, which it cannot read from flash"),
    ]
    weights, needed = sum(map(len, program.segments)), Budget(report.ram, report.flash)
    advice = _ways_to_flash(npu) if in_ram else ""
    check_fit(npu.name, has, needed, weights, peak, not vendor, advice)
    write_together({request.path: data})
    return report


def _compile_within(ram: int, vendor: Vendor, networks: Sequence[bytes]) -> list[Payload]:
    """Scratch may take what the payloads leave of `ram`, which is known only once they are made."""
    allowed = ram
    while True:
        payloads = [vendor.compile(network, allowed) for network in networks]
        scratch = max((x.scratch for x in payloads), default=0)
        left = ram - _in_ram(vendor, payloads)
        if not 0 < left < scratch <= allowed:  # It fits, or cannot.
            return payloads
        allowed = left


def _in_ram(vendor: Vendor, payloads: Sequence[Payload]) -> int:
    return sum(len(x.data) for x in payloads) if vendor.reads_ram else 0


def _ways_to_flash(npu: Npu) -> str:
    if npu.reads_flash:
        return (
            "If the board's NPU can reach flash, give the --system-config and the --memory-mode, "
            "such as Shared_Sram, that say so"
        )
    return (
        "Weights stay in flash with --fetch-constants-to-sram, which prefetches them piece by "
        "piece; and for the modules that keep_float names, and without --delegate"
    )


def _arena(summary: Summary) -> int:
    return sum(summary.plans[0].arenas)


def _to_finish(npu: Npu, path: Path) -> str:
    command = f"tensmith compile {shlex.quote(str(path))} --target {npu.name}"
    return (
        f"It is deferred, and does not run on a board. Finish it: {command} --delegate -o final.pte"
    )
