"""The reader, and `tensmith inspect`, on what fuzzer.py makes of a file."""

import dataclasses
import json
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from runtime.handmade import lookup_model, with_manifest

from tensmith.runtime.artifact import Code, write_artifact
from tensmith.runtime.manifest import TensorSpec


@pytest.fixture(params=[1, 2], ids="format {}".format)
def version(request):
    return request.param


@pytest.fixture
def artifact(version):
    """It has a little of everything."""
    state = TensorSpec("total", "int64", (2,)), TensorSpec("nothing", "float32", (0,))
    model = with_manifest(lookup_model(), state=state, updates=(1, 4, 5))
    code = (
        Code("sve", "plan9", "mips", ("a", "b"), b"library" * 9, b"pool" * 9),
        Code("generic", "plan9", "mips", (), b"another", b"pool" * 9, model.manifest.plan),
    )
    return dataclasses.replace(model, code=code[:version], state=(bytes(16), b""))


def fuzzed(artifact, folder, kind, megabytes, seconds):
    write_artifact(artifact, folder / "m.tsm")
    arguments = kind, folder / "m.tsm", str(megabytes), str(seconds)
    command = [sys.executable, Path(__file__).with_name("fuzzer.py"), *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert (done.returncode, done.stderr) == (0, "")  # The last file is kept as damaged.tsm.
    return json.loads(done.stdout)


@pytest.mark.sample(1)
def test_random_damage(artifact, version, tmp_path, monkeypatch):
    if version == 2:  # Then the zip has the 64-bit fields that a file of gigabytes has.
        monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 20)
    outcomes = fuzzed(artifact, tmp_path, "at_random", megabytes=64, seconds=2)
    assert all(len(messages) > 2 for messages in outcomes.values())
    assert outcomes["change_manifest"]["accepted"] > 50
    for message in set().union(*outcomes.values()) - {"accepted"}:
        starts = "it is damaged: ", "it is not a Tensmith model", "it has format version"
        assert message.startswith(starts) or message.endswith("which is not supported")


@pytest.mark.long
def test_files_made_to_exhaust_the_reader(artifact, version, tmp_path):
    outcomes = fuzzed(artifact, tmp_path, "on_purpose", megabytes=768, seconds=20)
    deflated = "is compressed or out of place" if version == 1 else "does not match its checksum"
    assert {label: message.partition(": ")[2] for label, (message,) in outcomes.items()} == {
        "a bomb": "its code is over the limit of 256 MiB",
        "a bomb that claims to be small": f"code/0/model.so {deflated}",
        "a bomb that claims to be allowed": f"code/0/model.so {deflated}",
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
