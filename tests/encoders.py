"""Small random encoders, saved as their users have them, and texts for them."""

import functools
import json
import random
import string

import safetensors.torch
import torch
import transformers

WORDS = ["the", "cat", "sat", "on", "mat", "query", ":", "dog", "##s", "##gy", "ran", ".", "cafe"]
LIMIT = 24
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
SIZES |= {"intermediate_size": 48, "initializer_range": 0.3, "max_position_embeddings": 40}
TAGS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]


def tokenizer(**settings):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS, *string.digits]
    vocabulary = {word: number for number, word in enumerate(words)}
    return transformers.BertTokenizer(vocabulary, **{"model_max_length": LIMIT} | settings)


def texts(count, longest=40, seed=0):
    draw = random.Random(seed)
    words = [x for x in WORDS if "#" not in x] + ["Cats", "doggy", "Café", "zebra", "[PAD]"]
    return ["", *(" ".join(draw.choices(words, k=draw.randint(1, longest))) for _ in range(count))]


def save(folder, head="", kind="bert", labels=None, **settings):
    named = {"id2label": dict(enumerate(labels))} if labels else {}
    config = transformers.AutoConfig.for_model(
        kind, **{"vocab_size": 30, "pad_token_id": 0} | SIZES | named | settings
    )
    torch.manual_seed(0)
    getattr(transformers, f"AutoModel{head}").from_config(config).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def write_json(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))


def save_pipeline(folder, modes, include_prompt=True):
    """With every module and setting that a sentence encoder may have."""
    kinds = enumerate(("Transformer", "Pooling", "Dense", "Normalize"))
    modules = [
        {
            "idx": n,
            "name": str(n),
            "path": f"{n}_{x}" * bool(n),
            "type": f"sentence_transformers.models.{x}",
        }
        for n, x in kinds
    ]
    write_json(save(folder) / "modules.json", modules)
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": 20})
    prompts = {
        "prompts": {"query": "query: ", "document": "the dog: "},
        "default_prompt_name": "query",
    }
    write_json(folder / "config_sentence_transformers.json", prompts)
    pooling = {"embedding_dimension": 32, "pooling_mode": modes, "include_prompt": include_prompt}
    write_json(folder / "1_Pooling/config.json", pooling)
    dense = {"in_features": 32 * len(modes), "out_features": 12, "bias": True}
    write_json(folder / "2_Dense/config.json", dense | {"activation_function": "torch.nn.Tanh"})
    weights = {
        "linear.weight": torch.randn(12, 32 * len(modes)) / 20,
        "linear.bias": torch.randn(12) / 9,
    }
    safetensors.torch.save_file(weights, folder / "2_Dense/model.safetensors")
    (folder / "3_Normalize").mkdir()
    return folder


def to_onnx(folder, head=""):
    """As Optimum leaves a model: the transformer alone, and no weights for PyTorch."""
    model = getattr(transformers, f"AutoModel{head}").from_pretrained(
        folder, attn_implementation="eager"
    )
    is_image = model.main_input_name == "pixel_values"
    example = (
        {"pixel_values": torch.ones(2, 3, 32, 32)}
        if is_image
        else tokenizer()(["a", "a cat"], padding=True, return_tensors="pt")
    )
    forward, names = model.forward, list(example)
    model.forward = lambda *inputs: forward(**dict(zip(names, inputs, strict=True)))[0]
    axes = {name: {0: "batch"} if is_image else {0: "batch", 1: "length"} for name in names}
    (folder / "onnx").mkdir()
    export = functools.partial(
        torch.onnx.export, dynamo=False, input_names=names, dynamic_axes=axes
    )
    export(model, tuple(example.values()), folder / "onnx/model.onnx")
    (folder / "model.safetensors").unlink()
