"""`torch.special`, and the functions that take a float's bits apart."""

import math
from functools import partial
from typing import Any

import numpy as np

from tensmith.core.dtypes import INT32, DType, finfo
from tensmith.core.terms import Term
from tensmith.frontends.torch.aten.pointwise import formula
from tensmith.frontends.torch.aten.table import Builder, Operand, axis_of, imports
from tensmith.frontends.torch.problems import Unsupported
from tensmith.graph import ops, special
from tensmith.graph.formulas import with_sign_of
from tensmith.graph.ir import Node

_HIGHEST_POLYGAMMA = 24

formula("erfc")(special.erfc)
formula("erfinv")(special.erfinv)
formula("lgamma")(special.lgamma)
formula("digamma")(special.digamma)
formula("special_erfcx")(special.erfcx)
formula("special_log_ndtr")(special.log_ndtr)
formula("special_ndtri")(special.ndtri)
formula("i0", "special_modified_bessel_i0")(partial(special.bessel_i, 0, False))
formula("special_i1", "special_modified_bessel_i1")(partial(special.bessel_i, 1, False))
formula("special_i0e")(partial(special.bessel_i, 0, True))
formula("special_i1e")(partial(special.bessel_i, 1, True))


@imports("polygamma")
def _polygamma(g: Builder, n: int, x: Node) -> Any:
    if not 0 <= n <= _HIGHEST_POLYGAMMA:
        raise Unsupported(f"the order must be from 0 to {_HIGHEST_POLYGAMMA}")
    return special.polygamma(n, g.t(x)).value


@imports("special_zeta", "special_zeta.self_scalar", "special_zeta.other_scalar")
def _zeta(g: Builder, s: Operand, q: Operand) -> Any:
    return special.zeta(g, g.t(s), g.t(q)).value


def _incomplete_gamma(is_upper: bool, g: Builder, a: Node, x: Node) -> Any:
    return special.incomplete_gamma(g, is_upper, g.t(a), g.t(x)).value


imports("igamma")(partial(_incomplete_gamma, False))
imports("igammac")(partial(_incomplete_gamma, True))


@imports("logcumsumexp", "_logcumsumexp")
def _logcumsumexp(g: Builder, x: Node, dim: int) -> Node:
    return g.add(ops.Scan("logaddexp", axis_of(x, dim)), x) if x.rank else x


def _bits(g: Builder, x: Term, dtype: DType) -> Term:
    return g.term(g.add(ops.Bitcast(np.dtype(f"i{dtype.itemsize}")), x.to(dtype).value))


@imports("nextafter")
def _next_after(g: Builder, start: Node, goal: Node) -> Any:
    x, y, dtype = g.t(start), g.t(goal), g.narrow or g.dtype
    bits = _bits(g, abs(x), dtype)
    grows = x.equals(0) | (x < y).equals(x > 0)
    size = g.t(g.add(ops.Bitcast(dtype), grows.pick(bits + 1, bits - 1).value))
    moved = with_sign_of(size, x.equals(0).pick(y, x))
    return ((x < y) | (x > y)).pick(moved, x.equals(x).pick(y, x)).value


@imports("frexp.Tensor")
def _frexp(g: Builder, number: Node) -> list[Node]:
    x, form = g.term(number), finfo(number.dtype)
    is_subnormal = abs(x) < float(form.smallest_normal)
    bits = _bits(g, abs(is_subnormal.pick(x * 2.0**form.nmant, x)), x.dtype)
    exponent = (bits >> form.nmant) + form.minexp
    size = g.t(g.add(ops.Bitcast(x.dtype), (bits - (exponent << form.nmant)).value))
    exponent = is_subnormal.pick(exponent - form.nmant, exponent).to(INT32)
    is_plain = (abs(x) > 0) & (abs(x) < math.inf)
    return [is_plain.pick(with_sign_of(size, x), x).value, is_plain.pick(exponent, 0).value]
