"""Translates a captured graph to the graph IR, by the rules in `aten/`.

A tensor becomes a node, and a size stays a size. Any other Python number that varies, such as
the result of `.item()`, becomes a node with no axes. A narrow float is held as the float32 of
the same value, and rounded after each operator, as PyTorch's own kernels do.
"""

import functools
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from tensmith.core.constants import Data
from tensmith.core.dtypes import INT64, NARROW_FLOATS, working
from tensmith.core.origin import Origin, Problem
from tensmith.core.shapes import Shape
from tensmith.core.symbolic import Condition, NotStatic, Size, Symbol
from tensmith.errors import CompilerBug, TensmithError
from tensmith.frontends.torch import internals
from tensmith.frontends.torch.aten import RULES, RULES_BY_NAME, Builder, why_no_rule
from tensmith.frontends.torch.aten.complex import complex_rule
from tensmith.frontends.torch.aten.control import HIGHER_ORDER, Subgraph
from tensmith.frontends.torch.aten.rounding import rounded_in_eager
from tensmith.frontends.torch.aten.scalars import PYTHON_FUNCTIONS, takes_varying_numbers
from tensmith.frontends.torch.capture import Capture
from tensmith.frontends.torch.computed import ComputedSizes
from tensmith.frontends.torch.draws import check_draw, is_idle_draw
from tensmith.frontends.torch.dtypes import dtype_of
from tensmith.frontends.torch.evaluation import ConstantNodes
from tensmith.frontends.torch.examples import attribute_of
from tensmith.frontends.torch.problems import AFTER_NOTE, Unsupported, origin_of, report
from tensmith.frontends.torch.weights import NamedWeights
from tensmith.graph import ops
from tensmith.graph.ir import Graph, IllTyped, Node, TensorType
from tensmith.graph.safety import safety_conditions
from tensmith.targets.target import Target

_ASSERT = torch.ops.aten._assert_scalar.default
_ITEM = torch.ops.aten._local_scalar_dense.default
_LOST = object()  # the value of a node that failed, where not even its type is known


class CannotCompile(TensmithError):
    """Some operators cannot be, but PyTorch could run them."""


def import_graph(
    capture: Capture,
    distrusted: Sequence[Mapping[Symbol, int]] = (),
    weights: NamedWeights | None = None,
    target: Target | None = None,
) -> Graph:
    """Raises one error that lists all that cannot be compiled. See `Sizes.conditions`."""
    importer = Importer(capture, weights=weights, is_whole=True, target=target)
    importer.take_arguments()
    importer.import_nodes(capture.boundary.module.graph.nodes)
    if capture.problems:
        raise report([*capture.problems, *importer.problems])
    for node in capture.boundary.outputs:
        result = node.meta.get("val")
        if node in importer.deferred:
            importer.problems.append(importer.deferred[node])
        if isinstance(result, Tensor) and result.is_cpu and capture.device.type != "cpu":
            reason = f"it gives a result on the CPU, and the arguments are on {capture.device}"
            importer.problems.append(Problem(origin_of(node, capture.boundary.root), reason))
    if importer.problems:
        way_out = "Pass fallback=True to tensmith.compile to leave these to PyTorch."
        raise CannotCompile(f"{report(importer.problems)}\n{way_out}")
    return importer.finish(capture.boundary.outputs, capture.sizes.conditions(distrusted))


class Importer:
    def __init__(
        self,
        capture: Capture,
        builder: Builder | None = None,
        weights: NamedWeights | None = None,
        is_whole: bool = False,
        target: Target | None = None,
    ) -> None:
        """Unless it `is_whole`, it takes a part of a graph, or the inside of a loop or a branch.

        What `target` lacks is refused operator by operator, so that each can be left to PyTorch.
        """
        self.capture, self.boundary = capture, capture.boundary
        self.sizes = capture.sizes.own_copy()
        self.builder, self.weights = builder or Builder(), weights or NamedWeights()
        computes_sizes = is_whole and (target is None or target.computes_sizes)
        self.computed = ComputedSizes(self.builder, self.sizes, is_whole, computes_sizes)
        self.constant_nodes = ConstantNodes(self.boundary, self.weights) if is_whole else None
        self.deferred: dict[fx.Node, Problem] = {}  # of constants that PyTorch may yet use up
        self.target = target
        self.constants: dict[Data, Node] = {}
        self.values: dict[fx.Node, Any] = {}
        self.problems: list[Problem] = []
        self.failed: set[fx.Node] = set()  # for a problem of their own, or of an operand

    def take_arguments(self) -> None:
        for (name, node), shape in zip(self.boundary.inputs, self.sizes.input_shapes, strict=True):
            try:
                self.take_input(name, node, shape)
            except Unsupported as reason:
                self.problems.append(Problem(Origin(f"argument {name}"), str(reason)))

    def take_input(self, name: str, node: fx.Node, shape: Shape | None = None) -> None:
        g, kind = self.builder, self._type_of(node.meta["val"])
        g.origins = (Origin("input"),)
        value = g.input(name, kind.dtype, kind.shape if shape is None else shape)
        self.values[node] = g.fitted(g.cast(value, working(kind.dtype)), kind.shape)

    def import_nodes(self, nodes: Iterable[fx.Node]) -> None:
        for node in nodes:
            if node.op == "call_function":
                g, outer = self.builder, self.builder.after
                for earlier in node.meta.get(AFTER_NOTE, ()):
                    g.follow(self._work_of(earlier))
                value = self._import_call(node)
                self.values[node] = (
                    internals.tree_map_only(Node, g.in_order, value) if g.after != outer else value
                )
                g.after = outer

    def _work_of(self, node: fx.Node) -> list[Node]:
        """What is done when the node is. Of several results, unused ones are not waited for."""
        value = self.values.get(node)
        if isinstance(value, list):
            value = [x for number, x in enumerate(value) if number in _wanted(node)] or value[:1]
        return [x for x in internals.tree_leaves(value) if isinstance(x, Node)]

    def finish(self, outputs: Sequence[fx.Node], conditions: Sequence[Condition]) -> Graph:
        g = self.builder
        results = []
        for node in outputs:
            g.origins = (origin_of(node, self.boundary.root),)
            try:
                results.append(g.cast(self._value(node), self._type_of(node.meta["val"]).dtype))
            except Unsupported as reason:
                raise report([Problem(Origin("return"), str(reason))]) from None
        graph = g.finish(results, self.sizes.dimensions)
        needed = dict.fromkeys((*conditions, *safety_conditions(graph)))
        return Graph(graph.nodes, graph.inputs, graph.outputs, graph.dimensions, tuple(needed))

    def _value(self, node: fx.Node) -> Any:
        example = node.meta.get("val")
        if isinstance(example, torch.SymInt) and self.sizes.knows(example):
            return self.sizes.size(example)
        if node not in self.values:
            if node in self.boundary.weights:
                self.values[node] = self._constant(*self.boundary.weights[node])
            elif node.op == "get_attr":
                self.values[node] = self._subgraph(node)
            elif node.op == "placeholder" and isinstance(example, int | float | str | None):
                return example
        return self.values.get(node, _LOST)

    def _constant(self, name: str, value: object) -> Node:
        is_dense = isinstance(value, Tensor) and value.layout is torch.strided
        if not (isinstance(value, Tensor) and is_dense and self._is_at_hand(value)):
            place = "the CPU" if self.capture.device.type == "cpu" else self.capture.device
            raise Unsupported(f"{name} must be a dense tensor on {place}")
        return self._stored(self.weights.data_of(name, value), value.shape)

    def _stored(self, data: Data, shape: Sequence[int]) -> Node:
        g = self.builder
        if data not in self.constants:
            self.constants[data] = g.constant(data)
        return g.broadcast(g.cast(self.constants[data], working(data.dtype)), shape)

    def _subgraph(self, node: fx.Node) -> Subgraph:
        module = attribute_of(node)

        def inline(builder: Builder, arguments: Sequence[Any]) -> list[Any]:
            inner, origins = Importer(self.capture, builder, self.weights), builder.origins
            inner.computed = ComputedSizes(builder, self.sizes, folds=False, binds=False)
            inner.sizes, inner.target = self.sizes, self.target
            inner.values = dict(
                zip(module.graph.find_nodes(op="placeholder"), arguments, strict=True)
            )
            inner.import_nodes(module.graph.nodes)
            if inner.problems:
                self.problems += inner.problems
                raise Unsupported("part of it cannot be compiled")
            builder.origins = origins
            results = internals.tree_leaves(module.graph.output_node().args[0])
            return [inner._value(x) if isinstance(x, fx.Node) else x for x in results]

        return inline

    def _import_call(self, node: fx.Node) -> Any:
        if node.target is operator.getitem and node.args[0] not in self.deferred:
            return self._pick(node)
        example, origin = node.meta.get("val"), origin_of(node, self.boundary.root)
        self.builder.origins = (origin,)
        is_constant = self.constant_nodes is not None and node in self.constant_nodes
        start, problem = len(self.builder.nodes), None
        try:
            value = self._by_rule(node)
            added = [x.op for x in self.builder.nodes[start:]]
            if self.target and (lack := next(filter(None, map(self.target.lacks, added)), None)):
                raise Unsupported(lack)
            # Folding does not look into loops.
            has_loop = any(isinstance(op, ops.Control) for op in added)
            if value is not _LOST and not (is_constant and has_loop):
                return value
        except (Unsupported, IllTyped) as reason:
            problem = Problem(origin, str(reason))
        except NotStatic as size:
            problem = Problem(origin, f"the size {size} must be static here")
        if is_constant:
            self.builder.drop_since(start)
            return self._by_pytorch(node, problem)
        self.problems += [problem] if problem else []
        self.problems += [self.deferred.pop(x) for x in node.all_input_nodes if x in self.deferred]
        self.failed.add(node)
        return self._stand_in(example)

    def _by_rule(self, node: fx.Node) -> Any:
        example, is_item = node.meta.get("val"), node.target is _ITEM
        if isinstance(example, torch.SymInt) and self.sizes.knows(example) and not is_item:
            return self.sizes.size(example)
        if _only_checks_layout(node) or self._is_assumption(node):
            return None
        target_draws = self.target is None or self.target.draws
        if not target_draws and is_idle_draw(node, self.boundary.module):
            return None
        check_draw(node, target_draws)
        is_complete = all(self._value(x) is not _LOST for x in node.all_input_nodes)
        rule = complex_rule(node) or RULES.get(node.target) or HIGHER_ORDER.get(node.target)
        rule = rule or PYTHON_FUNCTIONS.get(node.target) or RULES_BY_NAME.get(str(node.target))
        if not rule and (is_complete or isinstance(example, Tensor)):
            raise Unsupported(why_no_rule(node.target))
        if not rule or not is_complete:
            return _LOST
        value = self._apply(rule, node)
        is_integer = is_item and value.dtype == INT64
        return self.computed.note_item(node.meta["val"], value) if is_integer else value

    def _by_pytorch(self, node: fx.Node, problem: Problem | None) -> Any:
        """A result that we cannot hold is no problem, as long as only constants come of it."""
        assert self.constant_nodes is not None
        g = self.builder

        def take(example: Any, data: Data) -> Any:
            for extent, count in zip(getattr(example, "shape", ()), data.shape, strict=True):
                if not isinstance(extent, int):
                    self.computed.bind(extent, g.literal(count, INT64), count)
            value = self._stored(data, data.shape)
            is_integer = isinstance(example, torch.SymInt)
            return self.computed.note_item(example, value) if is_integer else value

        try:
            value = self.constant_nodes.evaluate(node, take)
            if value is not None or not node.users:
                return value
            raise Unsupported("only dense tensors are supported")
        except Unsupported as reason:
            earlier = (self.deferred[x] for x in node.all_input_nodes if x in self.deferred)
            problem = next(earlier, problem) or Problem(g.origins[0], str(reason))
        if not node.users and node.target is not operator.getitem:  # It is a check, and has failed.
            self.problems.append(problem)
        self.deferred[node] = problem
        return _LOST

    def _is_assumption(self, node: fx.Node) -> bool:
        """An assertion about sizes is checked before a call starts."""
        if node.target is not _ASSERT:
            return False
        fact = node.args[0].meta.get("val") if isinstance(node.args[0], fx.Node) else None
        if not self.sizes.knows(fact) or self.sizes.has_computed:
            return False
        self.sizes.assume(internals.expression_of(fact))
        return True

    def _apply(self, rule: Any, node: fx.Node) -> Any:
        g, example = self.builder, node.meta.get("val")
        is_aten = isinstance(node.target, internals.Operator)
        named = internals.named_arguments(node) if is_aten else {}
        given = list(named.values()) if is_aten else list(node.args)
        examples: Any = example if isinstance(example, tuple | list) else [example]
        numbers = [x for x in node.all_input_nodes if not isinstance(x.meta.get("val"), Tensor)]
        if is_aten and not takes_varying_numbers(node.target):
            self.computed.require(x.meta.get("val") for x in numbers)
            if any(isinstance(self._value(x), Node) for x in numbers):
                raise Unsupported("one of its settings depends on the data")
        arguments: Any = fx.node.map_arg(given, self._value)

        @functools.cache  # Not before the rule asks, for it may first have a size to compute.
        def types() -> list[TensorType | None]:
            self.computed.require(n for x in examples if isinstance(x, Tensor) for n in x.shape)
            return [self._type_of(x) if isinstance(x, Tensor) else None for x in examples]

        def bind(result: int, axis: int, count: Node, limit: Size | None) -> None:
            self.computed.bind(examples[result].shape[axis], count, limit)

        g.result_types, g.bind_extent, g.size_of = types, bind, self.computed.size_of
        g.examples = fx.node.map_arg(given, lambda x: x.meta.get("val"))
        g.wanted = _wanted(node)
        first = [dtype_of(x.dtype) for x in examples[:1] if isinstance(x, Tensor)]
        g.narrow = next((dtype for dtype in first if dtype in NARROW_FLOATS), None)
        traced = dict(zip(named, g.examples, strict=False))
        rounded = set(rounded_in_eager(node.target, traced, getattr(example, "dtype", None)))
        if rounded:
            pairs = zip(named, arguments, strict=True)
            arguments = [g.narrowed(x) if name in rounded else x for name, x in pairs]
        result = rule(g, *arguments)
        is_exact = is_aten and getattr(node.target, "is_view", False)
        values = result if isinstance(result, list) else [result]
        values = [self._settle(*pair, is_exact) for pair in zip(values, types(), strict=False)]
        return values if isinstance(example, tuple | list) else values[0]

    def _settle(self, value: Any, kind: TensorType | None, is_exact: bool) -> Any:
        """A rule's result, with the very shape and the rounding that PyTorch gives it."""
        if kind is None or value is None:
            return value
        g = self.builder
        value = g.fitted(value, kind.shape)
        if value.type != TensorType(working(kind.dtype), kind.shape):
            raise CompilerBug(f"the rule for {g.origins[0]} gives {value.type}, not {kind}")
        return (
            g.rounded(value, kind.dtype) if kind.dtype in NARROW_FLOATS and not is_exact else value
        )

    def _pick(self, node: fx.Node) -> Any:
        """One of several results. A rule leaves out the last ones if it cannot compute them."""
        source, position = node.args
        assert isinstance(source, fx.Node) and isinstance(position, int)
        values = self._value(source)
        if values is not _LOST and position < len(values):
            return values[position]
        if values is not _LOST and node.users:
            reason = f"its result number {position + 1} is not supported"
            self.problems.append(Problem(origin_of(source, self.boundary.root), reason))
            self.failed.add(source)
        return self._stand_in(node.meta.get("val")) if node.users else None

    def _stand_in(self, example: object) -> Any:
        """Something of the right type, so that the search for problems can go on."""
        try:
            kind = self._type_of(example)
        except Unsupported:
            return _LOST
        return self.builder.input("", working(kind.dtype), kind.shape)

    def _type_of(self, example: object) -> TensorType:
        if not isinstance(example, Tensor) or example.layout is not torch.strided:
            raise Unsupported("only dense tensors are supported")
        if not self._is_at_hand(example):
            raise Unsupported(f"it gives a tensor on {example.device}")
        return TensorType(dtype_of(example.dtype), tuple(map(self.sizes.size, example.shape)))

    def _is_at_hand(self, tensor: Tensor) -> bool:
        """What a model for a GPU computes on the CPU is computed on the GPU too."""
        return tensor.is_cpu or tensor.device == self.capture.device


def _only_checks_layout(node: fx.Node) -> bool:
    """Whether it is part of export's assertion that a view starts at no negative offset."""
    while len(node.all_input_nodes) == 1 and node.target in (_ASSERT, operator.ge):
        (node,) = node.all_input_nodes
    return node.target is torch.ops.aten.sym_storage_offset.default and all(
        x.target is operator.ge and x.args[1] == 0 for x in node.users
    )


def _wanted(node: fx.Node) -> set[Any]:
    """The numbers of a node's results that are used."""
    return {user.args[1] for user in node.users if user.target is operator.getitem and user.users}
