"""Models as their users have them."""

import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import tensmith
from tensmith import TensmithError
from tensmith.models.sources import locate, parse_source
from tensmith.runtime.conversion import converted
from tensmith.runtime.manifest import TensorSpec


def make(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text("{}")


def found(text):
    source = parse_source(text)
    assert source == locate(text)[0]
    return source.location, source.name


def test_a_name_on_the_hub_needs_no_prefix(cli):
    assert found("timm/resnet18.a1_in1k") == ("timm/resnet18.a1_in1k", "resnet18.a1_in1k")
    assert found("gpt2") == found("hf:gpt2") == ("gpt2", "gpt2")
    assert parse_source("org/name@v1.0").revision == "v1.0"
    make("models/bert/config.json")
    for typo in ("models/bret", "./org/name", "/org/name", "org/model.pt", "a/b/c"):
        assert "is not a model" in cli.fails("compile", typo)


def test_a_file_stands_for_its_folder(cli):
    make("bert/config.json", "bert/model-00001-of-00002.safetensors", "bert/pytorch_model.bin")
    assert {found(str(x)) for x in Path("bert").iterdir()} == {("bert", "bert")}
    make("bert/onnx/model_quantized.onnx", "bert/other.safetensors")
    assert locate("bert/onnx/model_quantized.onnx")[0].location == str(Path("bert").absolute())
    assert "no model's definition" in cli.fails("compile", "bert/other.safetensors")


def test_a_trainers_folder_gives_its_best_checkpoint_or_its_last(cli):
    make(*(f"run/checkpoint-{n}/config.json" for n in (90, 100, 20)), "run/checkpoint-110/half")
    assert found("run") == ("run/checkpoint-100", "run")
    state = {"best_model_checkpoint": "/elsewhere/checkpoint-20"}
    Path("run/checkpoint-100/trainer_state.json").write_text(json.dumps(state))
    assert found("run")[0] == "run/checkpoint-20"
    make("run/config.json")
    assert found("run")[0] == "run"


def test_a_folder_of_the_hubs_cache(cli):
    root = "models--org--name"
    make(f"{root}/snapshots/aa/config.json")
    assert found(root) == found(f"{root}/snapshots/aa") == (f"{root}/snapshots/aa", "name")
    make(f"{root}/snapshots/bb/config.json", f"{root}/refs/main")
    assert "several revisions" in cli.fails("compile", root)
    Path(root, "refs/main").write_text("bb\n")
    assert found(root)[0] == f"{root}/snapshots/bb"


@pytest.mark.filterwarnings("ignore")
def test_pytorchs_files_are_told_apart_by_their_contents(cli):
    model, x = torch.nn.Linear(2, 3).eval(), torch.ones(1, 2)
    with Path("exported.pt").open("wb") as file:
        torch.export.save(torch.export.export(model, (x,)), file)
    cli.succeeds("compile", "exported.pt")
    np.testing.assert_allclose(tensmith.load("exported.tsm")([[1, 1]]), model(x).detach(), 1e-6)
    torch.save(model.state_dict(), "weights.pt2")
    torch.save(model.state_dict(), "old.pth", _use_new_zipfile_serialization=False)
    safetensors.torch.save_file(model.state_dict(), "model.safetensors")
    for name in ("weights.pt2", "old.pth", "model.safetensors"):
        assert "FILE.py:FACTORY" in cli.fails("compile", name).partition("no model's definition")[2]
    torch.jit.save(torch.jit.trace(model, x), "traced.pt")
    for command in ("compile", "bench", "serve"):
        assert "is a TorchScript file" in cli.fails(command, "traced.pt")


def test_a_mixed_list_keeps_its_large_integers():
    for given, dtype in (([2**63 + 1, 1], "uint64"), ([2**53 + 1, 1.0], "int64")):
        assert converted(given, TensorSpec("x", dtype, (2,))).tolist() == given


def test_a_loaded_model_lists_its_tensors_and_converts_what_it_can(pair):
    model, x = tensmith.load(pair[1]), np.arange(8, dtype=np.float32).reshape(2, 4)
    assert [(x.name, x.dtype, x.shape) for x in model.inputs] == [
        (name, "float32", (2, 4)) for name in ("left", "right")
    ]
    assert [x.name for x in model.outputs] == ["file", "gap"]
    for given in (
        x.tolist(),
        x.astype(int),
        x.astype(">f8"),
        x.astype(np.float16),
        torch.tensor(x).int(),
    ):
        assert np.array_equal(model(given, x / 2)["gap"], x / 2)
    assert model({"right": x * 0, "left": [[0.1] * 4] * 2})["gap"][0, 0] == np.float32(0.1)
    for given, message in (
        (x.astype(float) + 0.1, "0.1 would change"),
        (x.astype(int) + (1 << 24), "16777217 would change"),
        (x + 1j, "would change"),
        ([[1e300] * 4] * 2, "would change"),
        ([[1, 2], [3]], "differ in length"),
        ([["a"] * 4] * 2, "got list"),
    ):
        with pytest.raises(TensmithError, match=message):
            model(given, x)
