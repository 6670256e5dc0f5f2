import gc
import os
import shutil

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def own_environment(tmp_path_factory):
    """Tests neither use nor fill the user's cache, and ignore the user's settings."""
    own = tmp_path_factory.getbasetemp()
    shared = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("TENSMITH_")]:
            patch.delenv(name)
        patch.setenv("TENSMITH_CACHE_DIR", str(shared / "cache"))
        yield


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def pytest_addoption(parser):
    parser.addoption("--require-programs", action="store_true", help="fail where `needs` skips")


def pytest_collection_finish():
    gc.freeze()  # Or each full collection walks all of torch and transformers.


def pytest_runtest_setup(item):
    for mark in item.iter_markers("needs"):
        if missing := [name for name in mark.args if not shutil.which(name)]:
            stop = pytest.fail if item.config.getoption("--require-programs") else pytest.skip
            stop(f"needs {' and '.join(missing)}, which .ci/run installs")
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
