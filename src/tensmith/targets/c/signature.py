"""How a model's tensors and sizes appear in C. Every name here is safe as an identifier."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from tensmith.core.dtypes import BOOL, FLOAT32, FLOAT64, INTEGERS, PART, Array, DType
from tensmith.core.trees import FORWARD, entry_of
from tensmith.passes.quantised_values import Scale
from tensmith.runtime.artifact import WeightBlock
from tensmith.runtime.manifest import TensorSpec
from tensmith.runtime.signature import dtype_of
from tensmith.targets.cpu.generated import Generated
from tensmith.targets.cpu.platform import Platform

_LONGEST_NAME = 48


@dataclass(frozen=True)
class CTensor:
    name: str
    spec: TensorSpec
    is_written: bool
    largest_bytes: int
    scale: Scale | None

    @property
    def dtype(self) -> DType:
        return dtype_of(self.spec)

    @property
    def element(self) -> str:
        """A type that C lacks is carried as its bits, and a complex number as its two parts."""
        if self.dtype in INTEGERS:
            return f"{self.dtype.name}_t"
        named = {FLOAT32: "float", FLOAT64: "double", BOOL: "bool"}
        return named.get(PART.get(self.dtype, self.dtype), f"uint{8 * self.dtype.itemsize}_t")

    @property
    def count(self) -> int | None:
        """Of its C elements."""
        extents = [extent for extent in self.spec.shape if isinstance(extent, int)]
        parts = 2 if self.dtype in PART else 1
        return parts * math.prod(extents) if len(extents) == len(self.spec.shape) else None


class CModel:
    """All that the C interface is written from."""

    def __init__(
        self,
        name: str,
        platform: Platform,
        entries: Mapping[str, Generated],
        first_state: Mapping[str, Array],
        threads: int | None,
    ) -> None:
        self.name = identifier(name)
        if not self.name[:1].isalpha():
            self.name = f"model_{self.name}".rstrip("_")
        self.platform, self.first_state, self.threads = platform, first_state, threads
        self.state: dict[str, CTensor] = {}
        taken = {self.name}
        self.entries: list[CEntry] = []  # Each is followed in `traces` by its further ones.
        self.traces: list[CEntry] = []
        for key, generated in entries.items():
            name = self.name if key == FORWARD else _fresh(self.name, key, taken)
            self.traces.append(trace := CEntry(self, name, generated))
            (self.entries if key == entry_of(key) else self.entries[-1].others).append(trace)
        variants = (variant for x in entries.values() for variant in x.variants)
        self.weights = WeightBlock(x for variant in variants for x in variant.weights.packed)

    def macro(self, *words: str) -> str:
        return "_".join((self.name, *words)).upper()

    @property
    def reset(self) -> str:
        return _function("void", f"{self.name}_reset", f"{self.name}_state *state")

    @property
    def draws(self) -> bool:
        return any(entry.generated.signature.draws for entry in self.entries)

    @property
    def seed(self) -> str:
        return _function("void", f"{self.name}_seed", "uint64_t seed")

    @property
    def message(self) -> str:
        return _function("const char *", f"{self.name}_message", "int code")


class CEntry:
    def __init__(self, model: CModel, name: str, generated: Generated) -> None:
        self.name, self.generated, self._state_type = name, generated, f"{model.name}_state"
        signature, taken = generated.signature, {x.name for x in model.state.values()}
        held = len(signature.inputs + signature.state)
        roles = {"in": signature.inputs, "state": signature.state}
        roles |= {"random": signature.native_inputs[held:], "out": signature.native_outputs}
        self.tensors: list[CTensor] = []
        self.others: list[CEntry] = []  # its traces for other sizes
        for position, (role, spec) in enumerate((k, x) for k, own in roles.items() for x in own):
            shared = model.state.get(spec.name) if role == "state" else None
            tensor = CTensor(
                shared.name if shared else _fresh(role, spec.name, taken),
                spec,
                role == "out" or position in signature.updates,
                generated.tensor_bytes[position],
                generated.scales.get(position),
            )
            self.tensors.append(tensor)
            model.state |= {spec.name: tensor} if role == "state" else {}
        self.inputs = self.tensors[: len(signature.inputs)]
        self.state = self.tensors[len(signature.inputs) : held]
        self.key = self.tensors[held] if signature.draws else None
        self.outputs = self.tensors[len(signature.native_inputs) :]
        self.sizes = {_fresh("n", x.name, taken): x for x in signature.sizes + signature.rooms}

    def macro(self, *words: str) -> str:
        return "_".join((self.name, *words)).upper()

    @property
    def run(self) -> str:
        def parameters() -> Iterator[str]:
            yield from (f"int64_t {name}" for name in self.sizes)
            for x in (*self.inputs, *self.outputs):
                yield f"{'const ' * (not x.is_written)}{x.element} *{x.name}"
            yield from [f"{self._state_type} *state"] * bool(self.state)
            yield "const tensmith_options *options"

        return _function("int", f"{self.name}_run", *parameters())

    @property
    def measure(self) -> str:
        sizes = (f"int64_t {name}" for name in self.sizes)
        needs = f"{self.name}_needs *needs"
        return _function("int", f"{self.name}_measure", *sizes, "int threads", needs)


def _function(result: str, name: str, *parameters: str) -> str:
    head = f"{result}{' ' * result.isidentifier()}{name}("
    separator = ", " if len(head + ", ".join(parameters)) < 98 else ",\n" + " " * len(head)
    return f"{head}{separator.join(parameters)})"


def _fresh(role: str, text: str, taken: set[str]) -> str:
    """With its role first, it is no keyword. It stays distinct as part of a macro."""
    name = first = f"{role}_{identifier(text).lower() or len(taken)}"
    for number in range(2, len(taken) + 2):
        name = f"{first}_{number}" if name in taken else name
    taken.add(name)
    return name


def identifier(text: str) -> str:
    return "_".join(re.findall("[A-Za-z0-9]+", text))[:_LONGEST_NAME].rstrip("_")
