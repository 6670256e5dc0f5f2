"""What a session tells of its model. A cached build keeps it, which saves parsing the file."""

import json
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import onnx


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str  # such as "tensor(float)"
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


@dataclass(frozen=True)
class Description:
    inputs: list[NodeArg]
    outputs: list[NodeArg]
    defaults: list[NodeArg]  # the inputs that have one
    metadata: ModelMetadata
    data_files: dict[str, str]  # each with its stamp

    def encoded(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    @staticmethod
    def decoded(data: bytes) -> "Description":
        *lists, metadata, files = json.loads(data).values()
        inputs, outputs, defaults = ([NodeArg(**x) for x in each] for each in lists)
        return Description(inputs, outputs, defaults, ModelMetadata(**metadata), files)

    @staticmethod
    def of(
        model: "onnx.ModelProto", sizes: dict[str, int], data_files: dict[str, str]
    ) -> "Description":
        from onnx import TensorProto

        types = {number: name.lower() for name, number in TensorProto.DataType.items()}

        def extent(n: Any) -> int | str | None:
            if n.HasField("dim_value"):
                return n.dim_value if n.dim_value >= 0 else None
            return sizes.get(n.dim_param, str(n.dim_param) or None)

        def argument(x: Any) -> NodeArg:
            kind = x.type.tensor_type
            return NodeArg(
                x.name, f"tensor({types.get(kind.elem_type)})", [*map(extent, kind.shape.dim)]
            )

        graph, stored = model.graph, {x.name for x in model.graph.initializer}
        texts = model.producer_name, graph.name, graph.doc_string, model.domain, model.doc_string
        properties = {str(x.key): str(x.value) for x in model.metadata_props}
        return Description(
            [argument(x) for x in graph.input if x.name not in stored],
            list(map(argument, graph.output)),
            [argument(x) for x in graph.input if x.name in stored],
            ModelMetadata(*map(str, texts), model.model_version, properties),  # type: ignore[call-arg,arg-type]
            data_files,
        )
