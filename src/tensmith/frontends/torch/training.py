"""Finds the operators that act differently in training mode. The mode alone is harmless.

Dropout in a module that is in training mode is most often a forgotten `.eval()`, and is refused.
Elsewhere the code asks for it outright, and it runs.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx, nn

from tensmith.core.origin import Problem
from tensmith.frontends.torch import internals
from tensmith.frontends.torch.draws import all_nodes, is_draw
from tensmith.frontends.torch.problems import TRAINING_NOTE, origin_of

_SWITCHES = ("train", "training", "use_input_stats")


def switch_off_training(
    root: fx.GraphModule, path: str, modules: Sequence[nn.Module] | None = None
) -> list[Problem]:
    """Reports these operators, and turns them off so that other problems are found too.

    `modules` are all that the model reaches. An exported program does not tell their modes.
    """
    problems = []
    for node in all_nodes(root):
        if not isinstance(node.target, internals.Operator):
            continue
        arguments = internals.named_arguments(node)
        may_run = is_draw(node) and "num_layers" not in arguments  # No recurrent rule has dropout.
        if may_run and modules is not None and not _is_training(node, root, modules):
            continue
        if found := _find_switch(arguments):
            name, off, what = found
            origin = origin_of(node, path)
            where = f"module {origin.module!r}" if origin.module else "the model"
            advice = f"{where} {what}, as in training: call .eval() on the model first"
            problems.append(Problem(origin, advice))
            position = list(arguments).index(name)
            if position < len(node.args):
                node.update_arg(position, off)
            else:
                node.update_kwarg(name, off)
    for module in root.modules() if problems else ():
        if isinstance(module, fx.GraphModule):
            module.recompile()
    return problems


def alias_idle_dropout(root: fx.GraphModule) -> None:
    """In eager it gives its input, which a later write must reach. Decomposing makes a copy."""
    dropouts = (x for x in all_nodes(root) if x.target is torch.ops.aten.dropout.default)
    idle = [x for x in dropouts if not (is_draw(x) and x.args[1])]
    for node in idle:
        node.target, node.args = torch.ops.aten.alias.default, node.args[:1]
    for module in {node.graph.owning_module for node in idle}:
        assert module is not None
        module.recompile()


def _is_training(node: fx.Node, root: fx.GraphModule, modules: Sequence[nn.Module]) -> bool:
    """Inside a loop or a branch, any module may be the one around a node."""
    noted = node.meta.get("custom", {}).get(TRAINING_NOTE, node.graph is root.graph)
    return noted or (node.graph is not root.graph and any(x.training for x in modules))


def _find_switch(arguments: dict[str, Any]) -> tuple[str, Any, str] | None:
    """The argument that turns training on, its value for off, and what it makes happen."""
    if arguments.get("dropout_p"):
        return "dropout_p", 0.0, "applies dropout"
    switch = next((name for name in _SWITCHES if arguments.get(name)), None)
    if switch is None:
        return None
    if arguments.get("running_mean") is not None:
        return switch, False, "uses the statistics of each batch"
    if arguments.get("p") or (arguments.get("dropout") and arguments.get("num_layers") != 1):
        return switch, False, "applies dropout"
    return (switch, False, "draws random slopes") if "lower" in arguments else None
