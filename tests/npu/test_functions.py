"""Products of two activations, abs, exp and log: on which NPU, and to which bits."""

import pytest
import torch
from networks import relative
from npu.oracles import assert_equals_litert, delegated

TARGETS = ["imxrt700", "ethos-u55-128", "ethos-u65-256", "ethos-u85-256"]
TABLE = torch.linspace(-1, 2, 3 * 7 * 5).reshape(3, 7, 5)


def uniform(low, high, *shapes):
    return lambda: tuple(torch.empty(shape).uniform_(low, high) for shape in shapes)


TAKEN = {
    "attention": (
        lambda q, k, v: (q @ k.mT).softmax(-1) @ v,
        uniform(-1, 1, (2, 3, 8, 4), (2, 3, 8, 4), (2, 3, 8, 5)),
    ),
    "all three": (lambda x: (x.abs() + 1).log().exp(), uniform(-4, 2, (1, 3, 8, 8))),
    "odd sizes": (torch.bmm, uniform(-1, 3, (3, 5, 7), (3, 7, 11))),
    "matrices": (lambda x, y: x @ y + TABLE[0, 0], uniform(-2, 2, (9, 16), (16, 5))),
    "a lone right matrix": (torch.matmul, uniform(-2, 2, (2, 3, 5, 7), (7, 4))),
    "after tanh": (lambda x, y: x.tanh() @ y.relu(), uniform(-2, 2, (2, 5, 7), (2, 7, 4))),
    "constant on the right": (lambda x: x @ TABLE, uniform(-2, 2, (3, 4, 7))),
    "constant on the left": (lambda x: TABLE @ x, uniform(-2, 2, (3, 5, 4))),
    "long rows": (torch.bmm, uniform(-1, 1, (1, 6, 5000), (1, 5000, 6))),
    "a large batch": (torch.bmm, uniform(-1, 1, (100, 1, 8), (100, 8, 1))),
    "abs": (torch.abs, uniform(-3, 1, (200,))),
    "exp": (torch.exp, uniform(-1, 1, (2, 5, 20))),
    "small exp": (torch.exp, uniform(-6, -4, (10, 20))),
    "log": (torch.log, uniform(1, 10, (2, 3, 5, 7))),
}


@pytest.mark.parametrize(
    ("name", "target"),
    [
        pytest.param(name, target, marks=[] if is_quick else pytest.mark.long)
        for name in TAKEN
        for target in TARGETS
        for is_quick in [target == "imxrt700" and name in ("attention", "all three")]
    ],
)
def test_the_npu_takes_it_whole(name, target, tmp_path):
    model, make = TAKEN[name]
    fast, inputs = delegated(model, make, target, 16, io="int8"), make()
    assert not fast.left_on_cpu
    assert_equals_litert(fast, inputs, tmp_path)
    assert relative(fast(*inputs), model(*inputs)) < 0.05
    if target != "imxrt700":
        fast.save(tmp_path / "m.pte")  # Vela must take all that the rules allow.


LEFT = {
    "int8's step for it": (torch.log, uniform(1e-6, 1, (2000,))),
    "vary too little": (lambda x: (x + 1).log(), uniform(0, 0.01, (200,))),
    "too little for": (torch.exp, uniform(0, 0.01, (200,))),
    "lose most of the others": (torch.exp, uniform(-30, 0, (200,))),
    "the CPU reads": (torch.nn.functional.softplus, uniform(-3, 3, (200,))),
    "two tensors": (lambda x: x @ x, uniform(-1, 1, (2, 8, 8))),
    "comes down to": (lambda x: x.softmax(-1).log(), uniform(-2, 2, (4, 96))),
    "no such operator": (torch.matmul, uniform(-1, 1, (1, 4, 8), (3, 8, 4))),
}


@pytest.mark.parametrize("reason", LEFT)
@pytest.mark.sample(2)
def test_what_stays_on_the_cpu_and_why(reason):
    model, make = LEFT[reason]
    fast, inputs = delegated(model, make, "imxrt700"), make()
    assert any(reason in problem.reason for problem in fast.left_on_cpu)
    assert relative(fast(*inputs), model(*inputs)) < 0.05
