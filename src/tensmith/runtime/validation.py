"""Refuses a manifest whose fields have the right types, but that describes no model."""

import sys

from tensmith.core.trees import Tree
from tensmith.runtime.container import Malformed
from tensmith.runtime.manifest import Plan, Signature, TensorSpec
from tensmith.runtime.signature import dtype_of, is_addressable

_MAX_RANK = 64  # NumPy's
# A plan's figures are for the largest sizes, so they may pass 64 bits. Their sum must fit a float.
_MAX_FIGURE = 1 << 960

_IMPOSSIBLE_SIZE = "its manifest has an impossible size"


def check_signature(signature: Signature) -> None:
    tensors = _count_tensors(signature.arguments), _count_tensors(signature.results)
    specs = len(signature.inputs), len(signature.outputs)
    if signature.arguments.kind != "dict" or tensors != specs:
        raise Malformed("its arguments and results do not match its inputs and outputs")
    for number, value in signature.defaults.items():
        is_like_first = number > 0 and signature.inputs[number].shape == signature.inputs[0].shape
        if not is_like_first or value not in (0, 1):  # Every dtype holds those.
            raise Malformed("its manifest has an invalid optional input")
    updated = set(signature.updates) & set(range(len(signature.inputs + signature.state)))
    is_repeated = len({spec.name for spec in signature.state}) < len(signature.state)
    if (
        is_repeated
        or len(updated) != len(signature.updates)
        or any(isinstance(extent, str) for spec in signature.state for extent in spec.shape)
    ):
        raise Malformed("its manifest has invalid state")
    if not all(map(_is_possible, signature.native_inputs + signature.outputs)) or any(
        not 0 <= size.low <= size.high for size in signature.sizes + signature.rooms
    ):
        raise Malformed(_IMPOSSIBLE_SIZE)
    axes = {
        (n, axis) for n, spec in enumerate(signature.outputs) for axis in range(len(spec.shape))
    }
    if len(axes.intersection(signature.computed)) < len(signature.computed):
        raise Malformed("its manifest has an invalid computed size")


def check_plan(plan: Plan) -> None:
    figures = [plan.arena_bytes, plan.live_bytes, plan.scratch_bytes]
    figures += [figure for step in plan.steps for figure in (step.flops, step.bytes)]
    if max(map(abs, figures)) > _MAX_FIGURE:
        raise Malformed(_IMPOSSIBLE_SIZE)


def _is_possible(spec: TensorSpec) -> bool:
    extents = [extent for extent in spec.shape if isinstance(extent, int)]
    return (
        len(spec.shape) <= _MAX_RANK
        and all(0 <= extent <= sys.maxsize for extent in extents)
        and is_addressable(extents, dtype_of(spec))
    )


def _count_tensors(tree: Tree) -> int:
    keys = len(tree.children) if tree.kind == "dict" else 0
    is_leaf = tree.kind in ("tensor", "constant")
    if not len(tree.keys) == len(set(tree.keys)) == keys or (is_leaf and tree.children):
        raise Malformed(f"its manifest has an invalid {tree.kind} of arguments or results")
    return (tree.kind == "tensor") + sum(map(_count_tensors, tree.children))
