"""Each peer's own way to int8: weights by channel, and for transformers what it recommends."""

from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from benchmarks.models import Workload
from tensmith.runtime import host


def for_onnxruntime(path: Path, workload: Workload) -> Path:
    import onnx
    from onnxruntime import quantization

    target = path.with_suffix(".int8.onnx")
    # Without VNNI its products saturate unless the weights keep to 7 bits.
    saturates = host.architecture() == "x86_64" and host.features().isdisjoint(
        {"avx512_vnni", "avx_vnni"}
    )
    options = {
        "per_channel": True,
        "weight_type": quantization.QuantType.QInt8,
        "reduce_range": saturates,
    }
    model = onnx.load(path)
    if workload.is_transformer:
        # It transposes weights, and then trips over their old shapes.
        del model.graph.value_info[:]
        quantization.quantize_dynamic(
            model,
            target,
            op_types_to_quantize=["MatMul", "Gemm", "Attention", "Gather", "LSTM"],
            extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
            **options,
        )
        return target
    names = [argument.name for argument in model.graph.input]
    feeds = (
        {n: x.numpy() for n, x in zip(names, inputs, strict=True)}
        for inputs in workload.calibration
    )

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> Any:
            return next(feeds, None)

    quantization.quantize_static(
        model, target, Reader(), activation_type=quantization.QuantType.QUInt8, **options
    )
    return target


def for_openvino(model: Any, workload: Workload) -> Any:
    import nncf

    data = nncf.Dataset([[x.numpy() for x in inputs] for inputs in workload.calibration])
    kind = nncf.ModelType.TRANSFORMER if workload.is_transformer else None
    return nncf.quantize(model, data, subset_size=len(workload.calibration), model_type=kind)


def for_xnnpack(program: ExportedProgram, workload: Workload) -> ExportedProgram:
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    config = xnnpack.get_symmetric_quantization_config(
        is_per_channel=True, is_dynamic=workload.is_transformer
    )
    quantiser = xnnpack.XNNPACKQuantizer().set_global(config)
    if workload.is_transformer:  # This step would turn the integers that it adds into floats.
        quantiser.transform_for_annotation = lambda module: module
    prepared = prepare_pt2e(program.module(), quantiser)
    with torch.no_grad():
        for inputs in workload.calibration[: 1 if workload.is_transformer else None]:
            prepared(*inputs)
    return torch.export.export(convert_pt2e(prepared), workload.example)
