"""The programs in `examples/` and in the builder's manual."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def example(name):
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))


def test_streaming_fp8():
    error, peak = example("streaming_fp8")["main"]()
    assert 0.01 < error < 0.06 and peak == pytest.approx(1, abs=0.05)


def test_ordering_pass(capsys):
    example("ordering_pass")["main"]()
    assert capsys.readouterr().out.splitlines() == [
        "free: aten.mm.default | aten.add.Tensor aten.mul.Tensor",
        "ordered: aten.add.Tensor | aten.mm.default | aten.mul.Tensor",
    ]


def test_the_builders_manual(capsys):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "builder.md").read_text(), re.S)
    exec(code, {})
    assert f"# {capsys.readouterr().out}" in code
