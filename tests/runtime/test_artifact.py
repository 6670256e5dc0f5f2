import dataclasses
import errno
import fcntl
import json
import os
import random
import signal
import subprocess
import zipfile

import numpy as np
import pytest
from runtime.handmade import (
    TENSOR,
    counter_model,
    lookup_model,
    offset_model,
    on_small_disk,
    python_command,
    run_python,
    variants,
    with_fields,
)

from tensmith import TensmithError
from tensmith.core.trees import Tree
from tensmith.errors import CompilerBug
from tensmith.runtime.artifact import Code
from tensmith.runtime.container import write_members
from tensmith.runtime.encoding import MAX_JSON_BYTES, brackets
from tensmith.runtime.files import replacing
from tensmith.runtime.model import load
from tensmith.runtime.tsm import read_artifact, write_artifact


@pytest.fixture
def small():
    """An artifact with two variants of code that could never run."""
    plan, weights = variants(lookup_model())[0].plan, variants(lookup_model())[0].weights
    code = (
        Code("sve", "plan9", "mips", ("a", "b"), b"library one", b"pool one", plan, weights),
        Code("generic", "plan9", "mips", (), b"library two", b"pool two", weights=weights),
    )
    return with_fields(lookup_model(), variants=code)


@pytest.fixture
def path(tmp_path, small):
    write_artifact(small, tmp_path / "m.tsm")
    return tmp_path / "m.tsm"


def contents(artifact):
    def plain(code):
        weights = [(x.names, x.dtype, x.shape, x.data.tobytes()) for x in code.weights]
        return dataclasses.replace(code, weights=()), weights

    return {k: (x.signature, [*map(plain, x.variants)]) for k, x in artifact.entries.items()}


def refusal(path):
    with pytest.raises(TensmithError) as caught:
        read_artifact(path)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def rewrite_manifest(path, edit):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    members |= {name: edit(data) for name, data in members.items() if name.endswith(".json")}
    with path.open("wb") as file:
        write_members(file, {name: [data] for name, data in members.items()})


def test_round_trip(path, small):
    artifact = read_artifact(path)
    assert contents(artifact) == contents(small)
    ((weight,), (same,)) = (code.weights for code in variants(artifact))
    assert weight is same and not weight.data.flags.writeable
    assert weight.data.ctypes.data % 64 == 0


def test_round_trip_without_weights(tmp_path):
    write_artifact(offset_model(), tmp_path / "m.tsm")
    assert contents(read_artifact(tmp_path / "m.tsm")) == contents(offset_model())


def test_file_is_a_plain_deterministic_zip(path):
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None
        assert json.loads(archive.read("tensmith.json"))["format"] == 3
        assert {entry.date_time[0] for entry in archive.infolist()} == {1980}
    write_artifact(read_artifact(path), path.with_name("again.tsm"))
    assert path.with_name("again.tsm").read_bytes() == path.read_bytes()


def test_round_trip_with_the_fields_of_a_file_of_gigabytes(path, small, monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 8)
    write_artifact(small, path)
    assert b"PK\6\6" in path.read_bytes()
    assert contents(read_artifact(path)) == contents(small)


def test_a_comment_on_the_zip_is_ignored(path, small):
    with zipfile.ZipFile(path, "a") as archive:
        archive.comment = b"approved"
    assert contents(read_artifact(path)) == contents(small)


def test_every_flipped_byte_is_refused_or_changes_nothing(path, small):
    original, bits, refused = path.read_bytes(), random.Random(0), 0
    with path.open("r+b", buffering=0) as file:
        for place, byte in enumerate(original):
            os.pwrite(file.fileno(), bytes([byte ^ bits.randrange(1, 256)]), place)
            try:
                assert contents(read_artifact(path)) == contents(small)
            except TensmithError as error:
                assert "\n" not in str(error)
                assert "damaged" in str(error) or "not a Tensmith model" in str(error)
                refused += 1
            os.pwrite(file.fileno(), bytes([byte]), place)
    with zipfile.ZipFile(path) as archive:
        assert refused > sum(entry.compress_size for entry in archive.infolist())


def test_every_truncation_is_refused(path):
    for size in reversed(range(path.stat().st_size)):
        os.truncate(path, size)
        assert ("truncated" if size >= 43 else "not a Tensmith model") in refusal(path)


def test_what_is_not_a_model(tmp_path):
    with zipfile.ZipFile(tmp_path / "other.zip", "w") as archive:
        archive.writestr("data.pkl", "")
    os.mkfifo(tmp_path / "pipe")
    assert "not a Tensmith model" in refusal(tmp_path / "other.zip")
    assert "No such file" in refusal(tmp_path / "two\nlines.tsm")
    assert "not a regular file" in refusal(tmp_path)
    assert "not a regular file" in refusal(tmp_path / "pipe")
    assert "not a valid path" in refusal("")
    assert "got int" in refusal(3)


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        (b'"format":3', b'"format":4,"more":0', "format version 4, newer"),
        (b'"format":3', b'"format":true', "no format version"),
        (b'"format":3', b'"format":', "not JSON"),
        (b'"format":3', b'"format":' + b"[" * 100_000, "nests deeper than the limit"),
        (b'"format":3', b'"format":1,"more":0', "invalid"),
        (b'"code/0/1"', b'"two\\nlines"', "invalid entries"),
        (b'"code/0/1"', b'"code/0/0"', "invalid entries"),
        (b'"weights":[0]', b'"weights":[1]', "invalid variant"),
        (b'"offset":0', b'"offset":64', "weights do not match"),
        (b'"computed":[]', b'"computed":[[0,1]]', "invalid computed size"),
        (b'"line":7', b'"line":"7"', "invalid Origin.line"),
        (b'"kind":"tuple"', b'"kind":"set"', "invalid Tree.kind"),
        (b'"kind":"tensor"', b'"kind":"constant"', "do not match its inputs"),
        (b'["index","scale"', b'["index","index"', "invalid dict"),
        (b'"shape":[]', b'"shape":[-1]', "impossible size"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_manifest_with_a_good_checksum(path, old, new, reason):
    rewrite_manifest(path, lambda text: text.replace(old, new))
    assert reason in refusal(path)


def test_manifest_size_limit(path):
    rewrite_manifest(path, lambda text: text.ljust(MAX_JSON_BYTES + 1))
    assert "over the limit of 32 MiB" in refusal(path)


def test_nesting_ignores_brackets_in_text():
    choices = random.Random(1)
    for depth in range(30):
        value = "".join(choices.choices('[]{}"\\', k=12))
        for _ in range(depth):
            text = "".join(choices.choices('[]{}"\\', k=5))
            value = choices.choice([[text, value], {text: value}])
        assert brackets(json.dumps(value).encode()) == (depth, depth)


def test_what_could_not_be_read_is_not_written(tmp_path):
    def write(depth):
        results = TENSOR
        for _ in range(depth):
            results = Tree("list", (results,))
        write_artifact(with_fields(offset_model(), results=results), tmp_path / "m.tsm")

    for depth in (49, 2000):
        with pytest.raises(TensmithError, match=r"cannot write .* nests deeper"):
            write(depth)
    assert list(tmp_path.iterdir()) == []
    write(48)


def test_unaligned_weights_are_a_bug(small):
    (weight,) = variants(small)[0].weights
    with pytest.raises(CompilerBug):
        dataclasses.replace(weight, data=weight.data[1:])


def test_permissions_and_links(path, small):
    path.with_name("plain").touch()
    assert path.stat().st_mode == path.with_name("plain").stat().st_mode
    path.chmod(0o640)
    path.with_name("link").symlink_to(path)
    write_artifact(offset_model(), path.with_name("link"))
    assert path.stat().st_mode & 0o777 == 0o640
    assert contents(read_artifact(path)) == contents(offset_model())


def test_bad_destinations(tmp_path, small):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(TensmithError, match="folder does not exist"):
        write_artifact(small, tmp_path / "missing" / "m.tsm")
    for destination in (tmp_path, tmp_path / "pipe"):
        with pytest.raises(TensmithError, match="Not a regular file"):
            write_artifact(small, destination)
    assert list(tmp_path.iterdir()) == [tmp_path / "pipe"]


def test_interrupted_save_keeps_the_old_file(path, monkeypatch):
    def interrupt(descriptor):
        raise KeyboardInterrupt

    before, other = path.read_bytes(), offset_model()
    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        write_artifact(other, path)
    assert list(path.parent.iterdir()) == [path]
    assert path.read_bytes() == before


SAVE = """
    import os, signal, sys
    from tensmith.runtime.tsm import read_artifact, write_artifact
    if sys.argv[2] == "named":  # as on macOS, or over NFS
        del os.O_TMPFILE
    os.fsync = lambda descriptor: os.kill(os.getpid(), signal.SIGKILL)
    write_artifact(read_artifact(sys.argv[1]), sys.argv[1])
"""


@pytest.mark.parametrize(("way", "left"), [("unnamed", 0), ("named", 1)])
def test_a_killed_save_leaves_nothing_past_the_next(path, small, way, left):
    assert subprocess.run(python_command(SAVE, path, way)).returncode == -signal.SIGKILL
    assert len(list(path.parent.iterdir())) == 1 + left
    assert contents(read_artifact(path)) == contents(small)
    write_artifact(small, other := path.with_name("other.tsm"))
    assert set(path.parent.iterdir()) == {path, other}


def test_a_save_leaves_alone_one_that_is_under_way(path, small, monkeypatch):
    monkeypatch.delattr(os, "O_TMPFILE")
    with replacing(slow := path.with_name("slow")) as file:
        file.write(b"whole")
        file.flush()
        write_artifact(small, path)
    assert slow.read_bytes() == b"whole" and set(path.parent.iterdir()) == {path, slow}


def test_without_locks_only_an_old_partial_file_is_removed(path, small, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", flock)
    old, young = (path.with_name(f".tensmith-{16 * digit}.partial") for digit in "01")
    old.write_bytes(b"half"), young.write_bytes(b"half")
    os.utime(old, (0, 0))
    write_artifact(small, path)
    assert set(path.parent.iterdir()) == {path, young}


def test_a_save_keeps_who_may_read_the_file(path, small):
    owners = (1, 1) if os.getuid() == 0 else (os.getuid(), max([os.getgid(), *os.getgroups()]))
    os.chown(path, *owners)
    path.chmod(0o640)
    write_artifact(small, path)
    status = path.stat()
    assert (status.st_uid, status.st_gid, status.st_mode & 0o777) == (*owners, 0o640)


def test_full_disk_keeps_the_old_file(path, saved, tmp_path_factory):
    script = """
        import os, sys
        from tensmith import TensmithError
        from tensmith.runtime.tsm import read_artifact, write_artifact
        small, target = read_artifact(sys.argv[1]), sys.argv[2] + "/m.tsm"
        write_artifact(small, target)
        try:
            write_artifact(read_artifact(sys.argv[3]), target)
        except TensmithError as error:
            print(error)
        assert os.listdir(sys.argv[2]) == ["m.tsm"]
        assert read_artifact(target).weights.size == 64
    """
    disk, large = tmp_path_factory.mktemp("disk"), saved(counter_model(1 << 20), "large.tsm")
    message = run_python(script, path, disk, large, launcher=on_small_disk(disk, "size=64k"))
    assert message == f"cannot write '{disk}/m.tsm': No space left on device"


def test_saving_over_a_file_does_not_disturb_its_readers(path, small):
    before = read_artifact(path)
    write_artifact(offset_model(), path)
    assert contents(before) == contents(small)


def test_the_best_variant_that_fits_is_loaded(tmp_path):
    def load_with(*code):
        write_artifact(with_fields(offset_model(), variants=code), tmp_path / "m.tsm")
        return load(tmp_path / "m.tsm")

    (one,), (two,) = variants(offset_model(1)), variants(offset_model(2))
    future = dataclasses.replace(one, isa="future", features=("warp_drive",))
    foreign = dataclasses.replace(one, architecture="mips")
    assert load_with(foreign, future, two, one)(np.zeros((2, 3), np.float32))[0, 0] == 2
    with pytest.raises(TensmithError, match="built for future, but this CPU lacks warp_drive"):
        load_with(future, foreign)
    with pytest.raises(TensmithError, match=r"built for mips \w+, but this is"):
        load_with(foreign)
    with pytest.raises(TensmithError, match="cannot load the model's native code"):
        load_with(dataclasses.replace(one, library=b"not a library"))
    with pytest.raises(TensmithError, match="no function tensmith_run"):
        load_with(dataclasses.replace(one, library=one.pool))
