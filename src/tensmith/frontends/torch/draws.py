"""Finds the nodes of an FX graph that draw random numbers."""

from collections.abc import Iterator

import torch
from torch import fx

from tensmith.core.origin import Problem
from tensmith.frontends.torch import internals
from tensmith.frontends.torch.problems import Unsupported, origin_of

_SWITCHES = ("dropout", "dropout_p", "train", "training")


def is_draw(node: fx.Node) -> bool:
    """PyTorch tags an operator as random even where a switch has that turned off."""
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    arguments = internals.named_arguments(node)
    return all(arguments.get(name) != 0 for name in _SWITCHES)


def check_draw(node: fx.Node, target_draws: bool) -> None:
    if not is_draw(node):
        return
    if not target_draws:
        raise Unsupported("it draws random numbers, which are compiled only for a CPU")
    if internals.named_arguments(node).get("generator") is not None:
        raise Unsupported("it draws from a torch.Generator: use torch.manual_seed instead")


def after_reseeding(root: fx.GraphModule, path: str) -> list[Problem]:
    """For a model that seeds the generator itself."""
    reason = (
        "the model seeds PyTorch's generator, which compiled code cannot: do that before the call"
    )
    return [Problem(origin_of(node, path), reason) for node in all_nodes(root) if is_draw(node)]


def all_nodes(root: fx.GraphModule) -> Iterator[fx.Node]:
    """With those inside loops and branches."""
    graphs = (module.graph for module in root.modules() if isinstance(module, fx.GraphModule))
    return (node for graph in graphs for node in graph.nodes)
