"""Chooses the loops that test for Ctrl-C: those that may run long, and would not feel the test."""

from collections.abc import Iterable

from tensmith.core.symbolic import bounds
from tensmith.kernel import ir

# In statements, at the largest sizes.
_LONG = 1 << 24
_WORTH_A_TEST = 1 << 14
_BEYOND_ANY_TENSOR = 1 << 48  # iterations, which only a loop in a user's kernel may take


def should_poll(loop: ir.For) -> bool:
    iterations, each = _trip_count(loop), _work(loop.body)
    return iterations >= _BEYOND_ANY_TENSOR or (
        each >= _WORTH_A_TEST and iterations * each >= _LONG
    )


def has_long_branch(program: ir.Procedure) -> bool:
    """Whether the data may make a call much longer than the one before it."""
    branches = (x for x in ir.walk_launches(program.launches) if isinstance(x, ir.If))
    return any(_work([branch]) >= 16 * _LONG for branch in branches)


def _trip_count(loop: ir.For) -> int:
    return max(0, bounds(loop.stop - loop.start)[1])


def _work(parts: Iterable[ir.Statement | ir.Launch]) -> int:
    total = 0
    for part in parts:
        match part:
            case ir.For(body=body):
                total += _trip_count(part) * _work(body)
            case ir.When(body=body):
                total += _work(body)
            case ir.Kernel(count=count, body=body):
                total += bounds(count)[1] * _work(body)
            case ir.If(_, then, otherwise):
                total += max(_work(then), _work(otherwise))
            case ir.While(_, _, limit, iteration):
                total += (_LONG if limit is None else bounds(limit)[1]) * _work(iteration)
            case _:
                total += 1
    return total
