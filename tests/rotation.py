"""Which cases of a large table a run takes. The commit decides, so that all get their turn.

Only a finite table rotates, and `make test-all` runs the whole of it: no draw fails by chance.
"""

import random
import subprocess
from pathlib import Path

OUTSIDE_GIT = "0"
seed = OUTSIDE_GIT  # conftest.py sets it before tests are collected.


def seed_of_commit(folder=Path(__file__).parent):
    command = ["git", "-C", folder, "rev-parse", "--verify", "HEAD"]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout[:8]
    except (FileNotFoundError, subprocess.CalledProcessError):
        return OUTSIDE_GIT


def drawn(name, cases, count):
    """Tables with different names are drawn from independently."""
    return random.Random(f"{seed} {name}").sample(cases, count)
