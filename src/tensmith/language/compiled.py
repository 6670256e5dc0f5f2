"""What `warmup` gives: a built kernel, which tells of its resources and can be launched."""

from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any, NamedTuple

from tensmith.language.launcher import Launcher
from tensmith.language.variant import Specialisation
from tensmith.targets.cpu.isa import native_isa

# Triton's, for a launch that names none.
_DEFAULT_SETTINGS = {"num_warps": 4, "num_stages": 3, "num_ctas": 1}


class Metadata(NamedTuple):
    name: str
    shared: int  # the bytes of a thread's scratch
    num_warps: int
    num_stages: int
    num_ctas: int


class CompiledKernel:
    """`on_gpu` is Triton's compiled kernel, or None for the CPU."""

    def __init__(
        self, kernel: Launcher, variant: Specialisation, settings: Mapping[str, Any], on_gpu: Any
    ) -> None:
        self._kernel, self._variant, self._settings = kernel, variant, settings
        self._on_gpu = on_gpu
        program = variant.program
        self.name = program.name
        self.written = [program.arrays[number].name for number in program.written]

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        """The launch takes all of the kernel's arguments, with the constants among them."""
        return partial(self._kernel[grid], **self._settings)

    @cached_property
    def metadata(self) -> Any:
        if self._on_gpu is not None:
            return self._on_gpu.metadata
        settings = {x: self._settings.get(x, default) for x, default in _DEFAULT_SETTINGS.items()}
        return Metadata(self.name, self._variant.scratch_bytes, **settings)

    @property
    def n_regs(self) -> int:
        """On the CPU, a program has all the vector registers."""
        if self._on_gpu is None:
            return native_isa().registers
        self._init_handles()
        return int(self._on_gpu.n_regs)

    def _init_handles(self) -> None:
        """Loads a GPU's code. Programs for Triton call this before they read `n_regs`."""
        if self._on_gpu is not None:
            self._on_gpu._init_handles()
