"""From a published sentence encoder to an int8 file that ranks texts without PyTorch.

    python examples/ship_sentence_encoder.py build encoder.tsm corpus.txt   # needs the hf extra
    python examples/ship_sentence_encoder.py run encoder.tsm QUERY TEXT...  # needs only tokenizers
    tensmith view encoder.hatchet

The corpus has a text on each line, to calibrate on. One build serves all batches and lengths.
Where the file runs, install "tokenizers<1", as transformers does: version 1 has another interface.
"""

import sys
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

import tensmith
from tensmith import profiler

NAME = "sentence-transformers/all-MiniLM-L6-v2"
MOST_TEXTS, MOST_TOKENS = 64, 256


def tokens_of(tokenizer, texts):
    encoded = tokenizer.encode_batch(list(texts))
    return np.array([x.ids for x in encoded]), np.array([x.attention_mask for x in encoded])


def build(path, corpus):
    import torch
    import transformers
    from torch.export import Dim

    class Embedder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.bert = transformers.AutoModel.from_pretrained(NAME)

        def forward(self, ids, mask):
            states = self.bert(input_ids=ids, attention_mask=mask).last_hidden_state
            return torch.nn.functional.normalize((states * mask[..., None]).sum(1))

    tokenizer = Tokenizer.from_pretrained(NAME)
    tokenizer.enable_padding()
    tokenizer.enable_truncation(MOST_TOKENS)
    texts = Path(corpus).read_text("utf-8").splitlines()
    batches = [tokens_of(tokenizer, texts[n : n + 4]) for n in range(0, len(texts), 4)]
    axes = {0: Dim("texts", max=MOST_TEXTS), 1: Dim("tokens", max=MOST_TOKENS)}
    example = tuple(map(torch.from_numpy, batches[0]))
    fast = tensmith.compile(
        Embedder(), example, dynamic_shapes=(axes, axes), precision="int8", calibration=batches
    )
    print(fast.report())
    fast.save(path)
    tokenizer.save(str(Path(path).with_suffix(".json")))


def run(path, query, *texts):
    model, tokenizer = (
        tensmith.load(path),
        Tokenizer.from_file(str(Path(path).with_suffix(".json"))),
    )
    (wanted,) = model(*tokens_of(tokenizer, [query]))  # A first call also reads the file.
    profiler.start(Path(path).with_suffix(""))
    with profiler.scope("embed"):
        others = model(*tokens_of(tokenizer, texts))
    profiler.finalize()
    for likeness, text in sorted(zip(others @ wanted, texts, strict=True), reverse=True):
        print(f"{likeness:5.2f}  {text}")


if __name__ == "__main__":
    if len(sys.argv) < 4 or sys.argv[1] not in ("build", "run"):
        sys.exit(__doc__)
    (build if sys.argv[1] == "build" else run)(*sys.argv[2:])
