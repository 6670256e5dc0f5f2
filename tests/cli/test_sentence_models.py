"""What sentence-transformers' files say is honoured or refused."""

import random

import pytest
import torch
import transformers
from cli.tiny import (
    MASK,
    SMALL,
    TOKENS,
    WORDS,
    assert_close,
    load,
    ranges_of,
    save,
    save_sentence_model,
    save_tokenizer,
    write_json,
)

import tensmith
from tensmith import TensmithError
from tensmith.models.tokens import PromptAndTruncate, prompt_tokens, special_tokens_of

pytestmark = pytest.mark.usefixtures("cli")

NAMED = {"query": "query: ", "passage": "mat: ", "document": ""}
PROMPTS = {"prompts": NAMED, "default_prompt_name": "query"}
TEXTS = ["the cat", "", "the cat sat on the mat " * 3, "query cat"]


def mean_embeddings(model, tokenizer, texts, limit):
    """Each text by itself, so that there is no padding."""
    each = (tokenizer(x, truncation=True, max_length=limit, return_tensors="pt") for x in texts)
    return torch.cat([model(**tokens).last_hidden_state.mean(1) for tokens in each])


@pytest.mark.long
def test_the_file_adds_the_default_prompt_and_truncates(cli):
    model, tokenizer = save_sentence_model({}), save_tokenizer()
    write_json("sentence_bert_config.json", {"max_seq_length": 8, "do_lower_case": True})
    write_json("config_sentence_transformers.json", PROMPTS)
    out = cli.succeeds("compile", "tiny", "--input-shape", "B:1..4,L:1..64")
    assert "'query: ' before each text" in out and "to 8 tokens" in out
    loaded = tensmith.load("tiny.tsm")
    for texts in (TEXTS, TEXTS[:2], TEXTS[1:2]):
        tokens = tokenizer(texts, padding=True, return_tensors="np")
        expected = mean_embeddings(model, tokenizer, [f"query: {x}" for x in texts], 8)
        assert_close(loaded(tokens["input_ids"], tokens["attention_mask"]), expected)
    prompted = ["query: the cat", "mat: the cat sat on the mat"]
    tokens = tokenizer(prompted, padding=True, return_tensors="np")
    assert_close(loaded(**tokens), mean_embeddings(model, tokenizer, prompted, 8))


@pytest.mark.parametrize("prompt", ["", "on the mat: "])
def test_another_prompt_replaces_the_default(prompt):
    model, tokenizer = save_sentence_model({}), save_tokenizer()
    write_json("config_sentence_transformers.json", PROMPTS)
    result = load(prompt=prompt).eager(**tokenizer(TEXTS, padding=True, return_tensors="pt"))
    expected = mean_embeddings(model, tokenizer, [prompt + text for text in TEXTS], 512)
    assert_close(result.detach(), expected)


def test_reframing_equals_tokenising_with_the_prompt():
    generator, tokenizer = random.Random(0), save_tokenizer()

    def words(most):
        return "".join(f"{x} " for x in generator.choices(WORDS[5:], k=generator.randint(0, most)))

    for _ in range(200):
        prompt, limit, texts = words(4), generator.randint(3, 12), [words(10) for _ in range(3)]
        side = generator.choice(["left", "right"])
        known = [words(2) for _ in range(2)]
        added, *others = (prompt_tokens(tokenizer, x) for x in (prompt, *known))
        reframe = PromptAndTruncate(special_tokens_of(tokenizer), added, others, limit, 0)
        given = tokenizer(texts, padding=True, padding_side=side, return_tensors="pt")
        got = reframe(dict(given))
        # There is room for the prompt even if the longest text brings its own.
        length = min(given["input_ids"].shape[1] + len(added), limit)
        options = {"padding": "max_length", "truncation": True, "max_length": length}
        starts = tuple(filter(None, known))
        expected = tokenizer([x if x.startswith(starts) else prompt + x for x in texts], **options)
        assert {name: x.tolist() for name, x in got.items()} == dict(expected)


@pytest.mark.parametrize(
    ("name", "settings", "limit"),
    [
        ("sentence_bert_config.json", {"max_seq_length": 7}, 7),
        ("sentence_xlm-roberta_config.json", {"max_seq_length": 7}, 7),
        ("sentence_bert_config.json", {"max_seq_length": 600}, 512),
        ("sentence_bert_config.json", {"tokenizer_args": {"model_max_length": 9}}, 9),
        ("sentence_bert_config.json", {"processing_kwargs": {"text": {"max_length": 5}}}, 5),
        ("sentence_bert_config.json", {"unpad_inputs": False}, 30),
    ],
)
def test_the_dynamic_length_ends_at_max_seq_length(name, settings, limit):
    save_sentence_model({})
    write_json("tokenizer_config.json", {"model_max_length": 30})
    write_json(name, settings)
    assert ranges_of(load())["length"] == (1, limit)


def test_config_kwargs_and_the_chosen_layer_are_honoured():
    model = save_sentence_model({"pooling_mode": "cls"})
    text = {"method": "forward", "method_output_name": ["hidden_states", 0]}
    other = transformers.BertModel.from_pretrained("tiny", layer_norm_eps=1.0).requires_grad_(False)
    mask = torch.ones_like(MASK)
    for settings, expected in (
        ({"config_kwargs": {"layer_norm_eps": 1.0}}, other(TOKENS)[0]),
        ({"config_args": {"layer_norm_eps": 1.0, "trust_remote_code": True}}, other(TOKENS)[0]),
        ({"modality_config": {"text": text}}, model.embeddings(TOKENS)),
    ):
        write_json("sentence_bert_config.json", settings)
        assert (expected - model(TOKENS)[0]).abs().max() > 0.1
        assert_close(load().eager(TOKENS, mask, 0 * mask).detach(), expected[:, 0])


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"modality_config": {"text": {"method": "get_text_features"}}}, "get_text_features"),
        ({"modality_config": {"message": {}}}, "chat template"),
        ({"model_kwargs": {"variant": "other"}}, "variant='other'"),
        ({"config_kwargs": {"gguf_file": "x"}}, "'gguf_file' in config_kwargs"),
        ({"processor_kwargs": {"add_eos_token": True}}, "add_eos_token"),
        ({"query_length": 32}, "query_length=32"),
        ({"something_new": False}, "something_new"),
        ({"do_lower_case": True}, "keeps capitals"),
    ],
)
def test_any_other_setting_is_refused_by_name(cli, settings, expected):
    save_sentence_model({})
    save_tokenizer(do_lower_case=False)
    write_json("sentence_bert_config.json", settings)
    assert expected in cli.fails("compile", "tiny")


def test_what_cannot_be_done_to_tokens_is_refused(cli):
    save_sentence_model({})
    write_json("sentence_bert_config.json", {"max_seq_length": 8})
    assert "stops at 8 tokens" in cli.fails("compile", "tiny", "--input-shape", "1x9")
    save_tokenizer()
    message = cli.fails("compile", "tiny", "--prompt", "ma")
    assert "joins it to the text" in message and "--prompt ''" in message


@pytest.mark.parametrize(
    ("config", "overall", "activation"),
    [
        ({"sentence_transformers": {"activation_fn": "torch.nn.Tanh"}}, None, torch.tanh),
        ({"sbert_ce_default_activation_function": "torch.nn.Sigmoid"}, None, torch.sigmoid),
        ({}, {}, torch.sigmoid),
        ({}, {"activation_fn": "torch.nn.modules.activation.Tanh"}, torch.tanh),
        ({}, {"activation_fn": "torch.nn.modules.linear.Identity"}, None),
        ({}, None, None),
    ],
)
def test_a_cross_encoder_has_its_activation(config, overall, activation):
    settings = {"vocab_size": 20, "num_labels": 1} | SMALL | config
    logits = save(transformers.BertForSequenceClassification, **settings)(TOKENS, MASK, MASK).logits
    if overall is not None:
        write_json("modules.json", [{"path": "", "type": "sentence_transformers.Transformer"}])
        write_json("config_sentence_transformers.json", {"model_type": "CrossEncoder"} | overall)
    with torch.no_grad():
        result = load().eager(TOKENS, MASK, MASK)
    assert_close(*((result, activation(logits)) if activation else (result["logits"], logits)))


def test_a_cross_encoder_is_refused_what_it_cannot_have():
    settings = {"sentence_transformers": {"activation_fn": "own.Squash"}} | SMALL
    save(transformers.BertForSequenceClassification, vocab_size=20, **settings)
    with pytest.raises(TensmithError, match=r"the activation own\.Squash"):
        load()
    save(
        transformers.BertForSequenceClassification, vocab_size=20, sentence_transformers={}, **SMALL
    )
    save_tokenizer(model_max_length=16)
    with pytest.raises(TensmithError, match="stops at 16 tokens"):
        load("1x17")
    with pytest.raises(TensmithError, match="only a sentence encoder"):
        load(prompt="query: ")
