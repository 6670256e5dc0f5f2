import pytest


@pytest.fixture(scope="session")
def runtime_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("runtime-cache")


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch, runtime_cache):
    monkeypatch.setenv("TENSMITH_CACHE_DIR", str(runtime_cache))
    monkeypatch.delenv("TENSMITH_THREADS", raising=False)
