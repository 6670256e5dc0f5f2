import encoders
import pytest
from cli.conftest import cli  # noqa: F401

from tensmith.tasks import Embedder

MODES = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]


@pytest.fixture(scope="session")
def pipeline(tmp_path_factory):
    return encoders.save_pipeline(tmp_path_factory.mktemp("pipeline"), MODES, include_prompt=False)


@pytest.fixture(scope="session")
def embedder_file(pipeline, tmp_path_factory):
    path = tmp_path_factory.mktemp("embedder") / "embedder.tsm"
    Embedder(pipeline).save(path)
    return path
