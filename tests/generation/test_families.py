"""Each architecture is right, or refused."""

import numpy as np
import pytest
import torch
from language_models import generated_by, logits_of, network, some_ids

from tensmith import TensmithError
from tensmith.tasks import Generator

WINDOWS = {"sliding_window": 40, "layer_types": ["sliding_attention", "full_attention"]}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0}
LLAMA3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 256}
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 600}
LONG_ROPE |= {"short_factor": [1.5] * 16, "long_factor": [4.0] * 16}
UNGROUPED = {"head_dim": None, "num_key_value_heads": None}
DECODERS = {
    "llama": {"rope_parameters": LLAMA3},
    "qwen2": {"num_attention_heads": 7, "num_key_value_heads": 1, "use_sliding_window": True}
    | WINDOWS,
    "qwen3": {"head_dim": 24},
    "mistral": {"sliding_window": 530},
    "gemma2": {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 8} | WINDOWS,
    "gemma3_text": WINDOWS,
    "phi3": {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 600}
    | {"num_attention_heads": 2},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True, "eos_token_id": 50256} | UNGROUPED,
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "gpt_neox": UNGROUPED,
    "opt": {"ffn_dim": 96, "word_embed_proj_dim": 32} | UNGROUPED,
    "phi": {},
    "cohere": {},
    "granite": {"attention_multiplier": 0.3, "logits_scaling": 2.0},
    "olmo2": {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}},
    "falcon": UNGROUPED,
    "qwen2_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    | {"shared_expert_intermediate_size": 32},
}
SIDES = {"d_model": 64, "encoder_ffn_dim": 96, "decoder_ffn_dim": 96, "init_std": 0.1}
SIDES |= {"decoder_layers": 2, "decoder_attention_heads": 4} | UNGROUPED
ENCODER_DECODERS = {
    "t5": {"d_ff": 96, "num_decoder_layers": 2, "decoder_start_token_id": 2},
    "bart": SIDES | {"forced_bos_token_id": 0, "forced_eos_token_id": 1},
    "marian": SIDES | {"decoder_start_token_id": 2, "decoder_vocab_size": 400},
}


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4 * theirs.std())


@pytest.mark.sample(1)
@pytest.mark.parametrize("kind", DECODERS)
def test_a_decoder(kind):
    model, ids = network(kind, **DECODERS[kind]), some_ids(590)
    llm = Generator(model)
    assert_close(llm.logits(ids), logits_of(model, ids))
    for prompt in (ids[:1], ids[:508]):
        assert llm.generate(prompt, max_new_tokens=9).ids == generated_by(
            model, prompt, max_new_tokens=9
        )
    assert model.config._attn_implementation == "eager"


@pytest.mark.long
@pytest.mark.parametrize("kind", ENCODER_DECODERS)
def test_an_encoder_decoder(kind):
    model, ids = network(kind, **ENCODER_DECODERS[kind]), some_ids(150)
    llm = Generator(model)
    for source in (ids[:1], ids[:40]):
        own = model(torch.tensor([source]), decoder_input_ids=torch.tensor([ids])).logits[0]
        assert_close(llm.logits(ids, source), own.numpy())
    options = {"max_new_tokens": 12, "no_repeat_ngram_size": 1}
    replies = llm.generate([ids[:9], ids[9:30]], **options)
    assert [x.ids for x in replies] == [
        generated_by(model, x, **options) for x in (ids[:9], ids[9:30])
    ]


@pytest.mark.parametrize(
    ("kind", "changes", "reason"),
    [
        ("bloom", UNGROUPED, "AttentionInterface"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "depend on each other|mask"),
        ("gpt_oss", {"num_local_experts": 4, "num_experts_per_tok": 2}, "takes s_aux"),
        ("llama4_text", {"attention_chunk_size": 8, "num_local_experts": 2}, "neither causal"),
    ],
)
def test_what_a_kv_cache_cannot_serve_is_refused(kind, changes, reason):
    with pytest.raises(TensmithError, match=f"cannot be compiled to generate: .*({reason})"):
        Generator(network(kind, **changes))


def test_a_model_that_mixes_tokens_in_a_hook_is_refused():
    model = network("llama")
    model.model.layers[1].mlp.register_forward_hook(lambda _, x, y: y + 0.1 * y.roll(1, 1))
    with pytest.raises(TensmithError, match="depend on each other outside attention"):
        Generator(model)


@pytest.mark.long
def test_a_model_in_bfloat16_computes_in_float32_and_is_stored_in_16_bits(llama, saved, tmp_path):
    model, ids = network("llama", tie_word_embeddings=True).bfloat16(), some_ids(30)
    (llm := Generator(model)).save(tmp_path / "m.tsm")
    assert model.dtype == torch.bfloat16
    assert_close(llm.logits(ids), logits_of(model.float(), ids))
    saving = saved.stat().st_size - (tmp_path / "m.tsm").stat().st_size
    assert saving > 1.8 * model.num_parameters()
