"""Decomposes an exported graph call by call, so that layers that repeat are traced once.

`run_decompositions` traces the whole graph again, twice over, mostly in order to make it
functional. Most graphs are that already, or write only to temporaries that nothing else reads.
Then what a call becomes depends on its arguments' types alone, and equal calls share a template.
"""

import operator
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

from tensmith.frontends.torch import internals, retracing
from tensmith.frontends.torch.aten import RULES
from tensmith.frontends.torch.boundary import reads_strides
from tensmith.frontends.torch.decompositions import decompositions
from tensmith.frontends.torch.examples import applied, attribute_of
from tensmith.frontends.torch.problems import SOURCE_KEYS
from tensmith.frontends.torch.trace_observer import storages_of

_NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool)
# Users' passes may read these.
_COPIED_KEYS = (*SOURCE_KEYS, "source_fn_stack", "torch_fn", "from_node")


class _NeedsWholeTrace(Exception):
    """Calls affect each other through more than their results: by aliases, sizes or effects."""


def decompose(program: ExportedProgram) -> ExportedProgram:
    """As a functional graph of the operators that we import."""
    composite, table = _tables(frozenset(RULES))
    try:
        with retracing.as_in_run_decompositions(composite):
            return retracing.with_graph(program, _Expander(table).expand(program.graph))
    except _NeedsWholeTrace:
        pass
    whole: ExportedProgram = program.run_decompositions(decompositions())
    return whole


@cache
def _tables(with_rules: frozenset[Any]) -> tuple[dict[Any, Any], dict[Any, Any]]:
    """Making them walks all operators. A later one without a rule goes to a whole trace."""
    return retracing.split_decompositions(decompositions())


class _Expander:
    def __init__(self, table: dict[Any, Callable[..., Any]]) -> None:
        self._table, self._graph = table, fx.Graph()
        self._templates: dict[Hashable, fx.Graph] = {}
        self._values: dict[fx.Node, Any] = {}
        self._writes: Counter[int] = Counter()  # to each storage, so far
        self._versions: dict[fx.Node, int] = {}  # how many writes to its storage each node has seen

    def expand(self, graph: fx.Graph) -> fx.Graph:
        inputs = graph.find_nodes(op="placeholder")
        examples = [node.meta.get("val") for node in inputs]
        _require(all(map(retracing.is_plain_fake, examples)))
        self._mode = internals.fake_mode_of(examples)
        _require(not retracing.has_met_data(self._mode))
        copies = [self._graph.node_copy(node) for node in inputs]
        for node in copies:
            node.meta["val"] = retracing.without_value(node.meta["val"])
        results = self._inline(graph, copies)
        _require(not any(map(self._version, inputs)))
        self._graph.output(results).meta = graph.output_node().meta
        self._graph.eliminate_dead_code()
        return self._graph

    def _inline(self, graph: fx.Graph, arguments: Sequence[Any]) -> Any:
        _require(not reads_strides(graph))
        given = iter(arguments)
        for node in graph.nodes:
            if node.op in ("placeholder", "call_function"):
                self._values[node] = next(given) if node.op == "placeholder" else self._call(node)
                self._versions[node] = self._version(node)
        return fx.node.map_arg(graph.output_node().args[0], self._read)

    def _version(self, node: fx.Node) -> int:
        return sum(self._writes[storage] for storage in storages_of(node))

    def _read(self, node: fx.Node) -> Any:
        """Export gives the later readers of a tensor the node that wrote it. An alias is stale."""
        _require("val" in node.meta and self._versions.get(node) == self._version(node))
        return self._values[node]

    def _call(self, node: fx.Node) -> Any:
        target: Any = node.target
        if inside := retracing.inside_idle_scope(node):
            body, *operands = inside
            return self._inline(attribute_of(body).graph, list(map(self._read, operands)))
        arguments: Any = fx.node.map_arg((node.args, node.kwargs), self._read)
        args, kwargs = arguments
        if target is operator.getitem:
            return args[0][args[1]]
        if isinstance(node.meta.get("val"), _NUMBERS):
            return self._graph.node_copy(node, self._read)
        _require(retracing.is_ordinary_operator(target))
        _require(target in RULES or target.namespace == "aten")
        operands = [x for x in internals.tree_leaves((args, kwargs)) if isinstance(x, fx.Node)]
        operands = list(dict.fromkeys(operands))
        places = fx.node.map_arg((args, kwargs), lambda x: f"%{operands.index(x)}")
        key = target, repr(places), *(_type_of(x.meta["val"]) for x in operands)
        if key not in self._templates:
            self._templates[key] = self._trace(target, args, kwargs, operands)
        if internals.mutates(target):
            self._writes.update(storages_of(node.args[0]))
        return self._instantiate(self._templates[key], operands, node)

    def _trace(self, target: Any, args: Any, kwargs: Any, operands: list[fx.Node]) -> fx.Graph:
        call = partial(applied, target, (args, kwargs), operands)
        examples = [x.meta["val"] for x in operands]
        graph, changed = retracing.trace_call(call, self._mode, examples, self._table)
        _require(all(internals.mutates(target) and operands[n] is args[0] for n in changed))
        _require(not (graph.find_nodes(op="get_attr") or retracing.has_met_data(self._mode)))
        return graph

    def _instantiate(self, template: fx.Graph, operands: list[fx.Node], call: fx.Node) -> Any:
        new = dict(zip(template.find_nodes(op="placeholder"), operands, strict=True))
        source = {key: call.meta[key] for key in _COPIED_KEYS if key in call.meta}
        for node in template.nodes:
            if node.op == "call_function":
                args, kwargs = fx.node.map_arg((node.args, node.kwargs), new.__getitem__)
                new[node] = self._graph.call_function(node.target, args, kwargs, name=node.name)
                new[node].meta = node.meta | source
        return fx.node.map_arg(template.output_node().args[0], new.__getitem__)


def _require(condition: bool) -> None:
    if not condition:
        raise _NeedsWholeTrace


def _type_of(example: Any) -> Hashable:
    """All that a decomposition can learn of it. Comparing symbolic sizes would add guards."""
    if isinstance(example, _NUMBERS):
        return internals.expression_of(example), type(example).__name__
    _require(retracing.is_plain_fake(example))
    x: Tensor = example
    sizes = (*x.shape, *x.stride(), x.storage_offset())
    layout = tuple(n if isinstance(n, int) else internals.expression_of(n) for n in sizes)
    return layout, x.dtype, x.device, x.requires_grad, x.is_conj(), x.is_neg()
