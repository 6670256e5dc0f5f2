"""A user's kernel in a model: one operator, which names the kernel and gives what it writes.

The operator is pure. A launch that is being traced calls it, and copies its results into place.
"""

import uuid
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.lib.stride_tricks import as_strided
from torch import Tensor

from tensmith.core.dtypes import Array, working
from tensmith.core.symbolic import Size
from tensmith.errors import TensmithError
from tensmith.frontends.torch import internals
from tensmith.frontends.torch.aten.table import Builder, imports
from tensmith.graph import ops
from tensmith.graph.ir import Node
from tensmith.graph.ops.launch import UserKernel
from tensmith.runtime.aliasing import overlap

# An operator takes no Python object, so it gets a token for one.
_traced: dict[str, UserKernel] = {}
_tokens: dict[UserKernel, str] = {}


def trace_launch(
    kernel: UserKernel,
    grid: Sequence[Any],
    tensors: Sequence[Tensor],
    numbers: Sequence[Any],
) -> None:
    token, program = _tokens.setdefault(kernel, uuid.uuid4().hex), kernel.program
    _traced[token] = kernel
    for number in program.written:
        for other, tensor in enumerate(tensors):
            if other != number and _overlap(tensors[number], tensor):
                names = " and ".join(program.arrays[n].name for n in (number, other))
                raise TensmithError(
                    f"{names} of {program.name} overlap, and it writes to the first. "
                    "In a compiled model, pass the very same tensor for both, or a copy"
                )
    views = [
        _View(f"{x.name} of {program.name}", t)
        for x, t in zip(program.arrays, tensors, strict=True)
    ]
    results = _launch(token, [view.memory() for view in views], list(grid), list(numbers))
    for number, result in zip(program.written, results, strict=True):
        views[number].overwrite(result)


def _overlap(a: Tensor, b: Tensor) -> bool:
    """At the sizes of the example."""
    if internals.memory_of(a) != internals.memory_of(b):
        return False

    origin = np.empty(1, np.uint8)

    def places(x: Tensor) -> Array:
        """An array with the addresses of its bytes. It is never read."""
        start, *sizes = (
            n if isinstance(n, int) else internals.hint_of(n)
            for n in (x.storage_offset(), *x.shape, *x.stride())
        )
        width = x.element_size()
        steps = (n * width for n in (start, *sizes[x.ndim :]))
        return np.asarray(as_strided(origin, (2, *sizes[: x.ndim], width), (*steps, 1))[1])

    return overlap(places(a), places(b))


def _find(token: str) -> UserKernel:
    if token not in _traced:
        raise TensmithError("the program launches a kernel of another process: export it again")
    return _traced[token]


@torch.library.custom_op("tensmith::launch", mutates_args=())
def _launch(token: str, arrays: list[Tensor], grid: list[int], numbers: list[int]) -> list[Tensor]:
    traced = _find(token)
    results = {
        n: arrays[n].clone(memory_format=torch.contiguous_format) for n in traced.program.written
    }
    traced.run(grid, [results.get(n, x).contiguous() for n, x in enumerate(arrays)], numbers)
    return list(results.values())


@_launch.register_fake
def _(token: str, arrays: list[Tensor], grid: list[int], numbers: list[int]) -> list[Tensor]:
    return [arrays[n].new_empty(arrays[n].shape) for n in _find(token).program.written]


# A kernel may be there only for its assertions.
torch.fx.node.has_side_effect(torch.ops.tensmith.launch.default)


@imports("tensmith::launch")
def _import_launch(
    g: Builder, token: str, arrays: list[Node], grid: list[Size], numbers: list[Size]
) -> list[Node]:
    kernel = _find(token)
    program = kernel.program
    operands = [g.cast(x, array.dtype) for x, array in zip(arrays, program.arrays, strict=True)]
    g.origins = (replace(g.origins[0], op=program.origin.op),)
    op = ops.Launch((), kernel, tuple(grid), tuple(numbers), tuple(x.type for x in operands))
    results = g.results(op, *operands)
    if program.asserts:
        g.keep(g.nodes[-1 - len(results)])
    return [g.cast(x, working(x.dtype)) for x in results]


class _View:
    """A kernel sees memory, and a graph has only values. So strides become pads and reshapes."""

    def __init__(self, name: str, tensor: Tensor) -> None:
        self.tensor, self.is_plain = tensor, tensor.is_contiguous()
        if self.is_plain:
            return
        steps = tensor.stride()
        moving = [axis for axis, n in enumerate(tensor.shape) if n != 1 and steps[axis] != 0]
        others = [axis for axis in range(tensor.ndim) if axis not in moving]
        order = sorted(moving, key=lambda axis: -steps[axis])
        self.tensor = tensor.permute(*others, *order)[(0,) * len(others)]
        # For each axis from the innermost: its extent, its stride, and the span of one entry.
        self.levels, span = [], 1
        for extent, step in zip(self.tensor.shape[::-1], self.tensor.stride()[::-1], strict=True):
            if step < span:
                raise TensmithError(f"the elements of {name} overlap: pass a contiguous copy")
            self.levels.append((extent, step, span))
            span += (extent - 1) * step

    def memory(self) -> Tensor:
        """With zeros in the gaps."""
        if self.is_plain:
            return self.tensor
        cells = self.tensor.unsqueeze(-1)
        for extent, step, span in self.levels:
            cells = F.pad(cells, (0, step - span)).flatten(-2)[..., : (extent - 1) * step + span]
        return cells

    def overwrite(self, cells: Tensor) -> None:
        for extent, step, span in [] if self.is_plain else self.levels[::-1]:
            entries = F.pad(cells, (0, step - span)).reshape(*cells.shape[:-1], extent, step)
            cells = entries[..., :span]
        self.tensor.copy_(cells if self.is_plain else cells.squeeze(-1))
