"""LiteRT's reference kernels, and the stock ExecuTorch runtime with a delegate that calls them."""

import ctypes
import functools
import math
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import torch
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import tensmith
from tensmith.frontends.torch.internals import tree_leaves

ETHOS = "ethos-u55-128"


def delegated(model, make, target=ETHOS, samples=6, **options):
    """`make` gives a tuple of inputs."""
    data = [make() for _ in range(samples)]
    return tensmith.compile(
        model, data[0], target=target, delegate=True, precision="int8", calibration=data, **options
    )


class LiteRT:
    def __init__(self, data):
        kernels = OpResolverType.BUILTIN_REF
        self.own = Interpreter(model_content=data, experimental_op_resolver_type=kernels)
        self.own.allocate_tensors()
        self.inputs, self.outputs = self.own.get_input_details(), self.own.get_output_details()

    def __call__(self, *arrays):
        for end, array in zip(self.inputs, arrays, strict=True):
            self.own.set_tensor(end["index"], array)
        self.own.invoke()
        return [self.own.get_tensor(end["index"]) for end in self.outputs]


def assert_equals_litert(fast, inputs, folder):
    """For a model with int8 ends. It gives the codes of the outputs."""
    fast.save(folder / "m.tflite")
    litert = LiteRT((folder / "m.tflite").read_bytes())
    scales = [end["quantization"] for end in (*litert.inputs, *litert.outputs)]
    codes = [
        (x * (1 / np.float32(step))).round().add(zero).clamp(-128, 127).to(torch.int8).numpy()
        for x, (step, zero) in zip(inputs, scales, strict=False)
    ]
    expected = litert(*codes)
    pairs = zip(tree_leaves(fast(*inputs)), expected, scales[len(inputs) :], strict=True)
    for number, (result, reference, (step, zero)) in enumerate(pairs):
        values = (reference.astype(np.float32) - zero) * np.float32(step)
        np.testing.assert_array_equal(result, values, err_msg=f"output {number}")
    return expected


def run_program(path, *inputs, method="forward"):
    from executorch.runtime import Runtime

    _register_delegate()
    return Runtime.get().load_program(Path(path)).load_method(method).execute(inputs)


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.POINTER(ctypes.c_void_p))
def _run_region(payload, size, tensors):
    litert, arrays = LiteRT(ctypes.string_at(payload, size)), []
    for number, end in enumerate((*litert.inputs, *litert.outputs)):
        memory = (ctypes.c_int8 * math.prod(end["shape"])).from_address(tensors[number])
        arrays.append(np.frombuffer(memory, np.int8).reshape(end["shape"]))
    count = len(litert.inputs)
    for array, result in zip(arrays[count:], litert(*arrays[:count]), strict=True):
        array[...] = result
    return 1


@functools.cache
def _register_delegate():
    import executorch.kernels.quantized  # noqa: F401
    from executorch.extension.pybindings import _portable_lib

    runtime = Path(_portable_lib.__file__)
    headers = runtime.parents[2] / "include"
    flags = ["-std=c++17", "-shared", "-fPIC", "-w", "-DC10_USING_CUSTOM_GENERATED_MACROS"]
    flags += [f"-I{headers}", f"-I{headers}/executorch/runtime/core/portable_type/c10"]
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("delegate.cpp"), Path(folder, "delegate.so")
        command = ["c++", *flags, source, "-Wl,--no-as-needed", runtime, "-o", library]
        subprocess.run(command, check=True)
        assert ctypes.CDLL(library).register_delegate(_run_region)
