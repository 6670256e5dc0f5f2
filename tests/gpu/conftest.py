import pytest
import torch

pytest.importorskip("triton")

from gpu.harness import checked_accesses


@pytest.fixture(scope="session", autouse=True)
def own_triton_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.mktemp("triton")))
        patch.delenv("TRITON_INTERPRET", raising=False)
        yield


@pytest.fixture
def interpreter(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    with checked_accesses():
        yield


@pytest.fixture(params=["interpreted", pytest.param("hardware", marks=pytest.mark.gpu)])
def device(request):
    """Where a test's tensors go. Each such test runs in Triton's interpreter, and on a GPU."""
    if request.param == "interpreted":
        request.getfixturevalue("interpreter")
        yield "cpu"
    else:
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            yield "cuda"
