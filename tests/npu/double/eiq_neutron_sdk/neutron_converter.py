import os
import struct
from types import SimpleNamespace

import flatbuffers
from ai_edge_litert import schema_py_generated as schema

SCRATCH_BYTES = 4321
PREFETCH_BYTES = 2048


def CompilationContext():
    is_old = os.environ.get("NEUTRON_DOUBLE") == "no prefetch"
    options = {} if is_old else {"fetchConstantsToSRAM": False}
    return SimpleNamespace(compilationOpts=SimpleNamespace(**options))


def getNeutronTarget(name):
    return SimpleNamespace(name=name)


def convertModel(data, context):
    assert type(data) is list and context.targetOpts.name == "imxrt700"
    way = os.environ.get("NEUTRON_DOUBLE")
    if way == "abort":
        print("internal error in pass 7", flush=True)
        os.abort()
    if way == "exit":
        os._exit(0)
    if way in ("refuse", "garbage"):
        return data if way == "refuse" else data[:99]
    model = schema.ModelT.InitFromPackedBuf(bytes(data))
    (graph,) = model.subgraphs

    def tensor(contents=None):
        model.buffers.append(schema.BufferT(data=contents and list(contents)))
        kind, buffer = schema.TensorType.UINT8, len(model.buffers) - 1
        graph.tensors.append(schema.TensorT(shape=[1], type=kind, buffer=buffer))
        return len(graph.tensors) - 1

    microcode = bytearray(struct.pack("<I32xI21x", 0x64434D6E + (way == "magic"), SCRATCH_BYTES))
    if getattr(context.compilationOpts, "fetchConstantsToSRAM", False):
        struct.pack_into("<I", microcode, 40 if way == "version 0" else 48, PREFETCH_BYTES)
    constants = map(tensor, (microcode, data, b"no kernels"))
    extra = [tensor() for _ in range(1 if way == "version 0" else 3)]
    inputs, outputs = [*graph.inputs[::-1], *constants], [*graph.outputs[::-1], *extra]
    graph.operators = [schema.OperatorT(inputs=inputs, outputs=outputs)]
    custom = schema.BuiltinOperator.CUSTOM
    model.operatorCodes = [schema.OperatorCodeT(custom, "NeutronGraph", 1, custom)]
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return list(builder.Output())
