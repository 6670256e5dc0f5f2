"""The Open Inference Protocol over HTTP, with Triton's extension for binary tensors."""

import math
from collections.abc import Iterator
from importlib.metadata import version
from typing import Any

import numpy as np
from starlette.requests import Request
from starlette.responses import Response

from tensmith.runtime.conversion import converted
from tensmith.runtime.manifest import TensorSpec
from tensmith.runtime.model import LoadedModel
from tensmith.runtime.signature import as_input, dtype_of
from tensmith.serving.models import admit
from tensmith.serving.protocol import ApiError, Fields, dumps, json_response, parse_json

_HEADER = "Inference-Header-Content-Length"
_DATATYPES = {
    "BOOL": "bool",
    **{
        f"{sign.upper()}INT{bits}": f"{sign}int{bits}"
        for sign in ("", "u")
        for bits in (8, 16, 32, 64)
    },
    **{f"FP{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
}
_NAMES = {dtype: name for name, dtype in _DATATYPES.items()}


async def describe_server(request: Request) -> Response:
    return await json_response(
        {"name": "tensmith", "version": version("tensmith"), "extensions": ["binary_tensor_data"]}
    )


async def describe_model(request: Request) -> Response:
    served = request.app.state.models.find(request.path_params["name"], LoadedModel)
    entry = served.model.entries[request.query_params.get("entry") or served.model.main_entry]
    tensors = {key: list(map(_described, getattr(entry, key))) for key in ("inputs", "outputs")}
    return await json_response(
        {"name": served.name, "versions": ["1"], "platform": "tensmith", **tensors}
    )


async def is_ready(request: Request) -> Response:
    served = request.app.state.models.find(request.path_params["name"], LoadedModel)
    return await json_response({"name": served.name, "ready": True})


async def infer(request: Request) -> Response:
    served, data = admit(request, request.path_params["name"], LoadedModel), await request.body()
    length = request.headers.get(_HEADER, str(len(data)))
    if not (length.isdecimal() and len(length) < 12 and int(length) <= len(data)):
        raise ApiError(f"{_HEADER} must be the length of the JSON at the start of the body")
    body = parse_json(data[: int(length)])

    def steps() -> Iterator[Response]:
        # In a session of its own, no request sees the state that another has left.
        model = served.model.session()
        entry = model.entries[body.inner("parameters").get("entry", str) or model.main_entry]
        yield _response(
            served.name, body, entry.run(_inputs(body, memoryview(data)[int(length) :]))
        )

    response: Response = (await served.submit(request, steps()).results())[0]
    return response


def _described(spec: TensorSpec) -> dict[str, Any]:
    shape = [n if isinstance(n, int) else -1 for n in spec.shape]
    return {"name": spec.name, "datatype": _NAMES.get(spec.dtype, spec.dtype), "shape": shape}


def _inputs(body: Fields, binary: memoryview) -> dict[str, np.ndarray]:
    arrays: dict[str, np.ndarray] = {}
    for x in body.each("inputs"):
        name, shape, _ = x.need("name", str), x.need("shape", list), x.need("datatype", str)
        if (
            len(shape) > 32
            or not all(type(n) is int and 0 <= n < 1 << 31 for n in shape)
            or name in arrays
        ):
            raise ApiError(f"input {name!r} is given twice, or has no valid shape")
        spec = TensorSpec(name, _DATATYPES[x.choice("datatype", *_DATATYPES)], tuple(shape))
        if (size := x.inner("parameters").get("binary_data_size", int)) is None:
            array = as_input(converted(x.need("data", list), spec), spec)
        elif size == math.prod(shape) * dtype_of(spec).itemsize <= len(binary):
            array, binary = np.frombuffer(binary[:size], dtype_of(spec)).copy(), binary[size:]
            array = array.view(np.uint8) != 0 if spec.dtype == "bool" else array
        else:
            raise ApiError(f"the binary data of input {name!r} does not fit its shape")
        if array.size != math.prod(shape) or math.prod(filter(None, shape)) > 1 << 40:
            raise ApiError(
                f"input {name!r} has {array.size} elements, which is not its shape's number"
            )
        arrays[name] = array.reshape(shape)
    if len(binary):
        raise ApiError("there is binary data after that of the last input")
    return arrays


def _response(model: str, body: Fields, results: dict[str, np.ndarray]) -> Response:
    usual = body.inner("parameters").get("binary_data_output", bool, False)
    wanted = {
        x.need("name", str): x.inner("parameters").get("binary_data", bool, usual)
        for x in body.each("outputs")
    }
    outputs, parts = [], list[bytes]()
    for name, is_binary in (wanted or dict.fromkeys(results, usual)).items():
        if (array := results.get(name)) is None or array.dtype.name not in _NAMES:
            problem = (
                f"it has {', '.join(results)}"
                if array is None
                else f"the protocol has no {array.dtype}"
            )
            raise ApiError(f"the model cannot give the output {name!r}: {problem}")
        output = _described(TensorSpec(name, array.dtype.name, array.shape))
        if is_binary:
            parts.append(array.tobytes())
            output["parameters"] = {"binary_data_size": array.nbytes}
        else:
            output["data"] = array.ravel().tolist()
        outputs.append(output)
    head = {"model_name": model, "model_version": "1", "outputs": outputs}
    text = dumps(head | ({"id": given} if (given := body.get("id", str)) else {}))
    if not parts:
        return Response(text, media_type="application/json")
    return Response(
        b"".join([text, *parts]),
        headers={_HEADER: str(len(text))},
        media_type="application/octet-stream",
    )
