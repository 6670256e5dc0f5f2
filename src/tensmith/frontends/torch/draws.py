"""Finds the nodes of an FX graph that draw random numbers."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import fx

from tensmith.core.origin import Problem
from tensmith.frontends.torch import internals
from tensmith.frontends.torch.problems import Unsupported, origin_of, report

_SWITCHES = ("dropout", "dropout_p", "train", "training")
_OWN_GENERATOR = "it draws from a torch.Generator: leave that out, and use torch.manual_seed"


def is_draw(node: fx.Node) -> bool:
    """PyTorch tags an operator as random even where a switch has that turned off."""
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    arguments = internals.named_arguments(node)
    return all(arguments.get(name) != 0 for name in _SWITCHES)


def is_idle_draw(node: fx.Node, root: fx.GraphModule) -> bool:
    """Whether it is unused, as is LayerDrop's in inference, and shifts no draw that is used."""
    return is_draw(node) and not any(x.users and is_draw(x) for x in all_nodes(root))


def check_draw(node: fx.Node, target_draws: bool) -> None:
    if not is_draw(node):
        return
    if not target_draws:
        raise Unsupported("it draws random numbers, which are compiled only for a CPU")
    if _has_generator(node):
        raise Unsupported(_OWN_GENERATOR)


@contextmanager
def blaming_generators(root: fx.GraphModule, path: str) -> Iterator[None]:
    """Decomposing fails on some graphs that hold one, with a message that does not say so."""
    try:
        yield
    except AssertionError as error:
        if nodes := [x for x in all_nodes(root) if is_draw(x) and _has_generator(x)]:
            raise report([Problem(origin_of(x, path), _OWN_GENERATOR) for x in nodes]) from error
        raise


def _has_generator(node: fx.Node) -> bool:
    return internals.named_arguments(node).get("generator") is not None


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
