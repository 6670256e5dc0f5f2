"""Finds the operators that act differently in training mode. The mode alone is harmless."""

from typing import Any

from torch import fx

from tensmith.core.origin import Problem
from tensmith.frontends.torch import internals
from tensmith.frontends.torch.problems import origin_of

_SWITCHES = ("train", "training", "use_input_stats")


def switch_off_training(root: fx.GraphModule, path: str) -> list[Problem]:
    """Reports these operators, and turns them off so that other problems are found too."""
    problems = []
    graphs = [module for module in root.modules() if isinstance(module, fx.GraphModule)]
    for node in (node for module in graphs for node in module.graph.nodes):
        if not isinstance(node.target, internals.Operator):
            continue
        arguments = internals.named_arguments(node)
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
    for module in graphs if problems else ():
        module.recompile()
    return problems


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
