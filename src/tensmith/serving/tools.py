"""Tool calls: how a model is told of its tools, held to one, and understood.

Chat templates spell a call in many ways, but nearly all around the same JSON:

    <tool_call>{"name": "f", "arguments": {}}</tool_call>      {"name": "f", "parameters": {}}
"""

import json
import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tensmith.serving import limits
from tensmith.serving.protocol import Fields
from tensmith.tasks import Generator

_OPENINGS = ("<tool_call>", "<|tool_call|>", "<|python_tag|>", "[TOOL_CALLS]", "```", "{", "[")
_BETWEEN = re.compile(
    r"(\s|[;,]|</?\|?/?tool_call\|?>|<\|python_tag\|>|\[TOOL_CALLS\]|```(json)?)*"
)
_NAME = re.compile(r"[\w.-]{1,128}", re.ASCII)
_INSTRUCTION = (
    "You can call these functions:\n{}\nTo call one, answer only with "
    '{{"name": NAME, "arguments": OBJECT}}.'
)

Message = dict[str, Any]


@dataclass(frozen=True)
class Tools:
    functions: Mapping[str, Any]  # their definitions by name. Empty if none may be called
    is_required: bool = False
    is_single: bool = False

    @staticmethod
    def of(body: Fields) -> "Tools":
        functions, listed = {}, body.each("tools")
        if len(listed) > limits.MOST_TOOLS:
            raise body.wrong("tools", f"may have {limits.MOST_TOOLS} items at the most")
        for tool in listed:
            tool.choice("type", "function")
            function = tool.inner("function")
            if not _NAME.fullmatch(name := function.need("name", str)) or name in functions:
                raise function.wrong("name", "must be its own, of letters, digits, _ and -")
            function.get("parameters", dict)
            functions[name] = dict(function.values)
        if isinstance(body.get("tool_choice", (str, dict)), dict):
            named = body.inner("tool_choice").inner("function")
            if (name := named.need("name", str)) not in functions:
                raise named.wrong("name", "is none of the tools")
            return Tools({name: functions[name]}, True, True)
        choice = body.choice("tool_choice", "auto", "none", "required")
        if choice == "required" and not functions:
            raise body.wrong("tool_choice", "needs tools")
        is_single = not body.get("parallel_tool_calls", bool, True)
        return Tools({} if choice == "none" else functions, choice == "required", is_single)

    @property
    def listed(self) -> list[Any]:
        return [{"type": "function", "function": x} for x in self.functions.values()]

    def schema(self) -> dict[str, Any]:
        """Of one call. A function's own `$ref`s are moved along with its parameters."""

        def call(name: str, function: Mapping[str, Any]) -> dict[str, Any]:
            parts = {"name": {"const": name}, "arguments": {"$ref": f"#/$defs/{name}"}}
            return {
                "type": "object",
                "properties": parts,
                "required": [*parts],
                "additionalProperties": False,
            }

        definitions = {
            name: _rebased(
                {"type": "object", "additionalProperties": False, **(x.get("parameters") or {})},
                f"#/$defs/{name}",
            )
            for name, x in self.functions.items()
        }
        return {"anyOf": [call(*pair) for pair in self.functions.items()], "$defs": definitions}

    def held_from(self, text: str) -> int:
        """Where a call may have begun, in a reply so far. What lies before can be streamed."""
        if not self.functions:
            return len(text)
        places = [text.find(x) for x in _OPENINGS if x in text]
        ends = range(max(len(text) - max(map(len, _OPENINGS)), 0), len(text))
        places += (n for n in ends if any(x.startswith(text[n:]) for x in _OPENINGS))
        return len(text[: min(places, default=len(text))].rstrip())

    def split(self, text: str) -> tuple[str, list[Message]]:
        """A reply's content and its calls. It has some only if it is nothing else from there on."""
        starts = (x.start() for x in re.finditer("|".join(map(re.escape, _OPENINGS)), text))
        for start, _ in zip(starts if self.functions else (), range(64), strict=False):
            if calls := self._calls(text, start):
                return text[:start].rstrip(), calls[:1] if self.is_single else calls
        return text, []

    def _calls(self, text: str, place: int) -> list[Message]:
        found: list[Any] = []
        while (gap := _BETWEEN.match(text, place)) and gap.end() < len(text):
            try:
                value, place = json.JSONDecoder().raw_decode(text, gap.end())
            except (RecursionError, ValueError):
                return []
            found += value if isinstance(value, list) else [value]
        calls = []
        for x in found:
            if not isinstance(x, dict) or str(x.get("name")) not in self.functions:
                return []
            given = x.get("arguments", x.get("parameters", {}))
            arguments = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
            # Mistral's template wants an id of nine letters and digits.
            function = {"name": x["name"], "arguments": arguments}
            calls.append(
                {"id": f"c{secrets.token_hex(4)}", "type": "function", "function": function}
            )
        return calls


def _rebased(schema: Any, root: str) -> Any:
    if isinstance(schema, list):
        return [_rebased(x, root) for x in schema]
    if not isinstance(schema, dict):
        return schema
    is_local = isinstance(reference := schema.get("$ref"), str) and reference.startswith("#")
    moved = {"$ref": root + str(reference)[1:]} if is_local else {}
    return {key: _rebased(x, root) for key, x in schema.items()} | moved


def knows_tools(model: Generator) -> bool:
    """Whether its chat template shows the model its tools."""
    function = {
        "name": "a_probe",
        "description": "",
        "parameters": {"type": "object", "properties": {}},
    }
    variables = {"tools": Tools({"a_probe": function}).listed}
    return "a_probe" in model.tokenizer.render([{"role": "user", "content": "Hello"}], variables)


def in_words(messages: Sequence[Message], tools: Tools) -> list[Message]:
    """The chat, for a template that would drop its tools, their calls and their results."""
    plain: list[Message] = []
    for x in messages:
        calls = (
            json.dumps(call["function"], ensure_ascii=False) for call in x.get("tool_calls", ())
        )
        role, text = x["role"], "\n".join(filter(None, [x["content"], *calls]))
        if role == "tool":
            role, text = "user", f"The function returned: {text}"
        if x["role"] == "tool" and plain and plain[-1]["role"] == "user":
            text = f"{plain.pop()['content']}\n{text}"
        plain.append({"role": role, "content": text})
    if tools.functions:  # In the first message, as some templates have no system role.
        listed = "\n".join(json.dumps(x, ensure_ascii=False) for x in tools.functions.values())
        plain[0]["content"] = f"{_INSTRUCTION.format(listed)}\n\n{plain[0]['content']}"
    return plain
