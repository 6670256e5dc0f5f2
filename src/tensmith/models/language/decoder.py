"""A decoder as one entry, `step`, which takes any tokens of any sequences at their positions.

transformers lets us supply the attention and its mask. Those become one operator, which gets a KV
cache later, so the trace itself has none. That is right only if nothing else in the model mixes
tokens, which is tried in eager before tracing.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.export import Dim

from tensmith.core.dtypes import FLOAT16, FLOAT32
from tensmith.core.trees import Tree
from tensmith.errors import TensmithError
from tensmith.frontends.torch.aten.decoding import causal_attention
from tensmith.graph.kv_cache import with_kv_cache
from tensmith.graph.program import Entry, Program
from tensmith.graph.sampling import with_sampling
from tensmith.models.blame import blaming
from tensmith.models.language.importing import agree, attending_by, program_of, refusal
from tensmith.options import Options

MOST_TOKENS = 256  # in a call
_USUAL_TOKENS = 16  # which leaves float products in tiles that suit a single token too
_CAUSAL, _BY_ITSELF = "tensmith_causal", "tensmith_by_itself"
_OWN_ATTENTION = "its attention does not go through transformers' AttentionInterface"
# What models pass to any attention, and what does not change the result of transformers' own.
_IDLE = ("position_ids", "cache_position", "sliding_window", "use_cache", "output_attentions")


@dataclass(frozen=True)
class _Mask:
    """It is no tensor, so a model that computes with its mask fails instead of going wrong."""

    window: int | None
    is_causal: bool = True  # Some models also make a mask that no layer uses.


def _mask(*, mask_function: Any, config: Any, local_size: int | None = None, **_: Any) -> _Mask:
    if not torch.compiler.is_exporting():
        length = 4 * (local_size or 1024) + 3
        queries, keys = torch.tensor([[0], [1], [length // 2], [length - 1]]), torch.arange(length)
        causal = (keys <= queries) & (keys > queries - (local_size or length))
        zero = torch.tensor(0)
        return _Mask(local_size, bool((mask_function(zero, zero, queries, keys) == causal).all()))
    return _Mask(local_size)


def _causal(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    scaling: float | None = None,
    softcap: float | None = None,
    **settings: Any,
) -> tuple[Tensor, None]:
    if not isinstance(attention_mask, _Mask):
        raise TensmithError("it makes its own attention mask")
    if not attention_mask.is_causal:
        raise TensmithError("its mask is neither causal nor a sliding window")
    for name, setting in settings.items():
        if isinstance(setting, Tensor) and name not in _IDLE:
            raise TensmithError(f"its attention takes {name}")
    q, k, v = (x[0].transpose(0, 1) for x in (query, key, value))
    scale = q.shape[2] ** -0.5 if scaling is None else scaling
    return causal_attention(q, k, v, scale, attention_mask.window, softcap)[None], None


def _by_itself(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any
) -> tuple[Tensor, None]:
    """Each token's result depends on its own query, key and value, and on no other's."""
    gate = query.mean(-1, keepdim=True).tanh() + key.mean((1, 3), keepdim=True).tanh()
    return (gate * value.repeat_interleave(query.shape[1] // key.shape[1], 1)).transpose(1, 2), None


for _name, _attention in ((_CAUSAL, _causal), (_BY_ITSELF, _by_itself)):
    transformers.AttentionInterface.register(_name, _attention)
    transformers.AttentionMaskInterface.register(_name, _mask)


class _Decoder(nn.Module):
    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network

    def step(self, tokens: Tensor, positions: Tensor, wanted: Tensor) -> Tensor:
        result = self.network(
            input_ids=tokens[None],
            position_ids=positions[None],
            attention_mask=torch.ones_like(tokens)[None],  # or jumps in positions would be masked
            logits_to_keep=wanted,
            use_cache=False,
        )
        logits: Tensor = result.logits[0]
        return logits


def decoder_program(network: Any, context: int, options: Options) -> Program:
    model, count = _Decoder(network), _USUAL_TOKENS
    tokens, rows = Dim("tokens", min=1, max=MOST_TOKENS), Dim("rows", min=1, max=MOST_TOKENS)
    ids, positions, wanted = (torch.zeros(n, dtype=torch.int64) for n in (count, count, 2))
    example = (ids, {0: tokens}), (positions, {0: tokens}), (wanted, {0: rows})
    with _fixed_rope(network):
        _try_in_eager(model, context)
        with attending_by(network, _CAUSAL):
            program = program_of(model, {"step": example}, options)
    graph = program.entries["step"].graph
    dtype = FLOAT32 if options.calibrator.asked.is_exact else FLOAT16
    graph = with_kv_cache(graph, graph.inputs[1], dtype)
    cache = len(graph.inputs) - 1
    entry = Entry.of(with_sampling(graph), "step")
    results = ("tokens", "log_probabilities", "logits")
    entry = replace(entry, results=Tree.of_names(results), output_names=results, updates=[cache])
    return replace(program, entries={"step": entry})


@contextmanager
def _fixed_rope(network: Any) -> Iterator[None]:
    """Some kinds rewrite their frequencies at each call. Within our context those never change."""
    ropes = {
        x: (x.rope_type, x.inv_freq)
        for x in network.modules()
        if getattr(x, "rope_type", None) in ("longrope", "dynamic")
    }
    try:
        for rope in ropes:
            rope.rope_type, rope.inv_freq = "default", rope.original_inv_freq
        yield
    finally:
        for rope, before in ropes.items():
            rope.rope_type, rope.inv_freq = before


def _try_in_eager(model: _Decoder, context: int) -> None:
    network, order = model.network, torch.arange(min(5, context))
    tokens = (order + 1) * 37 % network.config.get_text_config().vocab_size
    spread = order * (context - 1) // max(len(order) - 1, 1)
    try:
        with blaming("it fails in eager"):
            with attending_by(network, "eager"):
                own = network(input_ids=tokens[None], use_cache=False).logits[0]
            with attending_by(network, _CAUSAL):
                ours = model.step(tokens, order, order.flip(0)).flip(0)
            with attending_by(network, _BY_ITSELF):
                together = model.step(tokens, spread, order)
                parts = (order[:1], order[1:].flip(0))
                apart = [model.step(tokens[x], spread[x], order[: len(x)]) for x in parts]
        if not agree(ours, own):
            raise TensmithError("its attention is not a softmax of scaled products")
        if not agree(torch.cat(apart), together[torch.cat(parts)]):
            raise TensmithError("its tokens depend on each other outside attention")
    except TensmithError as error:
        # Some models that do not declare the interface use it all the same.
        is_declared = network._supports_attention_backend
        raise refusal(network, str(error) if is_declared else _OWN_ATTENTION) from None
