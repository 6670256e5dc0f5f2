"""A kernel specialised for its argument types and constants, and compiled for each device."""

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from tensmith.core import hooks
from tensmith.core.extras import require
from tensmith.core.forking import delaying_forks
from tensmith.core.symbolic import typical
from tensmith.errors import TensmithError
from tensmith.graph.ops.launch import TritonLaunch, decoded, interpret_tiles
from tensmith.kernel.ir import Space
from tensmith.language.arguments import ArrayMemory, mark_changed, memory_of, overlapping
from tensmith.language.captures import Captures
from tensmith.language.source import KernelSource
from tensmith.language.translation import ArrayKind, Kind, NumberKind, translate
from tensmith.library.jit.lowering import lower_alone
from tensmith.runtime import instruments
from tensmith.runtime.executable import Executable
from tensmith.runtime.memory import address_of
from tensmith.runtime.observing import unobserved
from tensmith.targets.cpu.isa import native_isa
from tensmith.targets.cpu.pipeline import load_kernel


class Prepared(NamedTuple):
    """A launch on the CPU that can be made again, on other arrays of the same layout."""

    variant: "Specialisation"
    executable: Executable
    spans: Sequence[int]  # of each array, in bytes
    sizes: tuple[int, ...]  # after the grid

    def run(self, grid: Sequence[int], arrays: Sequence[Any]) -> bool:
        """Runs it, or returns False if it is stale or another array overlaps a written one."""
        if not self.variant.captures.are_current():
            return False
        try:
            starts = [address_of(x) if type(x) is np.ndarray else x.data_ptr() for x in arrays]
        except RuntimeError:  # which the uncached path reports
            return False
        written = self.variant.program.written
        if len(overlapping(written, starts, self.spans)) > len(written):
            return False
        mark_changed(arrays, written)
        self.executable.run_kernel(starts, (*grid, *self.sizes))
        return True


class Specialisation:
    """One specialisation. Its methods take the grid, arrays and numbers of `ops.Launch`."""

    def __init__(
        self, source: KernelSource, kinds: Sequence[Kind], settings: Mapping[str, Any]
    ) -> None:
        self._source, self._kinds, self._settings = source, kinds, settings
        self.captures = Captures()
        with delaying_forks():
            self.program = translate(source, kinds, self.captures)
        self._executables: dict[frozenset[int], Executable] = {}
        self._in_triton: Any = None
        self._asserts = self.program.asserts

    def run(
        self, grid: Sequence[int], arrays: Sequence[Any], numbers: Sequence[int]
    ) -> Prepared | None:
        """Launches it. Returns a launch that can be cached, if there is one."""
        if _are_on_cpu(arrays):
            return self._run_on_cpu(grid, arrays, numbers)
        self._run_on_gpu(grid, arrays, numbers)
        return None

    def build(self, arrays: Sequence[Any], numbers: Sequence[int]) -> Any:
        """Compiles what `run` would. For a GPU, it returns Triton's compiled kernel."""
        if _are_on_cpu(arrays):
            memories = self._memories(arrays)
            if not is_interpreting():
                self._executable(memories)
            return None
        self._require_one_gpu(arrays)
        if is_interpreting():
            return None
        with (
            sys.modules["torch"].cuda.device(arrays[0].device),
            self.in_triton(arrays, numbers) as (function, args, kwargs),
        ):
            return function.warmup(*args, grid=(1,), **kwargs)

    @cached_property
    def scratch_bytes(self) -> int:
        """Of the tiles that a thread stages, on this CPU."""
        (kernel,) = lower_alone(self.program, native_isa().machine(1), self.program.written).kernels
        return sum(typical(x.bytes) for x in kernel.buffers if x.space is Space.SHARED)

    @contextmanager
    def in_triton(self, arrays: Sequence[Any], numbers: Sequence[int]) -> Iterator[TritonLaunch]:
        """The launch for Triton. Its errors in the block are reported at the user's line."""
        require("triton", "gpu", "a kernel for a GPU")
        from tensmith.language.to_triton import TritonConverter, launch_options

        self._in_triton = converter = self._in_triton or TritonConverter()
        args, given = [], iter(numbers)
        for kind in self._kinds:
            if isinstance(kind, ArrayKind):
                args.append(arrays[kind.number])
            elif isinstance(kind, NumberKind):
                args.append(1 if kind.dtype is None else decoded(next(given), kind.dtype).item())
            else:
                args.append(converter.of(kind.value))
        options = launch_options(self._settings, self._asserts)
        with converter.explaining():
            yield converter.function(self._source), args, options

    def _run_on_cpu(
        self, grid: Sequence[int], arrays: Sequence[Any], numbers: Sequence[int]
    ) -> Prepared | None:
        program, memories = self.program, self._memories(arrays)
        if (listing := instruments.listing()) and listing.gpu:
            self._list_for_gpu(listing, arrays, numbers)
        if not all(grid):
            return None
        mark_changed(arrays, program.written)
        if is_interpreting():
            interpret_tiles(program, grid, [array.memory() for array in memories], numbers)
            return None
        executable, sizes = self._executable(memories), (*(x.length for x in memories), *numbers)
        executable.run_kernel([x.address for x in memories], (*grid, *sizes))
        spans = [x.span for x in memories]
        return Prepared(self, executable, spans, sizes) if all(spans) else None

    def _executable(self, memories: Sequence[ArrayMemory]) -> Executable:
        starts, spans = [x.address for x in memories], [x.span for x in memories]
        changing = frozenset(overlapping(self.program.written, starts, spans))
        if changing not in self._executables:
            with hooks.around_build(), unobserved():
                self._executables[changing] = load_kernel(self.program, changing)
        return self._executables[changing]

    def _memories(self, arrays: Sequence[Any]) -> list[ArrayMemory]:
        program, memories = self.program, list[ArrayMemory]()
        for number, (parameter, array) in enumerate(zip(program.arrays, arrays, strict=True)):
            try:
                memories.append(memory_of(array, parameter.dtype, number in program.written))
            except TensmithError as error:
                raise TensmithError(
                    f"argument {parameter.name} of {program.name} {error}"
                ) from None
        return memories

    def _require_one_gpu(self, arrays: Sequence[Any]) -> None:
        devices = [str(x.device) for x in arrays]
        if len(set(devices)) > 1 or not devices[0].startswith("cuda"):
            pairs = zip(self.program.arrays, devices, strict=True)
            places = ", ".join(f"{x.name} is on {device}" for x, device in pairs)
            raise TensmithError(f"{self.program.name} runs on the CPU or on one GPU, but {places}")

    def _run_on_gpu(
        self, grid: Sequence[int], arrays: Sequence[Any], numbers: Sequence[int]
    ) -> None:
        self._require_one_gpu(arrays)
        torch = sys.modules["torch"]
        if is_interpreting():
            copies = [
                torch.empty_strided(x.shape, x.stride(), dtype=x.dtype).copy_(x.detach())
                for x in arrays
            ]
            self._run_on_cpu(grid, copies, numbers)
            for number in self.program.written:
                arrays[number].detach().copy_(copies[number])
            return
        with self.in_triton(arrays, numbers) as (function, args, kwargs):
            from tensmith.targets.gpu.running import launch_alone

            launch_alone(self.program, partial(function[tuple(grid)], *args, **kwargs), arrays)
        mark_changed(arrays, self.program.written)

    def _list_for_gpu(
        self, listing: instruments.Listing, arrays: Sequence[Any], numbers: Sequence[int]
    ) -> None:
        from tensmith.frontends.torch.dtypes import to_tensor
        from tensmith.targets.gpu.accesses import sites_for

        assert listing.gpu is not None
        tensors = [
            to_tensor(np.empty(1, x.dtype)) if isinstance(x, np.ndarray) else x for x in arrays
        ]
        with self.in_triton(tensors, numbers) as launch:
            listing.add([self.program.name], sites_for(*launch, listing.gpu))


def _are_on_cpu(arrays: Sequence[Any]) -> bool:
    return all(isinstance(x, np.ndarray) or x.is_cpu for x in arrays)


def is_interpreting() -> bool:
    setting = os.environ.get("TENSMITH_INTERPRET", "").strip()
    if setting not in ("", "0", "1"):
        raise TensmithError(f"TENSMITH_INTERPRET must be 0 or 1, but is {setting!r}")
    return setting == "1"
