"""Generating, by one small Llama beside transformers."""

import itertools
import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from language_models import VOCABULARY, generated_by, logits_of, some_ids

from tensmith import TensmithError
from tensmith.cli import main
from tensmith.tasks import Generator
from tensmith.tasks.descriptions import GeneratorDescription
from tensmith.tasks.generation.text import TextStream, Tokenizer

CHAT = [{"role": "user", "content": "naïve fox 你好"}]
IDS = some_ids(12)


def tokens_fed(llm, monkeypatch):
    """A list that gains the number of tokens of each native call."""
    counts, run = [], llm._engine._step.run
    monkeypatch.setattr(llm._engine._step, "run", lambda x: counts.append(len(x[0])) or run(x))
    return counts


def test_greedy_options_are_those_of_transformers(llm, llama):
    plain = generated_by(llama, IDS, max_new_tokens=30)
    for options in (
        {"repetition_penalty": 1.5},
        {"no_repeat_ngram_size": 2},
        {"eos_token_id": [plain[5], 7]},
        {"eos_token_id": plain[0], "min_new_tokens": 4},
        {"suppress_tokens": plain[1:3], "begin_suppress_tokens": plain[:1]},
        {"bad_words_ids": [plain[2:4], plain[-1:]]},
        {"forced_eos_token_id": 9},
    ):
        expected = generated_by(llama, IDS, max_new_tokens=30, **options)
        assert llm.generate(IDS, max_new_tokens=30, **options).ids == expected != plain


def test_a_reply_has_its_text_and_log_probabilities(llm, llama, words):
    reply = llm.generate("The quick", max_new_tokens=20, temperature=2, seed=1)
    ids = words("The quick").input_ids
    scores = torch.tensor(logits_of(llama, ids + reply.ids)).log_softmax(-1)[len(ids) - 1 : -1]
    np.testing.assert_allclose(reply.logprobs, scores[range(20), reply.ids], atol=1e-4)
    assert (reply.text, reply.finish_reason) == (words.decode(reply.ids, True), "length")
    assert "".join(llm.stream("The quick", max_new_tokens=20, temperature=2, seed=1)) == reply.text


@pytest.mark.parametrize(
    "options",
    [{"top_k": 5}, {"top_k": 0, "top_p": 0.4}, {"top_k": 20, "top_p": 0.7}, {"min_p": 0.3}],
    ids=str,
)
def test_samples_have_the_distribution_of_transformers(llm, llama, options):
    scores = torch.tensor(logits_of(llama, IDS)[-1:]) / 0.5
    for name, value in ({"top_k": 50} | options).items():
        warper = getattr(transformers, f"{name[:3].title()}{name[-1].upper()}LogitsWarper")
        scores = warper(value)(None, scores) if value else scores
    shares, count = scores.softmax(-1)[0].numpy(), 1500
    replies = (
        llm.generate(IDS, max_new_tokens=1, temperature=0.5, seed=n, **options)
        for n in range(count)
    )
    drawn = np.bincount([x.ids[0] for x in replies], minlength=VOCABULARY) / count
    assert (shares > 0).sum() > 2 and np.array_equal(drawn > 0, shares > 0)
    assert (abs(drawn - shares) <= 4.5 * np.sqrt(shares * (1 - shares) / count)).all()


@pytest.mark.parametrize(
    "precision",
    [None, "int4", *(pytest.param(x, marks=pytest.mark.long) for x in ("int8", "bf16"))],
)
def test_no_bit_depends_on_the_batch_the_threads_the_history_or_drafts(
    precision, llama, saved, tmp_path
):
    if precision:
        Generator(llama, precision=precision).save(saved := tmp_path / "m.tsm")
    prompts = [some_ids(n, seed=n) * 2 for n in (1, 3, 250, 20, 530, *range(4, 18))]
    options = {"max_new_tokens": 20, "temperature": 0.3, "repetition_penalty": 0.7, "seed": 5}
    alone = [Generator(saved, threads=1).generate(x, **options) for x in prompts]
    llm = Generator(saved, threads=3)
    assert llm.generate(prompts, **options) == alone
    assert llm.generate(prompts[::-1], prompt_lookup_num_tokens=5, **options) == alone[::-1]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda x: llm.generate(x, **options), prompts[:4])) == alone[:4]


def test_without_a_seed_each_reply_has_its_own(llm):
    replies = llm.generate([IDS] * 3, temperature=5, max_new_tokens=9, min_new_tokens=9)
    assert len({tuple(x.ids) for x in replies}) == 3


def test_a_token_takes_one_call_and_a_right_guess_none(llm, monkeypatch):
    counts, options = (
        tokens_fed(llm, monkeypatch),
        {"max_new_tokens": 40, "repetition_penalty": 0.2},
    )
    plain = llm.generate(IDS, **options)
    assert counts == [len(IDS)] + [1] * 39
    assert llm.generate(IDS, prompt_lookup_num_tokens=8, **options) == plain
    assert len(counts) < 40 + 25


def test_a_conversation_reuses_its_prefix(llm, llama, words, monkeypatch):
    counts, options = tokens_fed(llm, monkeypatch), {"max_new_tokens": 5}
    longer = [*CHAT, {"role": "assistant", "content": "dog"}, *CHAT]
    notes, lengths = {"notes": {"é": "<"}}, []
    for chat, variables in ((CHAT, {}), (longer, notes)):
        ids = words.apply_chat_template(chat, add_generation_prompt=True, **variables).input_ids
        reply = llm.generate(chat, chat_template_kwargs=variables, **options)
        assert reply.ids == generated_by(llama, ids, **options)
        lengths.append(len(ids))
    assert counts[0] == lengths[0] and counts[5] == lengths[1] - lengths[0]


def test_a_stop_string_ends_the_text_before_itself(llm):
    options = {"max_new_tokens": 30, "regex": "[a-z ]{200}", "temperature": 1, "seed": 0}
    text = llm.generate(IDS, **options).text
    reply = llm.generate(IDS, stop_strings=["never", text[9:13]], **options)
    assert (reply.text, reply.finish_reason) == (text[: text.index(text[9:13])], "stop")


@given(
    st.text("ab 你é😀", max_size=12), st.lists(st.text("ab你", min_size=1, max_size=3), max_size=2)
)
def test_a_stream_splits_no_character_and_shows_no_stop_string(words, text, stops):
    own = Tokenizer(
        GeneratorDescription(
            precision="fp32",
            context=9,
            page=9,
            generation_config={},
            tokenizer=words.backend_tokenizer.to_str(),
        )
    )
    stream, ids, pieces = TextStream(own, own.encode("é你"), stops), own.encode(text), []
    for number, token in enumerate(ids, 1):
        pieces += [] if stream.has_stopped else [stream.add(token, number == len(ids))]
    shown = "".join(pieces)
    assert text.startswith(shown) and not any(stop in shown for stop in stops)
    assert shown == text or text[len(shown) :].startswith(tuple(stops))


def test_constraints(llm):
    schema = {"type": "object", "required": ["ok", "size"], "additionalProperties": False}
    schema["properties"] = {"ok": {"type": "boolean"}, "size": {"enum": ["é", 3]}}
    for seed in range(3):
        reply = llm.generate(CHAT, json_schema=schema, temperature=1, seed=seed)
        assert json.loads(reply.text)["size"] in ("é", 3) and reply.finish_reason == "stop"
        reply = llm.generate("fox", regex=r"[0-9]{3}-(你|b)", temperature=1, seed=seed)
        assert re.fullmatch(r"[0-9]{3}-(你|b)", reply.text)


def test_the_context(saved):
    llm = Generator(saved, context=20)
    reply = llm.generate(IDS, min_new_tokens=99)
    assert (len(reply.ids), reply.finish_reason) == (9, "length")
    assert llm.generate(IDS, max_new_tokens=0).ids == []
    with pytest.raises(TensmithError, match=r"24 tokens, past the context of 20.*up to 1200"):
        llm.generate(IDS * 2)
    with pytest.raises(TensmithError, match="1200 tokens at most"):
        Generator(saved, context=1201)


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("", {}, "empty"),
        ([VOCABULARY], {}, "not among the 400"),
        ([1.5], {}, "a prompt is"),
        (b"fox", {}, "a prompt is"),
        ("\ud800", {}, "not valid Unicode"),
        pytest.param("a" * 10**7, {}, "characters, past the context", id="huge"),
        ([{"content": "a"}], {}, "each message"),
        ([{"role": "tool", "content": "a"}], {}, "no tools here"),
        ("a", {"temprature": 1}, "not an option"),
        ("a", {"top_p": 2}, "from 0 to 1"),
        ("a", {"temperature": float("nan")}, "must be a number"),
        ("a", {"max_new_tokens": 1.5}, "an integer"),
        ("a", {"num_beams": 4}, "pass num_beams=1"),
        ("a", {"stop_strings": [""]}, "not empty"),
        ("a", {"regex": "("}, "regex cannot be used"),
        ("a", {"json_schema": "{"}, "json_schema cannot be used"),
        ("a", {"suppress_tokens": list(range(VOCABULARY))}, "leave no token"),
    ],
)
def test_mistakes(llm, prompt, options, message):
    with pytest.raises(TensmithError, match=message):
        llm.generate(prompt, **options)


def test_streams_may_be_dropped_or_take_turns(llm):
    options = {"max_new_tokens": 12, "regex": "[a-z]{200}"}
    texts = [llm.generate(x, **options).text for x in ("fox", "lazy dog")]
    next(llm.stream("The quick", **options))
    turns = itertools.zip_longest(*(llm.stream(x, **options) for x in ("fox", "lazy dog")))
    assert ["".join(filter(None, x)) for x in zip(*turns, strict=True)] == texts


def test_a_file_chats_with_neither_pytorch_nor_transformers(llm, saved):
    script = """if True:
        import sys
        sys.modules.update(torch=None, transformers=None)
        from tensmith.cli import main
        sys.exit(main(sys.argv[1:]))
    """
    options = ["--max-new-tokens=6", "--regex=[a-zé]{200}", "--system=Be brief"]
    command = [sys.executable, "-c", script, "generate", saved, *options]
    result = subprocess.run(command, input="\ufefffox\r\n\ndog", capture_output=True, text=True)
    chat = [{"role": "system", "content": "Be brief"}]
    for line in ("fox", "dog"):
        chat.append({"role": "user", "content": line})
        text = llm.generate(chat, max_new_tokens=6, regex="[a-zé]{200}").text
        chat.append({"role": "assistant", "content": text})
    assert result.stdout.splitlines() == [x["content"] for x in chat[2::2]], result.stderr


def test_a_reply_cannot_steer_the_terminal(saved, capsys):
    assert main(["generate", str(saved), "--raw", "fox", "--regex", "\x1b\\[2J\n!"]) == 0
    assert capsys.readouterr().out == "\\x1b[2J\n!\n"
