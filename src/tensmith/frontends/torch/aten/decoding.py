"""An operator for a decoder's attention, which a KV cache can then be put behind."""

import torch
from torch import Tensor

from tensmith.frontends.torch.aten.table import Builder, imports
from tensmith.graph import ops
from tensmith.graph.ir import Node

_NAME = "tensmith::causal_attention"


def _in_pytorch(
    q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None, softcap: float | None
) -> Tensor:
    op = ops.CausalAttention(scale, window, softcap)
    return torch.from_numpy(op.evaluate(int, *(x.detach().numpy() for x in (q, k, v))))


torch.library.define(
    _NAME, "(Tensor q, Tensor k, Tensor v, float scale, int? window, float? softcap) -> Tensor"
)
torch.library.impl(_NAME, "CPU", _in_pytorch)
torch.library.register_fake(_NAME, lambda q, k, v, *_: q.new_empty(*q.shape[:2], v.shape[2]))
causal_attention = torch.ops.tensmith.causal_attention


@imports(_NAME)
def _import(
    g: Builder, q: Node, k: Node, v: Node, scale: float, window: int | None, softcap: float | None
) -> Node:
    return g.add(ops.CausalAttention(scale, window, softcap), q, k, v)
