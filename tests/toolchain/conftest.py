import tempfile

import pytest


@pytest.fixture
def cache_folder(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def temporary(tmp_path):
    (tmp_path / "temporary").mkdir()
    return tmp_path / "temporary"


@pytest.fixture(autouse=True)
def own_folders(monkeypatch, cache_folder, temporary):
    monkeypatch.setenv("TENSMITH_CACHE_DIR", str(cache_folder))
    monkeypatch.setenv("TMPDIR", str(temporary))
    monkeypatch.setattr(tempfile, "tempdir", None)
    monkeypatch.delenv("CC", raising=False)
