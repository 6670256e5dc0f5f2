"""Calling a compiled model: when it builds, and what it takes and gives."""

import dataclasses
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close

import tensmith
from tensmith import TensmithError
from tensmith.frontends.torch.calling import builds as building


def test_it_builds_at_the_first_call_and_for_each_new_signature(builds):
    fast = tensmith.compile(lambda x, scale=1: x * scale)
    assert not builds
    x = torch.arange(4)
    calls = [(x,), (x + 1,), (x[:2],), (x.float(),), (x, 2), (x, 2.0), (x, 2), (x,)]
    for arguments, count in zip(calls, [1, 1, 2, 3, 4, 5, 5, 5], strict=True):
        assert_close(fast(*arguments), arguments[0] * (*arguments[1:], 1)[0])
        assert len(builds) == count
    assert_close(fast(scale=2, x=x), x * 2)
    assert len(builds) == 5


def test_zero_and_minus_zero_are_different_arguments():
    fast = tensmith.compile(lambda x, zero: x / zero)
    assert [fast(torch.ones(()), zero).item() for zero in (0.0, -0.0)] == [np.inf, -np.inf]


def test_an_object_argument_is_compared_by_its_attributes():
    class Settings:
        scale = 1

    settings, fast = Settings(), tensmith.compile(lambda x, settings: x * settings.scale)
    for settings.scale in (2, 3):
        assert fast(torch.ones(()), settings) == settings.scale


def test_many_builds_give_one_warning(monkeypatch):
    monkeypatch.setattr(building, "MANY_BUILDS", 2)
    fast = tensmith.compile(torch.neg)
    with pytest.warns(UserWarning, match="has been built 2 times") as caught:
        for rank in (1, 2, 3):
            fast(torch.ones([2] * rank))
    assert [warning.filename for warning in caught] == [__file__]


def test_concurrent_first_calls_build_once(builds):
    model, inputs, start = nn.Linear(8, 8), torch.randn(4, 3, 8), threading.Barrier(4)
    fast = tensmith.compile(model)

    def call(x):
        start.wait()
        return fast(x)

    with ThreadPoolExecutor(4) as pool:
        assert_close(torch.stack(list(pool.map(call, inputs))), model(inputs))
    assert len(builds) == 1


class Pair(NamedTuple):
    low: torch.Tensor
    high: torch.Tensor


@dataclasses.dataclass
class Report:
    total: torch.Tensor
    label: str


def nested(batch, *rest, shift=None, **more):
    total = batch["a"][0] + batch["a"][1] * batch["n"] + rest[0] + shift + more["extra"]
    return {
        "pair": Pair(total - 1, total + 1),
        "list": [total, None, 7],
        "report": Report(total, "x"),
    }


def test_nested_arguments_and_results_in_the_process_and_from_a_file(tmp_path):
    a, b, c, d, e = torch.randn(5, 3)
    fast = tensmith.compile(nested)
    result = fast({"a": (a, b), "n": 2}, c, extra=e, shift=d)
    total = a + b * 2 + c + d + e
    assert type(result["pair"]) is Pair and result["list"][1:] == [None, 7]
    assert type(result["report"]) is Report and result["report"].label == "x"
    assert_close([result["pair"].high, result["report"].total], [total + 1, total])

    fast.save(tmp_path / "m.tsm")
    a, b, c, d, e = (x.numpy() for x in (a, b, c, d, e))
    loaded = tensmith.load(tmp_path / "m.tsm")({"a": (a, b), "n": 2}, c, shift=d, extra=e)
    assert_close([loaded["pair"][1], loaded["report"]["total"]], [total.numpy() + 1, total.numpy()])


def test_output_classes_of_transformers_with_their_cache():
    config = transformers.GPT2Config(n_layer=1, n_head=2, n_embd=16, vocab_size=20)
    model, ids = transformers.GPT2LMHeadModel(config).eval(), torch.randint(20, (2, 5))
    result, expected = tensmith.compile(model)(input_ids=ids), model(input_ids=ids)
    assert type(result) is type(expected)
    assert_close(result.logits, expected.logits)
    assert_close(result.past_key_values.layers[0].keys, expected.past_key_values.layers[0].keys)


def test_inputs_may_have_any_strides_and_need_gradients(builds):
    x = torch.randn(4, 6)
    fast = tensmith.compile(lambda x: x.cumsum(1), (x,))
    others = x.T.contiguous().T, torch.randn(8, 13)[::2, 1::2], x[:1].expand(4, 6)
    for other in (*others, x.clone().requires_grad_(), x._neg_view()):
        assert_close(fast(other), other.detach().cumsum(1))
    assert len(builds) == 1


def test_one_example_passed_twice_is_still_two_inputs():
    x, y = torch.randn(2, 3)
    assert_close(tensmith.compile(torch.sub, (x, x))(x, y), x - y)


def test_results_alias_nothing():
    weight = torch.ones(3)
    fast, x = tensmith.compile(lambda x: (x, x, weight)), torch.randn(3)
    results = [*fast(x), *fast(x)]
    assert_close(results, [x, x, weight] * 2)
    assert len({tensor.data_ptr() for tensor in (x, weight, *results)}) == 8


def test_a_model_with_no_inputs_or_no_outputs():
    assert_close(tensmith.compile(lambda: torch.arange(3) * 2, ())(), torch.tensor([0, 2, 4]))
    assert tensmith.compile(lambda x: None)(torch.ones(2)) is None


def test_the_callers_modes_do_not_matter():
    model, x = nn.Linear(4, 4), torch.randn(2, 4)
    with torch.inference_mode(), torch.autocast("cpu"):
        result = tensmith.compile(model)(x.clone())
    assert_close(result, model(x))


def test_a_compiled_model_inside_another():
    inner, x = tensmith.compile(torch.tanh), torch.randn(3)
    assert_close(tensmith.compile(lambda x: inner(x) + 1)(x), x.tanh() + 1)


def test_an_exported_program_keeps_its_arguments():
    class Model(nn.Linear):
        def forward(self, x, times, *, shift):
            return {"y": super().forward(x) * times + shift}

    model, x, shift = Model(3, 2), torch.randn(4, 3), torch.randn(2)
    fast = tensmith.compile(torch.export.export(model, (x, 3), {"shift": shift}))
    assert_close(fast(x, shift=shift, times=3), model(x, 3, shift=shift))
    with pytest.raises(TensmithError, match=r"exported for .*'times': 3.* got .*'times': 4"):
        fast(x, 4, shift=shift)
    with pytest.raises(TensmithError, match=r"'x': expected shape \(4, 3\), got \(2, 3\)"):
        fast(x[:2], 3, shift=shift)


def test_a_saved_model_runs_without_torch_or_a_compiler(tmp_path):
    model, x = nn.Linear(5, 3), torch.randn(2, 5)
    tensmith.compile(model, (x,)).save(tmp_path / "m.tsm")
    np.save(tmp_path / "x.npy", x.numpy())
    script = (
        "import sys, numpy, tensmith\n"
        "numpy.save('y.npy', tensmith.load('m.tsm')(input=numpy.load('x.npy')))\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env={}, check=True)
    assert_close(torch.from_numpy(np.load(tmp_path / "y.npy")), model(x))


@pytest.mark.parametrize("cap", ["avx2", "generic"])
def test_the_instruction_set_can_be_capped(cap, monkeypatch):
    monkeypatch.setenv("TENSMITH_ISA", cap)
    first_line = tensmith.compile(torch.neg, (torch.ones(3),)).source.splitlines()[0]
    allowed = {"avx2": ("avx2", "neon", "generic"), "generic": ("generic",)}[cap]
    assert any(name in first_line for name in allowed)
