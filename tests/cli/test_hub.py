"""Models by name, from a cache that is laid out as the hub's client does it."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub.constants
import pytest
import transformers
from cli.tiny import MASK, SMALL, TOKENS, assert_close, load, save, save_sentence_model, write_json

from tensmith import TensmithError
from tensmith.models import repository
from tensmith.models.sources import parse_source

OLD, NEW = "a" * 40, "b" * 40
MODEL = Path("cache/models--org--name")


@pytest.fixture(autouse=True)
def offline(cli, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(Path("cache").absolute()))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


def cache(commit, branch="main"):
    (MODEL / "refs").mkdir(parents=True, exist_ok=True)
    (MODEL / "refs" / branch).write_text(commit)
    shutil.move("tiny", MODEL / "snapshots" / commit)


def result_of(name):
    return load(name=name).eager(TOKENS, MASK, 0 * MASK)


def test_a_cached_model_loads_offline_at_any_revision(cli):
    models = {}
    for commit, branch, labels in (OLD, "v1", 3), (NEW, "main", 2):
        settings = {"vocab_size": 20, "num_labels": labels} | SMALL
        models[commit] = save(transformers.BertForSequenceClassification, **settings)
        cache(commit, branch)
    for suffix, commit in ("", NEW), ("@v1", OLD), (f"@{OLD}", OLD):
        result = result_of(f"hf:org/name{suffix}").logits.detach()
        assert_close(result, models[commit](TOKENS, MASK).logits)
    assert f"This is hf:org/name@{OLD}." in load(name="hf:org/name@v1").remarks
    assert parse_source("hf:org/name@refs/pr/1").name == "name"
    assert "lacks config.json of org/name@v2" in cli.fails("compile", "hf:org/name@v2")
    assert "hf:ORG/NAME@REVISION" in cli.fails("compile", "hf:org/name@")
    assert "is a folder here" in cli.fails("compile", "hf:cache@v1")


def test_a_cached_sentence_model_loads_offline_only_if_it_is_whole(cli):
    save_sentence_model({}, "Normalize")
    write_json("sentence_bert_config.json", {"max_seq_length": 8})
    expected = result_of("tiny").detach()
    cache(NEW)
    assert_close(result_of("hf:org/name").detach(), expected)
    snapshot = MODEL / "snapshots" / NEW
    (snapshot / "sentence_bert_config.json").unlink()
    assert "lacks sentence_bert_config.json" in cli.fails("compile", "hf:org/name")

    (snapshot / "modules.json").unlink()  # as transformers leaves it
    message = cli.fails("compile", "hf:org/name")
    assert "whether this is a sentence encoder" in message
    assert "last_hidden_state" in result_of(message.split()[-1])


def test_a_mirror_that_lacks_a_file_is_told_from_one_that_fails(monkeypatch):
    def download(location, name, revision):
        if name == "config.json":
            return MODEL / "snapshots" / NEW / name
        cause = OSError()
        cause.response = SimpleNamespace(status_code=status)
        raise repository.LocalEntryNotFoundError("not here") from cause

    save(transformers.BertModel, vocab_size=20, **SMALL)
    cache(NEW)
    with monkeypatch.context() as online:
        online.setattr(repository, "hf_hub_download", download)
        online.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        status = 503
        with pytest.raises(TensmithError, match=r"out of reach.*modules\.json"):
            repository.Repository("org/name").json("", "modules.json", must_know=False)
        status = 404
        assert repository.Repository("org/name").json("", "modules.json") is None
    assert "last_hidden_state" in result_of("hf:org/name")  # The cache now knows.
