"""Folders, adapters, GGUF files and pretrained models."""

import json
from pathlib import Path

import hub
import numpy as np
import pytest
import torch
import transformers
from language_models import VOCABULARY, generated_by, logits_of, network, some_ids

import tensmith
from tensmith import TensmithError
from tensmith.tasks import Generator
from tensmith.tasks.compiling import language

IDS = some_ids(40)


@pytest.mark.long
def test_a_folder_is_built_once_and_again_when_it_changes(words, tmp_path, monkeypatch):
    model, builds, build = network("llama"), [], language.compile_model
    monkeypatch.setattr(language, "compile_model", lambda *x: builds.append(x) or build(*x))
    model.generation_config.update(repetition_penalty=1.4, max_new_tokens=7)
    words.save_pretrained(tmp_path)
    for count in (1, 2):
        model.lm_head.weight.normal_()
        model.save_pretrained(tmp_path)
        for _ in range(2):
            assert Generator(tmp_path).generate(IDS).ids == generated_by(model, IDS)
        assert len(builds) == count


@pytest.mark.long
def test_an_adapter_is_merged(words, tmp_path):
    import peft

    for part in (network("llama"), words):
        part.save_pretrained(tmp_path / "base")
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    plain = logits_of(base, IDS)
    model = peft.get_peft_model(base, peft.LoraConfig(init_lora_weights=False)).eval()
    model.save_pretrained(tmp_path / "adapter")
    llm, expected = Generator(tmp_path / "adapter"), logits_of(model, IDS)
    assert abs(plain - expected).max() > 0.1 and llm.has_chat_template
    np.testing.assert_allclose(llm.logits(IDS), expected, atol=1e-4)


def write_gguf(path, model, words, kind):
    import gguf

    writer, config = gguf.GGUFWriter(path, "llama"), model.config
    vocabulary = json.loads(words.backend_tokenizer.to_str())["model"]
    tokens = sorted(vocabulary["vocab"], key=vocabulary["vocab"].get)
    for field, value in {
        "name": "tiny",
        "block_count": 2,
        "context_length": 1200,
        "vocab_size": VOCABULARY,
        "embedding_length": 64,
        "feed_forward_length": 96,
        "head_count": 2,
        "head_count_kv": 2,
        "layer_norm_rms_eps": config.rms_norm_eps,
        "rope_dimension_count": 32,
        "token_list": tokens + [f"[PAD{n}]" for n in range(len(tokens), VOCABULARY)],
        "token_types": [3] * 3 + [1] * (VOCABULARY - 3),
        "token_merges": [" ".join(pair) for pair in vocabulary["merges"]],
        "tokenizer_model": "gpt2",
        "tokenizer_pre": "gpt-2",
        "chat_template": words.chat_template,
        "bos_token_id": 0,
        "eos_token_id": 1,
        "eot_token_id": 2,
    }.items():
        getattr(writer, f"add_{field}")(value)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)
    for name, weight in model.state_dict().items():
        if name.endswith(
            ("q_proj.weight", "k_proj.weight")
        ):  # GGUF interleaves each head's halves.
            weight = weight.view(2, 2, 16, 64).transpose(1, 2).reshape(64, 64)
        own = gguf.GGMLQuantizationType[kind if weight.ndim == 2 else "F32"]
        data = gguf.quantize(weight.numpy(), own)
        writer.add_tensor(names.get_name(name, [".weight"]), data, raw_dtype=own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.mark.long
@pytest.mark.parametrize(
    ("kind", "step", "error"),
    [("F16", "fp16", 1e-5), ("BF16", "bf16", 1e-5), ("Q8_0", "int8", 0.02), ("Q4_0", "int4", 0.02)],
)
def test_a_gguf_file(kind, step, error, words, tmp_path):
    write_gguf(tmp_path / "m.gguf", network("llama", num_attention_heads=2), words, kind)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, gguf_file="m.gguf", dtype=torch.float32
    )
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": 9}')  # another model's
    llm, expected = Generator(tmp_path / "m.gguf"), logits_of(model, IDS)
    assert np.linalg.norm(llm.logits(IDS) - expected) < error * np.linalg.norm(expected)
    names = {x.name for x in llm._engine._step.plan.steps if x.name.startswith("matmul")}
    assert names == {f"matmul_{step}"}
    assert llm._description.generation_config["eos_token_id"] == [1, 2]
    assert llm.generate([{"role": "user", "content": "fox"}], regex="a+", max_new_tokens=1).text


def test_sources_that_are_no_language_model(saved, tmp_path):
    tensmith.compile(torch.neg, (torch.ones(2),)).save(tmp_path / "other.tsm")
    (tmp_path / "junk.gguf").write_text("<html>")
    for source, options, message in (
        (tmp_path / "other.tsm", {}, "holds no Generator"),
        (tmp_path / "junk.gguf", {}, "cannot load"),
        (tmp_path / "absent.gguf", {}, "no file"),
        (tmp_path / "absent", {}, "not a model's name"),
        (tmp_path, {}, "no config.json"),
        (torch.nn.Linear(2, 2), {}, "got Linear"),
        (saved, {"precision": "int4"}, "compiled in fp32"),
        (saved, {"precision": "int3"}, "must be one of"),
    ):
        with pytest.raises(TensmithError, match=message):
            Generator(source, **options)


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "loader"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "CausalLM"),
        ("openai-community/gpt2", "CausalLM"),
        ("google/flan-t5-small", "Seq2SeqLM"),
    ],
)
def test_200_greedy_tokens_of_a_pretrained_model(name, loader):
    with hub.skipping_without_hub():
        loader = getattr(transformers, f"AutoModelFor{loader}")
        model = loader.from_pretrained(name, dtype=torch.float32)
        words = transformers.AutoTokenizer.from_pretrained(name)
    prompt = "Write a story about a lamp."
    options = {"max_new_tokens": 200, "min_new_tokens": 200, "do_sample": False}
    reply = Generator(name).generate(prompt, **options)
    assert reply.ids == generated_by(model, words(prompt).input_ids, **options)
    assert reply.text == words.decode(reply.ids, True, clean_up_tokenization_spaces=False)


@pytest.mark.long
def test_the_python_in_the_manual(tmp_path, monkeypatch, capsys):
    with hub.skipping_without_hub():
        transformers.AutoConfig.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    page = (Path(__file__).parents[2] / "docs" / "generation.md").read_text("utf-8")
    monkeypatch.chdir(tmp_path)
    exec(page.split("```")[1].removeprefix("python"), {})
    assert "Paris" in capsys.readouterr().out
