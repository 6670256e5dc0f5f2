import os
import subprocess

import pytest
from runtime.handmade import on_small_disk, python_command, run_python

from tensmith.targets.cpu.cache import Cache, default_cache
from tensmith.targets.cpu.source import CSource
from tensmith.targets.cpu.toolchain import build_library


def test_location(monkeypatch, tmp_path, cache_folder):
    assert default_cache().folder == cache_folder
    monkeypatch.setenv("TENSMITH_CACHE_DIR", "")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert default_cache().folder == tmp_path / "tensmith"


def test_damaged_entries_are_misses(cache_folder):
    cache = Cache(cache_folder)
    cache.put("key", b"data")
    (path,) = cache_folder.iterdir()
    entry = path.read_bytes()
    for place in range(len(entry)):
        flipped = entry[:place] + bytes([entry[place] ^ 1]) + entry[place + 1 :]
        for damaged in (entry[:place], flipped):
            path.write_bytes(damaged)
            assert cache.get("key") is None
    cache.put("key", b"data")
    cache.path("other").write_bytes(entry)
    assert (cache.get("key"), cache.get("other")) == (b"data", None)


def test_least_recently_used_goes_first(cache_folder):
    cache = Cache(cache_folder, max_bytes=3500)
    for age, key in enumerate("abc"):
        cache.put(key, bytes(1000))
        os.utime(cache.path(key), (age, age))
    cache.get("a")
    cache.put("d", bytes(1000))
    assert [key for key in "abcd" if cache.get(key)] == ["a", "c", "d"]


def test_only_its_own_files_are_deleted(cache_folder):
    cache_folder.mkdir()
    abandoned, in_progress = (f".tensmith-{digit * 16}.partial" for digit in "01")
    foreign = ["thesis.txt", "a" * 64, "a" * 64 + ".so", "notes.tensmith-code"]
    for name in (*foreign, abandoned):
        (cache_folder / name).write_bytes(bytes(100))
        os.utime(cache_folder / name, (0, 0))
    (cache_folder / in_progress).touch()
    Cache(cache_folder, max_bytes=0).put("key", b"data")
    assert {path.name for path in cache_folder.iterdir()} == {*foreign, in_progress}


def test_unusable_cache_warns_once(cache_folder):
    cache_folder.write_text("a file")
    with pytest.warns(UserWarning, match="TENSMITH_CACHE_DIR") as caught:
        assert build_library(CSource("int one;", ()))
        assert build_library(CSource("int two;", ()))
    assert len(caught) == 1


@pytest.mark.parametrize(("options", "reason"), [("size=4k", "No space"), ("ro", "Read-only")])
def test_full_or_read_only_disk(cache_folder, options, reason):
    script = """
        import os, warnings
        from tensmith.targets.cpu.source import CSource
        from tensmith.targets.cpu.toolchain import build_library
        with warnings.catch_warnings(record=True) as caught:
            assert build_library(CSource("char big[9000] = {1};", ()))
        assert os.listdir(os.environ["TENSMITH_CACHE_DIR"]) == []
        print(*(warning.message for warning in caught))
    """
    cache_folder.mkdir()
    assert reason in run_python(script, launcher=on_small_disk(cache_folder, options))


def test_processes_race_to_write_read_and_trim(cache_folder):
    script = """
        import pathlib, random, sys
        from tensmith.targets.cpu.cache import Cache
        cache = Cache(pathlib.Path(sys.argv[1]), max_bytes=200_000)
        print(flush=True)
        input()
        keys, hits = random.Random(sys.argv[2]), 0
        for key in keys.choices("abcdef", k=100):
            data = cache.get(key)
            assert data in (None, key.encode() * 50_000)
            hits += data is not None
            cache.put(key, key.encode() * 50_000)
        assert hits
    """
    racers = [
        subprocess.Popen(
            python_command(script, cache_folder, seed),
            env=os.environ | {"PYTHONWARNINGS": "error"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        for seed in range(3)
    ]
    for racer in racers:
        racer.stdout.readline()
    for racer in racers:
        os.write(racer.stdin.fileno(), b"\n")
    for racer in racers:
        racer.communicate(timeout=60)
    assert [racer.returncode for racer in racers] == [0, 0, 0]
    assert sum(path.stat().st_size for path in cache_folder.iterdir()) <= 200_000
