"""A rule for each ATen operator that we import. PyTorch decomposes the others into these."""

from tensmith.frontends.torch.aten import (  # noqa: F401 (importing them fills the table)
    assignments,
    control,
    convolution,
    counting,
    creation,
    edges,
    indexing,
    launches,
    layers,
    masks,
    ordering,
    pointwise,
    pooling,
    quantised,
    random,
    reductions,
    resizing,
    scalars,
    slicing,
    transcendental,
    views,
)
from tensmith.frontends.torch.aten.table import RULES, Builder, why_no_rule

__all__ = ["RULES", "Builder", "why_no_rule"]
