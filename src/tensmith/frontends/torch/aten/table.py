"""The table of rules, and what they build with.

A rule gets every argument of the operator's schema by position, defaults included, with nodes for
tensors. It returns a node, or a list for several results, or raises `Unsupported`.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeAlias, TypeVar

import torch

from tensmith.core.dtypes import FLOAT32, INT64, DType, Number, convert, working
from tensmith.core.shapes import Shape, replaced
from tensmith.core.symbolic import Expr, Size
from tensmith.core.terms import Term
from tensmith.frontends.torch import internals
from tensmith.frontends.torch.dtypes import SATURATION, dtype_of
from tensmith.frontends.torch.problems import Unsupported
from tensmith.graph import ops
from tensmith.graph.builder import GraphBuilder
from tensmith.graph.ir import Node, Op, TensorType
from tensmith.graph.random import Generator

Operand: TypeAlias = Node | Number | Expr
Rule = TypeVar("Rule", bound=Callable[..., Any])

RULES: dict[Any, Callable[..., Any]] = {}
RULES_BY_NAME: dict[str, Callable[..., Any]] = {}  # for operators of packages that we never import
# Only some of the releases of PyTorch that we support have these.
_ABSENT = [x for x in ("cholesky", "_upsample_lanczos2d_aa") if not hasattr(torch.ops.aten, x)]


def imports(*names: str) -> Callable[[Rule], Rule]:
    """Makes a function the rule for these operators: "add.Tensor", or "relu" for its default."""

    def register(rule: Rule) -> Rule:
        present = (name for name in names if name.partition(".")[0] not in _ABSENT)
        RULES.update(dict.fromkeys(map(operator_named, present), rule))
        return rule

    return register


def operator_named(name: str) -> Any:
    namespace, _, rest = name.rpartition("::")
    packet, _, overload = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace or "aten"), packet), overload or "default")


def why_no_rule(target: object) -> str:
    if not isinstance(target, internals.Operator):
        return "this function cannot be compiled"
    if torch.Tag.dynamic_output_shape in target.tags:
        return "the result's shape depends on the data"
    if torch.Tag.data_dependent_output in target.tags:
        return "it turns a tensor's value into a Python value"
    is_custom = target.namespace not in ("aten", "prims")
    return f"no kernel for this {'custom operator' if is_custom else 'operator'}"


class Builder(GraphBuilder):
    """Knows what PyTorch says of the operator that is being imported."""

    def __init__(self) -> None:
        super().__init__()
        self.result_types: Callable[[], Sequence[TensorType | None]] = tuple
        self.size_of: Callable[[Node, Size | None], Size]  # an int64, which has that upper bound
        self.bind_extent: Callable[[int, int, Node, Size | None], None]
        self.narrow: DType | None = None  # that of the first, if it is computed in a wider one
        self.examples: Any = ()  # its arguments as they were traced
        self.wanted: Collection[Any] = ()  # the numbers of the results that are used
        self.random = Generator(self)

    @property
    def expected(self) -> list[TensorType | None]:
        """The types of its results, as they are computed."""
        return [x and TensorType(working(x.dtype), x.shape) for x in self.result_types()]

    @property
    def dtype(self) -> DType:
        assert self.expected[0] is not None
        return self.expected[0].dtype

    @property
    def shape(self) -> Shape:
        assert self.expected[0] is not None
        return self.expected[0].shape

    def bind(self, count: Node, limit: Size | None, axis: int = 0, result: int = 0) -> None:
        """Gives a result an extent that the data decides. It must precede any use of its type."""
        self.bind_extent(result, axis, count, limit)

    def add(self, op: Op, *operands: Node) -> Node:
        if isinstance(op, ops.Elementwise):
            operands = self._agreeing(operands)
        return super().add(op, *operands)

    def broadcast(self, x: Node, shape: Sequence[Size]) -> Node:
        pairs = zip(x.shape, shape[len(shape) - x.rank :], strict=False)
        kept = tuple(1 if own == 1 else wanted for own, wanted in pairs)
        return super().broadcast(self.fitted(x, kept), shape)

    def concat(self, parts: Sequence[Node], axis: int) -> Node:
        shape = parts[0].shape
        return super().concat(
            [self.fitted(x, replaced(shape, axis, x.shape[axis])) for x in parts], axis
        )

    def with_an_axis(self, x: Node) -> Node:
        """To most operators, a tensor with no axes has one of extent 1."""
        return self.reshape(x, x.shape or (1,))

    def operand(self, x: Operand, dtype: DType | None = None) -> Node:
        """A tensor or a number as a node of `dtype`, which is the result's unless given."""
        dtype = self.dtype if dtype is None else dtype
        return self.cast(x, dtype) if isinstance(x, Node) else self.literal(x, dtype)

    def t(self, x: Operand, dtype: DType | None = None) -> Term:
        """The same, for use in a formula."""
        return self.term(self.operand(x, dtype))

    def rounded(self, x: Node, dtype: DType) -> Node:
        """The nearest value of `dtype`, in the type that arithmetic on it is done in."""
        if limit := SATURATION.get(dtype):
            x = self.apply("at_most", self.apply("at_least", x, -limit), limit)
        return self.cast(self.cast(x, dtype), working(dtype))

    def narrowed(self, x: Operand) -> Operand:
        """As the result's type holds it. A constant stays a number, for rules that ask which."""
        if self.narrow is None:
            return x
        if isinstance(x, int | float):
            return convert(convert(x, FLOAT32), self.narrow)
        return self.rounded(self.operand(x), self.narrow)

    def stepwise(self, x: Operand) -> Term:
        """For a formula that eager's kernel computes in the result's own type, step by step."""

        def compute(function: str, *operands: Operand) -> Operand:
            result = self.apply(function, *operands)
            return self.narrowed(result) if result.dtype == self.dtype else result

        return Term(self.operand(x), compute, self.cast)

    def promoted_type(self) -> DType:
        """The type that PyTorch compares the operator's first two arguments in."""
        return dtype_of(torch.result_type(*map(_specimen, self.examples[:2])))

    def promoted(self, a: Operand, b: Operand) -> tuple[Node, Node]:
        """Those arguments, in that type."""
        dtype = self.promoted_type()
        left, right = (self.rounded(self.operand(x, working(dtype)), dtype) for x in (a, b))
        return left, right

    def take(self, table: Node, indices: Sequence[Node], wraps: bool = False) -> Node:
        result = super().take(table, self._agreeing(indices), wraps)
        if table.type.size != 0 or (count := result.type.size) == 0:
            return result
        reason = "an empty tensor has no elements to pick"
        if isinstance(count, int):
            raise Unsupported(reason)
        self.insist(self.t(count, INT64).equals(0).value, reason)
        return self.full(result.shape, 0, result.dtype)

    def fitted(self, x: Node, shape: Shape) -> Node:
        """`x` with dynamic extents as `shape` spells them. PyTorch has proved them equal."""
        for axis, (own, wanted) in enumerate(zip(x.shape, shape, strict=False)):
            if isinstance(own, Expr) or isinstance(wanted, Expr):
                x = self.slice(x, axis, 0, wanted)
        return x

    def _agreeing(self, operands: Sequence[Node]) -> tuple[Node, ...]:
        """Operands that broadcast, with one spelling for each dynamic extent."""
        spellings: dict[int, Size] = {}
        results = []
        for x in operands:
            axes = enumerate(x.shape, -x.rank)
            shape = tuple(n if n == 1 else spellings.setdefault(axis, n) for axis, n in axes)
            results.append(self.fitted(x, shape))
        return tuple(results)


def _specimen(example: Any) -> Any:
    if isinstance(example, torch.Tensor):
        return torch.empty((0,) * min(example.ndim, 1), dtype=example.dtype)
    return {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}.get(type(example), example)


def axis_of(x: Node, dim: int) -> int:
    return dim % max(x.rank, 1)
