"""The reader, and `tensmith inspect`, on what fuzzer.py makes of a file."""

import json
import shutil
import subprocess
import sys
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from runtime.handmade import lookup_model, variants, with_fields

from tensmith.runtime.artifact import Code
from tensmith.runtime.manifest import TensorSpec
from tensmith.runtime.tsm import FORMAT_VERSION, write_artifact


@pytest.fixture(params=range(1, FORMAT_VERSION + 1), ids="format {}".format)
def version(request):
    return request.param


@pytest.fixture
def path(version, tmp_path, monkeypatch):
    if version < FORMAT_VERSION:
        stored = Path(__file__).parents[1] / "stored" / f"format-{version}.tsm"
        return shutil.copyfile(stored, tmp_path / "m.tsm")
    with monkeypatch.context() as patch:
        patch.setattr(zipfile, "ZIP64_LIMIT", 20)  # for the fields that a file of gigabytes has
        write_artifact(a_little_of_everything(), tmp_path / "m.tsm")
    return tmp_path / "m.tsm"


def a_little_of_everything():
    (real,) = variants(lookup_model())
    code = (
        Code("sve", "plan9", "mips", ("a", "b"), b"library" * 9, b"pool" * 9),
        Code("generic", "plan9", "mips", (), b"another", b"pool" * 9, real.plan, real.weights),
    )
    state = TensorSpec("total", "int64", (2,)), TensorSpec("nothing", "float32", (0,))
    first = with_fields(lookup_model(), variants=code, state=state, updates=(1, 4, 5))
    second = with_fields(lookup_model(), variants=code[1:], state=state[:1], computed=((0, 0),))
    entries = {**first.entries, "other": second.entries["forward"]}
    return replace(first, entries=entries, state={"total": np.array([1, 2])})


def fuzzed(path, kind, megabytes, seconds):
    arguments = kind, path, str(megabytes), str(seconds)
    command = [sys.executable, Path(__file__).with_name("fuzzer.py"), *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert (done.returncode, done.stderr) == (0, "")  # The last file is kept as damaged.tsm.
    return json.loads(done.stdout)


@pytest.mark.sample(1)
def test_random_damage(path):
    outcomes = fuzzed(path, "at_random", megabytes=64, seconds=2)
    assert all(len(messages) > 2 for messages in outcomes.values())
    assert outcomes["change_manifest"]["accepted"] > 50
    for message in set().union(*outcomes.values()) - {"accepted"}:
        starts = "it is damaged: ", "it is not a Tensmith model", "it has format version"
        ends = "which is not supported", "which this Tensmith lacks: upgrade Tensmith"
        assert message.startswith(starts) or message.endswith(ends)


@pytest.mark.long
def test_files_made_to_exhaust_the_reader(path, version):
    outcomes = fuzzed(path, "on_purpose", megabytes=768, seconds=20)
    library = "code/0/model.so" if version < 3 else "code/0/0/model.so"
    deflated = "is compressed or out of place" if version == 1 else "does not match its checksum"
    assert {label: message.partition(": ")[2] for label, (message,) in outcomes.items()} == {
        "a bomb": "its code is over the limit of 256 MiB",
        "a bomb that claims to be small": f"{library} {deflated}",
        "a bomb that claims to be allowed": f"{library} {deflated}",
        "a bomb of weights": "weights.bin is compressed or out of place",
        "a huge table": "it has more than the limit of 100,000 members",
        "a table that claims to be huge": "it has more than the limit of 100,000 members",
        "members that overlap": "it is truncated, or its table of contents is altered",
        "a manifest of [[[[]]]],": "its manifest has too many lists and dicts",
        'a manifest of {"":{}},': "its manifest has too many lists and dicts",
        'a manifest of "ab",': (
            "its manifest has no format version"
            if version == 1
            else "its manifest has an invalid Plan"
        ),
        "a shape without end": "its manifest has an impossible size",
    }
