"""The table of rules, and what they build with.

A rule gets every argument of the operator's schema by position, defaults included, with nodes for
tensors. It returns a node, or a list for several results, or raises `Unsupported`.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import torch

from tensmith.core.dtypes import DType, Number
from tensmith.core.shapes import Shape
from tensmith.core.symbolic import Expr
from tensmith.frontend import internals
from tensmith.frontend.problems import Unsupported
from tensmith.frontend.sizes import TORCH_DTYPES, dtype_of
from tensmith.graph.builder import GraphBuilder
from tensmith.graph.ir import Node, TensorType

Operand: TypeAlias = Node | Number | Expr
Rule = TypeVar("Rule", bound=Callable[..., Any])

RULES: dict[Any, Callable[..., Any]] = {}


def imports(*names: str) -> Callable[[Rule], Rule]:
    """Makes a function the rule for these operators: "add.Tensor", or "relu" for its default."""

    def register(rule: Rule) -> Rule:
        for name in names:
            packet, _, overload = name.partition(".")
            RULES[getattr(getattr(torch.ops.aten, packet), overload or "default")] = rule
        return rule

    return register


def why_no_rule(target: object) -> str:
    if not isinstance(target, internals.Operator):
        return "control flow and other higher-order operators are not supported"
    if torch.Tag.dynamic_output_shape in target.tags:
        return "the result's shape depends on the data"
    if torch.Tag.data_dependent_output in target.tags:
        return "it turns a tensor's value into a Python value"
    if torch.Tag.nondeterministic_seeded in target.tags:
        return "it draws random numbers"
    return f"no kernel for this {'operator' if target.namespace == 'aten' else 'custom operator'}"


class Builder(GraphBuilder):
    """Knows the types that PyTorch gives the results of the operator being imported."""

    expected: Sequence[TensorType | None] = ()

    @property
    def dtype(self) -> DType:
        assert self.expected[0] is not None
        return self.expected[0].dtype

    @property
    def shape(self) -> Shape:
        assert self.expected[0] is not None
        return self.expected[0].shape

    def operand(self, x: Operand, dtype: DType | None = None) -> Node:
        """A tensor or a number as a node of `dtype`, which is the result's unless given."""
        dtype = self.dtype if dtype is None else dtype
        if isinstance(x, complex):
            raise Unsupported("complex numbers are not supported")
        return self.cast(x, dtype) if isinstance(x, Node) else self.literal(x, dtype)

    def promoted(self, a: Operand, b: Operand) -> tuple[Node, Node]:
        """Both in the type that PyTorch compares them in."""
        dtype = dtype_of(torch.result_type(_specimen(a), _specimen(b)))
        return self.operand(a, dtype), self.operand(b, dtype)


def _specimen(x: Operand) -> Any:
    if isinstance(x, Node):
        return torch.empty((0,) * min(x.rank, 1), dtype=TORCH_DTYPES[x.dtype])
    return 0 if isinstance(x, Expr) else x


def axis_of(x: Node, dim: int) -> int:
    return dim % max(x.rank, 1)
