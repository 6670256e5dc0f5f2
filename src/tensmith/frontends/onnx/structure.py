"""What an ONNX graph's nodes need of each other, and of their schemas and functions."""

import graphlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, helper

from tensmith.errors import TensmithError
from tensmith.frontends.onnx.reading import Unsupported
from tensmith.graph.ir import Node

_DEEPEST = 32  # functions and graphs inside each other

Opsets = Mapping[str, int]


class Structure:
    def __init__(self, model: onnx.ModelProto) -> None:
        self.opsets = {_domain(x.domain): x.version for x in model.opset_import}
        self._functions = {(x.domain, x.name, x.overload): x for x in model.functions}
        self._depths: dict[int, int] = {}
        self._depth(model.graph, 0)

    def function(self, node: NodeProto) -> FunctionProto | None:
        return self._functions.get((node.domain, node.op_type, node.overload))

    def _depth(self, graph: GraphProto | FunctionProto, above: int) -> int:
        """How far its nesting goes."""
        if above + self._depths.get(id(graph), 0) > _DEEPEST:
            raise TensmithError(f"the model's functions and graphs nest over {_DEEPEST} deep")
        if id(graph) in self._depths:
            return self._depths[id(graph)]
        inner = (x for node in graph.node for x in (self.function(node), *_graphs(node)) if x)
        depth = max((1 + self._depth(x, above + 1) for x in inner), default=0)
        if isinstance(graph, FunctionProto):  # Only these objects live on, and keep their ids.
            self._depths[id(graph)] = depth
        return depth

    @staticmethod
    def check(
        node: NodeProto,
        schema: Any,
        attributes: Mapping[str, AttributeProto],
        operands: Sequence[Any],
    ) -> None:
        if not schema.min_input <= len(operands) <= schema.max_input:
            raise Unsupported(f"it cannot take {len(operands)} operands")
        if not schema.min_output <= len(node.output) <= schema.max_output:
            raise Unsupported(f"it cannot give {len(node.output)} results")
        declared = schema.attributes
        for name, attribute in attributes.items():
            if name not in declared or int(declared[name].type) != attribute.type:
                raise Unsupported(f"it has no attribute {name!r} of that type")
        allowed = {x.type_param_str: x.allowed_type_strs for x in schema.type_constraints}
        formals = schema.inputs
        for formal, x in zip([*formals, *formals[-1:] * len(operands)], operands, strict=False):
            if x is None and formal.option.name == "Single":
                raise Unsupported(f"its operand {formal.name} is missing")
            if isinstance(x, Node):
                name = onnx.TensorProto.DataType.Name(helper.np_dtype_to_tensor_dtype(x.dtype))
                if f"tensor({name.lower()})" not in allowed.get(formal.type_str, [formal.type_str]):
                    raise Unsupported(f"its operand {formal.name} cannot be {x.dtype}")

    @staticmethod
    def expansion(
        node: NodeProto,
        schema: Any,
        attributes: Mapping[str, AttributeProto],
        types: Sequence[onnx.TypeProto],
        opsets: Opsets,
    ) -> Any:
        """The function by which the standard defines an operator."""
        dependent, fixed = (
            schema.context_dependent_function_opset_versions,
            schema.function_opset_versions,
        )
        versions = dependent or fixed
        version = max((n for n in versions if n <= opsets[schema.domain]), default=min(versions))
        if not dependent:
            return FunctionProto.FromString(schema.get_function_with_opset_version(version))
        call = NodeProto(input=node.input, output=node.output, op_type=node.op_type)
        for name, attribute in attributes.items():
            call.attribute.append(attribute)
            call.attribute[-1].name = name
        given = call.SerializeToString(), [x.SerializeToString() for x in types]
        function = FunctionProto.FromString(
            schema.get_context_dependent_function_with_opset_version(version, *given)
        )
        if not function.node:
            raise Unsupported("its operands or attributes are not valid")
        made = {name for x in function.node for name in x.output}
        function.output[:] = [name if name in made else "" for name in function.output]
        return function


def schema_of(node: NodeProto, opsets: Opsets) -> Any:
    domain = _domain(node.domain)
    if domain == "com.microsoft":  # It has one version, which its own optimiser may not name.
        return None
    if domain not in opsets:
        raise Unsupported("the model names no opset for its domain")
    if onnx.defs.has(node.op_type, opsets[domain], domain):
        return onnx.defs.get_schema(node.op_type, opsets[domain], domain)
    # ONNX Runtime's optimisers write their norms into the standard's domain, at any opset.
    if not domain and node.op_type not in ("LayerNormalization", "SimplifiedLayerNormalization"):
        raise Unsupported(f"opset {opsets[domain]} has no such operator")
    return None


def in_order(
    graph: GraphProto | FunctionProto, outputs: Collection[str], given: Collection[str]
) -> list[NodeProto]:
    """The nodes that these outputs need, in the file's order where that is a topological one."""
    nodes = list(graph.node)
    makers: dict[str, int] = {}
    for number, node in enumerate(nodes):
        for name in filter(None, node.output):
            if makers.setdefault(name, number) != number:
                raise TensmithError(f"the model is damaged: two nodes give {name!r}")
    needs: dict[int, list[int]] = {}
    pending = list(outputs)
    while pending:
        if (name := pending.pop()) not in makers:
            if name and name not in given:
                raise TensmithError(f"the model has no tensor {name!r}")
        elif makers[name] not in needs:
            read = list(_read_by(nodes[makers[name]]))
            needs[makers[name]] = [makers[x] for x in read if x in makers]
            pending += read
    if all(earlier < number for number, each in needs.items() for earlier in each):
        return [nodes[number] for number in sorted(needs)]
    try:
        return [nodes[number] for number in graphlib.TopologicalSorter(needs).static_order()]
    except graphlib.CycleError as error:
        name = nodes[error.args[1][0]].output[0]
        raise TensmithError(f"the model's graph has a cycle, through {name!r}") from None


def free_names(graph: GraphProto) -> list[str]:
    """What it reads of the graphs around it."""
    own = {"", *(x.name for x in (*graph.input, *graph.initializer))}
    own.update(name for node in graph.node for name in node.output)
    read = [
        *(name for node in graph.node for name in _read_by(node)),
        *(x.name for x in graph.output),
    ]
    return [name for name in dict.fromkeys(read) if name not in own]


def _read_by(node: NodeProto) -> Iterator[str]:
    yield from node.input
    yield from (name for graph in _graphs(node) for name in free_names(graph))


def _graphs(node: NodeProto) -> Iterator[GraphProto]:
    return (x.g for x in node.attribute if x.type == AttributeProto.GRAPH)


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name
