"""Translates a captured program to the graph IR, by the rules in `aten/`."""

import operator
from typing import Any

import torch
from torch import Tensor, fx
from torch.export.graph_signature import InputKind, OutputKind

from tensmith.core.origin import Origin
from tensmith.errors import CompilerBug
from tensmith.frontend import internals
from tensmith.frontend.aten import RULES, Builder, why_no_rule
from tensmith.frontend.capture import Capture
from tensmith.frontend.problems import Problem, Unsupported, origin_of, report
from tensmith.frontend.sizes import dtype_of
from tensmith.graph.ir import Graph, IllTyped, Node, TensorType

_LOST = object()  # the value of a node that failed, where not even its type is known


def import_graph(capture: Capture) -> Graph:
    """Raises one error that lists all that cannot be compiled."""
    return _Importer(capture).run()


class _Importer:
    def __init__(self, capture: Capture) -> None:
        self.capture, self.program = capture, capture.program
        self.builder = Builder()
        self.values: dict[fx.Node, Any] = {}
        self.problems = list(capture.problems)

    def run(self) -> Graph:
        self._import_sources()
        for node in self.program.graph.nodes:
            if node.op == "call_function":
                self.values[node] = self._import_call(node)
        outputs = self._find_outputs()
        if self.problems:
            raise report(self.problems)
        return self.builder.finish(outputs)

    def _import_sources(self) -> None:
        placeholders = self.program.graph.find_nodes(op="placeholder")
        pairs = list(zip(placeholders, self.program.graph_signature.input_specs, strict=True))
        given = [node for node, spec in pairs if spec.kind is InputKind.USER_INPUT]
        names = self.capture.arguments.tensor_names("")
        for name, number in zip(names, self.capture.inputs, strict=True):
            node = given[number]
            try:
                kind = self._type_of(node.meta["val"])
                self.values[node] = self.builder.input(name, kind.dtype, kind.shape)
            except Unsupported as reason:
                self.problems.append(Problem(Origin(f"argument {name}"), str(reason)))
        stored = {**self.program.constants, **self.program.state_dict}
        for node, spec in pairs:
            if spec.kind is not InputKind.USER_INPUT and node.users:
                try:
                    self.values[node] = self._constant(stored.get(spec.target or ""))
                except Unsupported as reason:
                    name = str(spec.target).removeprefix(f"{self.capture.root}.")
                    user = origin_of(next(iter(node.users)), self.capture.root)
                    self.problems.append(Problem(user, f"{name}: {reason}"))

    def _constant(self, value: object) -> Node:
        if not isinstance(value, Tensor) or value.layout is not torch.strided or not value.is_cpu:
            raise Unsupported("a weight must be a dense tensor on the CPU")
        dtype_of(value.dtype)
        return self.builder.constant(value.numpy(force=True))

    def _import_call(self, node: fx.Node) -> Any:
        operands = [self.values.get(operand, _LOST) for operand in node.all_input_nodes]
        is_complete = not any(operand is _LOST for operand in operands)
        if node.target is operator.getitem:
            return self._pick(node) if is_complete else _LOST
        origin = origin_of(node, self.capture.root)
        try:
            if node.target not in RULES:
                if not is_complete and not isinstance(node.meta.get("val"), Tensor):
                    return _LOST  # about a size that has been reported already
                raise Unsupported(why_no_rule(node.target))
            return self._apply_rule(node, origin) if is_complete else self._stand_in(node)
        except (Unsupported, IllTyped) as reason:
            self.problems.append(Problem(origin, str(reason)))
            return self._stand_in(node)

    def _apply_rule(self, node: fx.Node, origin: Origin) -> Any:
        builder, example = self.builder, node.meta.get("val")
        examples = example if isinstance(example, tuple | list) else [example]
        types = [self._type_of(x) if isinstance(x, Tensor) else None for x in examples]
        builder.origins, builder.expected = (origin,), types
        named = internals.named_arguments(node)
        arguments: Any = fx.node.map_arg(list(named.values()), self.values.__getitem__)
        result = RULES[node.target](builder, *arguments)
        for value, kind in zip(
            result if isinstance(result, list) else [result], types, strict=False
        ):
            if isinstance(value, Node) and value.type != kind:
                raise CompilerBug(f"the rule for {origin} gives {value.type}, not {kind}")
        return result

    def _pick(self, node: fx.Node) -> Any:
        """One of several results. A rule leaves out the last ones if it cannot compute them."""
        source, position = node.args
        assert isinstance(source, fx.Node) and isinstance(position, int)
        if position < len(self.values[source]):
            return self.values[source][position]
        if node.users:
            origin = origin_of(source, self.capture.root)
            self.problems.append(
                Problem(origin, f"its result number {position + 1} is not supported")
            )
        return self._stand_in(node)

    def _stand_in(self, node: fx.Node) -> Any:
        """Something of the right type, so that the search for problems can go on."""
        try:
            kind = self._type_of(node.meta.get("val"))
        except Unsupported:
            return _LOST
        return self.builder.input("", kind.dtype, kind.shape)

    def _find_outputs(self) -> list[Node]:
        (values,) = self.program.graph.output_node().args
        assert isinstance(values, tuple | list)
        results = []
        in_training = {problem.origin.module for problem in self.capture.problems}
        for value, spec in zip(values, self.program.graph_signature.output_specs, strict=True):
            if spec.kind is OutputKind.USER_OUTPUT:
                results.append(self.values.get(value) if isinstance(value, fx.Node) else None)
                continue
            assert isinstance(value, fx.Node)
            origin = origin_of(value, self.capture.root)
            is_input = spec.kind is OutputKind.USER_INPUT_MUTATION
            name = str(spec.target).removeprefix(f"{self.capture.root}.")
            if origin.module not in in_training:
                what = "an argument" if is_input else name
                self.problems.append(Problem(origin, f"it changes {what} in place"))
        outputs = [results[number] for number in self.capture.outputs]
        if not self.problems and not all(isinstance(output, Node) for output in outputs):
            self.problems.append(Problem(Origin("return"), "a result that varies must be a tensor"))
        return outputs  # type: ignore[return-value]

    def _type_of(self, example: object) -> TensorType:
        if not isinstance(example, Tensor):
            raise Unsupported("it is not a tensor")
        if not all(isinstance(extent, int) for extent in example.shape):
            raise Unsupported("the result's shape depends on the data")
        return TensorType(dtype_of(example.dtype), tuple(example.shape))
