import inspect
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import tensmith
from tensmith import TensmithError

X = torch.ones(2, 4)


@torch.library.custom_op("errors_test::warp", mutates_args=())
def warp(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


warp.register_fake(torch.empty_like)


class Head(nn.Module):
    def forward(self, x):
        y = warp(x).relu()
        return torch.linalg.eigvals(y.T @ y) + 1, torch.binomial(y, y)


def test_all_that_cannot_be_compiled_is_reported_at_once():
    with pytest.raises(TensmithError) as caught:
        tensmith.compile(nn.Sequential(nn.Dropout(), Head()), (X,))
    line = inspect.getsourcelines(Head.forward)[1]
    head, dropout, *rows = (row.split() for row in str(caught.value).splitlines())
    assert head[:2] == ["4", "operations"] and dropout[1:3] == ["0", "aten.dropout.default:"]
    assert [row[:3] for row in rows[:3]] == [
        [f"test_errors.py:{line + 1}", "1", "errors_test.warp.default:"],
        [f"test_errors.py:{line + 2}", "1", "aten.linalg_eig.default:"],
        [f"test_errors.py:{line + 2}", "1", "aten.binomial.default:"],
    ]


@pytest.mark.parametrize("layer", [nn.Dropout(0.1), nn.BatchNorm1d(4), nn.RReLU()])
def test_what_training_mode_changes_is_refused(layer):
    model = nn.Sequential()
    model.add_module("noisy", layer)
    fast = tensmith.compile(model.eval(), (X,))
    model.train()
    with pytest.raises(TensmithError, match=r"^1 operation .*\n.*module 'noisy' .*\.eval\(\)"):
        fast(X)
    model.eval()
    assert_close(fast(X), model(X))


def test_training_mode_alone_is_silent(capfd):
    model = nn.Sequential(
        nn.Linear(4, 4), nn.Dropout(0), nn.BatchNorm1d(4, track_running_stats=False)
    )
    x = torch.randn(6, 4)
    with warnings.catch_warnings(action="error"):
        assert_close(tensmith.compile(model)(x), model(x))
    assert capfd.readouterr() == ("", "")


def test_a_failure_to_trace_gives_the_users_line(capfd):
    def model(x):
        return x if x.sum() > 0 else -x

    line = model.__code__.co_firstlineno + 1
    with pytest.raises(TensmithError, match=rf"test_errors\.py:{line}"):
        tensmith.compile(model, (X,))
    assert capfd.readouterr() == ("", "")


def test_a_change_to_a_list_argument_is_not_lost_silently():
    with pytest.raises(TensmithError, match="changes a list"):
        tensmith.compile(lambda history: history.append(history[0] + 1), ([X],))


def test_an_index_out_of_range_names_its_module_and_spoils_nothing():
    model = nn.Sequential(nn.Embedding(5, 40))
    fast = tensmith.compile(model)
    for bad in (5, -1, 2**40):
        with pytest.raises(TensmithError, match=r"embedding.* in 0 .*out of range for a size of 5"):
            fast(torch.tensor([0, bad]))
    assert_close(fast(torch.tensor([4, 0])), model(torch.tensor([4, 0])))


def test_names_from_the_model_stay_text():
    model = nn.Sequential()
    model.add_module("*/ #error \\\n??/ é", nn.ReLU())
    assert_close(tensmith.compile(model)(X), X)


def test_a_missing_compiler_says_what_to_install(monkeypatch):
    monkeypatch.setattr("shutil.which", lambda *args, **kwargs: None)
    monkeypatch.delenv("CC", raising=False)
    with pytest.raises(TensmithError, match="install gcc or clang"):
        tensmith.compile(torch.neg, (X,))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: tensmith.compile("model.pt"), "must be an nn.Module, .* got str"),
        (lambda: tensmith.compile(nn.ReLU), "got the class ReLU"),
        (lambda: tensmith.compile(nn.ReLU(), {"input": X}), "go in example_kwargs"),
        (lambda: tensmith.compile(nn.ReLU(), threads=0), "threads must be"),
        (lambda: tensmith.compile(nn.ReLU(), target="tpu"), "target must be"),
        (lambda: tensmith.compile(nn.ReLU()).save("m.tsm"), "before it is built"),
        (lambda: tensmith.compile(nn.ReLU())(X, X), r"takes \(input\)"),
        (lambda: tensmith.compile(nn.ReLU())(np.ones(2)), "torch.from_numpy"),
        (lambda: tensmith.compile(nn.ReLU())(X.to_sparse()), "input must be a dense tensor"),
        (lambda: tensmith.compile(nn.ReLU())(X.to("meta")), "on the CPU"),
        (lambda: tensmith.compile(nn.ReLU())(X.cfloat()), "relu.*not supported for complex"),
        (lambda: tensmith.compile(nn.Linear(3, 3))(X), "reduction dim"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(TensmithError, match=message):
        mistake()
