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
from tensmith.runtime.artifact import Artifact, EntryPoint, choose_entry
from tensmith.runtime.manifest import Signature, Step
from tensmith.runtime.signature import fixed_bytes
from tensmith.runtime.threads import resolve_threads
from tensmith.runtime.tsm import read_artifact

_ROLES = ("inputs", "state", "outputs")
_OF_A_STEP = ("name", "ops", "modules", "flops", "bytes")
_IN_MEMORY = ("weights", "state", "arena", "scratch", "inputs", "outputs")


def main(arguments: argparse.Namespace) -> None:
    if is_program(arguments.artifact):
        show_program(arguments.artifact, arguments.json)
        return
    artifact, path = read_artifact(arguments.artifact), Path(arguments.artifact)
    threads, entries = resolve_threads(None, artifact.threads), artifact.entries
    names = list(entries) if arguments.entry is None else [choose_entry(entries, arguments.entry)]
    sizes = {name: _sizes(artifact, entries[name], path, threads) for name in names}
    if arguments.json:
        each = {name: _as_json(entries[name], sizes[name], threads) for name in names}
        print(json.dumps(each[names[0]] if len(names) == 1 else {"entries": each}, indent=2))
        return
    for number, name in enumerate(names):
        if len(entries) > 1:
            for line in [""] * bool(number) + [f"Entry {name}", ""]:
                say(line)
        _show(entries[name], sizes[name], threads)


def _sizes(artifact: Artifact, entry: EntryPoint, path: Path, threads: int) -> dict[str, int]:
    """In bytes. The peak is all that one call of the entry needs."""
    signature, plan = entry.signature, entry.variants[0].plan
    memory = {
        "weights": artifact.weights.size,
        "state": sum(map(fixed_bytes, artifact.state_specs.values())),
        "arena": plan.arena_bytes,
        "scratch": plan.scratch_bytes * threads,
        "inputs": sum(map(fixed_bytes, signature.inputs)),
        "outputs": sum(map(fixed_bytes, signature.outputs)),
    }
    codes = (code for each in artifact.entries.values() for code in each.variants)
    return {
        "file": path.stat().st_size,
        "code": sum(len(code.library) + len(code.pool) for code in codes),
        **memory,
        "peak_memory": sum(memory.values()),
        "live": plan.live_bytes,
    }


def _as_json(entry: EntryPoint, sizes: dict[str, int], threads: int) -> dict[str, Any]:
    signature, steps = entry.signature, entry.variants[0].plan.steps
    return {
        **{role: list(map(asdict, getattr(signature, role))) for role in _ROLES},
        "optional": _optional_inputs(signature),
        "sizes": [asdict(size) for size in signature.sizes],
        "targets": [
            {"isa": code.isa, "architecture": code.architecture, "system": code.system}
            for code in entry.variants
        ],
        "threads": threads,
        "bytes": sizes,
        "steps": [{key: getattr(step, key) for key in _OF_A_STEP} for step in steps],
    }


def _show(entry: EntryPoint, sizes: dict[str, int], threads: int) -> None:
    signature, steps = entry.signature, entry.variants[0].plan.steps
    specs = ((role.removesuffix("s"), x) for role in _ROLES for x in getattr(signature, role))
    rows = ((role, x.name, x.dtype, spell_shape(x.shape)) for role, x in specs)
    show_table(("", "name", "dtype", "shape"), rows)
    say()
    show_table(
        ("step", "module", "MFLOP", "data", "operators"),
        map(_step_row, steps),
        figures=("MFLOP", "data"),
    )
    say()
    size = {name: spell_bytes(count) for name, count in sizes.items()}
    flops = sum(step.flops for step in steps)
    targets = (f"{code.isa} ({code.architecture} {code.system})" for code in entry.variants)
    if signature.sizes:
        say(f"Sizes        {', '.join(f'{x.name} {x.low}..{x.high}' for x in signature.sizes)}")
    if optional := _optional_inputs(signature):
        say(f"Optional     {', '.join(optional)}")
    say(f"Built for    {', '.join(targets)}")
    say(f"Work         {flops / 1e6:,.1f} MFLOP in {counted(len(steps), 'step')}")
    say(f"File         {size['file']}: weights {size['weights']}, code {size['code']}")
    parts = (f"{name} {size[name]}" for name in _IN_MEMORY if name != "state" or sizes[name])
    say(f"Peak memory  {size['peak_memory']} on {counted(threads, 'thread')}: {', '.join(parts)}")


def _optional_inputs(signature: Signature) -> list[str]:
    return [signature.inputs[number].name for number in signature.defaults]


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
