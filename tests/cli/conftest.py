import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

import tensmith
from tensmith.cli import main, timing


@dataclass
class Outcome:
    status: int
    out: str
    err: str


class Command:
    """Runs `tensmith` in this process, in an empty folder."""

    def __init__(self, capsys):
        self.capsys = capsys

    def __call__(self, *words):
        self.capsys.readouterr()
        try:
            status = main([str(word) for word in words])
        except SystemExit as exit:
            status = exit.code
        return Outcome(status, *self.capsys.readouterr())

    def succeeds(self, *words):
        outcome = self(*words)
        assert outcome.status == 0, outcome.err
        return outcome.out

    def fails(self, *words):
        """Returns the message, having checked that it is short and that no file was left."""
        before = set(Path().iterdir())
        outcome = self(*words)
        assert outcome.status in (1, 2)
        assert "Traceback" not in outcome.err
        assert set(Path().iterdir()) == before
        message = outcome.err[outcome.err.index("tensmith: ") :]
        assert len(message.splitlines()) <= 6
        return message


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(timing, "ROUNDS", 1)
    monkeypatch.setattr(timing, "BURST_SECONDS", 0.01)
    threads = torch.get_num_threads()
    yield Command(capsys)
    torch.set_num_threads(threads)


@pytest.fixture
def write(tmp_path):
    """Writes a Python file whose first line imports torch."""

    def write(name, text):
        (tmp_path / name).write_text("import torch" + textwrap.dedent(text))

    return write


class Pair(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = torch.nn.Linear(4, 3)

    def forward(self, left, right):
        return {"file": self.mix(left).relu(), "gap": left - right}


@pytest.fixture(scope="session")
def pair(tmp_path_factory):
    """A model of two inputs and two outputs, and its file."""
    torch.manual_seed(0)
    model = Pair().eval().requires_grad_(False)
    path = tmp_path_factory.mktemp("pair") / "pair.tsm"
    tensmith.compile(model, (torch.randn(2, 4), torch.randn(2, 4))).save(path)
    return model, path
