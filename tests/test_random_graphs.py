"""Random programs against eager: at each stage, on each instruction set, and under sanitizers."""

import os

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from oracle import RUNNABLE, assert_same, check_graph, eager, graph_of, small_integers
from standalone import SANITIZING, UNRANDOMISED, run_standalone

EXAMPLES = int(os.environ.get("RANDOM_GRAPHS", "8"))


def weights(*shape):
    count = torch.Size(shape).numel()
    return (torch.arange(count) * 7 % 5 - 2).float().reshape(shape)


def like(x, y):
    """`y` cut or repeated to the shape of `x`."""
    return y.flatten().repeat(x.numel() // y.numel() + 1)[: x.numel()].view(x.shape)


# Each takes two tensors with four axes and a small number, and gives a tensor with four axes.
# All values stay whole numbers, so that every order of additions gives the same bits.
STEPS = {
    "add": lambda x, y, n: x + (y if x.shape == y.shape else like(x, y)),
    "broadcast": lambda x, y, n: x * x.amax(n % 4, keepdim=True).sign() - y.sum().sign(),
    "relu": lambda x, y, n: (x - n % 3).relu(),
    "where": lambda x, y, n: torch.where(x.long() % 3 == 0, x, like(x, y)),
    "centre": lambda x, y, n: x - x.sum((n % 4, (n + 1) % 4), keepdim=True) % 5,
    "reduce": lambda x, y, n: x.sum(n % 4, keepdim=True),
    "argmax": lambda x, y, n: x + x.argmax(n % 4, keepdim=True),
    "scan": lambda x, y, n: x.cumsum(n % 4),
    "sort": lambda x, y, n: x.sort(n % 4).values,
    "transpose": lambda x, y, n: x.transpose(n % 4, n // 4 % 4),
    "reshape": lambda x, y, n: x.reshape([x.shape[(axis + n) % 4] for axis in range(4)]),
    "slice": lambda x, y, n: x.movedim(n % 4, 0)[x.shape[n % 4] // 3 :: 1 + n % 2].movedim(
        0, n % 4
    ),
    "flip": lambda x, y, n: x.flip(n % 4).roll(1, n // 4 % 4),
    "concat": lambda x, y, n: torch.cat([x, like(x, y), x + 1][: 2 + n % 2], n % 4),
    "pad": lambda x, y, n: F.pad(x, (n % 2, 1, n % 3, 0), value=n % 2),
    "gather": lambda x, y, n: x.gather(n % 4, like(x, y).long() % x.shape[n % 4]),
    "scatter": lambda x, y, n: x.scatter_add(n % 4, like(x, y).long() % x.shape[n % 4], x),
    "linear": lambda x, y, n: F.linear(x, weights(1 + n, x.shape[3]), weights(1 + n)),
    "gram": lambda x, y, n: x @ like(x, y).mT,
    "conv": lambda x, y, n: F.conv2d(x, weights(1 + n, x.shape[1], 3, 3), None, 1 + n % 2, 1),
    "pointwise": lambda x, y, n: F.conv2d(x, weights(8 + n, x.shape[1], 1, 1)),
    "depthwise": lambda x, y, n: F.conv2d(
        x, weights(x.shape[1], 1, 3, 3), None, 1, 1, 1, x.shape[1]
    ),
    "pool": lambda x, y, n: F.max_pool2d(x, 3, 1 + n % 2, 1),
}
programs = st.tuples(
    st.tuples(st.integers(1, 2), *[st.sampled_from([1, 3, 8, 13, 17])] * 3),
    st.randoms(use_true_random=True),
)


def program_of(draw):
    steps = [
        (
            draw.choice(list(STEPS)),
            draw.choice([1, 1, 1, 2, 3]),
            draw.randrange(9),
            draw.randrange(20),
        )
        for _ in range(draw.randint(6, 14))
    ]

    def model(x):
        values = [x]
        for name, back, other, n in steps:
            x, y = values[-min(back, len(values))], values[other % len(values)]
            if x.numel() < 20_000:
                values.append(STEPS[name](x, y, n).clamp(-20, 20))
        return values[-1], values[-2], values[len(values) // 2]

    return model


@pytest.mark.parametrize("sanitized", [False, True])
def test_random_programs(sanitized, tmp_path):
    @settings(
        max_examples=EXAMPLES // (1 + sanitized),
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(programs)
    def run(program):
        shape, draw = program
        model, x = program_of(draw), small_integers(*shape)
        graph, references = graph_of(model, x), eager(model, x)
        if sanitized:
            isa = draw.choice(RUNNABLE)
            results = run_standalone(graph, isa, [x.numpy()], tmp_path, SANITIZING, UNRANDOMISED)
            assert_same(results, references, tolerance=0)
        else:
            check_graph(graph, [x.numpy()], references, tolerance=0, interpret=False)

    run()
