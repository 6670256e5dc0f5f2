import pytest
from runtime.handmade import with_fields

from tensmith.runtime.tsm import write_artifact


@pytest.fixture(scope="session")
def runtime_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("runtime-cache")


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch, runtime_cache):
    monkeypatch.setenv("TENSMITH_CACHE_DIR", str(runtime_cache))
    monkeypatch.delenv("TENSMITH_THREADS", raising=False)


@pytest.fixture
def saved(tmp_path):
    def save(artifact, name="m.tsm", **fields):
        write_artifact(with_fields(artifact, **fields), tmp_path / name)
        return tmp_path / name

    return save
