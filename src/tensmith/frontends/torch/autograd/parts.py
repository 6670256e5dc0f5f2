"""Compiles the forward and the backward graph that AOTAutograd makes of one of Dynamo's.

AOTAutograd relies on the strides that it traced, and on results that are views being so. Compiled
code has dense tensors with memory of their own. So each crosses the boundary with its axes in the
order of its memory, and PyTorch makes the views.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from tensmith.core import hooks
from tensmith.core.origin import backward_of
from tensmith.core.shapes import inverse
from tensmith.core.symbolic import Symbol, evaluate
from tensmith.core.trees import FORWARD
from tensmith.core.warnings import warn_caller
from tensmith.errors import TensmithError
from tensmith.frontends.torch import internals
from tensmith.frontends.torch.autograd.tracer import boundary_of
from tensmith.frontends.torch.boundary import reads_strides
from tensmith.frontends.torch.calling.build import Build
from tensmith.frontends.torch.calls import Call
from tensmith.frontends.torch.capture import Capture, find_sizes
from tensmith.frontends.torch.changes.reach import Reach
from tensmith.frontends.torch.changes.watch import Watch
from tensmith.frontends.torch.dtypes import axis_order
from tensmith.frontends.torch.problems import SOURCE_NOTE
from tensmith.frontends.torch.sizes import Range, bounded
from tensmith.frontends.torch.tracing import tracing_lock
from tensmith.frontends.torch.trees import flatten
from tensmith.options import Options
from tensmith.runtime.observing import unobserved

aten = torch.ops.aten
Order = list[int]  # of axes, from the outermost in memory


class Part:
    """It is built at its first call, when the layouts of the saved tensors are known."""

    def __init__(
        self,
        module: fx.GraphModule,
        visible: int | None,
        options: Options,
        give_up: Callable[[TensmithError], None],
    ) -> None:
        """A forward graph's results after the `visible` ones are only for its backward graph."""
        self._module, self._visible, self._options = module, visible, options
        self._give_up = give_up
        self._compiled: _Compiled | None = None
        self._has_failed = False

    def __call__(self, arguments: list[Any]) -> Sequence[Any]:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            try:
                prepared = None if self._has_failed else self._built(arguments).prepare(arguments)
            except TensmithError as error:
                self._give_up(error)
                self._has_failed, prepared = True, None
            results: Sequence[Any] = prepared() if prepared else self._module(*arguments)
        arguments.clear()
        return results

    def _built(self, arguments: Sequence[Any]) -> "_Compiled":
        if self._compiled is None:
            with tracing_lock(), unobserved(), hooks.around_build():
                if self._compiled is None:
                    self._options.target.check_tools()
                    self._compiled = _Compiled(
                        self._module, self._visible, self._options, arguments
                    )
                    if remark := self._compiled.build.remark:
                        warn_caller(remark)
        return self._compiled


class _Compiled:
    def __init__(
        self, traced: fx.GraphModule, visible: int | None, options: Options, given: Sequence[Any]
    ) -> None:
        self._inputs = traced.graph.find_nodes(op="placeholder")
        self._results = internals.tree_leaves(traced.graph.output_node().args[0])
        examples = [x.meta.get("val") for x in self._inputs]
        if other := [x for x in examples if not isinstance(x, Tensor | torch.SymInt | int | None)]:
            raise TensmithError(f"it takes a {type(other[0]).__name__}")
        keeps_layout = reads_strides(traced.graph)
        self._orders = {
            n: list(range(x.ndim)) if keeps_layout else axis_order(x)
            for n, x in enumerate(given)
            if isinstance(x, Tensor)
        }
        self._numbers = [n for n, x in enumerate(examples) if _is_symbol(x)]
        bases = dict.fromkeys(map(_base_of, filter(_is_tensor, self._results)))
        exposed = self._results[:visible] + [x for x in self._results if _is_view(x)]
        images = _images(traced.graph) - set(map(_base_of, filter(_is_tensor, exposed)))
        self._computed = {
            x: [0, *range(2, x.meta["val"].ndim), 1] if x in images else axis_order(x.meta["val"])
            for x in bases
            if x.op != "placeholder"
        }
        module, names = self._dense_twin(traced, is_backward=visible is None)
        tensors = self._tensors(given)
        call = Call(flatten(dict(zip(names, tensors, strict=True)), [], "argument"), 0, tensors)
        capture = _capture(module, names, call)
        self.build = Build(FORWARD, module, capture, call, options, may_probe=False)

    def prepare(self, arguments: Sequence[Any]) -> Callable[[], list[Any]]:
        """Raises if the code cannot serve them. What it gives raises only as the model would."""
        tensors = self._tensors(arguments)
        sizes = self.build.sizes_for(tuple(x.shape for x in tensors))
        if sizes is None:
            raise TensmithError("its sizes are outside those that the code was built for")
        self.build.check_memory(tensors)
        return lambda: self._restore(arguments, self.build.run(tensors), sizes)

    def _tensors(self, arguments: Sequence[Any]) -> list[Tensor]:
        """A size comes as the extent of an empty tensor."""
        if any(arguments[n] < 0 for n in self._numbers):
            raise TensmithError("it takes a number that varies and is negative")
        with internals.unseen_by_modes():
            dense = (arguments[n].permute(order) for n, order in self._orders.items())
            return [*dense, *(torch.empty(arguments[n], 0) for n in self._numbers)]

    def _restore(
        self, arguments: Sequence[Any], computed: Sequence[Tensor], sizes: dict[Symbol, int]
    ) -> list[Any]:
        values = dict(zip(self._inputs, arguments, strict=True))

        def value_of(node: fx.Node) -> Any:
            if node in values:
                return values[node]
            if isinstance(example := node.meta["val"], torch.SymInt):
                return evaluate(self.build.capture.sizes.size(example), sizes)
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), value_of)
            return values.setdefault(node, node.target(*args, **kwargs))  # type: ignore[operator]

        with internals.unseen_by_modes():
            for (node, order), x in zip(self._computed.items(), computed, strict=True):
                values[node] = x.permute(inverse(order)).detach()
            return list(fx.node.map_arg(self._results, value_of))

    def _dense_twin(
        self, traced: fx.GraphModule, is_backward: bool
    ) -> tuple[fx.GraphModule, list[str]]:
        graph, new, names = fx.Graph(), dict[fx.Node, fx.Node](), []

        def placeholder(name: str, example: Any) -> fx.Node:
            node = graph.placeholder(name)
            node.meta["val"] = example
            names.append(node.name)
            return node

        def permuted(node: fx.Node, order: Order) -> fx.Node:
            if order == sorted(order):
                return node
            result = graph.call_function(aten.permute.default, (node, order))
            result.meta = node.meta | {"val": node.meta["val"].permute(order)}
            return result

        inputs, examples = self._inputs, [x.meta.get("val") for x in self._inputs]
        with internals.fake_mode_of(examples):
            dense = [
                placeholder(inputs[n].name, examples[n].permute(x)) for n, x in self._orders.items()
            ]
            for n in self._numbers:
                carrier = placeholder(inputs[n].name, torch.empty(examples[n], 0))
                new[inputs[n]] = carrier
            for n in self._numbers:
                new[inputs[n]] = graph.call_function(aten.sym_size.int, (new[inputs[n]], 0))
                new[inputs[n]].meta["val"] = examples[n]
            for node, (n, order) in zip(dense, self._orders.items(), strict=True):
                new[inputs[n]] = permuted(node, list(inverse(order)))
            for node, example in zip(inputs, examples, strict=True):
                if node not in new:  # It follows from other sizes, or is fixed.
                    new[node] = graph.call_function(operator.pos, (0,))
                    new[node].meta["val"] = example
            graph.graph_copy(traced.graph, new)
            graph.output([permuted(new[x], order) for x, order in self._computed.items()])
        for node in graph.nodes if is_backward else ():
            if source := (notes := node.meta.get("custom", {})).get(SOURCE_NOTE):
                node.meta["custom"] = notes | {SOURCE_NOTE: (*source[:2], backward_of(source[2]))}
        module = fx.GraphModule(traced, graph)
        module.graph.eliminate_dead_code()
        module.recompile()
        return module, names


def _capture(module: fx.GraphModule, names: Sequence[str], call: Call) -> Capture:
    def range_of(place: tuple[int, int], extent: torch.SymInt) -> Range:
        low, high = internals.bounds_of(extent)
        return Range(f"{names[place[0]]}_{place[1]}", int(max(low, 0)), bounded(high))

    boundary = boundary_of(module, names, {})
    results = flatten([x.meta["val"] for x in boundary.outputs], [], "result")
    watch = Watch(Reach(()), {}, (), ())
    return Capture(
        boundary, call.arguments, results, find_sizes(boundary, range_of), (), watch, call.device
    )


def _is_symbol(example: object) -> bool:
    return isinstance(example, torch.SymInt) and internals.expression_of(example).is_Symbol


def _is_tensor(result: object) -> bool:
    return isinstance(result, fx.Node) and isinstance(result.meta.get("val"), Tensor)


def _is_view(node: Any) -> bool:
    if not isinstance(node, fx.Node) or node.op != "call_function":
        return False
    is_pick = node.target is operator.getitem
    return _is_view(node.args[0]) if is_pick else getattr(node.target, "is_view", False)


def _base_of(node: Any) -> fx.Node:
    while _is_view(node):
        node = node.args[0]
    assert isinstance(node, fx.Node)
    return node


def _images(graph: fx.Graph) -> set[fx.Node]:
    """What keeps the pixels and channels of a convolution's result, and is best channels last."""
    found = set[fx.Node]()
    for node in graph.nodes:
        (example, *_) = internals.tree_leaves([node.meta.get("val"), None])
        sources = (
            internals.tree_leaves(x.meta["val"])[0] for x in found & set(node.all_input_nodes)
        )
        if node.target is aten.convolution.default or (
            isinstance(example, Tensor) and any(x.ndim == example.ndim for x in sources)
        ):
            found.add(node)
    return found
