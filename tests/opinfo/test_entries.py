"""A draw of the table, which changes with each commit. `make test-all` runs all of it."""

import os
import re

import pytest
import rotation
import torch

from opinfo import harness, record
from tensmith.frontends.torch.aten import RULES
from tensmith.frontends.torch.aten.complex import COMPLEX_RULES
from tensmith.frontends.torch.decompositions import decompositions

EVERYTHING = bool(os.environ.get("ALL_OPERATORS"))
OTHER_DTYPES = (torch.float64, torch.float16, torch.bfloat16, torch.int64, torch.uint8, torch.bool)
NATIVE = [name for name in harness.names_for(torch.float32) if name not in record.known_gaps()]


def some(table, names, count):
    return names if EVERYTHING else rotation.drawn(table, names, count)


def draw(dtype, count):
    names = harness.names_for(dtype)
    if dtype != torch.float32:
        names = [name for name in names if name not in record.known_gaps()]
    return [pytest.param(name, dtype, id=f"{name}-{dtype}") for name in some(dtype, names, count)]


@pytest.mark.parametrize(("name", "dtype"), draw(torch.float32, 20))
def test_float32_is_right_or_a_known_gap(name, dtype):
    refusals = harness.check_entry(name, dtype, record.SAMPLES if EVERYTHING else 4)
    gap = record.known_gaps().get(name, [])
    assert sorted(refusals) == gap if EVERYTHING else refusals <= set(gap)


@pytest.mark.parametrize(("name", "dtype"), [x for dtype in OTHER_DTYPES for x in draw(dtype, 3)])
def test_other_types_are_right(name, dtype):
    refusals = harness.check_entry(name, dtype, 4)
    assert all(any(word in reason for word in record.REFUSED_IN_OTHER_TYPES) for reason in refusals)


@pytest.mark.parametrize("name", some("dynamic", NATIVE, 5))
def test_with_dynamic_sizes_an_entry_is_right_or_refused_for_them(name):
    refusals = harness.check_entry(name, torch.float32, 2, dynamic=True)
    assert all(re.search("dynamic|static|cannot trace", reason) for reason in refusals)


def test_a_wrong_rule_would_be_caught(monkeypatch):
    monkeypatch.setitem(RULES, torch.ops.aten.sin.default, RULES[torch.ops.aten.tanh.default])
    with pytest.raises(AssertionError, match="not close"):
        harness.check_entry("sin", torch.float32, 2)


def test_the_page_of_operators_is_current():
    assert record.PAGE.read_text() == record.page(record.known_gaps())


def test_every_core_operator_for_inference_is_native():
    aten = torch.ops.aten
    packets = (getattr(aten, name.partition("::")[2].partition(".")[0]) for name in _aten_names())
    core = {
        operator
        for packet in packets
        for operator in (getattr(packet, overload) for overload in packet.overloads())
        if torch.Tag.core in operator.tags and not operator._schema.is_mutable
    }
    native = {*RULES, *COMPLEX_RULES, *decompositions()}
    missing = {str(x).split(".")[1] for x in core - native}
    left_out = re.compile(r".*_backward|sym_.*")
    assert len(core) > 150 and not [name for name in missing if not left_out.fullmatch(name)]


def _aten_names():
    return [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")]
