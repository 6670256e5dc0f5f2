import pytest
from profiles import Net, rows

import tensmith
from tensmith import profiler


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    profiler.finalize()


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("net") / "net.tsm"
    tensmith.compile(Net(), (rows(),), threads=2).save(path)
    return path


@pytest.fixture
def loaded(saved):
    return tensmith.load(saved)
