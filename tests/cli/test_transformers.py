import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

import tensmith
from tensmith.cli.models import repository
from tensmith.cli.models.huggingface import from_transformers
from tensmith.cli.shapes import parse_input_shape

SMALL = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 32,
    "initializer_range": 0.5,
}
TOKENS = torch.tensor([[3, 1, 4, 1, 5, 9], [2, 6, 5, 3, 5, 8]])
MASK = torch.tensor([[1, 1, 1, 1, 0, 0], [0, 1, 1, 1, 1, 1]])

pytestmark = pytest.mark.usefixtures("cli")


def save(architecture, **settings):
    torch.manual_seed(0)
    model = architecture(architecture.config_class(**settings)).eval().requires_grad_(False)
    model.save_pretrained("tiny")
    return model


def write_json(name, content):
    path = Path("tiny", name)
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))


def edit_config(**changes):
    write_json("config.json", json.loads(Path("tiny/config.json").read_text()) | changes)


def save_sentence_model(pooling, *later):
    modules = [
        {"path": f"{index}_{kind}" if index else "", "type": f"sentence_transformers.models.{kind}"}
        for index, kind in enumerate(("Transformer", "Pooling", *later))
    ]
    model = save(transformers.BertModel, vocab_size=20, **SMALL)
    write_json("modules.json", modules)
    write_json("1_Pooling/config.json", pooling)
    return model


def load(*shapes):
    return from_transformers("tiny", [parse_input_shape(shape) for shape in shapes])


def unpadded_states(model):
    states = model(TOKENS, MASK).last_hidden_state
    return [row[mask.bool()].numpy() for row, mask in zip(states, MASK, strict=True)]


def assert_close(result, expected):
    assert np.abs(np.asarray(expected)).max() > 0.01
    np.testing.assert_allclose(result, expected, rtol=1e-4, atol=2e-5)


def test_a_decoder_compiles_with_its_head_and_no_cache(cli):
    model = save(transformers.GPT2LMHeadModel, vocab_size=20, n_embd=16, n_layer=1, n_head=2)
    assert "--input-shape input_ids=1x128" in cli.fails("compile", "tiny")
    cli.succeeds("compile", "tiny", "--input-shape", "2x6")
    mask = MASK.sort(descending=True).values
    results = tensmith.load("tiny.tsm")(TOKENS.numpy(), mask.numpy())
    assert list(results) == ["logits"]
    assert_close(results["logits"], model(TOKENS, attention_mask=mask).logits)


def test_a_sentence_model_compiles_with_its_pooling_dense_and_normalisation(cli):
    model = save_sentence_model({"pooling_mode_mean_tokens": True}, "Dense", "Normalize")
    dense = {"in_features": 16, "out_features": 5, "bias": True}
    write_json(
        "2_Dense/config.json", dense | {"activation_function": "torch.nn.modules.activation.Tanh"}
    )
    weight, bias = torch.randn(5, 16) / 4, torch.randn(5)
    safetensors.torch.save_file(
        {"linear.weight": weight, "linear.bias": bias}, "tiny/2_Dense/model.safetensors"
    )
    assert "mean pooling, dense, normalize" in cli.succeeds("compile", "tiny", "--input-shape=2x6")

    means = np.stack([states.mean(0) for states in unpadded_states(model)])
    expected = np.tanh(means @ weight.numpy().T + bias.numpy())
    expected /= np.linalg.norm(expected, axis=1, keepdims=True)
    loaded = tensmith.load("tiny.tsm")
    assert_close(loaded(input_ids=TOKENS.numpy(), attention_mask=MASK.numpy()), expected)


@pytest.mark.parametrize(
    ("pooling", "meaning"),
    [
        ({"pooling_mode": "lasttoken"}, lambda x: x[-1]),
        ({"pooling_mode_mean_sqrt_len_tokens": True}, lambda x: x.sum(0) / len(x) ** 0.5),
        ({"pooling_mode": "weightedmean"}, lambda x: np.average(x, 0, np.arange(len(x)) + 1)),
        ({"pooling_mode": ["mean", "cls"]}, lambda x: np.r_[x.mean(0), x[0]]),
        (
            {"pooling_mode_max_tokens": True, "pooling_mode_cls_token": True},
            lambda x: np.r_[x[0], x.max(0)],
        ),
    ],
)
def test_each_pooling_ignores_padding_at_either_end(pooling, meaning):
    expected = [meaning(states) for states in unpadded_states(save_sentence_model(pooling))]
    with torch.no_grad():
        assert_close(load("2x6").eager(TOKENS, MASK), expected)


@pytest.mark.parametrize(
    ("pooling", "later", "expected"),
    [
        ({}, ["LayerNorm"], "sentence_transformers.models.LayerNorm"),
        ({}, ["Pooling"], "Pooling in place 3"),
        ({"pooling_mode": "median"}, [], "'median'"),
        ({"include_prompt": False}, [], "include_prompt=False"),
    ],
)
def test_a_sentence_module_that_is_not_reproduced_is_refused(cli, pooling, later, expected):
    save_sentence_model(pooling, *later)
    assert expected in cli.fails("compile", "tiny", "--input-shape", "1x4")


def test_an_image_model_carries_its_shape():
    save(transformers.ViTForImageClassification, image_size=8, patch_size=4, **SMALL)
    subject = load()
    assert subject.inputs.kwargs["pixel_values"].shape == (1, 3, 8, 8)
    assert isinstance(subject.eager, transformers.ViTForImageClassification)
    write_json("preprocessor_config.json", {"size": {"height": 4, "width": 16}})
    assert load().inputs.kwargs["pixel_values"].shape == (1, 3, 4, 16)


def test_text_inputs_are_valid_and_varied():
    save(transformers.BertForSequenceClassification, vocab_size=20, **SMALL)
    assert "token_type_ids" in load("1x8").remarks[0]
    subject = load("8x64", "token_type_ids=8x64")
    values = {name: tensor.unique().tolist() for name, tensor in subject.inputs.kwargs.items()}
    assert values == {
        "input_ids": list(range(20)),
        "attention_mask": [0, 1],
        "token_type_ids": [0, 1],
    }
    assert not subject.remarks


def test_a_head_without_weights_is_refused(cli):
    save(transformers.BertModel, vocab_size=20, **SMALL)
    edit_config(architectures=["BertForSequenceClassification"])
    assert "classifier.bias" in cli.fails("compile", "tiny", "--input-shape", "1x4")


@pytest.mark.parametrize("changes", [{"model_type": "own"}, {"architectures": ["OwnModel"]}])
def test_a_models_own_code_is_not_run(cli, changes):
    save(transformers.BertModel, vocab_size=20, **SMALL)
    Path("tiny/own.py").write_text("open('ran', 'w')")
    edit_config(auto_map={"AutoConfig": "own.Config", "AutoModel": "own.OwnModel"}, **changes)
    assert "own code is never run" in cli.fails("compile", "tiny", "--input-shape", "1x4")


def test_a_damaged_folder_is_explained(cli):
    save(transformers.BertModel, vocab_size=20, **SMALL)
    assert "no input 'tokens'" in cli.fails("compile", "tiny", "--input-shape", "tokens=1x4")
    assert "fails in eager" in cli.fails("compile", "tiny", "--input-shape", "1x600")
    Path("tiny/model.safetensors").write_bytes(b"short")
    assert "cannot load tiny" in cli.fails("compile", "tiny", "--input-shape", "1x4")
    Path("tiny/config.json").write_text("{")
    assert "is not JSON" in cli.fails("compile", "tiny", "--input-shape", "1x4")


def test_a_mirror_that_lacks_a_file_is_told_from_one_that_fails(monkeypatch):
    def download(*_):
        cause = OSError()
        cause.response = SimpleNamespace(status_code=status)
        raise repository.LocalEntryNotFoundError("not here") from cause

    monkeypatch.setattr(repository, "hf_hub_download", download)
    status = 404
    assert repository.Repository("nobody/nothing").json("", "modules.json") is None
    status = 503
    with pytest.raises(tensmith.TensmithError, match=r"out of reach.*modules\.json"):
        repository.Repository("nobody/nothing").json("", "modules.json")
