"""`tensmith serve`, through the `openai` client and through plain HTTP."""

import asyncio
import json
import math
import random
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import encoders
import language_models
import numpy as np
import openai
import pytest
import torch
from cli.conftest import cli  # noqa: F401
from hypothesis import given
from hypothesis import strategies as st
from serving.running import metric, serving, wait_for

import tensmith
from tensmith.serving.protocol import event_stream
from tensmith.serving.tools import Tools
from tensmith.tasks import Classifier, Embedder, Generator, Reranker

CHAT = [{"role": "user", "content": "naïve fox 你好"}]
ENDLESS = {"model": "chat", "prompt": "fox", "max_tokens": 50_000, "min_tokens": 50_000}
PLACE = {"type": "object", "properties": {"city": {"$ref": "#/$defs/city"}}, "required": ["city"]}
PLACE |= {"$defs": {"city": {"enum": ["Oslo", "Lima"]}}, "additionalProperties": False}
TOOLS = [
    {"type": "function", "function": {"name": x, "parameters": PLACE}} for x in ("weather", "time")
]


class Running(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.ones(3))

    def forward(self, x, counts):
        self.total += x.sum(0)
        return {"total": self.total * 2, "many": counts > 2}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    network = language_models.network("llama", max_position_embeddings=60_000)
    Generator(network, tokenizer=language_models.tokenizer()).save(folder / "chat.tsm")
    Embedder(encoders.save(folder / "bert")).save(folder / "vectors.tsm")
    example, rows = (
        (torch.ones(2, 3), torch.ones(2, dtype=torch.int64)),
        {0: torch.export.Dim("rows")},
    )
    tensmith.compile(Running().eval(), example, dynamic_shapes=(rows, rows)).save(
        folder / "plain.tsm"
    )
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with serving(*folder.glob("*.tsm"), "--context", "60000") as running:
        yield running


@pytest.fixture(scope="module")
def llm(folder):
    return Generator(folder / "chat.tsm")


def chat(server, **options):
    return server.client.chat.completions.create(
        **{"model": "chat", "messages": CHAT, "max_tokens": 20} | options
    )


def sent(server, path, body):
    """A connection whose request has gone out."""
    connection, data = (
        socket.create_connection(("127.0.0.1", server.port)),
        json.dumps(body).encode(),
    )
    connection.sendall(
        f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n".encode()
        + data
    )
    return connection


def test_a_chat_whole_and_streamed(server, llm):
    assert sorted(x.id for x in server.client.models.list()) == ["chat", "plain", "vectors"]
    wanted, answer = (
        llm.generate(CHAT, max_new_tokens=20),
        chat(server, logprobs=True, top_logprobs=3),
    )
    (choice,), usage = answer.choices, answer.usage
    assert (choice.message.content, choice.finish_reason) == (wanted.text, "length")
    assert (usage.prompt_tokens, usage.completion_tokens) == (len(llm.start(CHAT).ids), 20)
    assert [x.logprob for x in choice.logprobs.content] == wanted.logprobs
    best = torch.tensor(llm.logits(CHAT)[-1]).log_softmax(0).topk(3).values
    assert [x.logprob for x in choice.logprobs.content[0].top_logprobs] == pytest.approx(
        best.tolist(), abs=1e-5
    )
    *parts, last = chat(server, stream=True, logprobs=True, stream_options={"include_usage": True})
    parts = [x.choices[0] for x in parts]
    assert "".join(x.delta.content or "" for x in parts) == wanted.text and last.usage == usage
    assert [y.logprob for x in parts for y in x.logprobs.content] == wanted.logprobs
    assert (parts[0].delta.role, parts[-1].finish_reason) == ("assistant", "length")


def test_completions(server, llm):
    prompts, complete = ["The quick", "fox"], server.client.completions.create
    answer = complete(model="chat", prompt=prompts, n=2, seed=7, temperature=1, logprobs=0)
    wanted = [
        llm.generate(x, max_new_tokens=16, temperature=1, seed=n) for x in prompts for n in (7, 8)
    ]
    assert [x.text for x in answer.choices] == [x.text for x in wanted]
    assert answer.choices[3].logprobs.token_logprobs == wanted[3].logprobs
    text = llm.generate([5, 6], max_new_tokens=16).text
    stop = next(x for x in text[4:] if x.isalpha())
    (choice,) = complete(model="chat", prompt=[5, 6], stop=stop).choices
    assert (choice.text, choice.finish_reason) == (text.partition(stop)[0], "stop")
    assert complete(model="chat", prompt="fox", echo=True, max_tokens=0).choices[0].text == "fox"


def test_penalties_and_biases_are_openais(llm):
    options = {"presence_penalty": 0.3, "frequency_penalty": -0.2, "logit_bias": {7: 1.5, 0: 1}}
    ids, reply = [5, 6], llm.generate([5, 6], max_new_tokens=30, eos_token_id=None, **options)
    for token in reply.ids:
        counts, logits = np.bincount(np.array(ids[2:], int), minlength=400), llm.logits(ids)[-1]
        logits[[7, 0]] += 1.5, 1
        assert token == (logits - 0.3 * (counts > 0) + 0.2 * counts).argmax()
        ids.append(token)
    assert reply.ids != llm.generate([5, 6], max_new_tokens=30, eos_token_id=None).ids


def test_concurrent_requests_are_answered_as_if_alone(server, folder):
    draw, shared = random.Random(0), language_models.some_ids(600)

    def drawn(seed):
        options = {
            "temperature": draw.choice([0, 0.7, 1.5]),
            "top_p": draw.choice([1, 0.8]),
            "seed": seed,
        }
        options |= {"top_k": draw.choice([0, 3, 50]), "presence_penalty": draw.choice([0, 1])}
        return shared[: draw.choice([0, 40, 600])] + language_models.some_ids(
            draw.randint(1, 300), seed
        ), options

    def ask(prompt, options):
        body = {"model": "chat", "prompt": prompt, "max_tokens": 25, "logprobs": 0} | options
        return server.http.post("/v1/completions", json=body).json()["choices"][0]

    requests = list(map(drawn, range(40)))
    with ThreadPoolExecutor(24) as pool:
        answers = list(pool.map(ask, *zip(*requests, strict=True)))
    for (prompt, options), answer in zip(requests, answers, strict=True):
        alone = Generator(folder / "chat.tsm").generate(prompt, max_new_tokens=25, **options)
        assert answer["text"] == alone.text
        assert (
            answer["logprobs"]["token_logprobs"]
            == alone.logprobs[: -1 if alone.finish_reason == "stop" else None]
        )


def test_a_long_prompt_does_not_stall_the_others_and_is_read_once(folder, monkeypatch):
    llm, fed = Generator(folder / "chat.tsm"), []
    run, batch, prompt = llm._engine._step.run, llm.batch(), language_models.some_ids(1000)
    monkeypatch.setattr(llm._engine._step, "run", lambda x: fed.append(len(x[0])) or run(x))
    short, *long = (
        llm.start(x, max_new_tokens=9, min_new_tokens=9) for x in ([5], prompt, [*prompt, 5])
    )
    for sequence in (short, *long):
        batch.add(sequence)
    assert [[x for x, _ in batch.step()] for _ in range(3)] == [[short]] * 3
    while batch:
        batch.step()
    assert sum(fed) < 1300 and long[1].reply == llm.generate(
        [*prompt, 5], max_new_tokens=9, min_new_tokens=9
    )


def test_json_and_tool_calls(server):
    wanted = {"type": "json_schema", "json_schema": {"name": "place", "schema": PLACE}}
    assert json.loads(
        chat(server, response_format=wanted, max_tokens=99).choices[0].message.content
    )["city"] in ("Oslo", "Lima")
    (choice,) = chat(server, tools=TOOLS, tool_choice="required", max_tokens=99).choices
    (call,) = choice.message.tool_calls
    assert choice.finish_reason == "tool_calls" and json.loads(call.function.arguments)["city"] in (
        "Oslo",
        "Lima",
    )
    named = {"type": "function", "function": {"name": "time"}}
    parts = [
        x.choices[0].delta
        for x in chat(server, tools=TOOLS, tool_choice=named, max_tokens=99, stream=True)
    ]
    assert not any(x.content for x in parts) and parts[-1].tool_calls[0].function.name == "time"
    history = [
        *CHAT,
        choice.message,
        {"role": "tool", "tool_call_id": call.id, "content": "Rain. " * 30},
    ]
    with_result, without = (
        chat(server, messages=x, tools=TOOLS).usage.prompt_tokens for x in (history, CHAT)
    )
    assert with_result > without + 100 > chat(server).usage.prompt_tokens + 200


CALL = '{"name": "time", "arguments": {"city": "Oslo"}}'
REPLIES = {
    f"Wait.\n<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{CALL}</tool_call>": ("Wait.", 2),
    CALL.replace("arguments", "parameters"): ("", 1),
    f"[TOOL_CALLS] [{CALL}, {CALL}]": ("", 2),
    f"See [1]:\n```json\n{CALL}\n```": ("See [1]:", 1),
    f"You could write {CALL} there.": None,
    CALL.replace("time", "other"): None,
    CALL[:-1]: None,
}


@given(st.sampled_from(list(REPLIES)), st.integers(0, 150))
def test_a_call_is_found_however_it_is_spelled_and_is_never_streamed_as_text(reply, length):
    tools, (content, count) = Tools({"time": {}}), REPLIES[reply] or (reply, 0)
    assert tools.split(reply)[0] == content
    assert [x["function"] for x in tools.split(reply)[1]] == [
        {"name": "time", "arguments": '{"city": "Oslo"}'}
    ] * count
    assert content.startswith(reply[: tools.held_from(reply[:length])])


def test_embeddings(server, folder):
    texts, embed = encoders.texts(500), server.client.embeddings.create
    wanted = Embedder(folder / "vectors.tsm").embed(texts)
    with ThreadPoolExecutor(8) as pool:
        answers = list(
            pool.map(lambda n: embed(model="vectors", input=texts[:n]), range(1, 500, 60))
        )
    for answer in (*answers, embed(model="vectors", input=texts, encoding_format="float")):
        assert np.array_equal([x.embedding for x in answer.data], wanted[: len(answer.data)])
    short = embed(model="vectors", input="the cat", dimensions=5)
    assert (len(short.data[0].embedding), short.usage.prompt_tokens) == (5, 4)


@pytest.mark.long
def test_reranking_and_classifying(tmp_path):
    texts, scorer = encoders.texts(9), "ForSequenceClassification"
    ranker = Reranker(encoders.save(tmp_path / "a", scorer, labels=["score"]))
    judge = Classifier(encoders.save(tmp_path / "b", scorer, labels=["no", "yes"]))
    ranker.save(tmp_path / "ranker.tsm")
    judge.save(tmp_path / "judge.tsm")
    with serving(*tmp_path.glob("*.tsm")) as server:
        body = {"query": "cat", "documents": [*texts[:-1], {"text": texts[-1]}], "top_n": 4}
        results, scores = (
            server.http.post("/v1/rerank", json=body).json()["results"],
            ranker.score("cat", texts),
        )
        assert [(x["relevance_score"], x["document"]["text"]) for x in results] == sorted(
            zip(scores, texts, strict=True)
        )[::-1][:4]
        data = server.http.post("/v1/classify", json={"input": texts}).json()["data"]
        assert [[tuple(y.values()) for y in x["labels"]] for x in data] == judge.classify(texts)
        error = server.http.post("/v1/classify", json={"input": ["a"] * 9 + [5]}).json()["error"]
        assert error["message"].startswith("counting from input[8], input 1 must be")


INFER = {
    "id": "mine",
    "inputs": [
        {"name": "x", "shape": [2, 3], "datatype": "FP32", "data": [[1, 2, 3], [0.5, 0, 0]]},
        {"name": "counts", "shape": [2], "datatype": "INT32", "data": [2, 3]},
    ],
}


def test_the_open_inference_protocol(server):
    about = server.http.get("/v2/models/plain").json()
    assert about["inputs"][0] == {"name": "x", "datatype": "FP32", "shape": [-1, 3]}
    for _ in range(2):  # The second does not see the state that the first has left.
        answer = server.http.post("/v2/models/plain/infer", json=INFER).json()
        assert {x["name"]: x["data"] for x in answer["outputs"]} == {
            "total": [5, 6, 8],
            "many": [False, True],
        }
    x = {"name": "x", "shape": [2, 3], "datatype": "FP32", "parameters": {"binary_data_size": 24}}
    head = json.dumps(
        {
            "inputs": [x, INFER["inputs"][1]],
            "outputs": [{"name": "total", "parameters": {"binary_data": True}}],
        }
    ).encode()
    name = "Inference-Header-Content-Length"
    answer = server.http.post(
        "/v2/models/plain/versions/1/infer",
        content=head + bytes(24),
        headers={name: str(len(head))},
    )
    assert np.frombuffer(answer.content[int(answer.headers[name]) :], np.float32).tolist() == [
        2,
        2,
        2,
    ]
    answer = server.http.post("/v2/models/plain/infer", json={"inputs": INFER["inputs"][:1]})
    assert (answer.status_code, answer.json()) == (
        400,
        {"error": "the model takes x, counts, but 'counts' is missing"},
    )


def test_bad_requests_are_told_why(server):
    picture = [
        {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "file:///x"}}]}
    ]
    remote = {
        "type": "json_schema",
        "json_schema": {"name": "x", "schema": {"$ref": "file:///x.json"}},
    }
    for options, kind, message in (
        ({"model": "absent"}, openai.NotFoundError, "these answer here: chat"),
        ({"model": "vectors"}, openai.BadRequestError, "answers at /v1/embeddings"),
        ({"temperature": 3}, openai.BadRequestError, "temperature must be from 0 to 2"),
        ({"messages": picture}, openai.BadRequestError, r"content\[0\].type must be one of text"),
        (
            {"messages": [{"role": "user", "content": "x " * 70_000}]},
            openai.BadRequestError,
            "past the context of 60000",
        ),
        ({"logit_bias": {"400": 1}}, openai.BadRequestError, "from 0 to 399"),
        ({"response_format": remote}, openai.BadRequestError, "json_schema cannot be used"),
        ({"n": 17}, openai.BadRequestError, "n must be from 1 to 16"),
    ):
        with pytest.raises(kind, match=message):
            chat(server, **options)
    with pytest.raises(openai.BadRequestError, match="not token ids"):
        server.client.embeddings.create(model="vectors", input=[[1, 2]])
    for method, path, body, status in (
        ("POST", "/v1/embeddings", b"[" * 100_000, 400),
        ("POST", "/v1/embeddings", b"\xff", 400),
        ("POST", "/v1/embeddings", bytes(17 << 20), 413),
        ("POST", "/v1/audio/transcriptions", b"{}", 400),
        ("GET", "/v1/embeddings", b"", 405),
        ("GET", "/v1/../etc", b"", 404),
    ):
        answer = server.http.request(method, path, content=body)
        assert (answer.status_code, set(answer.json()["error"])) == (
            status,
            {"message", "type", "param", "code"},
        )


def test_no_mutated_request_is_the_servers_fault(server):
    call = {"id": "a", "type": "function", "function": {"name": "time", "arguments": "{}"}}
    history = [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": [{"type": "text", "text": "a"}]},
    ]
    common = {
        "max_tokens": 2,
        "stop": ["a"],
        "seed": 1,
        "n": 1,
        "logit_bias": {"3": 1},
        "top_k": 2,
        "stream": False,
    }
    bodies = {
        "/v1/chat/completions": common
        | {"messages": [*CHAT, *history], "tools": TOOLS[:1], "tool_choice": "required"},
        "/v1/completions": common
        | {"prompt": [[4, 5]], "echo": True, "response_format": {"type": "json_object"}},
        "/v1/embeddings": {"input": ["a"], "dimensions": 2, "prompt_name": "query"},
        "/v2/models/plain/infer": INFER
        | {"outputs": [{"name": "many"}], "parameters": {"entry": "forward"}},
    }
    odd = [
        None,
        True,
        -1,
        0,
        1 << 70,
        10**400,
        0.5,
        math.nan,
        "",
        "\ud800",
        "a" * 999,
        [],
        [[]],
        [1, "a"],
        {},
        {"a": []},
    ]
    draw, statuses = random.Random(0), []

    def mutated(x):
        if not (isinstance(x, list | dict) and x and draw.random() < 0.85):
            return draw.choice(odd)
        key, copy = draw.choice(list(x) if isinstance(x, dict) else range(len(x))), x.copy()
        copy[key] = mutated(x[key])
        return copy

    for path, body in list(bodies.items()) * 150:
        changed = mutated(body)
        if isinstance(changed, dict) and changed.get("max_tokens", 2) != 2:
            continue
        statuses.append(server.http.post(path, content=json.dumps(changed)).status_code)
        assert statuses[-1] in (200, 400, 404), changed
    assert 0.05 < statuses.count(200) / len(statuses) < 0.5


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_work(server, stream):
    written = 'tensmith_tokens_total{kind="completion"'
    before = metric(server, written)
    with sent(server, "/v1/completions", ENDLESS | {"stream": stream, "n": 16}):
        wait_for(lambda: metric(server, written) > before)
    wait_for(lambda: metric(server, "tensmith_jobs") == 0)
    assert metric(server, written) - before < 50_000 and chat(server).usage.completion_tokens == 20


def test_a_stream_with_events_at_hand_lets_the_loop_see_its_client_leave():
    async def events():
        for number in range(50):
            yield number

    async def written():
        is_gone, lines = asyncio.Event(), []
        async for line in event_stream(events()).body_iterator:
            if is_gone.is_set():
                break
            lines.append(line)
            asyncio.get_running_loop().call_soon(is_gone.set)  # as when a write fails
        return lines

    assert asyncio.run(written()) == [b"data: 0\n\n"]


def test_a_key_guards_all_but_health(folder):
    with serving(folder / "vectors.tsm", key="secret") as server:
        assert server.client.embeddings.create(model="vectors", input="a").data
        assert (
            server.http.get("/health").status_code
            == server.http.get("/v2/health/ready").status_code
            == 200
        )
        for path in ("/v1/models", "/metrics", "/v2/models/vectors", "/health/../v1/models"):
            for headers in (
                {},
                {"Authorization": "Bearer secre"},
                {"Authorization": "Basic secret"},
            ):
                assert server.http.get(path, headers=headers).status_code == 401


def test_without_a_key_only_this_machine_is_answered(server, folder, cli):  # noqa: F811
    for headers in (
        {"Host": "example.invalid"},
        {"Origin": "http://example.invalid"},
        {"Origin": "null"},
    ):
        assert server.http.get("/v1/models", headers=headers).status_code == 403
    path = folder / "chat.tsm"
    assert "--no-api-key" in cli.fails("serve", path, "--host", "0.0.0.0")
    assert "not empty" in cli.fails("serve", path, "--api-key", "")
    assert "in use" in cli.fails("serve", path, "--port", server.port)
    assert "both be the model 'chat'" in cli.fails("serve", path, path)


def test_limits_and_sigterm(folder):
    limits = {"MOST_QUEUED": 2, "MOST_BODY_BYTES": 999, "BODY_SECONDS": 0.3}
    with serving(folder / "chat.tsm", **limits) as server:
        assert (
            server.http.post("/v1/completions", content=iter([bytes(600)] * 2)).status_code == 413
        )
        with socket.create_connection(("127.0.0.1", server.port)) as slow:
            slow.sendall(
                b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n"
            )
            assert b" 408 " in slow.recv(99)
        body = ENDLESS | {"max_tokens": 2500, "min_tokens": 2500}
        with (
            sent(server, "/v1/completions", body) as stays,
            sent(server, "/v1/completions", ENDLESS),
        ):
            wait_for(lambda: metric(server, "tensmith_jobs") == 2)
            with pytest.raises(openai.RateLimitError):
                chat(server)
            server.process.send_signal(signal.SIGTERM)
            answer = stays.makefile("rb").read()
        assert json.loads(answer.partition(b"\r\n\r\n")[2])["usage"]["completion_tokens"] == 2500
        server.process.wait(30)
