"""What a trace cannot see of its arguments: strides, identity, positions, gradients, size 1."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim, export
from torch.testing import assert_close

import tensmith
from tensmith import TensmithError


def transposed():
    return torch.arange(6.0).reshape(2, 3).t()


LAYOUT_DEPENDENT = {
    "contiguous": lambda x: x.contiguous().mul_(2) + x,
    "reshape": lambda x: x.reshape(-1).mul_(2).sum() + x,
    "contiguous of a view": lambda x: x.t().contiguous().mul_(2).t() + x,
    "is_contiguous": lambda x: x * 2 if x.is_contiguous() else x * 3,
    "stride": lambda x: x * x.stride(0),
    "stride of a result": lambda x: x * x.neg().stride(0),
}


@pytest.mark.parametrize("name", LAYOUT_DEPENDENT)
def test_each_layout_gives_eagers_result_and_leaves_eagers_argument(name):
    model = LAYOUT_DEPENDENT[name]
    fast = tensmith.compile(model)
    for make in transposed, lambda: transposed().contiguous(), transposed:
        ours, theirs = make(), make()
        assert_close((fast(ours), ours), (model(theirs), theirs))


def test_python_between_two_of_dynamos_graphs_sees_eagers_strides():
    def model(x):
        y = x * 2
        torch._dynamo.graph_break()
        return y.contiguous().add_(1) + y

    with torch.no_grad():
        assert_close(torch.compile(model, backend="tensmith")(transposed()), model(transposed()))


@pytest.mark.parametrize("shape", [(4,), (1, 4), (4, 1), (1, 4, 1)])
def test_a_file_refuses_a_vector_with_gaps_if_that_matters(shape, tmp_path):
    tensmith.compile(LAYOUT_DEPENDENT["is_contiguous"], (torch.ones(shape),)).save(tmp_path / "m")
    with pytest.raises(TensmithError, match="contiguous"):
        tensmith.load(tmp_path / "m")(torch.ones(8)[::2].view(shape).numpy())


def test_a_file_refuses_strides_only_if_they_matter(tmp_path):
    x, path = transposed(), tmp_path / "m.tsm"
    tensmith.compile(LAYOUT_DEPENDENT["stride"], (x.contiguous(),)).save(path)
    assert_close(torch.from_numpy(tensmith.load(path)(x.contiguous().numpy())), x * 2)
    with pytest.raises(TensmithError, match="contiguous"):
        tensmith.load(path)(x.numpy())
    with pytest.raises(TensmithError, match="not contiguous"):
        tensmith.compile(LAYOUT_DEPENDENT["stride"], (x,)).save(path)
    tensmith.compile(lambda x: (x if x.is_contiguous() else x.contiguous()) * 2, (x,)).save(path)
    assert_close(torch.from_numpy(tensmith.load(path)(x.numpy())), x * 2)


def test_identity_of_arguments_takes_eagers_path(tmp_path):
    def model(a, b):
        return a * 2 if a is b else a - b

    (x, y), fast = torch.randn(2, 4), tensmith.compile(model)
    for a, b in (x, y), (x, x), (x, x[:]), (x, y), (y, y):
        assert_close(fast(a, b), model(a, b))
    with pytest.raises(TensmithError, match="same tensor twice"):
        fast.save(tmp_path / "m.tsm")


def test_a_file_refuses_one_array_twice_only_if_that_matters(tmp_path):
    (x, y), path = torch.randn(2, 4), tmp_path / "m.tsm"
    a, b = x.numpy(), y.numpy()
    tensmith.compile(lambda a, b: a * 2 if a is b else a - b, (x, y)).save(path)
    assert_close(torch.from_numpy(tensmith.load(path)(a, b)), x - y)
    with pytest.raises(TensmithError, match="'b' is 'a'"):
        tensmith.load(path)(a, a)
    tensmith.compile(lambda a, b: a * 2 if a is b else a + b, (x, y)).save(path)
    assert_close(torch.from_numpy(tensmith.load(path)(a, a)), x * 2)


def test_one_tensor_twice_needs_no_build_where_identity_is_not_tested(builds):
    (x, y), fast = torch.randn(2, 4), tensmith.compile(lambda a, b: a - b)
    assert_close([fast(x, y), fast(x, x)], [x - y, x - x])
    assert len(builds) == 1


def test_a_loaded_file_binds_positions_as_the_model_does(tmp_path):
    def model(x, scale=None, shift=None):
        return x * (1 if scale is None else scale) + (0 if shift is None else shift)

    x, shift = np.ones(2, np.float32), np.full(2, 5, np.float32)
    examples = {"shift": torch.tensor(shift)}
    tensmith.compile(model, (torch.tensor(x),), example_kwargs=examples).save(tmp_path / "m.tsm")
    loaded = tensmith.load(tmp_path / "m.tsm")
    assert loaded(x, None, shift).tolist() == loaded(x, shift=shift).tolist() == [6, 6]
    with pytest.raises(TensmithError, match=r"scale|shift"):
        loaded(x, shift)


class Centred(nn.Module):
    def forward(self, x):
        return x * 2 if x.shape[0] == 1 else x - x.mean(0)


class Squeezed(nn.Module):
    def forward(self, x):
        return x.squeeze(0).sum(0)


class ByHelper(nn.Module):
    def is_single(self, x):
        return x.size(0) < 2

    def forward(self, x):
        return x * 2 if self.is_single(x) else x - 1


class Plain(nn.Module):
    def forward(self, x):
        return x.reshape(x.shape[0], -1) * 2


def exported(model):
    return export(model, (torch.randn(4, 3),), dynamic_shapes=({0: Dim("batch", min=1, max=8)},))


@pytest.mark.parametrize("kind", [Centred, Squeezed, ByHelper])
def test_an_exported_program_refuses_a_size_of_1_that_export_has_not_traced(kind):
    fast, x = tensmith.compile(exported(kind())), torch.randn(2, 3)
    assert_close(fast(x), kind()(x))
    with pytest.raises(TensmithError, match="size of 1"):
        fast(x[:1])


def test_an_exported_program_with_no_branch_takes_a_size_of_1():
    x = torch.randn(1, 3)
    for model in Plain(), nn.Sequential(nn.Linear(3, 3)):
        assert_close(tensmith.compile(exported(model))(x), model(x))


def test_a_backward_pass_reaches_an_argument_and_a_head():
    model, head, x = nn.Linear(4, 4), nn.Linear(4, 1), torch.randn(2, 4)
    fast = tensmith.compile(model, (x,))
    assert fast(x).numpy().shape == (2, 4)
    head(fast(x)).sum().backward()
    assert_close(head.weight.grad, model(x).sum(0, keepdim=True))
    leaf = x.clone().requires_grad_()
    assert_close(fast(leaf), model(leaf))
    for loss in (lambda f: f(leaf) + leaf, lambda f: f(leaf * 2).relu_()):
        assert_close(*(torch.autograd.grad(loss(f).sum(), leaf) for f in (fast, model)))
    with torch.no_grad():
        assert not fast(leaf).requires_grad
    with pytest.raises(TensmithError, match="no gradient flows"):
        torch.func.jvp(fast, (x,), (x,))


def test_a_backward_pass_through_an_argument_that_was_changed_raises():
    leaf = torch.ones(2, requires_grad=True)
    x, fast = leaf * 2, tensmith.compile(lambda x: x.mul_(3).sum())
    fast(x)
    assert x.tolist() == [6, 6]
    with pytest.raises(TensmithError, match="no gradient flows"):
        x.sum().backward()
    with pytest.raises(TensmithError, match="leaf"):
        fast(leaf)


@pytest.mark.parametrize("spell", [lambda a: ((a, a),), lambda a: {"xs": (a, a)}, lambda a: (a, a)])
def test_dynamic_shapes_of_variadic_arguments(spell, builds):
    class Model(nn.Module):
        def forward(self, *xs):
            return xs[0] + xs[1]

    fast = tensmith.compile(Model(), dynamic_shapes=spell({0: Dim("n")}))
    for a, b in torch.randn(2, 3), torch.randn(2, 5):
        assert_close(fast(a, b), a + b)
    assert len(builds) == 1
