"""Operators on complex tensors, which become operators on their real and imaginary parts.

An operator with a complex operand or result takes its rule from a table of its own, and so is
refused unless it is named there. A rule joins its result, and the next one takes it apart again
(`graph/pairs.py`), so a chain of them fuses as real arithmetic does.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx

from tensmith.core.complex import Complex
from tensmith.core.dtypes import BOOL, PART, DType
from tensmith.frontends.torch import internals
from tensmith.frontends.torch.aten import complex_maths
from tensmith.frontends.torch.aten.table import (
    RULES,
    Builder,
    Rule,
    axis_of,
    imports,
    operator_named,
)
from tensmith.frontends.torch.problems import Unsupported
from tensmith.graph import ops
from tensmith.graph.formulas import per_channel
from tensmith.graph.ir import Node, TensorType
from tensmith.graph.pairs import is_paired, paired, unpaired
from tensmith.graph.transcendental import atan2

COMPLEX_RULES: dict[Any, Callable[..., Any]] = {}


def complex_rule(node: fx.Node) -> Callable[..., Any] | None:
    """The rule for a call that involves complex numbers. None for any other call."""
    values = [x.meta.get("val") for x in (node, *node.all_input_nodes)]
    leaves = internals.tree_leaves([values, node.args, node.kwargs])
    if not any(isinstance(x, complex) or (torch.is_tensor(x) and x.is_complex()) for x in leaves):
        return None
    is_rule_for_reals = node.target in RULES or not isinstance(node.target, internals.Operator)
    if is_rule_for_reals and node.target not in COMPLEX_RULES:
        raise Unsupported("it is not supported for complex numbers")
    return COMPLEX_RULES.get(node.target)


def imports_complex(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        COMPLEX_RULES.update(dict.fromkeys(map(operator_named, names), rule))
        return rule

    return register


def _part_type(g: Builder) -> DType:
    return PART.get(g.dtype, g.dtype)


def pairs_of(g: Builder, z: Node) -> Node:
    is_joined = isinstance(z.op, ops.AsComplex) and not z.after
    return z.operands[0] if is_joined else g.add(ops.AsReal(), z)


def split(g: Builder, x: Any, dtype: DType | None = None) -> Complex:
    """Any tensor or number, with parts of `dtype`, which is that of the result's unless given."""
    dtype = _part_type(g) if dtype is None else dtype
    if isinstance(x, Node) and x.dtype in PART:
        return Complex(*(part.to(dtype) for part in unpaired(g, pairs_of(g, x)).parts))
    real, imag = (x.real, x.imag) if isinstance(x, complex) else (x, 0)
    zero = g.broadcast(g.literal(imag, dtype), x.shape if isinstance(x, Node) else ())
    return Complex(g.t(real, dtype), g.term(zero))


def joined(g: Builder, z: Complex) -> Node:
    return g.add(ops.AsComplex(), paired(g, z))


def _own(g: Builder, z: Node) -> Complex:
    return split(g, z, PART[z.dtype])


def _real(name: str, g: Builder, *arguments: Any) -> Any:
    """By the rule for reals, which is to give one part of each result."""
    types = g.result_types
    g.result_types = lambda: [
        x and TensorType(PART.get(x.dtype, x.dtype), x.shape) for x in types()
    ]
    try:
        return RULES[operator_named(name)](g, *arguments)
    finally:
        g.result_types = types


def _part_by_part(name: str, data: Sequence[int], g: Builder, *arguments: Any) -> Any:
    """`data` has the positions of the arguments that hold values. The others are settings."""
    # The result's type cannot be asked for yet, if the rule is to bind its size.
    is_same = isinstance(arguments[0], Node) and name not in _SUMS
    dtype = (PART.get(arguments[0].dtype) if is_same else None) or _part_type(g)

    def part(number: int, x: Any) -> Any:
        if isinstance(x, list):
            return [part(number, item) for item in x]
        if isinstance(x, int | float | complex):
            return (x.real, x.imag)[number]
        return split(g, x, dtype).parts[number].value

    real, imag = (
        _real(name, g, *(part(number, x) if n in data else x for n, x in enumerate(arguments)))
        for number in range(2)
    )
    if g.expected and g.dtype not in PART:
        raise Unsupported("it would drop the imaginary parts")
    if isinstance(real, list):
        return [joined(g, Complex(g.term(a), g.term(b))) for a, b in zip(real, imag, strict=True)]
    return joined(g, Complex(g.term(real), g.term(imag)))


_SUMS = ("sum.dim_IntList", "mean", "mean.dim", "cumsum")  # which may be given a type
# The operators that only move or add up values, by the positions of the arguments that hold those.
_LINEAR = {
    (0,): (
        *("view", "view_copy", "_unsafe_view", "unsqueeze", "squeeze.dim", "squeeze.dims"),
        *("expand", "slice.Tensor", "narrow_copy", "select.int"),
        *("unbind_copy.int", "split_with_sizes", "flip", "repeat", "cat", "diagonal", "unfold"),
        *("as_strided", "as_strided_copy", "resize", "resize_as", "neg", "im2col"),
        *(f"{edge}_pad{n}d" for edge in ("reflection", "replication") for n in (1, 2, 3)),
        *("embedding", "index_select", "gather", "take", "index.Tensor", "_unsafe_index.Tensor"),
        *(*_SUMS, "masked_select", "scalar_tensor", "prims::scalar_tensor"),
    ),
    (0, 1): ("slice_scatter", "select_scatter", "diagonal_scatter", "as_strided_scatter"),
    (0, 2): ("constant_pad_nd", "index_put", "_unsafe_index_put", "put", "masked_scatter"),
    (0, 3): ("scatter.src", "scatter.value", "scatter_add", "index_copy"),
    (1,): ("full",),
    (1, 2): ("where.self",),
}
for _data, _names in _LINEAR.items():
    for _name in _names:
        imports_complex(_name)(partial(_part_by_part, _name, _data))


@imports_complex("permute", "permute_copy")
def _permute(g: Builder, z: Node, dims: Sequence[int]) -> Any:
    """Pairs that are in memory stay pairs, which a transform can then write in the new order."""
    pairs = pairs_of(g, z)
    if is_paired(pairs):
        return _part_by_part("permute", (0,), g, z, dims)
    return g.add(ops.AsComplex(), g.permute(pairs, [*(axis_of(z, dim) for dim in dims), z.rank]))


@imports_complex("index_add")
def _index_add(g: Builder, x: Node, dim: int, index: Node, source: Node, alpha: Any) -> Any:
    scaled = joined(g, _scaled(g, split(g, source), alpha))
    return _part_by_part("index_add", (0, 3), g, x, dim, index, scaled, 1)


@imports_complex("alias", "clone", "detach", "lift_fresh_copy", "_to_copy")
@imports_complex("prims::convert_element_type")
def _convert(g: Builder, x: Any, *_: Any) -> Node:
    """To a real type the imaginary part is dropped, but to a bool it counts."""
    if isinstance(x, Node) and x.dtype == g.dtype:
        return x
    if g.dtype in PART:
        return joined(g, split(g, x))
    if not (isinstance(x, Node) and x.dtype in PART):
        return g.operand(x.real if isinstance(x, complex) else x)
    return _truth(g, x) if g.dtype == BOOL else g.operand(_own(g, x).real.value)


@imports_complex("copy", "full_like")
def _overwrite(g: Builder, old: Node, new: Any, *_: Any) -> Any:
    if g.dtype in PART:
        return _part_by_part("copy", (1,), g, old, new)
    return _real("copy", g, old, _convert(g, new))


@imports_complex("empty.memory_format", "empty_strided", "empty_permuted", "new_empty_strided")
def _empty(g: Builder, *_: Any) -> Node:
    return g.broadcast(_convert(g, 0), g.shape)


def _truth(g: Builder, x: Any) -> Any:
    if not (isinstance(x, Node) and x.dtype in PART):
        return x
    real, imag = _own(g, x).parts
    return (real.differs(0) | imag.differs(0)).value


def _on_truth(name: str, g: Builder, *arguments: Any) -> Any:
    return _real(name, g, *(_truth(g, x) for x in arguments))


for _name in (
    "_assert_tensor_metadata",
    *("any", "any.dim", "any.dims", "nonzero", "nonzero_static"),
    *("logical_not", "logical_and", "logical_or", "logical_xor"),
):
    imports_complex(_name)(partial(_on_truth, _name))


# Between reals and complex numbers

imports_complex("view_as_real")(pairs_of)
imports_complex("view_as_complex")(lambda g, x: g.add(ops.AsComplex(), g.fitted(x, (*g.shape, 2))))
imports_complex("complex")(lambda g, a, b: joined(g, Complex(g.term(a), g.term(b))))
imports_complex("polar")(
    lambda g, r, angle: joined(g, complex_maths.polar(g.term(r), g.term(angle)))
)
imports_complex("abs")(lambda g, z: complex_maths.modulus(_own(g, z)).value)
imports_complex("angle")(lambda g, z: atan2(*_own(g, z).parts[::-1]).value)


@imports("angle")
def _angle_of_real(g: Builder, x: Node) -> Any:
    a = g.t(x)
    return a.differs(a).pick(a, (a < 0).pick(g.t(torch.pi), 0)).value


imports("_neg_view")(lambda g, x: g.apply("negate", x))


@imports_complex("isnan")
def _isnan(g: Builder, z: Node) -> Any:
    a, b = _own(g, z).parts
    return (a.differs(a) | b.differs(b)).value


@imports_complex("isinf")
def _isinf(g: Builder, z: Node) -> Any:
    a, b = _own(g, z).parts
    return (abs(a).equals(torch.inf) | abs(b).equals(torch.inf)).value


def _compare(is_equal: bool, g: Builder, a: Any, b: Any) -> Any:
    dtype = PART[g.promoted_type()]
    x, y = split(g, a, dtype), split(g, b, dtype)
    same = x.real.equals(y.real) & x.imag.equals(y.imag)
    return (same if is_equal else ~same).value


imports_complex("eq.Tensor", "eq.Scalar")(partial(_compare, True))
imports_complex("ne.Tensor", "ne.Scalar")(partial(_compare, False))


# Arithmetic


def _formula(function: Callable[..., Complex], g: Builder, *arguments: Any) -> Node:
    return joined(g, function(*(split(g, x) for x in arguments)))


_FORMULAS: dict[str, Callable[..., Complex]] = {
    "_conj": Complex.conjugate,
    "_conj_physical": Complex.conjugate,
    "mul.Tensor": Complex.__mul__,
    "mul.Scalar": Complex.__mul__,
    "div.Tensor": complex_maths.divide,
    "div.Scalar": complex_maths.divide,
    "pow.Tensor_Tensor": complex_maths.power,
    "pow.Scalar": complex_maths.power,
    "_neg_view": Complex.__neg__,
    **complex_maths.FUNCTIONS,
}
for _name, _function in _FORMULAS.items():
    imports_complex(_name)(partial(_formula, _function))


def _scaled(g: Builder, z: Complex, factor: Any) -> Complex:
    return z if factor == 1 else z * split(g, factor)


@imports_complex("add.Tensor", "add.Scalar")
def _add(g: Builder, a: Any, b: Any, alpha: Any) -> Node:
    return joined(g, split(g, a) + _scaled(g, split(g, b), alpha))


@imports_complex("sub.Tensor", "sub.Scalar")
def _subtract(g: Builder, a: Any, b: Any, alpha: Any) -> Node:
    return joined(g, split(g, a) - _scaled(g, split(g, b), alpha))


@imports_complex("div.Tensor_mode", "div.Scalar_mode")
def _divide(g: Builder, a: Any, b: Any, mode: str | None) -> Node:
    if mode:
        raise Unsupported("a complex quotient cannot be rounded")
    return _formula(complex_maths.divide, g, a, b)


@imports_complex("pow.Tensor_Scalar")
def _power(g: Builder, base: Node, exponent: Any) -> Any:
    if exponent == 0:
        return _overwrite(g, base, 1)
    if plain := complex_maths.PLAIN_POWERS.get(exponent):
        return _formula(plain, g, base)
    return _formula(complex_maths.power, g, base, exponent)


def _spread(name: str, g: Builder, z: Node, *settings: Any) -> Any:
    """A variance is that of the real parts plus that of the imaginary parts."""
    both = [_real("var.correction", g, x.value, *settings) for x in _own(g, z).parts]
    has_mean = isinstance(both[0], list)
    spreads, *means = zip(*both, strict=True) if has_mean else (both,)
    spread = g.apply("add", *spreads)
    spread = g.apply("sqrt", spread) if name.startswith("std") else spread
    return [spread, joined(g, Complex(*map(g.term, means[0])))] if has_mean else spread


for _name in ("var", "var_mean", "std", "std_mean"):
    imports_complex(f"{_name}.correction")(partial(_spread, _name))


# Products


def _product(g: Builder, a: Node, b: Node, multiply: Callable[[Node, Node], Node]) -> Complex:
    left, right = split(g, a).parts, split(g, b).parts
    ac, ad, bc, bd = (g.term(multiply(x.value, y.value)) for x in left for y in right)
    return Complex(ac - bd, ad + bc)


imports_complex("mm", "bmm")(lambda g, a, b: joined(g, _product(g, a, b, partial(_real, "mm", g))))


@imports_complex("linear")
def _linear(g: Builder, x: Node, weights: Node, bias: Node | None) -> Node:
    result = _product(g, x, weights, lambda a, b: _real("linear", g, a, b, None))
    return joined(g, result if bias is None else result + split(g, bias))


def _add_product(
    name: str, g: Builder, bias: Node, a: Node, b: Node, beta: Any, alpha: Any
) -> Node:
    unused = split(g, bias).real.value
    result = _scaled(g, _product(g, a, b, lambda x, y: _real(name, g, unused, x, y, 0, 1)), alpha)
    return joined(g, result if beta == 0 else result + _scaled(g, split(g, bias), beta))


for _name in ("addmm", "addmv", "addbmm"):
    imports_complex(_name)(partial(_add_product, _name))


@imports_complex("convolution")
def _convolution(g: Builder, x: Node, weights: Node, bias: Node | None, *settings: Any) -> Node:
    result = _product(g, x, weights, lambda a, b: _real("convolution", g, a, b, None, *settings))
    if bias is not None:
        result += Complex(*(g.term(per_channel(g, y.value, x.rank)) for y in split(g, bias).parts))
    return joined(g, result)
