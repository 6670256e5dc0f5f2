"""Translates an ONNX graph to a `Program`, by the rules in `operators/`.

An operator with no rule is replaced by its function: the model's own, or that of ONNX's schema.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import repeat
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, GraphProto, NodeProto, TensorProto, helper

from tensmith.core.constants import Data, Weight
from tensmith.core.dtypes import DType, working
from tensmith.core.origin import Origin, Problem, refusal
from tensmith.core.symbolic import Dimension, NotStatic
from tensmith.core.trees import FORWARD, Tree
from tensmith.errors import TensmithError
from tensmith.frontends.onnx import known
from tensmith.frontends.onnx.builder import Builder, NeedsValues, Notes
from tensmith.frontends.onnx.inputs import Request, take_inputs
from tensmith.frontends.onnx.operators import RULES, Subgraph, Value, tensors_in
from tensmith.frontends.onnx.reading import OnnxFile, Unsupported, dtype_of
from tensmith.frontends.onnx.structure import Opsets, Structure, free_names, in_order, schema_of
from tensmith.graph.ir import IllTyped, Node
from tensmith.graph.program import Entry, Program
from tensmith.graph.rewrite import remove_dead_code
from tensmith.graph.safety import safety_conditions
from tensmith.passes.recognise import recognise
from tensmith.targets.target import Target

MOST_NODES = 200_000  # with functions inlined and loops unrolled
_SHOWN = 50  # problems
# What a rule raises when a file gives it settings or operands that the standard does not allow.
_MALFORMED = (ArithmeticError, AttributeError, LookupError, StopIteration, TypeError, ValueError)
_LOST: Any = object()  # the value of a node that failed


class _Reported(Unsupported):
    """A graph inside a node has failed, and has listed its own problems."""


class NeedsShapes(TensmithError):
    """A build for fixed sizes may succeed."""


@dataclass(frozen=True)
class Imported:
    program: Program
    is_fixed: bool  # for the request's sizes, so that no other build would do better


def import_program(file: OnnxFile, request: Request, target: Target) -> Imported:
    names = list(request.outputs or (x.name for x in file.proto.graph.output))
    g, dimensions, results = _walk(file, request, target, names)
    if problems := g.notes.problems:
        # A problem that stays when all sizes are fixed is certain.
        fixed = _walk(file, replace(request, is_fixed=True), target, names)[0]
        if not set(problems).isdisjoint(fixed.notes.problems):
            raise refuse(problems)
        raise NeedsShapes(str(refuse(problems)))
    if g.notes.needs:
        raise NeedsValues(g.notes.needs)
    g.origins = (Origin("output"),)
    built = remove_dead_code(g.finish(results, dimensions))
    conditions = dict(g.notes.conditions)
    conditions |= {x.slack: x for x in safety_conditions(built) if x.slack not in conditions}
    built = recognise(replace(built, conditions=tuple(conditions.values())))
    entry = Entry.of(built)
    tree = Tree("tuple", (Tree("tensor"),) * len(names)) if len(names) > 1 else Tree("tensor")
    entry = replace(entry, results=tree, output_names=names)
    return Imported(Program({FORWARD: entry}), not (dimensions or g.notes.has_size_inputs))


def _walk(
    file: OnnxFile, request: Request, target: Target, names: Sequence[str]
) -> tuple[Builder, list[Dimension], list[Any]]:
    g, structure = Builder(Notes(target.computes_sizes, request.is_fixed)), Structure(file.proto)
    g.origins = (Origin("input"),)
    given, dimensions = take_inputs(g, file.proto, request, target.has_dynamic_sizes)
    scope = _Scope(_Import(file, structure, target), g, structure.opsets, dict(given))
    results = scope.run(file.proto.graph, names)
    for name, value in zip(names, results, strict=True):
        if value is not _LOST and not isinstance(value, Node):
            g.notes.problems.append(Problem(Origin(f"output {name}"), "it is not a tensor"))
    return g, dimensions, results


def refuse(problems: Sequence[Problem]) -> TensmithError:
    """Every kind of problem is shown before any is repeated."""
    kinds = {(x.origin.op, x.reason): x for x in reversed(problems)}
    shown = list(dict.fromkeys([*reversed(kinds.values()), *problems[:_SHOWN]]))
    rest = f", and {len(problems) - len(shown)} more like them" * (len(problems) > len(shown))
    return refusal(f"{{count}} cannot be compiled{rest}", shown)


@dataclass
class _Import:
    file: OnnxFile
    structure: Structure
    target: Target
    count: int = 0  # of the nodes so far


@dataclass(frozen=True)
class _Scope:
    whole: _Import
    g: Builder
    opsets: Opsets
    values: dict[str, Value]
    attributes: Mapping[str, AttributeProto] = field(default_factory=dict)  # of a function's call
    origin: Origin | None = None  # that stands for all nodes, in the function of a schema

    def run(self, graph: GraphProto | onnx.FunctionProto, outputs: Sequence[str]) -> list[Any]:
        stored = {x.name: x for x in getattr(graph, "initializer", ())}
        for node in in_order(graph, outputs, {*self.values, *stored}):
            self.whole.count += 1
            if self.whole.count > MOST_NODES:
                raise TensmithError(f"the model has over {MOST_NODES:,} nodes, once unrolled")
            self.g.origins = (self.origin or origin_of(node),)
            results = self._attempt(partial(self._call, node, stored)) or [_LOST] * len(node.output)
            self.values.update(zip(node.output, results, strict=False))
        return [(self._attempt(partial(self._read, [x], stored)) or [_LOST])[0] for x in outputs]

    def _attempt(self, step: partial[list[Any]]) -> list[Any] | None:
        origin = self.g.origins[0]
        try:
            return step()
        except NeedsValues as need:  # The search for problems goes on.
            self.g.notes.needs |= need.names
            return None
        except _Reported:
            return None
        except (Unsupported, IllTyped) as error:
            reason = str(error)
        except NotStatic as size:
            reason = f"the size {size} must be static here"
        except (*_MALFORMED, onnx.shape_inference.InferenceError) as error:
            reason = f"its operands or attributes are not valid ({str(error)[:200]})"
        self.g.notes.problems.append(Problem(origin, reason))
        return None

    def _read(self, names: Collection[str], stored: Mapping[str, TensorProto]) -> list[Any]:
        for name in names:
            if name in stored and name not in self.values:
                self.values[name] = self._constant(stored[name])
        return [self.values[name] if name else None for name in names]

    def _constant(self, tensor: TensorProto) -> Node:
        load, dtype, g = self.whole.file.loader(tensor), dtype_of(tensor.data_type), self.g
        if np.prod(tensor.dims) <= known.MOST_KNOWN:
            return g.tensor(load(), dtype)
        return g.constant(Data.of_weight(Weight(str(tensor.name)), dtype, tensor.dims, load))

    def _call(self, node: NodeProto, stored: Mapping[str, TensorProto]) -> list[Any]:
        operands, attributes = self._read(node.input, stored), self._attributes(node)
        graphs = (x.g for x in attributes.values() if x.type == AttributeProto.GRAPH)
        captured = self._read([name for graph in graphs for name in free_names(graph)], stored)
        if function := self.whole.structure.function(node):
            attributes = {x.name: x for x in function.attribute_proto} | attributes
            return self._inline(function, operands, attributes, self.origin)
        schema, rule = schema_of(node, self.opsets), RULES.get(operator_name(node))
        if not rule and not (
            schema and (schema.has_function or schema.has_context_dependent_function)
        ):
            raise Unsupported("no kernel for this operator")
        if any(x is _LOST for x in (*operands, *captured)):
            return []
        if schema:
            self.whole.structure.check(node, schema, attributes, operands)
            declared = (x.default_value for x in schema.attributes.values())
            attributes = {x.name: x for x in declared if x.name} | attributes
        if not rule:
            assert schema is not None
            types = [_type_proto(x) for x in operands]
            function = self.whole.structure.expansion(node, schema, attributes, types, self.opsets)
            return self._inline(function, operands, attributes, self.g.origins[0])
        return self._by_rule(node, schema, operands, attributes)

    def _by_rule(
        self,
        node: NodeProto,
        schema: Any,
        operands: list[Any],
        attributes: Mapping[str, AttributeProto],
    ) -> list[Any]:
        g, rule, start = self.g, RULES[operator_name(node)], len(self.g.nodes)
        settings = {name: self._setting(x) for name, x in attributes.items()}
        while operands and operands[-1] is None:
            operands.pop()
        g.opset, g.wanted = self.opsets.get("", 0), list(map(bool, node.output))
        given = operands if rule.is_exact else [x and g.widened(x) for x in operands]
        made = rule.build(g, *given, **settings)
        results = list(made) if isinstance(made, tuple) else [made]
        if any(node.output[len(results) :]):
            raise Unsupported(f"its result number {len(results) + 1} is not supported")
        if lack := next(
            filter(None, (self.whole.target.lacks(x.op) for x in g.nodes[start:])), None
        ):
            raise Unsupported(lack)
        if rule.is_exact:
            return results
        pairs = zip(results, _stored_types(schema, operands), strict=False)
        return [g.narrowed(x, to) if to and x and x.dtype == working(to) else x for x, to in pairs]

    def _attributes(self, node: NodeProto) -> dict[str, AttributeProto]:
        found = (
            (x.name, self.attributes.get(x.ref_attr_name) if x.ref_attr_name else x)
            for x in node.attribute
        )
        return {name: x for name, x in found if x is not None}

    def _setting(self, attribute: AttributeProto) -> Any:
        match value := helper.get_attribute_value(attribute):
            case TensorProto():
                return self._constant(value)
            case GraphProto():
                names = free_names(value)
                captured = [self.values[name] for name in names]
                return Subgraph(partial(self._run_inner, value, names), captured, len(value.input))
            case bytes():
                return value.decode()
            case [bytes(), *_]:
                return [x.decode() for x in value]
        return value

    def _run_inner(
        self,
        graph: GraphProto,
        names: Sequence[str],
        g: Builder,
        arguments: Sequence[Value],
        captured: Sequence[Value],
    ) -> list[Value]:
        values = dict(zip(names, captured, strict=True))
        for formal, x in zip(graph.input, arguments, strict=True):
            # A body may declare its counter and its condition as vectors of one element.
            is_vector = [n.dim_value for n in formal.type.tensor_type.shape.dim] == [1]
            if is_vector and isinstance(x, Node) and not x.rank and formal in graph.input[:2]:
                x = g.reshape(x, (1,))
            values[formal.name] = x
        origins = g.origins
        results = replace(self, g=g, values=values).run(graph, [x.name for x in graph.output])
        g.origins = origins
        if any(x is _LOST for x in results):
            if g.notes.needs:
                raise NeedsValues(())
            raise _Reported
        return results

    def _inline(
        self,
        function: onnx.FunctionProto,
        operands: Sequence[Value],
        attributes: Mapping[str, AttributeProto],
        origin: Origin | None,
    ) -> list[Any]:
        values = dict.fromkeys(function.input) | dict(zip(function.input, operands, strict=False))
        opsets = {**self.opsets, **{x.domain: x.version for x in function.opset_import}}
        return _Scope(self.whole, self.g, opsets, values, attributes, origin).run(
            function, function.output
        )


def operator_name(node: NodeProto) -> str:
    return str(node.op_type) if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"


def origin_of(node: NodeProto) -> Origin:
    """The node's name is its module: `/layer.0/query/MatMul` gives `layer.0.query.MatMul`."""
    name = str(node.name or next(iter(node.output), ""))
    path, op = name.strip("/").replace("/", "."), operator_name(node)
    op, path = (x if x.isprintable() else ascii(x) for x in (f"onnx.{op}"[:200], path[-200:]))
    return Origin(op, path)


def _stored_types(schema: Any, operands: Sequence[Node | None]) -> Iterator[DType | None]:
    """For each output, the type of the operand that it shares its type with."""
    if not schema:
        yield from repeat(next(filter(None, operands)).dtype)
        return
    formals = [x.type_str for x in schema.inputs]
    dtypes = {name: x.dtype for name, x in zip(formals, operands, strict=False) if x}
    yield from (dtypes.get(x.type_str) for x in schema.outputs)
    yield from repeat(dtypes.get(schema.outputs[-1].type_str))


def _type_proto(value: Value) -> onnx.TypeProto:
    if not (tensors := tensors_in([value])):
        return onnx.TypeProto()
    shape = [n if isinstance(n, int) else None for n in tensors[0].shape]
    kind = helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(tensors[0].dtype), shape)
    return helper.make_sequence_type_proto(kind) if isinstance(value, list) else kind
