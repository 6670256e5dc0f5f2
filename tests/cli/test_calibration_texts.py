import csv
import io
import json
import random
import warnings
from pathlib import Path

import numpy as np
import pytest
import transformers
from cli.tiny import LFS_POINTER, SMALL, load, save, save_tokenizer

from tensmith import TensmithError
from tensmith.cli.calibration.data import read_batches
from tensmith.cli.calibration.fields import sample_items
from tensmith.cli.calibration.selection import Selection

pytestmark = [pytest.mark.usefixtures("cli"), pytest.mark.filterwarnings("ignore::UserWarning")]

TEXTS = ["The cat sat, and slept.", 'She said "no"; twice', "Élan is rare"]
PAIRS = [("who sat?", TEXTS[0]), ("what, then?", TEXTS[1]), ("how rare?", TEXTS[2])]
RECORDS = [
    {"id": f"r{n}", "text": text, "label": "good", "stars": n} for n, text in enumerate(TEXTS)
]


def table(rows, delimiter=",", **options):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter, **options).writerows(rows)
    return file.getvalue()


def lines(values):
    return "".join(json.dumps(value) + "\n" for value in values)


def read(name, content, *fields, pairs=False):
    Path(name).write_bytes(content.encode())
    return [item.texts for item in sample_items(Path(name), fields, pairs)]


ROWS = [list(RECORDS[0]), *(record.values() for record in RECORDS)]
SAME_TEXTS = {
    "lines.txt": "\ufeff" + "\r\n\r\n".join(TEXTS),
    "strings.json": json.dumps(TEXTS),
    "records.JSON": json.dumps(RECORDS, indent=2),
    "wrapped.json": json.dumps({"version": "v1", "data": RECORDS}),
    "columns.json": json.dumps({"text": TEXTS, "label": [0, 1, 0]}),
    "pandas.json": json.dumps({"review": dict(enumerate(TEXTS)), "id": dict(enumerate("abc"))}),
    "chat.jsonl": lines({"messages": [{"role": "user", "content": text}]} for text in TEXTS),
    "records.jsonl": lines(RECORDS),
    "strings.ndjson": lines(TEXTS),
    "lines.json": lines(RECORDS),
    "lines of json.txt": lines(RECORDS),
    "indented.jsonl": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "commas.CSV": "\ufeff" + table(ROWS),
    "semicolons.csv": "sep=;\n" + table(ROWS, ";"),
    "titled.csv": "Reviews, 2024,,,\n,,,\n".replace(", ", " ") + table(ROWS, quoting=csv.QUOTE_ALL),
    "index.csv": table([["", "review"], *enumerate(TEXTS)]),
    "survey.csv": table([["Row", "What did you think of it?"], *enumerate(TEXTS)]),
    "no header.csv": table((text, n) for n, text in enumerate(TEXTS)),
    "one column.csv": table([x] for x in ["text", *TEXTS]),
    "typed.csv": "\n".join(["text", *TEXTS]),
    "quoted.tsv": table(ROWS, "\t"),
    "bare.tsv": "".join("\t".join(map(str, row)) + "\n" for row in ROWS),
}


@pytest.mark.parametrize("name", SAME_TEXTS)
def test_texts_are_read_without_their_syntax(name):
    assert read(name, SAME_TEXTS[name]) == [(text,) for text in TEXTS]


def test_random_tables_are_read_back():
    generator = random.Random(0)
    pieces = ["cat", "sat", " ", " ", ", ", ";", '"', "\n", "|", "\t", "é"]
    for _ in range(200):
        count = generator.randint(1, 12)
        texts = [f"a {''.join(generator.choices(pieces, k=8))} b." for _ in range(count)]
        names = generator.sample(["text", "id", "score"], 3)
        values = ({"text": x, "id": f"r{n}", "score": "0,5"} for n, x in enumerate(texts))
        content = table(
            [names, *([x[n] for n in names] for x in values)], generator.choice(",;\t|")
        )
        assert read("t.csv", content) == [(text,) for text in texts], content


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("pairs.json", json.dumps(PAIRS)),
        ("pairs.jsonl", lines({"passage": b, "query": a, "label": 1} for a, b in PAIRS)),
        ("pairs.csv", table([("sentence1", "sentence2", "score"), *((*x, 0.5) for x in PAIRS)])),
        ("pairs.txt", "\n".join(map("\t".join, PAIRS))),
    ],
)
def test_pairs_are_read_in_their_order(name, content):
    assert read(name, content, pairs=True) == PAIRS


def test_an_ambiguous_file_is_read_once_its_field_is_named():
    content = table([("Title", "Body"), *PAIRS])
    with pytest.raises(TensmithError, match=r"'Title', 'Body'\.\n.*--calibration-field Title"):
        read("t.csv", content)
    assert read("t.csv", content, "body") == [(text,) for text in TEXTS]
    assert read("t.csv", content, "title", "body") == PAIRS
    assert len(read("t.csv", content, "*")) == 6
    with pytest.raises(TensmithError, match="has no 'text', but 'Title', 'Body'"):
        read("t.csv", content, "text")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.jsonl", lines(RECORDS) + '{"text": "cut', "line 4, is not JSON"),
        ("t.json", "[" * 100_000, "nests too deeply"),
        ("t.json", "[1, 2]", "it has no texts"),
        ("t.csv", table(ROWS) + "r3,a, b,good,3\n", "line 5, has 5 cells"),
        ("t.csv", table(ROWS) + 'r3,"open,good,3\n', "line 5, is badly quoted"),
        ("t.csv", "text,label\n", "it has no texts"),
        ("t.xml", "<a>text</a>", "is markup"),
    ],
    ids=range(7),
)
def test_a_broken_file_is_explained(name, content, message):
    with pytest.raises(TensmithError, match=message):
        read(name, content)


def batches_of(subject, source):
    batches = read_batches(Selection(source), subject, True)
    return [{name: np.asarray(x).tolist() for name, x in named.batch.items()} for named in batches]


@pytest.mark.long
def test_a_text_file_calibrates_a_transformers_model(cli):
    save(transformers.BertModel, vocab_size=20, **SMALL)
    Path("texts.txt").write_text("the cat\nthe cat sat the cat sat\nsat", "utf-8")
    command = "compile", "tiny", "--input-shape", "1x5", "--precision", "int8", "--calibration"
    assert "has no tokenizer" in cli.fails(*command, "texts.txt")

    save_tokenizer()
    batches = batches_of(load("1x5"), "texts.txt")
    assert [x["input_ids"] for x in batches] == [
        [[2, 5, 6, 3, 0]], [[2, 5, 6, 7, 3]], [[2, 7, 3, 0, 0]]
    ]  # fmt: skip
    assert [sum(*x["attention_mask"]) for x in batches] == [4, 5, 3]
    assert [len(x["input_ids"][0]) for x in batches_of(load(), "texts.txt")] == [8, 4]
    Path("texts.csv").write_text("a,b\nthe,the cat\ncat,sat\non,the mat\n")
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        out = cli.succeeds(*command, "texts.csv", "--calibration-field", "b")
    assert "kept from calibration" in out
    for content, message in (
        ("the cat".encode("utf-16"), "'texts.txt' is not text in UTF-8"),
        (b"\n \n", "'texts.txt' is empty"),
        (LFS_POINTER.encode(), "'texts.txt' is a Git LFS pointer"),
    ):
        Path("texts.txt").write_bytes(content)
        assert message in cli.fails(*command, "texts.txt")


def test_a_model_for_pairs_is_calibrated_on_both_segments():
    save(transformers.BertForQuestionAnswering, vocab_size=20, **SMALL)
    save_tokenizer()
    Path("pairs.csv").write_text("context,question\nthe mat,cat\n")
    Path("single.txt").write_text("cat\nthe mat\n")
    for name in ("pairs.csv", "single.txt"):
        first = batches_of(load("1x7"), name)[0]
        assert first["input_ids"] == [[2, 6, 3, 5, 9, 3, 0]]
        assert first["token_type_ids"] == [[0, 0, 0, 1, 1, 1, 0]]


def test_arrays_of_tokens_need_no_optional_input():
    save(transformers.BertModel, vocab_size=20, **SMALL)
    ids = np.full((2, 3), 7)
    np.savez("named.npz", input_ids=ids, attention_mask=ids // 7)
    np.savez("ordered.npz", ids, ids // 7, np.arange(2))
    for name in ("named.npz", "ordered.npz"):
        (batch,) = batches_of(load(), name)
        assert [x[0] for x in batch.values()] == [[7, 7, 7], [1, 1, 1], [0, 0, 0]]


def test_a_decoder_is_calibrated_on_text_and_not_on_noise():
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    save(transformers.T5ForConditionalGeneration, vocab_size=20, decoder_start_token_id=4, **sizes)
    save_tokenizer()
    Path("texts.txt").write_text("the cat")
    (batch,) = batches_of(load("1x6", "decoder_input_ids=1x4"), "texts.txt")
    assert batch["decoder_input_ids"] == [[4, 2, 5, 6]]
