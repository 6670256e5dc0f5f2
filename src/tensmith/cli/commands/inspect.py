"""`tensmith inspect`. It reads the file, and loads none of its code."""

import argparse
import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tensmith.cli.inspect_pte import is_program, show_program
from tensmith.cli.terminal import say, show_table
from tensmith.core.origin import enclosing
from tensmith.core.units import counted, spell_bytes
from tensmith.models.shapes import spell_shape
from tensmith.runtime.artifact import Artifact, read_artifact
from tensmith.runtime.manifest import Manifest, Step
from tensmith.runtime.signature import fixed_bytes
from tensmith.runtime.threads import resolve_threads

_IN_MEMORY = ("weights", "state", "arena", "scratch", "inputs", "outputs")


def main(arguments: argparse.Namespace) -> None:
    if is_program(arguments.artifact):
        show_program(arguments.artifact, arguments.json)
        return
    artifact = read_artifact(arguments.artifact)
    threads = resolve_threads(None, artifact.manifest.threads)
    sizes = _sizes(artifact, Path(arguments.artifact), threads)
    if arguments.json:
        print(json.dumps(_as_json(artifact, sizes, threads), indent=2))
    else:
        _show(artifact, sizes, threads)


def _sizes(artifact: Artifact, path: Path, threads: int) -> dict[str, int]:
    """The sizes of the file's parts and of memory, in bytes. The peak is that of one call."""
    manifest = artifact.manifest
    memory = {
        "weights": artifact.weights.size,
        "state": 2 * sum(map(fixed_bytes, manifest.state)),  # the old and the new
        "arena": manifest.arena_bytes,
        "scratch": manifest.scratch_bytes * threads,
        "inputs": sum(map(fixed_bytes, manifest.inputs)),
        "outputs": sum(map(fixed_bytes, manifest.outputs)),
    }
    return {
        "file": path.stat().st_size,
        "code": sum(len(code.library) + len(code.pool) for code in artifact.code),
        **memory,
        "peak_memory": sum(memory.values()),
        "live": manifest.live_bytes,
    }


def _as_json(artifact: Artifact, sizes: dict[str, int], threads: int) -> dict[str, Any]:
    manifest = artifact.manifest
    return {
        "inputs": [asdict(spec) for spec in manifest.inputs],
        "outputs": [asdict(spec) for spec in manifest.outputs],
        "optional": _optional_inputs(manifest),
        "sizes": [asdict(size) for size in manifest.sizes],
        "targets": [
            {"isa": code.isa, "architecture": code.architecture, "system": code.system}
            for code in artifact.code
        ],
        "threads": threads,
        "bytes": sizes,
        "steps": [
            {
                "name": step.name,
                "ops": step.ops,
                "modules": step.modules,
                "flops": step.flops,
                "bytes": step.bytes,
            }
            for step in manifest.steps
        ],
    }


def _show(artifact: Artifact, sizes: dict[str, int], threads: int) -> None:
    manifest = artifact.manifest
    show_table(
        ("", "name", "dtype", "shape"),
        (
            (role, spec.name, spec.dtype, spell_shape(spec.shape))
            for role, specs in (("input", manifest.inputs), ("output", manifest.outputs))
            for spec in specs
        ),
    )
    say()
    show_table(
        ("step", "module", "MFLOP", "data", "operators"),
        map(_step_row, manifest.steps),
        figures=("MFLOP", "data"),
    )
    say()
    size = {name: spell_bytes(count) for name, count in sizes.items()}
    flops = sum(step.flops for step in manifest.steps)
    targets = (f"{code.isa} ({code.architecture} {code.system})" for code in artifact.code)
    if manifest.sizes:
        say(f"Sizes        {', '.join(f'{x.name} {x.low}..{x.high}' for x in manifest.sizes)}")
    if optional := _optional_inputs(manifest):
        say(f"Optional     {', '.join(optional)}")
    say(f"Built for    {', '.join(targets)}")
    say(f"Work         {flops / 1e6:,.1f} MFLOP in {counted(len(manifest.steps), 'step')}")
    say(f"File         {size['file']}: weights {size['weights']}, code {size['code']}")
    parts = (f"{name} {size[name]}" for name in _IN_MEMORY if name != "state" or manifest.state)
    say(f"Peak memory  {size['peak_memory']} on {counted(threads, 'thread')}: {', '.join(parts)}")


def _optional_inputs(manifest: Manifest) -> list[str]:
    return [manifest.inputs[number].name for number in manifest.defaults]


def _step_row(step: Step) -> Sequence[str]:
    uses = Counter(op.removeprefix("aten.").removesuffix(".default") for op in step.ops)
    operators = (op if count == 1 else f"{op} x{count}" for op, count in uses.items())
    return (
        step.name,
        ".".join(enclosing(step.modules)),
        f"{step.flops / 1e6:,.1f}",
        spell_bytes(step.bytes),
        ", ".join(operators),
    )
