"""Reads OpenAI's requests for text, as a Generator's prompts and options."""

import contextlib
import json
from typing import Any

from tensmith.serving import limits
from tensmith.serving.protocol import ApiError, Fields
from tensmith.serving.tools import Message, Tools, in_words, knows_tools
from tensmith.tasks import Generator

_ROLES = ("user", "system", "developer", "assistant", "tool")
# Each would change the answer, so it must not be passed over.
_UNSUPPORTED = ("audio", "functions", "function_call", "suffix", "web_search_options")
_RANGES = {
    "temperature": (float, 0, 2),
    "top_p": (float, 0, 1),
    "presence_penalty": (float, -2, 2),
    "frequency_penalty": (float, -2, 2),
    "top_k": (int, 0, 1 << 30),  # From here on, they are not OpenAI's, but other servers have them.
    "min_p": (float, 0, 1),
    "repetition_penalty": (float, 0.01, 100),
}


def read_options(body: Fields, most_tokens: int | None) -> dict[str, Any]:
    """What is left out is as the model's generation_config has it."""
    for name in _UNSUPPORTED:
        if body.values.get(name):
            raise body.wrong(name, "is not supported")
    options = {name: body.number(name, *allowed) for name, allowed in _RANGES.items()}
    for name in ("max_tokens", "max_completion_tokens"):
        most_tokens = body.number(name, int, 0, default=most_tokens)
    stops = body.items("stop", limits.MOST_STOPS) if body.get("stop", (str, list)) else []
    if not all(isinstance(x, str) and len(x) <= limits.MOST_STOP_CHARACTERS for x in stops):
        raise body.wrong("stop", f"takes strings of up to {limits.MOST_STOP_CHARACTERS} characters")
    biases, seed = body.inner("logit_bias"), body.get("seed", int)
    if not all(x.isdecimal() and len(x) < 10 for x in biases.values):
        raise body.wrong("logit_bias", "takes token ids as its keys")
    options |= {
        "min_new_tokens": body.number("min_tokens", int, 0),
        "stop_strings": [x for x in stops if x] or None,
        "logit_bias": {int(x): biases.number(x, float, -100, 100, 0) for x in biases.values},
        "seed": seed and seed % 2**64,
        "json_schema": _schema(body.inner("response_format")),
    }
    given = {name: value for name, value in options.items() if value is not None}
    return given | {"max_new_tokens": most_tokens, "max_length": None, "num_beams": 1}


def _schema(wanted: Fields) -> Any:
    kind = wanted.choice("type", "text", "json_object", "json_schema")
    if kind != "json_schema":
        return {"type": "object"} if kind == "json_object" else None
    return _modest(wanted.inner("json_schema").need("schema", dict), "response_format")


def read_chat(
    body: Fields, model: Generator, tools: Tools, options: dict[str, Any]
) -> list[Message]:
    """Adds the options that the template and the tools need."""
    if not model.has_chat_template:
        raise ApiError("the model has no chat template: use /v1/completions", "model")
    _modest(body.values, "messages")
    if not (messages := list(map(_message, body.each("messages")))):
        raise body.wrong("messages", "must have a message")
    # Only switches, such as enable_thinking: a number could be the bound of a loop.
    switches = body.inner("chat_template_kwargs")
    variables = options["chat_template_kwargs"] = {
        x: switches.need(x, bool) for x in switches.values
    }
    if tools.is_required:
        options["json_schema"] = tools.schema()
    if tools.functions or any(x["role"] == "tool" or "tool_calls" in x for x in messages):
        if not knows_tools(model):
            return in_words(messages, tools)
        variables["tools"] = tools.listed or None
    return messages


def read_prompts(body: Fields) -> list[Any]:
    """Texts, or lists of token ids."""
    prompt = _modest(body.need("prompt", (str, list)), "prompt")
    is_ids = isinstance(prompt, list) and any(type(x) is int for x in prompt)
    prompts = [prompt] if is_ids else body.items("prompt", limits.MOST_CHOICES)
    if not all(
        isinstance(x, str) or (isinstance(x, list) and all(type(n) is int for n in x))
        for x in prompts
    ):
        raise body.wrong("prompt", "must be a string, a list of token ids, or a list of either")
    return prompts


def _message(given: Fields) -> Message:
    given.need("role", str)
    role, content = given.choice("role", *_ROLES), given.get("content", (str, list), "")
    if isinstance(content, list):
        for part in (parts := given.each("content")):
            part.choice("type", "text")  # No request makes the server read a URL.
        content = "\n".join(part.need("text", str) for part in parts)
    elif role != "assistant":
        given.need("content", str)
    message = {"role": "system" if role == "developer" else role, "content": content}
    message |= {key: x for key in ("name", "tool_call_id") if (x := given.get(key, str))}
    if calls := list(map(_call, given.each("tool_calls"))):
        message["tool_calls"] = calls
    return message


def _call(given: Fields) -> Message:
    """Templates take the arguments as an object."""
    function = given.inner("function")
    arguments = function.get("arguments", (str, dict)) or {}
    with contextlib.suppress(RecursionError, ValueError):
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    call = {"name": function.need("name", str), "arguments": arguments}
    return {"id": given.get("id", str, ""), "type": "function", "function": call}


def _modest(value: Any, name: str) -> Any:
    level, depth = [value], 0
    while level := [
        y
        for x in level
        if isinstance(x, list | dict)
        for y in (x.values() if isinstance(x, dict) else x)
    ]:
        if (depth := depth + 1) > limits.MOST_DEPTH:
            raise ApiError(f"the request nests more than {limits.MOST_DEPTH} levels deep", name)
    if len(json.dumps(value, ensure_ascii=False)) > limits.MOST_CHARACTERS:
        message = f"{name} may have {limits.MOST_CHARACTERS} characters at the most"
        raise ApiError(message, name, code="context_length_exceeded")
    return value
