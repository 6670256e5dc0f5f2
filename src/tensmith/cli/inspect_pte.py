"""`tensmith inspect` for an ExecuTorch program."""

import json
from dataclasses import asdict
from pathlib import Path

from tensmith.cli.terminal import say, show_table
from tensmith.core.units import counted, spell_bytes
from tensmith.models.shapes import spell_shape
from tensmith.runtime.files import mapped
from tensmith.targets.executorch import container
from tensmith.targets.executorch.summary import PlanSummary, ValueSummary, read_program

_SHOWN_INSTRUCTIONS = 40


def is_program(path: str) -> bool:
    try:
        return Path(path).suffix.lower() == ".pte" or container.is_program(mapped(path))
    except (OSError, ValueError):
        return False


def show_program(path: str, as_json: bool) -> None:
    _, summary = read_program(path)
    payloads = sum(x.bytes for plan in summary.plans for x in plan.delegates)
    sizes = {
        "file": Path(path).stat().st_size,
        "constants": summary.constant_bytes,
        "delegates": payloads,
    }
    if as_json:
        print(json.dumps({"plans": list(map(asdict, summary.plans)), "bytes": sizes}, indent=2))
        return
    for plan in summary.plans:
        if plan.inputs or plan.instructions:
            _show_plan(plan)
        else:
            say(f"Plan {plan.name} returns {', '.join(map(_spelled, plan.outputs))}")
    size = {name: spell_bytes(count) for name, count in sizes.items()}
    say(f"File {size['file']}: constants {size['constants']}, delegates {size['delegates']}")


def _show_plan(plan: PlanSummary) -> None:
    arenas = ", ".join(f"{size:,} bytes" for size in plan.arenas) or "none"
    say(f"Plan {plan.name}: {counted(len(plan.instructions), 'instruction')}; arenas: {arenas}")
    for role, values in (("input", plan.inputs), ("output", plan.outputs)):
        for number, value in enumerate(values):
            say(f"  {role} {number}: {_spelled(value)}")
    say()
    if len(plan.instructions) <= _SHOWN_INSTRUCTIONS:
        show_table(("", "instruction"), ((str(n), x) for n, x in enumerate(plan.instructions)))
        say()
    if plan.operators:
        show_table(
            ("operator", "calls"), ((x, str(n)) for x, n in plan.operators.items()), ("calls",)
        )
        say()
    if plan.delegates:
        rows = (
            (
                x.id,
                spell_bytes(x.bytes),
                "; ".join(f"{key}={text[:200]}" for key, text in x.specs.items()),
            )
            for x in plan.delegates
        )
        show_table(("delegate", "payload", "compile specs"), rows, ("payload",))
        say()


def _spelled(value: ValueSummary) -> str:
    if value.shape is None:
        return value.dtype if value.value is None else repr(value.value)
    return f"{value.dtype} {spell_shape(value.shape)}"
