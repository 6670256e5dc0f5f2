"""Small random language models, a tokenizer for them, and what transformers makes of them."""

import tokenizers
import torch
import transformers

VOCABULARY = 400
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{% generation %}{{ m.content }}{% endgeneration %}"
    "</s>\n{% if m.role == 'tool' %}{{ raise_exception('no tools here') }}{% endif %}{% endfor %}"
    "{{ notes | tojson if notes else '' }}{% if add_generation_prompt %}{{ bos_token }}assistant\n"
    "{% endif %}"
)
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "head_dim": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1200,
    "initializer_range": 0.1,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": 2,
}


def tokenizer():
    own = tokenizers.ByteLevelBPETokenizer()
    text = "The quick brown fox jumps over the lazy dog, and then naïve café owners shout: 你好!"
    own.train_from_iterator([text] * 2, VOCABULARY, special_tokens=["<s>", "</s>", "<pad>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(own.to_str()),
        bos_token="<s>",
        eos_token="</s>",
        chat_template=TEMPLATE,
    )


def network(kind, **changes):
    settings = {name: x for name, x in (_SIZES | changes).items() if x is not None}
    config = transformers.AutoConfig.for_model(kind, **settings)
    loader = "Seq2SeqLM" if config.is_encoder_decoder else "CausalLM"
    torch.manual_seed(0)
    model = getattr(transformers, f"AutoModelFor{loader}").from_config(
        config, attn_implementation="eager"
    )
    for weight in model.requires_grad_(False).parameters():
        if weight.ndim == 1:  # Biases and norms start where a mistake would not show.
            weight += 0.1 * torch.randn_like(weight)
    return model.eval()


def some_ids(count, seed=0):
    return torch.randint(3, 300, (count,), generator=torch.manual_seed(seed)).tolist()


def logits_of(model, ids):
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0].numpy()


def generated_by(model, ids, **options):
    given = torch.tensor([ids])
    result = model.generate(given, attention_mask=torch.ones_like(given), **options)[0].tolist()
    return result[1 if model.config.is_encoder_decoder else len(ids) :]
