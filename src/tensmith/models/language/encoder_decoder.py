"""An encoder-decoder as two entries. `encode` gives the keys and values of the source, once, and
`step` takes one token with those and the decoder's own so far.

Such models take positions from the length of transformers' cache, so the trace goes through that.
"""

import inspect
from collections.abc import Sequence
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


class EncoderDecoder(nn.Module):
    """The decoder's keys and values are `[tokens, layers, 2, heads, width]`, so that each token's
    are a row. The source's are `[layers, 2, heads, tokens, width]`, as attention reads them.
    """

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network, self.stored = network, torch.float32  # the type of the source's
        is_renamed = "cache" in inspect.signature(network.forward).parameters
        self.cache_name = "cache" if is_renamed else "past_key_values"

    def encoder_inputs(self, source: Tensor) -> dict[str, Tensor]:
        return {"input_ids": source[None]}

    def encode(self, source: Tensor) -> Tensor:
        """Of the decoder's step that computes them, all else is dead code."""
        cache: Any = transformers.EncoderDecoderCache(_cache_of(()), _cache_of(()))
        self._run(torch.zeros(1, dtype=torch.int64), cache, **self.encoder_inputs(source))
        parts = [
            y[0].to(self.stored)
            for x in cache.cross_attention_cache.layers
            for y in (x.keys, x.values)
        ]
        return torch.unflatten(torch.stack(parts), 0, (-1, 2))

    def step(self, token: Tensor, past: Tensor, source: Tensor) -> tuple[Tensor, Tensor]:
        own = _cache_of(past.movedim(0, 3).unbind())
        cache = transformers.EncoderDecoderCache(own, _cache_of(source.float().unbind()))
        unread = past.new_zeros(1, source.shape[3], self.network.config.hidden_size)
        logits = self._run(token, cache, encoder_outputs=(unread,))
        parts = [y[0, :, past.shape[0]] for x in own.layers for y in (x.keys, x.values)]
        return logits, torch.unflatten(torch.stack(parts), 0, (1, -1, 2))

    def _run(self, token: Tensor, cache: Any, **source: Any) -> Tensor:
        given = {"decoder_input_ids": token[None], self.cache_name: cache, "use_cache": True}
        logits: Tensor = self.network(**given, **source).logits[0]
        return logits


def _cache_of(layers: Sequence[Tensor]) -> Any:
    cache: Any = transformers.DynamicCache()
    for number, layer in enumerate(layers):
        keys, values = (x[None] for x in layer.unbind())
        cache.update(keys[:, :, :0], values[:, :, :0], number)
        cache.layers[number].keys, cache.layers[number].values = keys, values  # with no copy
    return cache


def encoder_decoder_program(network: Any, context: int, options: Options) -> Program:
    tokens = torch.arange(1, 8) * 37 % network.config.vocab_size
    return program_for(
        EncoderDecoder(network), tokens, Dim("source", min=1, max=context), context, options
    )


def program_for(
    model: EncoderDecoder, example: Tensor, length: Any, context: int, options: Options
) -> Program:
    """`length` is that of the source, if it is dynamic."""
    network = model.network
    tokens = torch.arange(1, 4) * 37 % network.config.vocab_size
    with attending_by(network, "sdpa" if network._supports_sdpa else "eager"):
        with blaming(str(refusal(network, "it fails in eager"))):
            own = network(**model.encoder_inputs(example), decoder_input_ids=tokens[None]).logits[0]
            source = model.encode(example)
            past, ours = source.movedim(3, 0)[:0], list[Tensor]()
            for token in tokens[:, None]:
                logits, row = model.step(token, past, source)
                past, ours = torch.cat([past, row]), [*ours, logits]
        if not agree(torch.cat(ours), own):
            raise refusal(network, "it keeps more between steps than keys and values")
        model.stored = torch.float32 if options.calibrator.asked.is_exact else torch.float16
        steps = {0: Dim("past", max=context - 1)}
        step: Example = (
            (tokens[:1].clone(), {}),
            (past, steps),
            (source.to(model.stored), {3: length}),
        )
        encoder = program_of(model, {"encode": [(example, {0: length})]}, options, bool(length))
        program = encoder.joined(program_of(model, {"step": step}, options))
    entry = Entry.of(with_sampling(program.entries["step"].graph), "step")
    return replace(program, entries={**program.entries, "step": entry})
