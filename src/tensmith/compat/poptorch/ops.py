"""PopTorch's loop, branch and dynamic slices, spelled in PyTorch. They run in eager too."""

from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from tensmith.compat.poptorch.options import positive
from tensmith.errors import TensmithError
from tensmith.frontends.torch.internals import is_traced

Body = Callable[..., Any]
_MOST_UNROLLED = 32  # turns. Unrolling takes any Python, but its build grows with the count.


def for_loop(count: int, body: Body, inputs: list[Tensor]) -> list[Tensor]:
    """Feeds the results of `body` back to it, `count` times. It works on copies of `inputs`."""
    if isinstance(count, bool) or not isinstance(count, Integral) or count < 0:
        raise TensmithError(f"the count of for_loop must be an integer from 0, got {count!r}")
    _check_list("the inputs of for_loop", inputs)
    # A native loop has no backward pass.
    if count > _MOST_UNROLLED and any(map(_is_compiling, inputs)) and not torch.is_grad_enabled():
        return _native_loop(int(count), body, inputs)
    values = _copies(inputs)
    for _ in range(count):
        values = _turn(body, values)
    return values


def _native_loop(count: int, body: Body, inputs: list[Tensor]) -> list[Tensor]:
    def is_unfinished(number: Tensor, *values: Tensor) -> Tensor:
        return number < count

    def advance(number: Tensor, *values: Tensor) -> tuple[Tensor, ...]:
        return number + 1, *_copies(_turn(body, values))

    first = torch.zeros((), dtype=torch.int64), *_copies(inputs)
    return list(torch.while_loop(is_unfinished, advance, first)[1:])  # type: ignore[no-untyped-call]


def _turn(body: Body, values: Sequence[Tensor]) -> list[Tensor]:
    results = _called(body, values)
    before, after = [(x.shape, x.dtype) for x in values], [(x.shape, x.dtype) for x in results]
    if before != after:
        raise TensmithError(
            "the body of for_loop must give tensors like those it takes, "
            f"{before}, but gave {after}"
        )
    return results


def cond(
    condition: Tensor,
    then_body: Body,
    then_inps: list[Tensor],
    else_body: Body,
    else_inps: list[Tensor],
) -> list[Tensor]:
    """Runs one of the bodies, on copies of its inputs."""
    _check_list("then_inps of cond", then_inps)
    _check_list("else_inps of cond", else_inps)
    if not isinstance(condition, Tensor) or condition.numel() != 1:
        raise TensmithError("the condition of cond must be a tensor of one element")

    # torch.cond lets no result share memory with an input.
    def if_true() -> tuple[Tensor, ...]:
        return tuple(_copies(_called(then_body, then_inps)))

    def if_false() -> tuple[Tensor, ...]:
        return tuple(_copies(_called(else_body, else_inps)))

    if not _is_compiling(condition):
        return list(if_true() if condition else if_false())
    if torch.is_grad_enabled():
        raise TensmithError("cond is only for inference: in training, use torch.where")
    return list(torch.cond(condition.reshape(()).bool(), if_true, if_false))


def dynamic_slice(tensor: Tensor, dim: int, start: Tensor, size: int, step: int) -> Tensor:
    """Every `step`-th of the `size` elements from `start`."""
    return tensor.index_select(dim, _positions(start, size, step))


def dynamic_update(input: Tensor, src: Tensor, dim: int, start: Tensor, size: int) -> Tensor:
    return input.index_copy(dim, _positions(start, size, 1), src)


def _positions(start: Tensor, size: int, step: int) -> Tensor:
    if not isinstance(start, Tensor) or start.numel() != 1 or start.is_floating_point():
        raise TensmithError("the start of a dynamic slice must be a tensor of one integer")
    positive("the size of a dynamic slice", size)
    positive("the step of a dynamic slice", step)
    return start.reshape(()).long() + torch.arange(0, size, step)


def _is_compiling(tensor: Tensor) -> bool:
    """Dynamo traces the inside of a native loop or branch."""
    return torch.compiler.is_dynamo_compiling() or is_traced(tensor)


def _called(body: Body, inputs: Sequence[Tensor]) -> list[Tensor]:
    result = body(*_copies(inputs))
    results = list(result) if isinstance(result, list | tuple) else [result]
    _check_list("the results of a body", results)
    return results


def _copies(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [x.clone(memory_format=torch.contiguous_format) for x in tensors]


def _check_list(what: str, values: object) -> None:
    if not isinstance(values, list) or not all(isinstance(x, Tensor) for x in values):
        raise TensmithError(f"{what} must be a list of tensors")
