"""How each engine is set up for the lowest latency at batch 1."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks import quantising
from benchmarks.models import Workload

# The whole call as a user makes it: from the model's own tensors to a tensor or an array.
Call = Callable[..., Any]


@dataclass(frozen=True)
class Settings:
    """What every engine in one comparison is held to."""

    threads: int
    precision: str = "fp32"
    batch: int = 1


@dataclass(frozen=True)
class Engine:
    prepare: Callable[[Workload, Settings, Path], Call]  # The last is an empty folder.
    package: str  # whose version is reported
    precisions: tuple[str, ...] = ("fp32",)


def with_tensmith(workload: Workload, settings: Settings, folder: Path) -> Call:
    import tensmith

    return tensmith.compile(
        workload.module,
        workload.example,
        threads=settings.threads,
        precision=settings.precision,
        calibration=workload.calibration if settings.precision == "int8" else None,
    )


def with_saved_file(workload: Workload, settings: Settings, folder: Path) -> Call:
    """Like the peers' exported models, a file does not look for changed weights before a call."""
    import tensmith

    with_tensmith(workload, settings, folder).save(folder / "model.tsm")
    loaded = tensmith.load(folder / "model.tsm")
    return lambda *inputs: loaded(*[tensor.numpy() for tensor in inputs])


def with_eager(workload: Workload, settings: Settings, folder: Path) -> Call:
    return torch.inference_mode()(workload.module)


def with_inductor(workload: Workload, settings: Settings, folder: Path) -> Call:
    torch._inductor.config.freezing = True
    torch._inductor.config.cpp_wrapper = True
    return torch.no_grad()(torch.compile(workload.module, fullgraph=True, dynamic=False))


def with_onnxruntime(workload: Workload, settings: Settings, folder: Path) -> Call:
    import onnxruntime
    from onnxscript.rewriter.ort_fusions import optimize_for_ort

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads = settings.threads

    def new_session(program: Any, path: Path) -> Any:
        program.save(path)
        if settings.precision == "int8":
            path = quantising.for_onnxruntime(path, workload)
        return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    def export() -> Any:
        return torch.onnx.export(workload.module, workload.example, dynamo=True, verbose=False)

    # Its own fusions make transformers a tenth faster, but of GPT-2 a graph that it then rejects.
    fused = export()
    if settings.precision == "fp32" or workload.is_transformer:
        optimize_for_ort(fused.model)
    try:
        session = new_session(fused, folder / "fused.onnx")
    except (onnxruntime.capi.onnxruntime_pybind11_state.Fail, RuntimeError):
        session = new_session(export(), folder / "plain.onnx")
    names = [argument.name for argument in session.get_inputs()]

    def call(*inputs: Tensor) -> Any:
        feed = {name: tensor.numpy() for name, tensor in zip(names, inputs, strict=True)}
        return session.run(None, feed)[0]

    return call


def with_openvino(workload: Workload, settings: Settings, folder: Path) -> Call:
    import openvino

    shapes = [list(tensor.shape) for tensor in workload.example]
    model = openvino.convert_model(workload.module, example_input=workload.example, input=shapes)
    if settings.precision == "int8":
        model = quantising.for_openvino(model, workload)
    # Left alone, it takes bf16 or fp16 where it can.
    wanted = openvino.Type.bf16 if settings.precision == "bf16" else openvino.Type.f32
    options = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": settings.threads,
        "INFERENCE_PRECISION_HINT": wanted,
    }
    compiled = openvino.Core().compile_model(model, "CPU", options)
    if (precision := compiled.get_property("INFERENCE_PRECISION_HINT")) != wanted:
        raise RuntimeError(f"it chose to compute in {precision}")
    request = compiled.create_infer_request()

    def call(*inputs: Tensor) -> Any:
        arrays = [tensor.numpy() for tensor in inputs]
        # Its fastest form: nothing is copied, and the next call overwrites the result.
        return request.infer(arrays, share_inputs=True, share_outputs=True)[0]

    return call


def with_xnnpack(workload: Workload, settings: Settings, folder: Path) -> Call:
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import to_edge_transform_and_lower
    from executorch.extension.pybindings import portable_lib

    if any(isinstance(x, torch.nn.RNNBase) for x in workload.module.modules()):
        raise RuntimeError("ExecuTorch unrolls a recurrent layer, and takes too long to lower it")
    exported = torch.export.export(workload.module, workload.example)
    if settings.precision == "int8":
        exported = quantising.for_xnnpack(exported, workload)
    lowered = to_edge_transform_and_lower(exported, partitioner=[XnnpackPartitioner()])
    path = folder / "model.pte"
    path.write_bytes(lowered.to_executorch().buffer)
    portable_lib._unsafe_reset_threadpool(settings.threads)
    program = portable_lib._load_for_executorch(str(path))
    return lambda *inputs: program.forward(inputs, clone_outputs=False)[0]


OURS, OUR_FILE = "tensmith", "tensmith-file"
ENGINES = {
    OURS: Engine(with_tensmith, "tensmith", ("fp32", "int8", "bf16")),
    OUR_FILE: Engine(with_saved_file, "tensmith", ("fp32", "int8", "bf16")),
    "eager": Engine(with_eager, "torch"),
    "torch.compile": Engine(with_inductor, "torch"),
    "onnxruntime": Engine(with_onnxruntime, "onnxruntime", ("fp32", "int8")),
    "openvino": Engine(with_openvino, "openvino", ("fp32", "int8", "bf16")),
    "xnnpack": Engine(with_xnnpack, "executorch", ("fp32", "int8")),
}
