"""Custom passes."""

import operator

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import fx, nn
from torch.export import Dim
from torch.fx.passes.infra.pass_base import PassResult

import tensmith
from tensmith import TensmithError

aten = torch.ops.aten


def first(graph, target):
    return graph.find_nodes(op="call_function", target=target)[0]


def subtract_instead(graph):
    first(graph, aten.add.Tensor).target = aten.sub.Tensor


def model(a, b):
    return (a + b).relu()


@pytest.fixture
def inputs():
    return torch.randn(4, 5), torch.randn(4, 5)


def test_passes_see_shapes_in_turn_and_the_cache_keeps_them_apart(inputs):
    seen = []

    def look(graph):
        assert graph.owning_module.graph is graph
        seen.append(
            [(n.target, n.meta["val"].shape) for n in graph.nodes if n.op == "call_function"]
        )

    a, b = inputs
    assert torch.equal(tensmith.compile(model)(a, b), model(a, b))
    fast = tensmith.compile(model, passes=[look, subtract_instead, look])
    assert torch.equal(fast(a, b), model(a, -b))
    assert seen == [
        [(op, (4, 5)), (aten.relu.default, (4, 5))] for op in (aten.add.Tensor, aten.sub.Tensor)
    ]
    assert torch.equal(tensmith.compile(model)(a, b), model(a, b))


def test_a_pass_may_return_another_graph(inputs):
    def rebuild(graph):
        new = fx.Graph()
        a, b = new.placeholder("a"), new.placeholder("b")
        new.output((new.call_function(aten.maximum.default, (a, b)),))
        return new

    assert torch.equal(tensmith.compile(model, passes=[rebuild])(*inputs), torch.maximum(*inputs))


def test_new_nodes_may_be_any_call_and_need_no_shapes(inputs, tmp_path):
    scale, layer = torch.randn(5), nn.Linear(5, 5)

    def extend(graph):
        graph.owning_module.register_buffer("scale", scale)
        graph.owning_module.layer = layer
        relu = first(graph, aten.relu.default)
        with graph.inserting_before(relu):
            y = graph.call_function(F.silu, relu.args)
            y = graph.call_function(operator.mul, (y, graph.get_attr("scale")))
            y = graph.call_module("layer", (graph.call_method("softmax", (y, -1)),))
            y = graph.call_function(torch.sort, (y,))
            relu.args = (graph.call_function(operator.getitem, (y, 0)),)

    def expected(a, b):
        return layer((F.silu(a + b) * scale).softmax(-1)).sort().values.relu().detach()

    rows = {0: Dim("rows", max=9)}
    fast = tensmith.compile(model, inputs, passes=[extend], dynamic_shapes=(rows, rows))
    fast.save(tmp_path / "m.tsm")
    loaded = tensmith.load(tmp_path / "m.tsm")
    for count in (1, 7):
        a, b = torch.randn(2, count, 5)
        np.testing.assert_allclose(loaded(a.numpy(), b.numpy()), expected(a, b), atol=1e-6)


@pytest.mark.parametrize("through_dynamo", [False, True])
def test_a_pass_that_takes_the_value_of_a_dynamic_size_is_run_for_each(through_dynamo):
    def divide_by_rows(graph):
        relu = first(graph, aten.relu.default)
        with graph.inserting_before(relu):
            rows = int(relu.meta["val"].shape[0])
            relu.args = (graph.call_function(aten.div.Tensor, (relu.args[0], rows)),)

    torch.compiler.reset()
    if through_dynamo:
        options = {"passes": [divide_by_rows]}
        fast = torch.compile(model, backend="tensmith", dynamic=True, options=options)
    else:
        axes = {0: Dim("rows", max=9)}
        example = (*torch.randn(2, 4, 5),)
        fast = tensmith.compile(model, example, passes=[divide_by_rows], dynamic_shapes=(axes,) * 2)
    for count in (4, 7):
        a, b = torch.randn(count, 5), torch.randn(count, 5)
        torch.testing.assert_close(fast(a, b), model(a, b) / count)


def test_a_pass_may_add_a_batch_norm_and_return_a_pass_result(inputs):
    norm = nn.BatchNorm1d(5).eval()
    norm.running_mean.normal_()

    def extend(graph):
        graph.owning_module.norm = norm
        relu = first(graph, aten.relu.default)
        with graph.inserting_before(relu):
            relu.args = (graph.call_module("norm", relu.args),)
        return PassResult(graph.owning_module, True)

    a, b = inputs
    torch.testing.assert_close(tensmith.compile(model, passes=[extend])(a, b), norm(a + b).relu())


def test_a_pass_can_replace_what_cannot_be_compiled(inputs):
    def replace(graph):
        first(graph, aten.special_bessel_j0.default).target = aten.tanh.default

    fast = tensmith.compile(torch.special.bessel_j0, passes=[replace])
    torch.testing.assert_close(fast(inputs[0]), inputs[0].tanh())


def test_state_new_weights_and_exported_programs_keep_the_pass():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.step, self.total = nn.Parameter(torch.ones(2)), nn.Buffer(torch.zeros(2))

        def forward(self, x):
            return self.total.add_(self.step) * x

    x, counter = torch.ones(2), Counter()
    fast = tensmith.compile(counter, passes=[subtract_instead])
    assert fast(x).tolist() == [-1, -1]
    counter.load_state_dict({"step": torch.full((2,), 5.0)}, strict=False)
    assert fast(x).tolist() == counter.total.tolist() == [-6, -6]
    program = torch.export.export(Counter(), (x,))
    text = str(program.graph)
    assert tensmith.compile(program, passes=[subtract_instead])(x).tolist() == [-1, -1]
    assert str(program.graph) == text


def raises(graph):
    raise KeyError("no such node")


def uses_too_early(graph):
    first(graph, aten.add.Tensor).prepend(first(graph, aten.relu.default))


def drops_the_output(graph):
    graph.erase_node(graph.output_node())


def adds_an_input(graph):
    with graph.inserting_before(first(graph, aten.add.Tensor)):
        graph.placeholder("extra")


def swaps_the_inputs(graph):
    a, b = graph.find_nodes(op="placeholder")
    a.prepend(b)


def breaks_a_shape(graph):
    first(graph, aten.add.Tensor).target = aten.mm.default


def changes_the_result(graph):
    first(graph, aten.relu.default).target = aten.sum.default


def mutates(graph):
    first(graph, aten.add.Tensor).target = aten.add_.Tensor


def mutates_by_method(graph):
    relu = first(graph, aten.relu.default)
    with graph.inserting_before(relu):
        graph.call_method("neg_", relu.args)


def returns_text(graph):
    return "done"


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (raises, r"failed at test_passes.py:\d+: KeyError: 'no such node'"),
        (uses_too_early, "relu uses add before it is computed"),
        (drops_the_output, "output node"),
        (adds_an_input, "3 placeholders in place of 2"),
        (swaps_the_inputs, "has taken the place of"),
        (breaks_a_shape, "add cannot be computed"),
        (changes_the_result, r"gives \(float32\[\]\) in place of \(float32\[4, 5\]\)"),
        (mutates, "must stay functional"),
        (mutates_by_method, "must stay functional"),
        (returns_text, "returned str"),
    ],
)
def test_a_faulty_pass_is_named(function, message, inputs):
    with pytest.raises(TensmithError, match=rf"pass 2 \({function.__name__}\).*{message}"):
        tensmith.compile(model, inputs, passes=[lambda graph: None, function, subtract_instead])


@pytest.mark.parametrize("passes", [subtract_instead, "fold", [None]])
def test_passes_must_be_a_list_of_functions(passes):
    with pytest.raises(TensmithError, match="must be a"):
        tensmith.compile(model, passes=passes)


def test_torch_compile_runs_passes_and_does_not_hide_their_errors(inputs):
    a, b = inputs
    torch.compiler.reset()
    fast = torch.compile(model, backend="tensmith", options={"passes": [subtract_instead]})
    assert torch.equal(fast(a, b), model(a, -b))
    with pytest.raises(TensmithError, match="raises"):
        torch.compile(model, backend="tensmith", options={"passes": [raises]})(a, b)
    assert torch.equal(fast(a.requires_grad_(), b), model(a, -b))
    refused = torch.compile(nn.BatchNorm1d(5), backend="tensmith", options={"passes": [print]})
    with torch.no_grad(), pytest.warns(UserWarning, match="without your passes"):
        refused(b)
