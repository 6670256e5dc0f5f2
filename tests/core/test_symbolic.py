"""Simplified index arithmetic against plain integers."""

import operator

from hypothesis import given, settings
from hypothesis import strategies as st

from tensmith.core import symbolic
from tensmith.core.shapes import flatten, reindex, unflatten
from tensmith.core.symbolic import Dimension, Symbol, at_most, bounds, evaluate, stride

LENGTH = Dimension("L", 1, 9, 4)
SYMBOLS = {"L": LENGTH, "t": Symbol("t", 0, LENGTH.expr - 1), "i": Symbol("i", 0, 7)}
SYMBOLS["d"] = Symbol("d", -3, 20)
FUNCTIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, **symbolic.FUNCTIONS}
PLAIN = {**FUNCTIONS, "min": min, "max": max}

divisors = st.sampled_from([1, 2, 3, 4, 8, 12, 16, "L", ("*", "L", 2), ("+", "L", 1)])
formulas = st.recursive(
    st.sampled_from(list(SYMBOLS)) | st.integers(-9, 17),
    lambda inner: (
        st.tuples(st.sampled_from(["+", "+", "-", "*", "min", "max"]), inner, inner)
        | st.tuples(st.just("*"), inner, divisors)
        | st.tuples(st.sampled_from(["//", "%"]), inner, divisors)
    ),
    max_leaves=8,
)


@st.composite
def points(draw):
    length = draw(st.integers(1, 9))
    t, i, d = (draw(st.integers(*ends)) for ends in ((0, length - 1), (0, 7), (-3, 20)))
    return {"L": length, "t": t, "i": i, "d": d}


def compute(formula, values, functions):
    if isinstance(formula, tuple):
        name, *operands = formula
        return functions[name](*(compute(x, values, functions) for x in operands))
    return values.get(formula, formula)


def simplified(formula):
    return compute(formula, {name: symbol.expr for name, symbol in SYMBOLS.items()}, FUNCTIONS)


def value_at(size, point):
    return evaluate(size, {SYMBOLS[name]: value for name, value in point.items()})


@settings(max_examples=1500)
@given(formulas, points())
def test_simplifying_keeps_the_value_and_bounds_hold(formula, point):
    size, expected = simplified(formula), compute(formula, point, PLAIN)
    assert value_at(size, point) == value_at(symbolic.recombine(size), point) == expected
    assert bounds(size)[0] <= expected <= bounds(size)[1]
    assert expected <= value_at(symbolic.ceiling(size), point)


@settings(max_examples=500)
@given(formulas, formulas, points())
def test_what_is_proved_is_true(left, right, point):
    if at_most(simplified(left), simplified(right)):
        assert compute(left, point, PLAIN) <= compute(right, point, PLAIN)


def test_splitting_and_joining_an_index_leaves_it_linear():
    position = Symbol("p", 0, 6 * 7 * LENGTH.expr - 1)
    shape = (6, LENGTH.expr, 7)
    assert stride(flatten(unflatten(position.expr, shape), shape), position) == 1


@given(st.lists(st.integers(1, 4), min_size=1, max_size=5), st.randoms(use_true_random=False))
def test_a_reshape_keeps_each_element_at_its_position(factors, random):
    def grouped():
        shape = [1]
        for factor in random.sample(factors, len(factors)):
            shape += [1] * random.randint(0, 1)
            shape[-1] *= factor
        return tuple(shape)

    old, new = grouped(), grouped()
    index = tuple(random.randrange(extent) for extent in old)
    assert flatten(reindex(index, old, new), new) == flatten(index, old)
