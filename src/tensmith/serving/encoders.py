"""`/v1/embeddings`, `/v1/rerank` and `/v1/classify`."""

import base64
import secrets
from collections.abc import Iterator
from typing import Any

import numpy as np
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response

from tensmith.errors import TensmithError
from tensmith.serving import limits
from tensmith.serving.models import Served, admit
from tensmith.serving.protocol import ApiError, Fields, json_response, read_json
from tensmith.tasks import Classifier, Embedder, Reranker
from tensmith.tasks.encoding.entities import AGGREGATIONS
from tensmith.tasks.encoding.tokens import Tokens, as_text

_INPUTS_PER_STEP = 8


async def embed(request: Request) -> Response:
    body = await read_json(request)
    served = admit(request, body.get("model", str), Embedder)
    model, texts = served.model, body.items("input", limits.MOST_INPUTS)
    is_base64 = body.choice("encoding_format", "float", "base64") == "base64"
    width = body.number("dimensions", int, 1, model.width, model.width)
    if any(isinstance(x, int | list) for x in texts):  # Clients send those of OpenAI's tokenizer.
        raise body.wrong(
            "input",
            "must be text, and not token ids. In LangChain, set check_embedding_ctx_length=False",
        )
    texts = [as_text(x, f"input[{n}]") for n, x in enumerate(texts)]
    items = await run_in_threadpool(model.tokenise, texts, prompt_name=body.get("prompt_name", str))
    vectors, usage = await _encoded(request, served, items)
    if width < model.width:  # It keeps its length, so that a unit vector stays one.
        whole, vectors = np.linalg.norm(vectors, axis=1, keepdims=True), vectors[:, :width]
        kept = np.linalg.norm(vectors, axis=1, keepdims=True)
        vectors = vectors * (whole / np.maximum(kept, 1e-12))
    rows = (
        base64.b64encode(x.astype("<f4").tobytes()).decode() if is_base64 else x for x in vectors
    )
    data = [{"object": "embedding", "index": n, "embedding": x} for n, x in enumerate(rows)]
    return await json_response(
        {"object": "list", "data": data, "model": served.name, "usage": usage}
    )


async def rerank(request: Request) -> Response:
    body = await read_json(request)
    served = admit(request, body.get("model", str), Reranker)
    query, count = as_text(body.need("query", str), "query"), body.number("top_n", int, 1)
    if len(query) > limits.MOST_CHARACTERS:
        raise body.wrong("query", f"may have {limits.MOST_CHARACTERS} characters at the most")
    given = enumerate(body.items("documents", limits.MOST_INPUTS))
    texts = [
        as_text(x.get("text") if isinstance(x, dict) else x, f"documents[{n}]") for n, x in given
    ]
    echoes = body.get("return_documents", bool, True)
    items = await run_in_threadpool(served.model.tokenise, query, texts)
    scores, usage = await _encoded(request, served, items)
    results = [
        {"index": n, "relevance_score": scores[n]}
        | ({"document": {"text": texts[n]}} if echoes else {})
        for n in np.argsort(-scores, stable=True)[:count]
    ]
    head = {"id": f"rerank-{secrets.token_hex(12)}", "model": served.name}
    return await json_response(head | {"results": results, "usage": usage})


async def _encoded(
    request: Request, served: Served, items: list[Tokens]
) -> tuple[np.ndarray, dict[str, int]]:
    """In the order of their lengths, those that can share a call come in the same turn."""
    order = np.argsort([len(x.ids) for x in items], stable=True)
    results = np.concatenate(await served.submit(request, [items[n] for n in order]).results())
    if not np.isfinite(results).all():
        raise ApiError("the model gave a NaN or an infinity", status=500)
    served.tokens["prompt"] += (count := sum(len(x.ids) for x in items))
    return results[np.argsort(order)], {"prompt_tokens": count, "total_tokens": count}


async def classify(request: Request) -> Response:
    body = await read_json(request)
    served = admit(request, body.get("model", str), Classifier)
    model, inputs = served.model, body.items("input", limits.MOST_INPUTS)
    top_k = body.number("top_k", int, 1)
    aggregation = body.choice("aggregation", *AGGREGATIONS)
    if model.takes_images:
        inputs = [_image(body, x) for x in inputs]
    elif sum(len(str(x)) for x in inputs) > limits.MOST_CHARACTERS:
        raise body.wrong("input", f"may have {limits.MOST_CHARACTERS} characters at the most")

    def label(part: list[Any]) -> Any:
        if model.labels_tokens:
            return model.entities(part, aggregation=aggregation)
        return model.classify(part, top_k=top_k)

    def steps() -> Iterator[list[Any]]:
        for start in range(0, len(inputs), _INPUTS_PER_STEP):
            try:
                yield label(inputs[start : start + _INPUTS_PER_STEP])
            except TensmithError as error:
                raise ApiError(f"counting from input[{start}], {error}", "input") from None

    found = (x for part in await served.submit(request, steps()).results() for x in part)
    key = "entities" if model.labels_tokens else "labels"
    data = [{"index": n, key: [x._asdict() for x in each]} for n, each in enumerate(found)]
    return await json_response({"object": "list", "data": data, "model": served.name})


def _image(body: Fields, given: object) -> bytes:
    """Bytes, for the classifier would take a string for a path."""
    try:
        text = str(given).partition(";base64,")[2] if str(given).startswith("data:") else str(given)
        return base64.b64decode(text, validate=True)
    except ValueError:
        raise body.wrong(
            "input", "takes each image in base64 or as a data: URL, and no other URL"
        ) from None
