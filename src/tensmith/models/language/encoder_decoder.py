"""An encoder-decoder as two entries. `encode` gives the keys and values of the source, once, and
`step` takes one token with those and the decoder's own so far.

Such models take positions from the length of transformers' cache, so the trace goes through that.
"""

import inspect
from dataclasses import replace
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.export import Dim

from tensmith.graph.program import Entry, Program
from tensmith.graph.sampling import with_sampling
from tensmith.models.blame import blaming
from tensmith.models.language.importing import Example, agree, attending_by, program_of, refusal
from tensmith.options import Options


class _EncoderDecoder(nn.Module):
    """Keys and values are `[tokens, layers, 2, heads, width]`, so that each token's are a row."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network
        is_renamed = "cache" in inspect.signature(network.forward).parameters
        self.cache_name = "cache" if is_renamed else "past_key_values"

    def encode(self, tokens: Tensor) -> Tensor:
        """Of the decoder's step that computes them, all else is dead code."""
        cache = transformers.EncoderDecoderCache(_cache_of(None), _cache_of(None))
        self._run(tokens[:1], cache, input_ids=tokens[None])
        return _rows_of(cache.cross_attention_cache)

    def step(self, token: Tensor, past: Tensor, source: Tensor) -> tuple[Tensor, Tensor]:
        cache = transformers.EncoderDecoderCache(_cache_of(past), _cache_of(source))
        unread = source.new_zeros(1, source.shape[0], self.network.config.hidden_size)
        logits = self._run(token, cache, encoder_outputs=(unread,))
        return logits, _rows_of(cache.self_attention_cache, past.shape[0])

    def _run(self, token: Tensor, cache: Any, **source: Any) -> Tensor:
        given = {"decoder_input_ids": token[None], self.cache_name: cache, "use_cache": True}
        logits: Tensor = self.network(**given, **source).logits[0]
        return logits


def _cache_of(rows: Tensor | None) -> Any:
    cache: Any = transformers.DynamicCache()
    for number, layer in enumerate(() if rows is None else rows.unbind(1)):
        keys, values = (x.transpose(0, 1)[None] for x in layer.unbind(1))
        cache.update(keys[:, :, :0], values[:, :, :0], number)
        cache.layers[number].keys, cache.layers[number].values = keys, values  # with no copy
    return cache


def _rows_of(cache: Any, first: int = 0) -> Tensor:
    parts = [y[0, :, first:].transpose(0, 1) for x in cache.layers for y in (x.keys, x.values)]
    return torch.unflatten(torch.stack(parts, 1), 1, (-1, 2))


def encoder_decoder_program(network: Any, context: int, options: Options) -> Program:
    model, vocabulary = _EncoderDecoder(network), network.config.vocab_size
    tokens = torch.arange(1, 8) * 37 % vocabulary
    with attending_by(network, "sdpa" if network._supports_sdpa else "eager"):
        with blaming(str(refusal(network, "it fails in eager"))):
            own = network(input_ids=tokens[None], decoder_input_ids=tokens[None, :3]).logits[0]
            source = model.encode(tokens)
            past, ours = source[:0], list[Tensor]()
            for token in tokens[:3, None]:
                logits, row = model.step(token, past, source)
                past, ours = torch.cat([past, row]), [*ours, logits]
        if not agree(torch.cat(ours), own):
            raise refusal(network, "it keeps more between steps than keys and values")
        length, steps = {0: Dim("source", min=1, max=context)}, {0: Dim("past", max=context - 1)}
        step: Example = (tokens[:1].clone(), {}), (past, steps), (source, length)
        program = program_of(model, {"encode": [(tokens, length)], "step": step}, options)
    entry = Entry.of(with_sampling(program.entries["step"].graph), "step")
    return replace(program, entries={**program.entries, "step": entry})
