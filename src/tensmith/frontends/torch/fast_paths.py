"""Gives `nn.Transformer`'s layers the results of the fast paths that eager takes in inference.

Tracing turns those paths off, and they differ from the plain ones in more than speed:

    TransformerEncoder        drops padding at the ends of rows, and gives zeros there
    TransformerEncoderLayer   takes any mask for a boolean one, and gives NaN if it hides all keys
    MultiheadAttention        gives that NaN too; and neither of the two trusts `is_causal`

torch.export runs the modules, so their `forward` is replaced meanwhile. Dynamo has already inlined
them when the back end is called, so its graph is edited.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from tensmith.frontends.torch import internals

_PADDING = 1  # the kind of a fused layer's mask that has one row for each sequence
_SOURCE_KEYS = ("nn_module_stack", "stack_trace")

# What eager computes


def _dropped(padding: Tensor, checks: bool) -> tuple[Tensor, Tensor]:
    """The positions that a nested tensor leaves out, and the additive mask for their keys.

    Eager nests a batch if all its padding is at the ends of rows, or if it is told not to check.
    """
    is_padding = padding != 0
    lengths = (~is_padding).sum(1, keepdim=True)
    is_past_end = torch.arange(padding.shape[1], device=padding.device) >= lengths
    is_nested = (is_past_end == is_padding).all() | (not checks)
    # An empty row attends to its zeros, so that it makes no NaN on the way.
    hidden = _additive(is_past_end & (lengths > 0), padding.dtype)
    return is_past_end & is_nested, torch.where(is_nested, hidden, padding)


def _cleared(x: Tensor, places: Tensor) -> Tensor:
    return x.masked_fill(places[..., None], 0)


def _additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(mask, dtype=dtype).masked_fill(mask != 0, -math.inf)


def _nan_if_masked(x: Tensor, mask: Tensor | None, padding: Tensor | None) -> Tensor:
    """`[batch, length, width]`, with NaN for each query that some head shows no key."""
    batch, length, _ = x.shape
    hidden = [] if padding is None else [(padding != 0)[:, None, None]]
    if mask is not None:
        hidden.append((mask != 0).reshape(1 if mask.ndim == 2 else batch, -1, length, length))
    if not hidden:
        return x
    return x.masked_fill(functools.reduce(operator.or_, hidden).all(3).any(1)[..., None], math.nan)


# Under torch.export


@contextmanager
def as_in_eager(model: Callable[..., Any]) -> Iterator[Callable[..., Any]]:
    """Patches the layers' `forward`. Yields the model, rebound if it is such a method."""
    replacements: dict[Any, Callable[[Any], Any]] = {
        nn.TransformerEncoder: _encoder,
        nn.TransformerEncoderLayer: _layer,
        nn.MultiheadAttention: _attention,
    }
    plain = {kind: kind.forward for kind in replacements}
    try:
        for kind, replace in replacements.items():
            kind.forward = replace(plain[kind])
        is_bound = getattr(model, "__func__", None) in plain.values()
        yield model.__self__.forward if is_bound else model  # type: ignore[attr-defined]
    finally:
        for kind, forward in plain.items():
            kind.forward = forward


def _may_be_fast(x: Tensor) -> bool:
    is_on = torch.backends.mha.get_fastpath_enabled() and not torch.is_grad_enabled()
    return is_on and x.ndim == 3 and not x.is_nested and not torch.is_autocast_enabled()


def _can_fuse(attention: nn.MultiheadAttention) -> bool:
    has_one_projection = attention.in_proj_weight is not None and attention.in_proj_bias is not None
    return has_one_projection and attention.batch_first and attention.num_heads % 2 == 0


def _encoder(plain: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(plain)
    def forward(
        self: nn.TransformerEncoder,
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool | None = None,
    ) -> Tensor:
        padding = src_key_padding_mask
        nests = getattr(self, "use_nested_tensor", False) and not self.layers[0].training
        if not (nests and _may_be_fast(src)) or padding is None or mask is not None:
            return plain(self, src, mask, padding, is_causal)
        padding = padding if padding.is_floating_point() else _additive(padding, src.dtype)
        dropped, padding = _dropped(padding, getattr(self, "mask_check", True))
        x = _cleared(src, dropped)
        for layer in self.layers:
            x = layer(x, src_mask=None, is_causal=False, src_key_padding_mask=padding)
        x = _cleared(x, dropped)
        return x if self.norm is None else self.norm(x)

    return forward


def _layer(plain: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(plain)
    def forward(
        self: nn.TransformerEncoderLayer,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        masks = src_mask, src_key_padding_mask
        if not (
            _may_be_fast(src)
            and not self.training
            and _can_fuse(self.self_attn)
            and self.activation_relu_or_gelu
            and self.norm1.eps == self.norm2.eps
            and not any(map(internals.has_forward_hooks, self.modules()))
        ):
            return plain(self, src, *masks, is_causal)
        additive = (x if x is None else _additive(x, src.dtype) for x in masks)
        return _nan_if_masked(plain(self, src, *additive), *masks)

    return forward


def _attention(plain: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(plain)
    def forward(
        self: nn.MultiheadAttention,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> Any:
        settings = key_padding_mask, need_weights, attn_mask, average_attn_weights
        if not (
            _may_be_fast(query)
            and not self.training
            and _can_fuse(self)
            and query is key is value
            and self.bias_k is None
            and not self.add_zero_attn
            and all(x is None or x.dtype == torch.bool for x in (attn_mask, key_padding_mask))
        ):
            return plain(self, query, key, value, *settings, is_causal)
        result, weights = plain(self, query, key, value, *settings)
        return _nan_if_masked(result, attn_mask, key_padding_mask), weights

    return forward


# In Dynamo's graph


def restore_in(module: fx.GraphModule) -> None:
    """Edits the graph that Dynamo is handing to a back end."""
    graph = module.graph
    calls = [x for x in graph.nodes if x.target is F.multi_head_attention_forward]
    layers = graph.find_nodes(op="call_function", target=internals.fused_encoder_layer)
    if not (calls or layers) or not torch.backends.mha.get_fastpath_enabled():
        return
    fused = list(filter(_is_fused_in_eager, calls))
    for encoder in internals.modules_guarded_on("use_nested_tensor"):
        is_stock = isinstance(encoder, nn.TransformerEncoder) and encoder.use_nested_tensor
        # Without the check, Dynamo leaves the encoder to eager.
        if is_stock and getattr(encoder, "mask_check", True) and not encoder.layers[0].training:
            for nodes in _runs_of(encoder, graph):
                _drop_padding(nodes, encoder.layers[-1])
    for node in layers:
        node.target = _fused_layer
    for node in fused:
        node.target = _fused_attention
    module.recompile()


def _runs_of(encoder: nn.TransformerEncoder, graph: fx.Graph) -> list[list[fx.Node]]:
    """The nodes of its layers, for each time that the encoder is called."""
    runs: list[list[fx.Node]] = []
    for call, nodes in itertools.groupby(graph.nodes, lambda x: _call_of(x, encoder.layers)):
        if call and call[0] is encoder.layers[0]:
            runs.append([])
        if call and runs:
            runs[-1] += nodes
    # Those that the model runs by hand lie outside the encoder's call, if that is on record.
    return [nodes for nodes in runs if _call_of(nodes[0], [encoder])] or runs


def _call_of(node: fx.Node, modules: Any) -> tuple[nn.Module, str] | None:
    """Which of these modules a node is inside, and a name for that call of it."""
    calls = ((x, call) for x in modules for call in internals.calls_around(node, x))
    return next(calls, None)


def _drop_padding(nodes: Sequence[fx.Node], last_layer: nn.Module) -> None:
    kinds = internals.fused_encoder_layer, F.multi_head_attention_forward
    attentions = [node for node in nodes if node.target in kinds]
    if not attentions or (padding := _only_padding(attentions[0])) is None:
        return
    if _example(attentions[0]).requires_grad or _example(attentions[0]).ndim != 3:
        return
    both = _insert(attentions[0], _dropped, padding, True)
    dropped, hidden = (_insert(attentions[0], operator.getitem, both, n) for n in range(2))
    for node in attentions:
        places = dropped
        if node.target is F.multi_head_attention_forward:  # which has the batch second
            places = _insert(node, torch.t, dropped)
        x = node.all_input_nodes[0]
        node.replace_input_with(x, _insert(node, _cleared, x, places))
        node.replace_input_with(padding, hidden)
    shape = (*padding.meta["example_value"].shape, _example(attentions[0]).shape[-1])
    for node in (x for x in nodes if _call_of(x, [last_layer])):
        value, readers = node.meta.get("example_value"), set(node.users).difference(nodes)
        readers = {x for x in readers if x.target is not _cleared}
        if readers and isinstance(value, Tensor) and value.shape == shape:
            result = _insert(node.next, _cleared, node, dropped)
            result.meta = node.meta | {"example_value": torch.empty_like(value)}
            node.replace_all_uses_with(result, readers.__contains__)


def _only_padding(attention: fx.Node) -> Any:
    """An attention's key padding mask, or None if it has another mask too."""
    if attention.target is F.multi_head_attention_forward:
        settings = attention.kwargs
        return None if settings.get("attn_mask") else settings.get("key_padding_mask")
    mask, kind = attention.args[-2:]
    return mask if kind == _PADDING else None


def _example(node: fx.Node) -> Any:
    return internals.tree_leaves(node.meta["example_value"])[0]


def _insert(later: fx.Node, function: Callable[..., Any], *arguments: Any) -> fx.Node:
    with later.graph.inserting_before(later):
        node = later.graph.call_function(function, arguments)
    node.meta = {key: later.meta[key] for key in _SOURCE_KEYS if key in later.meta}
    return node


def _is_fused_in_eager(call: fx.Node) -> bool:
    """Whether `nn.MultiheadAttention` made this call where eager takes its fast path."""
    arguments: Any = call.args
    stack = call.meta.get("nn_module_stack") or {}
    if not stack or not issubclass([*stack.values()][-1][1], nn.MultiheadAttention):
        return False
    if len(arguments) < 13:
        return False
    query, key, value, _, heads, weight, bias, key_bias, _, adds_zeros, *_ = arguments

    def is_own(node: Any, method: str) -> bool:
        return bool(node.target == method and node.meta.get("nn_module_stack") == stack)

    masks = filter(None, map(call.kwargs.get, ("attn_mask", "key_padding_mask")))
    return (
        query is key is value
        and is_own(query, "transpose")  # as it does for `batch_first`
        and all(is_own(mask, "masked_fill_") for mask in masks)  # and for a boolean mask
        and None not in (weight, bias)
        and heads % 2 == 0
        and not (key_bias or adds_zeros or call.kwargs.get("training"))
        and not _example(call).requires_grad
    )


def _fused_attention(*arguments: Any, **settings: Any) -> tuple[Tensor, Tensor | None]:
    settings["is_causal"] = False
    result, weights = F.multi_head_attention_forward(*arguments, **settings)
    masks = map(settings.get, ("attn_mask", "key_padding_mask"))
    return _nan_if_masked(result.transpose(0, 1), *masks).transpose(0, 1), weights


def _fused_layer(x: Tensor, width: int, heads: int, *arguments: Any) -> Tensor:
    """PyTorch's one operator for a whole encoder layer, which has no decomposition."""
    into, out_of, (is_gelu, norms_first, eps) = arguments[:2], arguments[2:4], arguments[4:7]
    norm1, norm2, up, down, (mask, kind) = (arguments[n : n + 2] for n in range(7, 17, 2))
    mask, padding = (None, mask) if kind == _PADDING else (mask, None)
    hidden = mask if padding is None else padding[:, None, None]

    def attend(x: Tensor) -> Tensor:
        q, k, v = torch.unflatten(F.linear(x, *into), 2, (3, heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, hidden if hidden is None else hidden == 0)
        return F.linear(mixed.transpose(1, 2).flatten(2), *out_of)

    def feed(x: Tensor) -> Tensor:
        return F.linear((F.gelu if is_gelu else F.relu)(F.linear(x, *up)), *down)

    for block, affine in ((attend, norm1), (feed, norm2)):
        norm = functools.partial(
            F.layer_norm, normalized_shape=[width], weight=affine[0], bias=affine[1], eps=eps
        )
        x = x + block(norm(x)) if norms_first else norm(x + block(x))
    return _nan_if_masked(x, mask, padding)
