import importlib
import itertools
import textwrap
from pathlib import Path

import pytest

HEAD = "import tensmith\nimport tensmith.language as tl\n"


@pytest.fixture
def define(tmp_path):
    """Runs text as a file, whose first line is line 3, and gives its names."""
    numbers = itertools.count()

    def run(text, head=HEAD):
        path = tmp_path / f"demo{next(numbers) or ''}.py"
        path.write_text(head + textwrap.dedent(text).lstrip("\n"), "utf-8")
        names = {"__name__": path.stem}
        exec(compile(path.read_bytes(), path, "exec"), names)
        return names

    return run


@pytest.fixture(scope="session")
def examples():
    folder = Path(__file__).parents[2] / "examples" / "kernels"
    names = {}
    for path in folder.glob("*.py"):
        names |= vars(importlib.import_module(f"examples.kernels.{path.stem}"))
    return names


@pytest.fixture(params=["compiled", "interpreted"])
def either_way(request, monkeypatch):
    monkeypatch.setenv("TENSMITH_INTERPRET", str(int(request.param == "interpreted")))
