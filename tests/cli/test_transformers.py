from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from cli.tiny import (
    LFS_POINTER,
    MASK,
    SMALL,
    TOKENS,
    assert_close,
    edit_config,
    load,
    ranges_of,
    save,
    save_sentence_model,
    save_tokenizer,
    write_json,
)

import tensmith
from tensmith import TensmithError

pytestmark = pytest.mark.usefixtures("cli")

PAIRS = ["the cat", "the mat sat"], ["sat on the mat", "cat"]


def unpadded_states(model):
    states = model(TOKENS, MASK).last_hidden_state
    return [row[mask.bool()].numpy() for row, mask in zip(states, MASK, strict=True)]


def test_a_decoder_compiles_with_its_head_and_no_cache(cli):
    model = save(transformers.GPT2LMHeadModel, vocab_size=20, n_embd=16, n_layer=1, n_head=2)
    assert ranges_of(load()) == {"batch": (1, 1024), "length": (1, 1024)}
    cli.succeeds("compile", "tiny", "--input-shape", "2x6")
    assert "(input_ids, attention_mask)" in repr(tensmith.load("tiny.tsm"))
    mask = MASK.sort(descending=True).values
    results = tensmith.load("tiny.tsm")(TOKENS.numpy(), mask.numpy())
    assert list(results) == ["logits"]
    assert_close(results["logits"], model(TOKENS, attention_mask=mask).logits)


@pytest.mark.long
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
        assert_close(load("2x6").eager(TOKENS, MASK, 0 * MASK), expected)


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
    subject = load("8x64", "token_type_ids=8x64")
    values = {name: tensor.unique().tolist() for name, tensor in subject.inputs.kwargs.items()}
    assert values == {
        "input_ids": list(range(20)),
        "attention_mask": [0, 1],
        "token_type_ids": [0, 1],
    }
    assert not subject.defaults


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


@pytest.mark.long
def test_a_model_for_pairs_needs_its_segments_at_any_size(cli):
    settings = {"vocab_size": 20, "num_labels": 1, "max_position_embeddings": 24} | SMALL
    model, tokenizer = (
        save(transformers.BertForSequenceClassification, **settings),
        save_tokenizer(),
    )
    assert "for pairs" in cli.succeeds("compile", "tiny")
    assert "batch 1..1024, length 1..24" in cli.succeeds("inspect", "tiny.tsm")
    loaded = tensmith.load("tiny.tsm")
    for pairs in (PAIRS, (["cat"], ["mat"]), (["cat " * 30] * 40, ["mat"] * 40)):
        tokens = tokenizer(
            *pairs, padding=True, truncation=True, max_length=24, return_tensors="pt"
        )
        assert_close(loaded(**tokens)["logits"], model(**tokens).logits)
    with pytest.raises(TensmithError, match="'token_type_ids' is missing"):
        loaded(TOKENS, MASK)


@pytest.mark.long
def test_segments_are_optional_for_other_models(cli):
    model = save(transformers.BertForSequenceClassification, vocab_size=20, **SMALL)
    cli.succeeds("compile", "tiny")
    loaded, segments = tensmith.load("tiny.tsm"), (TOKENS > 3).long()
    single, paired = model(TOKENS, MASK).logits, model(TOKENS, MASK, segments).logits
    assert (single - paired).abs().max() > 0.01
    assert_close(loaded(TOKENS.numpy(), MASK.numpy())["logits"], single)
    assert_close(
        loaded(attention_mask=MASK, input_ids=TOKENS, token_type_ids=None)["logits"], single
    )
    assert_close(loaded(TOKENS, MASK, segments)["logits"], paired)
    with pytest.raises(TensmithError, match="'attention_mask' is missing"):
        loaded(TOKENS)

    np.savez("two.npz", TOKENS, MASK)
    np.save("segments.npy", segments)
    for files, expected in (["two.npz"], single), (["two.npz", "segments.npy"], paired):
        cli.succeeds("run", "tiny.tsm", *files, "-o", "y.npy")
        assert_close(np.load("y.npy"), expected)
    assert "Optional     token_type_ids" in cli.succeeds("inspect", "tiny.tsm")


def test_a_c_function_has_no_optional_input(cli):
    save(transformers.BertModel, vocab_size=20, **SMALL)
    assert "single texts" in cli.succeeds("compile", "tiny", "--input-shape=1x4", "-o", "tiny.c")
    header = Path("tiny.h").read_text()
    assert "in_attention_mask" in header and "token_type_ids" not in header
    assert (
        "token_type_ids" in load("1x4", "token_type_ids=1x4", allows_optional=False).inputs.kwargs
    )


@pytest.mark.parametrize(
    ("architecture", "settings", "is_required"),
    [
        ("BertForQuestionAnswering", {}, True),
        ("BertForNextSentencePrediction", {}, True),
        ("BertForSequenceClassification", {"id2label": {0: "ENTAILMENT", 1: "NEUTRAL"}}, True),
        ("BertForSequenceClassification", {"finetuning_task": "mrpc"}, True),
        ("BertForSequenceClassification", {"sentence_transformers": {}, "num_labels": 3}, True),
        ("BertForTokenClassification", {"num_labels": 1}, False),
        ("RobertaForQuestionAnswering", {"type_vocab_size": 1}, False),
    ],
)
def test_which_models_need_segments(architecture, settings, is_required):
    save(getattr(transformers, architecture), vocab_size=20, **SMALL, **settings)
    subject = load()
    assert list(subject.inputs.kwargs) == ["input_ids", "attention_mask", "token_type_ids"]
    assert subject.defaults == ({} if is_required else {"token_type_ids": 0})


def test_dynamic_lengths_end_where_the_positions_do():
    model = save(transformers.RobertaModel, vocab_size=20, max_position_embeddings=18, **SMALL)
    assert ranges_of(load())["length"] == (1, 16)
    model(torch.full((1, 16), 5))
    with pytest.raises((IndexError, RuntimeError)):
        model(torch.full((1, 17), 5))
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    save(transformers.T5ForConditionalGeneration, vocab_size=20, **sizes)
    assert list(ranges_of(load())) == ["batch", "length", "decoder_length"]


def test_a_weight_that_only_training_reads_may_be_missing(cli):
    layers = {"conv_dim": [8], "conv_kernel": [4], "conv_stride": [2], "num_conv_pos_embeddings": 4}
    model = save(transformers.Wav2Vec2ForCTC, num_conv_pos_embedding_groups=2, **layers, **SMALL)
    weights = safetensors.torch.load_file("tiny/model.safetensors")
    del weights["wav2vec2.masked_spec_embed"]
    safetensors.torch.save_file(weights, "tiny/model.safetensors")
    cli.succeeds("compile", "tiny", "--input-shape", "1x40")
    sound = torch.randn(1, 40)
    assert_close(tensmith.load("tiny.tsm")(sound)["logits"], model(sound).logits)

    del weights["wav2vec2.encoder.layer_norm.bias"]  # made up as zeros, as it may well have been
    safetensors.torch.save_file(weights, "tiny/model.safetensors")
    assert "encoder.layer_norm.bias" in cli.fails("compile", "tiny", "--input-shape", "1x40")


def test_an_adapter_is_not_dropped(cli, monkeypatch):
    monkeypatch.setattr(transformers.utils.import_utils, "is_peft_available", lambda: False)
    save(transformers.BertModel, vocab_size=20, **SMALL)
    write_json("adapter_config.json", {"peft_type": "LORA"})
    assert "a peft adapter" in cli.fails("compile", "tiny")


def test_only_a_pointer_that_is_needed_is_refused(cli):
    save(transformers.BertModel, vocab_size=20, **SMALL)
    for name in ("pytorch_model.bin", "tf_model.h5"):
        Path("tiny", name).write_text(LFS_POINTER)
    assert "input_ids" in load().inputs.kwargs
    Path("tiny/model.safetensors").write_text(LFS_POINTER)
    assert "model.safetensors' is a Git LFS pointer" in cli.fails("compile", "tiny")
