from pathlib import Path

import pytest
from cli.conftest import cli, write  # noqa: F401


@pytest.fixture
def neutron_double(monkeypatch):
    folder = Path(__file__).with_name("double")
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=":")
