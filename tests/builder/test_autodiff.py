"""`transforms.autodiff`, against finite differences in float64, and the training that it allows."""

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits

import tensmith.builder as popxl
from tensmith import TensmithError
from tensmith.builder import ops
from tensmith.builder.transforms import ExpectedConnectionType, autodiff
from tensmith.graph import derivatives

SEED, ROWS = np.uint32([1, 2]), np.int32([[2, 0, 2, 1], [0, 0, 1, 2], [2, 1, 1, 0]])


def branching(x, y):
    ir = popxl.gcg().ir
    sides = ir.create_graph(lambda a, b: ops.sin(a) * b, x, y), ir.create_graph(ops.exp, y)
    flags = ops.sum(y) > 0, ops.sum(y) < 0
    return sum(ops.conditional(flag, *sides, [x, y], [x])[0] for flag in flags)


def changing(x, y):
    def scale(a: popxl.TensorByRef, b):
        a *= b

    z = x + 1
    ops.call(popxl.gcg().ir.create_graph(scale, z, y), z, y)
    row = ops.slice_(z, 1, 2)
    row *= y[:1]
    return z


def images(function):
    return function, (2, 4, 6, 5), (4, 2, 3, 2)


def matrices(function):
    return function, (3, 4), (3, 4)


CASES = {
    "arithmetic": matrices(lambda x, y: (x - y[0]) * x / y + -abs(x) + x % y + ops.floor(x)),
    "functions": matrices(lambda x, y: ops.log(y) * ops.cos(x) + ops.sqrt(y) * ops.tanh(x)),
    "activations": matrices(lambda x, y: ops.gelu(x) * ops.geluerf(x - y) + ops.swish(ops.relu(x))),
    "saturated": matrices(lambda x, y: ops.sigmoid(x - 900) + ops.where(x > 0, ops.log(x), y)),
    "powers": matrices(lambda x, y: y**x + x**3 + y**-0.5 + (y * 0 + 1 + x - x[:, :]) ** 2.7),
    "extremes": matrices(lambda x, y: ops.maximum(x, y) * ops.clip(x, -0.5, 0.5) + ops.min(x, 0)),
    "reductions": matrices(lambda x, y: ops.prod(x, 0) + ops.l2(y) * ops.logsumexp(x, 0)),
    "scans": matrices(lambda x, y: ops.cumsum(x, 1) * ops.softmax(y, 0) + ops.median(x, 0)),
    "sorting": matrices(lambda x, y: ops.topk(x * y, 2)[0]),
    "views": matrices(lambda x, y: ops.concat([x.T[::-2], y[:, 1:].reshape((3, 3))])),
    "gathers": matrices(lambda x, y: ops.gather(x * y, ROWS, 1)),
    "scatters": matrices(lambda x, y: ops.scatter(x, ROWS, y)),
    "reducing scatters": matrices(
        lambda x, y: sum(ops.scatter_reduce(y, ROWS, how, x) for how in ("sum", "max", "min"))
    ),
    "boxes": matrices(lambda x, y: ops.dynamic_update(x, [1], y[:2], [0], [2])),
    "dropout": matrices(lambda x, y: ops.dropout(x * y, popxl.constant(SEED), 0.4)),
    "loss": matrices(lambda x, y: ops.nll_loss(ops.softmax(x * y, 1), ROWS[:, 0], 0)),
    "branches": matrices(branching),
    "changes in place": matrices(changing),
    "products": (lambda x, y: x @ y + y[0] @ x[0].T @ x[1] @ y, (2, 3, 4), (4, 4)),
    "batches": (ops.matmul, (2, 1, 3, 4), (5, 4, 2)),
    "convolution": images(lambda x, w: ops.conv(x, w, (2, 1), (1, 0, 0, 1), (1, 2), 2)),
    "transposed": images(lambda x, w: ops.conv_transpose(x, w, (2, 3), (1, 0, 0, 1), groups=2)),
    "pools": images(
        lambda x, _: ops.max_pool(x, (3, 2), (2, 1)) * ops.average_pool(x, (3, 2), (2, 1))
    ),
    "norms": images(lambda x, w: ops.group_norm(x, w[:, 0, 0, 0], w[:, 1, 0, 0], 2)),
    "resizing": images(lambda x, _: ops.interpolate(x, (1, 1, 1.5, 0.7), "cubic")),
}


def check(function, *shapes, device="reference"):
    rng, ir = np.random.default_rng(0), popxl.Ir()
    arrays = rng.normal(size=shapes[0]), rng.uniform(0.5, 2, shapes[1])
    with ir.main_graph:
        streams = [popxl.h2d_stream(x.shape, popxl.float64) for x in arrays]
        inputs = list(map(ops.host_load, streams))
        site = ops.call_with_info(graph := ir.create_graph(function, *inputs), *inputs)
        weights = popxl.constant(rng.normal(size=site.outputs[0].shape), popxl.float64)
        info = autodiff(graph, grads_required=graph.inputs)
        results = [ops.sum(site.outputs[0] * weights)]
        results += ops.call(info.graph, weights, inputs_dict=info.inputs_dict(site))
        for x in results:
            ops.host_store(popxl.d2h_stream(x.shape, x.dtype), x)
    session = popxl.Session(ir, device)
    _, *gradients = session.run(dict(zip(streams, arrays, strict=True))).values()
    for number, gradient in enumerate(gradients):
        for direction in rng.normal(size=(2, *gradient.shape)):
            given = dict(zip(streams, arrays, strict=True))
            moved = (
                given | {streams[number]: arrays[number] + h * direction} for h in (1e-6, -1e-6)
            )
            above, below = (next(iter(session.run(x).values())) for x in moved)
            slope = (above - below) / 2e-6
            assert (gradient * direction).sum() == pytest.approx(slope, rel=1e-6, abs=1e-7)
    assert np.any(gradients[0])


@pytest.mark.parametrize("name", CASES)
def test_derivatives_are_the_slopes(name):
    check(*CASES[name])


@pytest.mark.sample(3)
@pytest.mark.parametrize("name", CASES)
def test_compiled_derivatives_are_too(name):
    check(*CASES[name], device="cpu")


def test_a_wrong_rule_would_be_caught(monkeypatch):
    monkeypatch.setitem(derivatives._FUNCTIONS, "tanh", (lambda dy, y, x: dy * (1 - y),))
    with pytest.raises(AssertionError):
        check(*CASES["functions"])


def test_what_a_graph_of_gradients_takes_and_gives():
    def forward(x, counts, w, held):
        return (x * w + ops.detach(held * x)) * ops.cast(counts, popxl.float16), counts

    ir = popxl.Ir()
    with ir.main_graph:
        x, w, held = (popxl.variable([n], popxl.float16) for n in (2, 3, 5))
        arguments = x, popxl.constant([7]), w, held
        site = ops.call_with_info(graph := ir.create_graph(forward, *arguments), *arguments)
        info = autodiff(graph)
        x += 100  # The gradient is that of the call.
        seed = popxl.constant([1], popxl.float16)
        backward = ops.call_with_info(info.graph, seed, inputs_dict=info.inputs_dict(site))
        found = info.fwd_parent_ins_to_grad_parent_outs(site, backward)
        for gradient in found.values():
            ops.host_store(popxl.d2h_stream([1], popxl.float16), gradient)
        with pytest.raises(TypeError, match="not of"):
            info.inputs_dict(backward)
    assert list(found) == [x, w] and info.outputs == graph.inputs[::2]
    assert info.inputs == (graph.outputs[0], *graph.inputs[:3])
    kinds = [x.connection_type for x in info.expected_inputs]
    assert kinds == [ExpectedConnectionType.FwdGrad, *[ExpectedConnectionType.Fwd] * 3]
    assert [y.item() for y in popxl.Session(ir).run().values()] == [21, 14]


def test_a_load_is_not_repeated_and_a_loop_is_refused():
    ir = popxl.Ir()
    with ir.main_graph:
        stream, w = popxl.h2d_stream([], popxl.float32), popxl.variable(2.0)
        info = autodiff(graph := ir.create_graph(lambda w: w * ops.host_load(stream), w))
        needed = info.inputs_dict(ops.call_with_info(graph, w))
        ops.host_store(
            out := popxl.d2h_stream([], w.dtype), *ops.call(info.graph, 1.0, inputs_dict=needed)
        )
        inner = ir.create_graph(ops.sin, w)
        outer = ir.create_graph(lambda w: ops.call(inner, w), w)
        assert list(autodiff(outer, return_all_grad_graphs=True)) == [outer, inner]
        with pytest.raises(TensmithError, match="graph it repeats"):
            autodiff(ir.create_graph(lambda w: ops.repeat(inner, 2, w), w))
    assert popxl.Session(ir).run({stream: np.float32(9)})[out] == 9


def test_two_replicas_learn_the_digits_with_adam_as_eager_does(rng):
    pixels, labels = load_digits(return_X_y=True)
    pixels, order = pixels.astype(np.float32) / 16, rng.permutation(len(labels))
    held_out, batches = order[:400], rng.choice(order[400:], (300, 2, 16))
    model = torch.nn.Sequential(torch.nn.Linear(64, 48), torch.nn.GELU(), torch.nn.Linear(48, 10))
    ir, updates = popxl.Ir(replication=2), ops.var_updates
    ir.num_host_transfers = len(batches)

    def network(x, w1, b1, w2, b2):
        return ops.geluerf(x @ w1.T + b1) @ w2.T + b2

    def train(state: list[popxl.TensorByRef]):
        x, weights = ops.host_load(images), [own[0] for own in state]
        site = ops.call_with_info(graph := ir.create_graph(network, x, *weights), x, *weights)
        _, dy = ops.nll_loss_with_softmax_grad(ops.softmax(*site.outputs, 1), ops.host_load(digits))
        info = autodiff(graph, grads_required=graph.inputs[1:])
        gradients = ops.call(info.graph, dy, inputs_dict=info.inputs_dict(site))
        for (w, first, second, step), own in zip(state, gradients, strict=True):
            gradient = ops.collectives.replicated_all_reduce(own, "mean")
            updates.accumulate_moving_average_(first, gradient, 0.9)
            updates.accumulate_moving_average_square_(second, gradient, 0.999)
            change = updates.adam_updater(first, second, None, step, None, 0.9, 0.999, 1e-8)
            ops.scaled_add_(w, change, b=-0.01)

    with ir.main_graph:
        images, digits = (
            popxl.h2d_stream([16, 64], torch.float32),
            popxl.h2d_stream([16], torch.int32),
        )
        state = [list(map(popxl.variable, (w, 0 * w, 0 * w, 0.0))) for w in model.parameters()]
        ops.repeat(ir.create_graph(train, state), len(batches), state)
    with popxl.Session(ir, "ipu_hw") as session:
        session.run({images: pixels[batches], digits: labels[batches]})
    optimizer, x, y = (
        torch.optim.Adam(model.parameters(), 0.01),
        *map(torch.tensor, (pixels, labels)),
    )
    for batch in batches.reshape(len(batches), -1):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x[batch]), y[batch]).backward()
        optimizer.step()
    eagers = (model(x[held_out]).argmax(1) == y[held_out]).sum()
    for w, (ours, *_) in zip(model.parameters(), state, strict=True):
        np.testing.assert_allclose(session.get_tensor_data(ours), w.detach(), atol=2e-3)
        w.data = torch.tensor(session.get_tensor_data(ours))
    assert (model(x[held_out]).argmax(1) == y[held_out]).sum() >= eagers >= 0.95 * 400
