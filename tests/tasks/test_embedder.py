"""Embedding, beside sentence-transformers, and the commands that do it."""

import json
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import encoders
import numpy as np
import pytest
import torch
from encoders import texts
from hub import skipping_without_hub
from hypothesis import given, settings
from hypothesis import strategies as st
from tasks.conftest import MODES

import tensmith
from tensmith import TensmithError
from tensmith.runtime import host
from tensmith.runtime.executable import Executable
from tensmith.tasks import Classifier, Embedder
from tensmith.tasks.descriptions import EncoderDescription
from tensmith.tasks.encoding.tokens import TextSplitter

TEXTS = texts(60)


def oracle(source):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(source), device="cpu")


def assert_close(got, wanted, tolerance=2e-5):
    assert np.ptp(wanted, axis=0).max() > 0.01 and got.dtype == np.float32
    np.testing.assert_allclose(got, wanted, tolerance, tolerance)


def without_torch(script, *arguments):
    script = f"import sys\nsys.modules['torch'] = sys.modules['transformers'] = None\n{script}"
    return subprocess.run(
        [sys.executable, "-c", script, *arguments], check=True, stdout=subprocess.PIPE
    ).stdout


def test_prompts_truncation_and_every_pooling(pipeline, embedder_file):
    ours, theirs = Embedder(embedder_file), oracle(pipeline)
    assert (ours.width, ours.max_length) == (12, 20)
    for options in ({}, {"prompt_name": "document"}, {"prompt": ""}, {"prompt": "Cats ran "}):
        assert_close(ours.embed(TEXTS, **options), theirs.encode(TEXTS, **options))


def test_a_result_depends_on_no_batch_and_no_token_is_padding(embedder_file, monkeypatch):
    model, fed, run = Embedder(embedder_file, threads=2), [], Executable.run
    monkeypatch.setattr(Executable, "run", lambda self, x: fed.append(x[0].size) or run(self, x))
    together = model.embed(iter(TEXTS))
    assert sum(fed) == sum(len(x.ids) for x in model.tokenise(TEXTS)) and len(fed) < 20
    with ThreadPoolExecutor(3) as pool:
        assert np.array_equal(
            together, list(pool.map(Embedder(embedder_file, threads=1).embed, TEXTS))
        )
    assert np.array_equal(model.embed(np.array(TEXTS * 70))[-61:], together)
    assert model.embed([]).shape == (0, 12)


@pytest.mark.parametrize("side", ["left", "right"])
@settings(max_examples=60)
@given(
    st.integers(4, 30), st.integers(0, 40), st.integers(0, 40), st.sampled_from(["", " " * 2000])
)
def test_truncation_is_the_tokenizers_own(side, limit, first, second, gap):
    own = encoders.tokenizer(truncation_side=side)
    about = {"max_length": limit, "truncation_side": side, "precision": "fp32"}
    splitter = TextSplitter(EncoderDescription(tokenizer=own.backend_tokenizer.to_str(), **about))
    a, b = (f"{gap} ".join(str(n * n % 10) for n in range(count)) for count in (first, second))
    for ours, sides in ((splitter.texts([a]), [[a]]), (splitter.pairs([(a, b)]), [[a], [b]])):
        theirs = own(*sides, truncation=True, max_length=limit)
        assert [ours[0].ids, ours[0].segments] == [*theirs["input_ids"], *theirs["token_type_ids"]]


def test_a_file_and_a_pickle_need_no_torch(embedder_file, tmp_path):
    model = Embedder(embedder_file)
    (tmp_path / "sent").write_bytes(pickle.dumps(model))
    script = """import pickle
from tensmith.tasks import Embedder
for x in Embedder(sys.argv[1]), pickle.load(open(sys.argv[2], "rb")):
    sys.stdout.buffer.write(x.embed("the cat"))"""
    assert (
        without_torch(script, embedder_file, tmp_path / "sent")
        == model.embed("the cat").tobytes() * 2
    )


@pytest.mark.long
def test_a_task_for_another_cpu_can_be_saved(pipeline, tmp_path):
    other = "x86_64" if host.architecture() == "aarch64" else "aarch64"
    model = Embedder(pipeline, target=other)
    model.save(tmp_path / "other.tsm")
    assert model.width == 12
    for use in (lambda: model.embed("a"), lambda: Embedder(tmp_path / "other.tsm")):
        with pytest.raises(TensmithError, match=f"was built for {other}"):
            use()


def test_mistakes(embedder_file, pipeline, tmp_path):
    model = Embedder(embedder_file)
    for mistake, message in (
        (lambda: model.embed(["a", None]), "text 1 must be a string, got None"),
        (lambda: model.embed(["\ud800"]), "text 0 is not valid Unicode"),
        (lambda: model.embed({"a", "b"}), "expected a list of texts, got set"),
        (lambda: model.embed(b"a"), "got bytes"),
        (
            lambda: model.embed("a", prompt_name="title"),
            "no prompt 'title'. These are: query, document",
        ),
        (lambda: model.embed("a", prompt="a", prompt_name="query"), "either"),
        (lambda: model.save(tmp_path / "model.safetensors"), "ends in .tsm"),
        (lambda: Classifier(embedder_file), "open it with tensmith.tasks.Embedder"),
        (lambda: Classifier(pipeline), "has no head that classifies"),
        (lambda: Embedder(embedder_file, precision="int8"), "compiled in fp32"),
        (lambda: Embedder(embedder_file, pooling="cls"), "compiled already"),
        (lambda: Embedder(pipeline, pooling="cls"), "files give its pooling"),
        (lambda: Embedder(tmp_path / "absent"), "is not a model's name"),
    ):
        with pytest.raises(TensmithError, match=message):
            mistake()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("include_prompt", [False, True])
@pytest.mark.sample(1)
def test_an_onnx_folder_needs_no_torch(include_prompt, tmp_path):
    folder = encoders.save_pipeline(tmp_path, MODES, include_prompt)
    wanted = oracle(folder).encode(TEXTS)
    encoders.to_onnx(folder)
    script = """from tensmith.tasks import Embedder
sys.stdout.buffer.write(Embedder(sys.argv[1]).embed(sys.argv[2:]))"""
    assert_close(
        np.frombuffer(without_torch(script, folder, *TEXTS), np.float32).reshape(-1, 12), wanted
    )


FAMILIES = {
    "mpnet": {"pad_token_id": 1},
    "roberta": {},
    "deberta-v2": {
        "relative_attention": True,
        "position_buckets": 8,
        "pos_att_type": ["c2p", "p2c"],
    },
    "modernbert": {
        "local_attention": 8,
        **dict.fromkeys(("bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 2),
    },
    "qwen3": {"num_key_value_heads": 1, "head_dim": 16},
    "t5": {"d_ff": 32, "d_kv": 8},
}


@pytest.mark.long
@pytest.mark.parametrize("kind", FAMILIES)
def test_other_architectures(kind, tmp_path):
    theirs = oracle(encoders.save(tmp_path, kind=kind, **FAMILIES[kind]))
    wanted = np.array([theirs.encode(x) for x in TEXTS])
    ours = Embedder(tmp_path)
    assert_close(together := ours.embed(TEXTS), wanted, 1e-4)
    assert np.array_equal(together, list(map(ours.embed, TEXTS)))


@pytest.mark.long
def test_minilm_from_pytorch_and_from_onnx():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    words = Path(torch.__file__).read_text().split()
    passages = [" ".join(words[n * n : n * n + 13 * n]) for n in range(40)]
    with skipping_without_hub():
        wanted = oracle(name).encode(passages)
    for source in (name, "Xenova/all-MiniLM-L6-v2"):
        assert_close(Embedder(source).embed(passages), wanted)
        rough = Embedder(source, precision="int8")
        assert (rough.embed(passages) * wanted).sum(1).min() > 0.99
        assert np.array_equal(rough.embed(passages * 3)[:40], list(map(rough.embed, passages)))


FILES = {
    "lines.txt": "\ufeffthe cat\r\n\r\nsat, on the mat\r\n",
    "table.csv": 'id;text\n1;the cat\n2;"sat, on the mat"\n',
    "records.jsonl": '{"id": 1, "text": "the cat"}\n{"id": 2, "text": "sat, on the mat"}\n',
}


def test_the_command_reads_text_tables_and_json(cli, embedder_file):
    wanted = Embedder(embedder_file).embed(["the cat", "sat, on the mat"])
    for name, content in FILES.items():
        Path(name).write_text(content, newline="")
        cli.succeeds("embed", embedder_file, name, "-o", "vectors.npy")
        assert np.array_equal(np.load("vectors.npy"), wanted)
    rows = map(json.loads, cli.succeeds("embed", embedder_file, "lines.txt").splitlines())
    assert [x["embedding"] for x in rows] == wanted.tolist()
    assert json.loads(cli.succeeds("run", embedder_file, "the cat")) == wanted[0].tolist()


def test_the_command_keeps_a_row_for_each_record(cli, embedder_file):
    Path("two.csv").write_text("title,body\ncat,the mat\ndog,\nmat,the dog\n")
    assert "--field title" in cli.fails("embed", embedder_file, "two.csv", "-o", "vectors.npy")
    assert "title, body" in cli.fails("embed", embedder_file, "two.csv", "--field", "txt").replace(
        "'", ""
    )
    outcome = cli("embed", embedder_file, "two.csv", "--field", "Body", "-o", "vectors.npy")
    assert "1 record had no text" in outcome.err
    assert np.array_equal(
        np.load("vectors.npy"), Embedder(embedder_file).embed(["the mat", "", "the dog"])
    )
    Path("in.jsonl").write_text(FILES["records.jsonl"])
    assert "is the input" in cli.fails("embed", embedder_file, "in.jsonl", "-o", "in.jsonl")


@pytest.mark.parametrize(
    "name, content, options, rows, remark",
    [
        ("a.csv", 'text\ncat\n""\ntext\ndog\n', [], ["cat", "", "text", "dog"], "1 record had no"),
        ("a.csv", "id,text\n1,cat\n,\n3,dog\n\n", [], ["cat", "", "dog"], "1 record had no"),
        ("a.csv", "id,text\n1,cat\n\nid,text\n1,dog\n", [], ["cat", "dog"], "2 lines got no row"),
        ("a.csv", "What ran?\ncat\ndog\n", ["--header"], ["cat", "dog"], "from 'What ran?'"),
        ("a.csv", "cat\ndog\n", ["--no-header"], ["cat", "dog"], "2 texts"),
        ("a.tsv", "\t0\n0\tcat\n1\tdog\n", ["--header"], ["cat", "dog"], "from '0'"),
        ("a.txt", "cat\n\ndog\n\n", [], ["cat", "dog"], "first gap is before line 3"),
    ],
)
def test_no_row_is_shifted_in_silence(cli, embedder_file, name, content, options, rows, remark):
    Path(name).write_text(content)
    outcome = cli("embed", embedder_file, name, *options)
    assert [json.loads(x)["text"] for x in outcome.out.splitlines()] == rows
    assert remark in outcome.err
    if "--header" in options:
        assert "--header or --no-header" in cli.fails("embed", embedder_file, name)


def test_a_files_name_is_not_taken_for_a_text(cli, embedder_file):
    for name in ("cat", "texts.csv", "note.txt"):
        Path(name).write_text("the dog\n")
    assert "another kind of file" in cli.fails("run", embedder_file, "texts.csv")
    rows = map(json.loads, cli.succeeds("run", embedder_file, "cat", "note.txt").splitlines())
    assert list(rows) == Embedder(embedder_file).embed(["cat", "the dog"]).tolist()


@pytest.mark.long
def test_a_file_from_the_compile_command_is_a_task_too(cli, tmp_path):
    folder = encoders.save_pipeline(tmp_path / "own", ["mean"])
    cli.succeeds("compile", folder / "config.json")
    ours, theirs = Embedder("own.tsm"), oracle(folder)
    plain = [x for x in TEXTS if not x.startswith(("query :", "the dog :"))]
    for options in ({}, {"prompt_name": "document"}):
        assert_close(ours.embed(plain, **options), theirs.encode(plain, **options))
    tokens = encoders.tokenizer()(plain, padding=True, truncation=True, max_length=20)
    assert_close(tensmith.load("own.tsm")(tokens), theirs.encode(plain))
