"""How a model's tensors and sizes appear in C. Every name here is safe as an identifier."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

from tensmith.core.dtypes import BOOL, FLOAT32, FLOAT64, INTEGERS, DType
from tensmith.passes.quantised_values import Scale
from tensmith.runtime.manifest import SizeRange, TensorSpec
from tensmith.runtime.signature import dtype_of
from tensmith.targets.cpu.generated import Generated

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
        """A type that C lacks is carried as its bits."""
        if self.dtype in INTEGERS:
            return f"{self.dtype.name}_t"
        named = {FLOAT32: "float", FLOAT64: "double", BOOL: "bool"}
        return named.get(self.dtype, f"uint{8 * self.dtype.itemsize}_t")

    @property
    def count(self) -> int | None:
        extents = [extent for extent in self.spec.shape if isinstance(extent, int)]
        return math.prod(extents) if len(extents) == len(self.spec.shape) else None


class CSignature:
    def __init__(self, model: Generated, name: str) -> None:
        self.name, self._taken = identifier(name), set[str]()
        if not self.name[:1].isalpha():
            self.name = f"model_{self.name}".rstrip("_")
        manifest = model.manifest
        roles = ("in", manifest.inputs), ("state", manifest.state), ("out", manifest.outputs)
        specs = [(role, spec) for role, group in roles for spec in group]
        self.tensors = [
            CTensor(
                self._fresh(role, spec.name),
                spec,
                role == "out" or position in manifest.updates,
                model.tensor_bytes[position],
                model.scales.get(position),
            )
            for position, (role, spec) in enumerate(specs)
        ]
        self.inputs = self.tensors[: len(manifest.inputs)]
        self.state = self.tensors[len(manifest.inputs) : len(manifest.native_inputs)]
        self.outputs = self.tensors[len(manifest.native_inputs) :]
        self.updated = [self.tensors[position] for position in manifest.updates]
        self.sizes: dict[str, SizeRange] = {self._fresh("n", x.name): x for x in manifest.sizes}

    def macro(self, *words: str) -> str:
        return "_".join((self.name, *words)).upper()

    @property
    def run(self) -> str:
        def parameters() -> Iterator[str]:
            yield from (f"int64_t {name}" for name in self.sizes)
            for x in (*self.inputs, *self.outputs):
                yield f"{'const ' * (not x.is_written)}{x.element} *{x.name}"
            yield from [f"{self.name}_state *state"] * bool(self.state)
            yield "const tensmith_options *options"

        return self._function("int", "run", *parameters())

    @property
    def measure(self) -> str:
        sizes = (f"int64_t {name}" for name in self.sizes)
        return self._function("int", "measure", *sizes, "int threads", f"{self.name}_needs *needs")

    @property
    def reset(self) -> str:
        return self._function("void", "reset", f"{self.name}_state *state")

    @property
    def message(self) -> str:
        return self._function("const char *", "message", "int code")

    def _function(self, result: str, verb: str, *parameters: str) -> str:
        head = f"{result}{' ' * result.isidentifier()}{self.name}_{verb}("
        separator = ", " if len(head + ", ".join(parameters)) < 98 else ",\n" + " " * len(head)
        return f"{head}{separator.join(parameters)})"

    def _fresh(self, role: str, text: str) -> str:
        """With its role first, it is no keyword. It stays distinct as part of a macro."""
        name = first = f"{role}_{identifier(text).lower() or len(self._taken)}"
        for number in range(2, len(self._taken) + 2):
            name = f"{first}_{number}" if name in self._taken else name
        self._taken.add(name)
        return name


def identifier(text: str) -> str:
    return "_".join(re.findall("[A-Za-z0-9]+", text))[:_LONGEST_NAME].rstrip("_")
