"""What a `.pte` file holds, whoever wrote it."""

import os
from collections import Counter
from dataclasses import dataclass

from tensmith.errors import TensmithError
from tensmith.runtime.files import mapped
from tensmith.targets.executorch.container import SCALAR_TYPES, PteFile, entry, parse, specs_of
from tensmith.targets.executorch.flatbuffer import Damaged, Table

_DTYPES = {number: name for name, number in SCALAR_TYPES.items()}


@dataclass(frozen=True)
class ValueSummary:
    """An input or an output. A non-tensor has its kind for a dtype, and no shape."""

    dtype: str
    shape: tuple[int, ...] | None
    value: object = None  # of a number


@dataclass(frozen=True)
class Delegate:
    id: str
    bytes: int
    specs: dict[str, str]


@dataclass(frozen=True)
class PlanSummary:
    name: str
    inputs: list[ValueSummary]
    outputs: list[ValueSummary]
    instructions: list[str]
    operators: dict[str, int]  # with the number of their calls
    delegates: list[Delegate]
    arenas: list[int]


@dataclass(frozen=True)
class Summary:
    plans: list[PlanSummary]
    constant_bytes: int


def read_program(path: str | os.PathLike[str]) -> tuple[PteFile, Summary]:
    """Reads and summarises a file, which checks that all its indices are in range."""
    name = repr(os.fsdecode(path))
    try:
        program = parse(mapped(path), name)
        return program, summarise(program)
    except OSError as error:
        raise TensmithError(f"cannot read {name}: {error.strerror}") from None
    except Damaged as error:
        raise TensmithError(f"{name} is damaged: {error}") from None


def summarise(program: PteFile) -> Summary:
    root = program.root
    if not root["plans"]:
        raise Damaged("it has no plan")
    size = sum(len(table["data"]) for table in root.get("constant_buffers", ()))
    if root["constants"] and len(root["constants"]["offsets"]) > 1:
        size += len(entry(program.segments, root["constants"]["segment"]))
    return Summary([_plan(program, plan) for plan in root["plans"]], size)


def _plan(program: PteFile, plan: Table) -> PlanSummary:
    names = [".".join(filter(None, (x["name"], x["overload"]))) for x in plan["operators"]]
    delegates = [Delegate(x["id"], len(program.payload(x)), specs_of(x)) for x in plan["delegates"]]
    instructions = []
    for kind, call in (x["call"] for chain in plan["chains"] for x in chain["instructions"]):
        for number in call.get("arguments", ()):
            entry(plan["values"], number)
        if kind == "DelegateCall":
            instructions.append(f"delegate {call['index']}: {entry(delegates, call['index']).id}")
        else:
            instructions.append(entry(names, call["index"]) if kind == "KernelCall" else kind)
    inputs, outputs = (
        [_value(*entry(plan["values"], number)["value"]) for number in plan[side]]
        for side in ("inputs", "outputs")
    )
    if min(plan["arenas"], default=0) < 0:
        raise Damaged("an arena has a negative size")
    calls = Counter(instructions)
    operators = {name: calls[name] for name in names}
    # Arena 0 is not used.
    return PlanSummary(
        plan["name"], inputs, outputs, instructions, operators, delegates, plan["arenas"][1:]
    )


def _value(kind: str, value: Table) -> ValueSummary:
    if kind != "Tensor":
        return ValueSummary(kind.lower(), None, value.get("value"))
    number = value["scalar_type"]
    return ValueSummary(_DTYPES.get(number, f"type {number}"), tuple(value["sizes"]))
