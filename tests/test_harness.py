"""What decides which tests run: the draw by commit, and the skip without the hub."""

import errno
import subprocess
import time

import huggingface_hub.constants
import pytest
import rotation
import transformers
from hub import http, skipping_without_hub


@pytest.mark.needs("git")
def test_each_commit_has_a_draw_of_its_own(tmp_path, monkeypatch):
    def git(*words):
        author = ("-c", "user.name=A", "-c", "user.email=a@example.com", "-c", "commit.gpgsign=0")
        subprocess.run(["git", "-C", tmp_path, *author, *words], check=True)

    def draw():
        monkeypatch.setattr(rotation, "seed", rotation.seed_of_commit(tmp_path))
        return tuple(rotation.drawn("table", range(1000), 9))

    for name in ("GIT_DIR", "GIT_INDEX_FILE", "GIT_WORK_TREE"):  # as a hook has them
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    assert rotation.seed_of_commit(tmp_path) == rotation.OUTSIDE_GIT
    git("init")
    draws = {draw()}
    for message in ("first", "second"):
        git("commit", "--allow-empty", "-m", message)
        draws |= {draw(), draw()}
    assert len(draws) == 3


def outcome_of(action):
    try:
        with skipping_without_hub():
            action()
    except pytest.skip.Exception:
        return "skips"
    except OSError:
        return "fails"


@pytest.mark.parametrize(
    ("answer", "outcome"),
    [
        *((answer, "skips") for answer in ("offline", http.ConnectError, http.ReadTimeout, 503)),
        *((answer, "fails") for answer in (401, 403, 404)),
    ],
)
def test_only_a_hub_that_is_out_of_reach_skips(answer, outcome, tmp_path, monkeypatch):
    def send(transport, request):
        if isinstance(answer, int):
            return http.Response(answer)
        raise answer("no answer")

    monkeypatch.setattr(http.HTTPTransport, "handle_request", send)
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", answer == "offline")
    load = transformers.BertConfig.from_pretrained
    assert outcome_of(lambda: load("org/name", cache_dir=tmp_path)) == outcome


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.ENOENT, errno.EPIPE])
def test_an_error_of_this_machine_fails(number):
    def action():
        raise OSError(number, "not the hub's")

    assert outcome_of(action) == "fails"
