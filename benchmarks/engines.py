"""How each engine is set up for the lowest latency at batch 1."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.models import Inputs

# The whole call as a user makes it: from the model's own tensors to a tensor or an array.
Call = Callable[..., Any]


@dataclass(frozen=True)
class Settings:
    """What every engine in one comparison is held to. All compute in float32."""

    threads: int


@dataclass(frozen=True)
class Engine:
    # Takes the model, its example inputs, the settings and an empty folder.
    prepare: Callable[[nn.Module, Inputs, Settings, Path], Call]
    # Imported before the clock starts. The first is the package whose version is reported.
    imports: tuple[str, ...]

    def import_modules(self) -> None:
        for name in self.imports:
            importlib.import_module(name)


def with_tensmith(module: nn.Module, example: Inputs, settings: Settings, folder: Path) -> Call:
    import tensmith

    return tensmith.compile(module, example, threads=settings.threads)


def with_eager(module: nn.Module, example: Inputs, settings: Settings, folder: Path) -> Call:
    return torch.inference_mode()(module)


def with_inductor(module: nn.Module, example: Inputs, settings: Settings, folder: Path) -> Call:
    torch._inductor.config.freezing = True
    torch._inductor.config.cpp_wrapper = True
    return torch.no_grad()(torch.compile(module, fullgraph=True, dynamic=False))


def with_onnxruntime(module: nn.Module, example: Inputs, settings: Settings, folder: Path) -> Call:
    import onnxruntime
    from onnxscript.rewriter.ort_fusions import optimize_for_ort

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads = settings.threads

    def new_session(program: Any, path: Path) -> Any:
        program.save(path)
        return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    def export() -> Any:
        return torch.onnx.export(module, example, dynamo=True, verbose=False)

    # Its own fusions make transformers a tenth faster, but of GPT-2 a graph that it then rejects.
    fused = export()
    optimize_for_ort(fused.model)
    try:
        session = new_session(fused, folder / "fused.onnx")
    except onnxruntime.capi.onnxruntime_pybind11_state.Fail:
        session = new_session(export(), folder / "plain.onnx")
    names = [argument.name for argument in session.get_inputs()]

    def call(*inputs: Tensor) -> Any:
        feed = {name: tensor.numpy() for name, tensor in zip(names, inputs, strict=True)}
        return session.run(None, feed)[0]

    return call


def with_openvino(module: nn.Module, example: Inputs, settings: Settings, folder: Path) -> Call:
    import openvino

    shapes = [list(tensor.shape) for tensor in example]
    model = openvino.convert_model(module, example_input=example, input=shapes)
    options = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": settings.threads,
        "INFERENCE_PRECISION_HINT": "f32",  # left alone, it takes bf16 or fp16 where it can
    }
    compiled = openvino.Core().compile_model(model, "CPU", options)
    if (precision := compiled.get_property("INFERENCE_PRECISION_HINT")) != openvino.Type.f32:
        raise RuntimeError(f"it chose to compute in {precision}")
    request = compiled.create_infer_request()

    def call(*inputs: Tensor) -> Any:
        arrays = [tensor.numpy() for tensor in inputs]
        # Its fastest form: nothing is copied, and the next call overwrites the result.
        return request.infer(arrays, share_inputs=True, share_outputs=True)[0]

    return call


def with_xnnpack(module: nn.Module, example: Inputs, settings: Settings, folder: Path) -> Call:
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import to_edge_transform_and_lower
    from executorch.extension.pybindings import portable_lib

    exported = torch.export.export(module, example)
    lowered = to_edge_transform_and_lower(exported, partitioner=[XnnpackPartitioner()])
    path = folder / "model.pte"
    path.write_bytes(lowered.to_executorch().buffer)
    portable_lib._unsafe_reset_threadpool(settings.threads)
    program = portable_lib._load_for_executorch(str(path))
    return lambda *inputs: program.forward(inputs, clone_outputs=False)[0]


OURS = "tensmith"
ENGINES = {
    OURS: Engine(with_tensmith, ("tensmith",)),
    "eager": Engine(with_eager, ("torch",)),
    "torch.compile": Engine(with_inductor, ("torch", "torch._inductor.compile_fx")),
    "onnxruntime": Engine(
        with_onnxruntime, ("onnxruntime", "onnxscript.rewriter.ort_fusions", "torch.onnx")
    ),
    "openvino": Engine(with_openvino, ("openvino",)),
    "xnnpack": Engine(
        with_xnnpack,
        (
            "executorch",
            "executorch.backends.xnnpack.partition.xnnpack_partitioner",
            "executorch.extension.pybindings.portable_lib",
        ),
    ),
}
