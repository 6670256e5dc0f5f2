"""What the pipeline asks of a kind of device, and what it gets back."""

import os
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from pathlib import Path
from typing import Any, ClassVar

from tensmith.core.constants import Weight
from tensmith.core.dtypes import Array
from tensmith.errors import CompilerBug, TensmithError
from tensmith.graph.ir import Op
from tensmith.graph.program import Entry, Program
from tensmith.quant.quantiser import Quantiser
from tensmith.quant.recipe import Recipe
from tensmith.runtime.artifact import Artifact
from tensmith.runtime.manifest import Step
from tensmith.targets.dump import Dump, Pass
from tensmith.targets.npu.vendor import Settings


@dataclass(frozen=True)
class Export:
    """The arguments of `export`."""

    path: Any
    ram: int | None = None
    flash: int | None = None
    test_inputs: Sequence[Array] | None = None
    deferred: bool = False
    settings: Settings = field(default_factory=Settings)

    def __post_init__(self) -> None:
        for name, limit in (("ram", self.ram), ("flash", self.flash)):
            if limit is not None and (
                limit is True or not isinstance(limit, Integral) or limit < 1
            ):
                raise TensmithError(f"{name} must be a positive number of bytes, got {limit!r}")
        if not isinstance(self.path, str | os.PathLike) or "\0" in os.fspath(self.path):
            raise TensmithError(f"expected the path of a file, got {self.path!r}")
        object.__setattr__(self, "path", Path(self.path))


@dataclass(frozen=True)
class Compiled(ABC):
    """A program's code, to load or to write."""

    program: Program  # as `pipeline.prepare` left it
    recipe: Recipe

    @abstractmethod
    def listing(self, entry: str) -> tuple[tuple[Step, ...], str]:
        """An entry's steps, and its generated source."""

    @abstractmethod
    def load(self, entry: str) -> Any:
        """What runs an entry in this process: for a CPU or an NPU, an `Executable`."""

    def artifact(self) -> Artifact:
        """The contents of a `.tsm` file, with the state of now."""
        raise TensmithError("a .tsm file holds a model for a CPU")

    def export(self, request: Export) -> object:
        """Writes files for programs that are not Python. It may tell what they need."""
        raise TensmithError("only a model for a CPU or an NPU can be exported")

    def repacked(self, changed: Collection[Weight]) -> "Compiled | None":
        """The same code with the values that these have now. None if they need a new build."""
        return None

    def joined(self, other: "Compiled") -> "Compiled":
        """With the entries of both, which were compiled for one model with the same options."""
        raise TensmithError("several entries can be written or reported on only for a CPU")


class Target(ABC):
    first_passes: ClassVar[tuple[Pass, ...]] = ()  # before those of every target
    further_passes: ClassVar[tuple[Pass, ...]] = ()  # after those, and before calibration
    has_dynamic_sizes: ClassVar[bool] = True
    computes_sizes: ClassVar[bool] = False  # from the data, at run time
    draws: bool = False  # random numbers

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    def quantiser(self) -> Quantiser:
        raise CompilerBug(f"{self.name} has no lower precision")

    def check_options(self, recipe: Recipe, has_data: bool, falls_back: bool) -> None:  # noqa: B027
        """Refuses those that it cannot honour."""

    @abstractmethod
    def check_tools(self) -> None:
        """Raises if a compiler or a package is missing, before a front end does its slow work."""

    def lacks(self, op: Op) -> str | None:
        """Why it has no kernel for this operator. None if it has one."""
        return None

    def check_entry(self, entry: Entry) -> None:  # noqa: B027
        """Refuses what it cannot compile, after the first passes."""

    @abstractmethod
    def compile(self, program: Program, recipe: Recipe, dump: Dump) -> Compiled: ...
