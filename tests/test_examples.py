"""The programs in `examples/` and in the builder's manual."""

import re
import runpy
from pathlib import Path

import pytest

import tensmith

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


@pytest.mark.parametrize(
    "path", sorted((ROOT / "examples" / "kernels").glob("*.py")), ids=lambda x: x.stem
)
def test_kernels(path, capsys):
    runpy.run_path(str(path), run_name="__main__")
    assert "agrees with PyTorch" in capsys.readouterr().out


def test_the_kernels_manual(tmp_path, capsys):
    text = (ROOT / "docs" / "kernels.md").read_text()
    (code,) = re.findall(r"```python\n(.*?)```", text, re.S)
    (tmp_path / "manual.py").write_text(code)
    runpy.run_path(str(tmp_path / "manual.py"))
    assert f"# {capsys.readouterr().out}" in code
    assert [name for name in tensmith.language.__all__ if f"`{name}`" not in text] == []


def test_the_builders_manual(capsys):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "builder.md").read_text(), re.S)
    exec(code, {})
    assert f"# {capsys.readouterr().out}" in code
