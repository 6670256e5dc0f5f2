"""`/v1/chat/completions` and `/v1/completions`."""

import secrets
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import Any

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response

from tensmith.serving import limits
from tensmith.serving.models import Served, admit
from tensmith.serving.prompts import read_chat, read_options, read_prompts
from tensmith.serving.protocol import Fields, event_stream, json_response, read_json
from tensmith.serving.tools import Tools
from tensmith.serving.workers import Job
from tensmith.tasks import Generator
from tensmith.tasks.generation.continuation import Continuation

_USUAL_TOKENS = 16  # of /v1/completions, as OpenAI has it
_LEAST_LOGPROB = -9999.0  # JSON has no infinity.

Json = dict[str, Any]


@dataclass
class _Choice:
    """One reply, as the client is told of it. The worker may be further on."""

    index: int
    sequence: Continuation
    model: Generator
    has_logprobs: bool
    text: str = ""
    count: int = 0  # of its tokens
    finish_reason: str | None = None
    _sent: int = 0  # of its characters, and
    _scored: int = 0  # of its tokens

    def whole(self) -> Json:
        raise NotImplementedError

    def part(self) -> Json | None:
        """What is new since the last part, if anything."""
        raise NotImplementedError

    def _new_text(self, stop: int) -> str:
        piece, self._sent = self.text[self._sent : stop], max(stop, self._sent)
        return piece

    def _new_logprobs(self) -> list[tuple[str, float, list[tuple[str, float]]]]:
        """For each token but an end token: its text, its log-probability and the best ones."""
        reply, spell, found = self.sequence.reply, self.model.tokenizer.spell, []
        for n in range(self._scored, self.count):
            if reply.ids[n] not in self.sequence.settings.eos_token_id:
                best = reply.top_logprobs[n].items() if reply.top_logprobs else ()
                others = [(spell(token), max(x, _LEAST_LOGPROB)) for token, x in best]
                found.append((spell(reply.ids[n]), max(reply.logprobs[n], _LEAST_LOGPROB), others))
        self._scored = self.count
        return found


@dataclass
class _TextChoice(_Choice):
    _offset: int = 0

    def whole(self) -> Json:
        return {
            "index": self.index,
            "text": self._new_text(len(self.text)),
            "logprobs": self._logprobs() if self.has_logprobs else None,
            "finish_reason": self.finish_reason,
        }

    def part(self) -> Json | None:
        return self.whole() if self._sent < len(self.text) or self.finish_reason else None

    def _logprobs(self) -> Json:
        found, offsets = self._new_logprobs(), []
        for token, *_ in found:
            offsets.append(self._offset)
            self._offset += len(token)
        return {
            "tokens": [x[0] for x in found],
            "token_logprobs": [x[1] for x in found],
            "top_logprobs": [dict(best[::-1]) | {token: x} for token, x, best in found],
            "text_offset": offsets,
        }


@dataclass
class _ChatChoice(_Choice):
    tools: Tools = Tools({})  # noqa: RUF009 (it is frozen)
    _has_begun: bool = False

    def whole(self) -> Json:
        content, calls = self.tools.split(self.text)
        message: Json = {"role": "assistant", "content": content or (None if calls else "")}
        return self._around("message", message | ({"tool_calls": calls} if calls else {}))

    def part(self) -> Json | None:
        content, calls = self.tools.split(self.text) if self.finish_reason else (self.text, [])
        piece = self._new_text(
            len(content) if self.finish_reason else self.tools.held_from(content)
        )
        delta: Json = {} if self._has_begun else {"role": "assistant", "content": ""}
        delta |= {"content": piece} if piece else {}
        delta |= {"tool_calls": [{"index": n, **x} for n, x in enumerate(calls)]} if calls else {}
        self._has_begun = True
        return self._around("delta", delta) if delta or self.finish_reason else None

    def _around(self, key: str, message: Json) -> Json:
        def spelled(token: str, logprob: float) -> Json:
            return {
                "token": token,
                "logprob": logprob,
                "bytes": None if "\ufffd" in token else list(token.encode()),
            }

        logprobs = None
        if self.has_logprobs:
            found = self._new_logprobs()
            logprobs = {
                "content": [
                    spelled(token, own) | {"top_logprobs": [spelled(*x) for x in best]}
                    for token, own, best in found
                ]
            }
        reason = "tool_calls" if "tool_calls" in message else self.finish_reason
        return {"index": self.index, key: message, "logprobs": logprobs, "finish_reason": reason}


async def chat(request: Request) -> Response:
    body = await read_json(request)
    served = admit(request, body.get("model", str), Generator)

    def prepare(model: Generator) -> list[_Choice]:
        options, tools = read_options(body, None), Tools.of(body)
        wants = body.get("logprobs", bool, False)
        options["top_logprobs"] = body.number("top_logprobs", int, 0, limits.MOST_TOP_LOGPROBS, 0)
        if options["top_logprobs"] and not wants:
            raise body.wrong("top_logprobs", "needs logprobs to be true")
        sequences = _start(body, model, [read_chat(body, model, tools, options)], options)
        return [_ChatChoice(n, x, model, wants, tools=tools) for n, x in enumerate(sequences)]

    return await _answer(request, body, served, await run_in_threadpool(prepare, served.model))


async def complete(request: Request) -> Response:
    body = await read_json(request)
    served = admit(request, body.get("model", str), Generator)

    def prepare(model: Generator) -> list[_Choice]:
        options, prompts = read_options(body, _USUAL_TOKENS), read_prompts(body)
        count = body.number("logprobs", int, 0, limits.MOST_TOP_LOGPROBS)
        if (echoes := body.get("echo", bool)) and count is not None:
            raise body.wrong("echo", "cannot go with logprobs: a prompt's own are not computed")
        if body.get("best_of", int) not in (None, 1, body.get("n", int)):
            raise body.wrong("best_of", "is not supported")
        sequences = _start(body, model, prompts, options | {"top_logprobs": count or 0})
        texts = [x if isinstance(x, str) else model.tokenizer.decode(x) for x in prompts]
        choices: list[_Choice] = []
        for n, x in enumerate(sequences):
            text = texts[n * len(prompts) // len(sequences)]
            echo = text if echoes else ""
            choices.append(_TextChoice(n, x, model, count is not None, echo, _offset=len(text)))
        return choices

    return await _answer(request, body, served, await run_in_threadpool(prepare, served.model))


def _start(
    body: Fields, model: Generator, prompts: Sequence[Any], options: Json
) -> list[Continuation]:
    count = body.number("n", int, 1, limits.MOST_CHOICES // len(prompts), 1)
    seed = options.get("seed")
    seeds = [{} if seed is None else {"seed": (seed + n) % 2**64} for n in range(count)]
    return [model.start(prompt, **options | own) for prompt in prompts for own in seeds]


async def _answer(
    request: Request, body: Fields, served: Served, choices: Sequence[_Choice]
) -> Response:
    is_chat, is_stream = isinstance(choices[0], _ChatChoice), body.get("stream", bool)
    has_usage = body.inner("stream_options").get("include_usage", bool)
    of_chat = "chat.completion.chunk" if is_stream else "chat.completion"
    head = {
        "id": f"{'chat' * is_chat}cmpl-{secrets.token_hex(12)}",
        "object": of_chat if is_chat else "text_completion",
        "created": int(time.time()),
        "model": served.name,
    }
    prompts = (x.sequence for x in choices[:: body.get("n", int, 1)])
    read = sum(x.start if x.source is None else len(x.source) for x in prompts)
    served.tokens["prompt"] += read
    job = served.submit(request, [x.sequence for x in choices])

    def usage() -> Json:
        written = sum(x.count for x in choices)
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}

    async def parts() -> AsyncIterator[Json]:
        async for choice in _growing(job, served, choices):
            if part := choice.part():
                yield head | {"choices": [part]} | ({"usage": None} if has_usage else {})
        if has_usage:
            yield head | {"choices": [], "usage": usage()}

    if is_stream:
        return event_stream(parts())
    async for _ in _growing(job, served, choices):
        pass
    return await json_response(head | {"choices": [x.whole() for x in choices], "usage": usage()})


async def _growing(job: Job, served: Served, choices: Sequence[_Choice]) -> AsyncIterator[_Choice]:
    async for number, piece, count, finish_reason in job.events():
        choice = choices[number]
        served.tokens["completion"] += count - choice.count
        choice.text, choice.count, choice.finish_reason = choice.text + piece, count, finish_reason
        yield choice
