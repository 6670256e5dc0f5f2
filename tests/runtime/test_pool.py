import os
import re
import subprocess
from pathlib import Path

import pytest
from runtime.handmade import RUNTIME

from tensmith.runtime.threads import MAX_THREADS

SOURCE = Path(__file__).with_name("pool_checks.c")
CHECKS = re.findall(r"ENTRY\((\w+)\)", SOURCE.read_text().partition("checks[] =")[2])


def build(folder, *flags):
    program = folder / "pool_checks"
    command = ["cc", "-O2", "-Wall", "-Werror", "-pthread", f"-I{RUNTIME}", *flags]
    subprocess.run([*command, SOURCE, "-o", program, "-lm"], check=True)
    return program


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return build(tmp_path_factory.mktemp("plain"))


@pytest.fixture(scope="module")
def sanitized(tmp_path_factory):
    return build(tmp_path_factory.mktemp("sanitized"), "-g", "-fsanitize=thread")


@pytest.mark.parametrize("check", CHECKS)
def test_pool(plain, check):
    done = subprocess.run([plain, check], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")


# The sanitizer cannot start threads after a fork, and would take minutes over 2**27 tasks.
@pytest.mark.parametrize(
    "check", [x for x in CHECKS if not x.startswith(("fork_during", "more_tasks"))]
)
def test_pool_has_no_data_race(sanitized, check):
    # Older sanitizers cannot place their shadow memory under a kernel's widest randomisation.
    done = subprocess.run(
        ["setarch", "-R", sanitized, check],
        env=os.environ | {"TSAN_OPTIONS": "atexit_sleep_ms=0"},
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert (done.returncode, done.stderr) == (0, "")


def test_python_and_c_have_one_thread_limit():
    assert f"MAX_THREADS = {MAX_THREADS}," in (RUNTIME / "pool.c").read_text()
