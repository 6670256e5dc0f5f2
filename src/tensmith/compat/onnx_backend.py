"""The interface of `onnx.backend`, which ONNX's own tests drive."""

from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

import tensmith
from tensmith.errors import TensmithError


class Prepared(base.BackendRep):
    def __init__(self, model: onnx.ModelProto, **options: Any) -> None:
        self._compiled = tensmith.compile(model, **options)

    def run(self, inputs: Any, **_: Any) -> tuple[Any, ...]:
        compiled = self._compiled
        results = compiled.run(compiled.bind(inputs, {}))
        return base.namedtupledict("Outputs", compiled.output_names)(*results)


class Backend(base.Backend):
    """Further keywords are the options of `tensmith.compile`."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device == "CPU"

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> Prepared:
        if not cls.supports_device(device):
            raise TensmithError(f"ONNX models run on the CPU, not on {device!r}")
        return Prepared(model, **kwargs)

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Any = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        feed = dict(zip(filter(None, node.input), map(np.asarray, inputs), strict=True))
        given = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feed.items()
        ]
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opset = helper.make_opsetid("", kwargs.pop("opset_version", onnx.defs.onnx_opset_version()))
        model = helper.make_model(
            helper.make_graph([node], "node", given, outputs), opset_imports=[opset]
        )
        return cls.prepare(model, device, **kwargs).run(feed)


prepare, run_model, run_node = Backend.prepare, Backend.run_model, Backend.run_node
supports_device, is_compatible = Backend.supports_device, Backend.is_compatible
