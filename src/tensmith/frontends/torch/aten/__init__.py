"""A rule for each ATen operator that we import. PyTorch decomposes the others into these."""

from tensmith.frontends.torch.aten import (  # noqa: F401 (importing them fills the table)
    assignments,
    complex,
    complex_linalg,
    control,
    convolution,
    counting,
    creation,
    decoding,
    edges,
    experts,
    fourier,
    fractional_pooling,
    histograms,
    indexing,
    launches,
    layers,
    linalg,
    masks,
    ordering,
    pointwise,
    pooling,
    quantised,
    random,
    reductions,
    reinterpreting,
    resizing,
    scalars,
    segments,
    slicing,
    special,
    views,
    vision,
)
from tensmith.frontends.torch.aten.table import RULES, RULES_BY_NAME, Builder, why_no_rule

__all__ = ["RULES", "RULES_BY_NAME", "Builder", "why_no_rule"]
