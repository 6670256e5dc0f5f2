"""Tiny transformers models, saved in the folder `tiny`."""

import json
from pathlib import Path

import numpy as np
import torch
import transformers

from tensmith.cli.shapes import parse_input_shape
from tensmith.models.huggingface import from_transformers
from tensmith.models.shapes import join_sizes
from tensmith.models.sources import parse_source

WORDS = [
    "[PAD]",
    "[UNK]",
    "[CLS]",
    "[SEP]",
    "[MASK]",
    "the",
    "cat",
    "sat",
    "on",
    "mat",
    "query",
    ":",
]
LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 90868376\n"
SMALL = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 32,
    "initializer_range": 0.5,
}
TOKENS = torch.tensor([[3, 1, 4, 1, 5, 9], [2, 6, 5, 3, 5, 8]])
MASK = torch.tensor([[1, 1, 1, 1, 0, 0], [0, 1, 1, 1, 1, 1]])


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


def save_tokenizer(**settings):
    tokenizer = transformers.BertTokenizer({word: n for n, word in enumerate(WORDS)}, **settings)
    tokenizer.save_pretrained("tiny")
    return tokenizer


def load(*shapes, name="tiny", prompt=None, **options):
    shapes = join_sizes([parse_input_shape(shape) for shape in shapes])
    return from_transformers(parse_source(name, prompt), shapes, **options)


def ranges_of(subject):
    return {size.name: (size.low, size.high) for x in subject.shapes for _, size in x.dynamic}


def assert_close(result, expected):
    assert np.abs(np.asarray(expected)).max() > 0.01
    np.testing.assert_allclose(result, expected, rtol=1e-4, atol=2e-5)
