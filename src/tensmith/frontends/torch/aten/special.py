"""`torch.special`, and the functions that take a float's bits apart."""

import math
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np

from tensmith.core.dtypes import FLOAT64, INT32, DType
from tensmith.core.terms import Term
from tensmith.frontends.torch.aten.pointwise import formula, with_sign_of
from tensmith.frontends.torch.aten.table import Builder, Operand, axis_of, imports
from tensmith.frontends.torch.problems import Unsupported
from tensmith.graph import ops, special
from tensmith.graph.formulas import power
from tensmith.graph.ir import Node

_HIGHEST_POLYGAMMA = 24
_ZETA_TERMS = 12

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
def _zeta(g: Builder, exponent: Operand, start: Operand) -> Any:
    """Hurwitz's. The terms of a negative `q` are the difference of two more such sums."""
    s, q, rank = g.t(exponent).to(FLOAT64), g.t(start).to(FLOAT64), len(g.shape)
    fraction, part = q - q.call("floor"), g.term(g.iota(3, rank + 1))
    starts = part.equals(0).pick((q < 0).pick(fraction, q), 1 - part.equals(1).pick(fraction, q))
    step = g.t(g.iota(_ZETA_TERMS + 1, rank), FLOAT64)
    terms = power(starts + step, -s)
    tails = special.zeta_tail(s, starts + _ZETA_TERMS, 10)
    terms = ((step < _ZETA_TERMS) | terms.equals(0)).pick(terms, terms * tails)
    is_flipped = part.equals(2).differs((s * 0.5).call("floor").differs(s * 0.5))
    terms = part.equals(0).pick(terms, (q < 0).pick(is_flipped.pick(-terms, terms), 0))
    total = g.term(g.reshape(g.reduce("add", terms.value, [0, 1]), g.shape))
    total = ((q < 0) & s.call("floor").differs(s)).pick(math.nan, total)
    total = ((q <= 0) & q.call("floor").equals(q)).pick(math.inf, total)
    return (s < 1).pick(math.nan, s.equals(1).pick(math.inf, total)).to(g.dtype).value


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
    x, form = g.term(number), ml_dtypes.finfo(number.dtype)
    is_subnormal = abs(x) < float(form.smallest_normal)
    bits = _bits(g, abs(is_subnormal.pick(x * 2.0**form.nmant, x)), x.dtype)
    exponent = (bits >> form.nmant) + form.minexp
    size = g.t(g.add(ops.Bitcast(x.dtype), (bits - (exponent << form.nmant)).value))
    exponent = is_subnormal.pick(exponent - form.nmant, exponent).to(INT32)
    is_plain = (abs(x) > 0) & (abs(x) < math.inf)
    return [is_plain.pick(with_sign_of(size, x), x).value, is_plain.pick(exponent, 0).value]
