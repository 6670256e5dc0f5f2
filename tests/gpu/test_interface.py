"""The features of `tensmith.compile` with a GPU as the target, and what it refuses."""

import copy
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from gpu.harness import assert_same, check
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

import tensmith
from tensmith import TensmithError, cli
from tensmith.frontends.torch.calling.gpu import options_on
from tensmith.frontends.torch.calls import bind, signature_of
from tensmith.frontends.torch.capture import capture_model
from tensmith.frontends.torch.dtypes import to_addresses
from tensmith.frontends.torch.importer import import_graph
from tensmith.frontends.torch.partition import partition
from tensmith.graph.interpreter import interpret
from tensmith.options import read_options
from tensmith.runtime.aliasing import refuse_overlap


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4).requires_grad_(False)
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x):
        self.total += self.layer(x.mul_(2))
        return self.total + 1


def test_state_arguments_and_weights_may_change(device):
    model, x = Counter().to(device), torch.randn(4, device=device)
    twin, y, fast = copy.deepcopy(model), x.clone(), tensmith.compile(model, target="cuda")
    for _ in range(3):
        assert_same((fast(x), x, model.total), (twin(y), y, twin.total))
        for each in (model, twin):
            each.layer.weight.mul_(-1.5)
    fast.reset_state()
    assert not model.total.any()
    with pytest.raises(TensmithError, match="overlaps"):
        fast(model.total)


def test_results_have_memory_of_their_own(device):
    def model(x):
        y = x @ x
        return x, y, y, y.view(-1), y.T

    x = torch.randn(4, 6, device=device)[1:, ::2]
    results = check(model, x, device=device)(x)
    assert len({y.untyped_storage().data_ptr() for y in (x, *results)}) == 6
    assert all(y.is_contiguous() for y in results)


@pytest.mark.parametrize(
    "model",
    [
        lambda x, at: F.embedding(at, x).sum(1),
        lambda x, at: x.index_put((at,), x[:2] + 1),
        lambda x, at: x[0, 0] * F.one_hot(at, 4),
    ],
    ids=["gather", "scatter", "checked"],
)
def test_bad_indices_fail_as_on_the_cpu(model, device):
    x, good, bad = torch.randn(4, 3), torch.tensor([3, 0]), torch.tensor([1, 1 << 40])
    with pytest.raises(TensmithError) as on_cpu:
        tensmith.compile(model)(x, bad)
    fast = check(model, x, good, device=device)
    with pytest.raises(TensmithError) as on_gpu:
        fast(x.to(device), bad.to(device))
    assert str(on_gpu.value) == str(on_cpu.value)
    assert_same(fast(x.to(device), good.to(device)).cpu(), model(x, good))


def test_backend_verify_and_dump(device, tmp_path):
    model = nn.Sequential(nn.Linear(4, 5), nn.GELU()).to(device).eval()
    x, options = torch.randn(3, 4, device=device), {"target": "cuda", "dump": tmp_path}
    with torch.no_grad():
        assert_same(torch.compile(model, backend="tensmith", options=options)(x), model(x))
    (dumped,) = tmp_path.glob("*-model.py")
    assert "@triton.jit" in dumped.read_text()
    assert tensmith.verify(model, (x,), target="cuda")


def test_fallback(device):
    def model(x):
        return torch.linalg.inv(x + 3 * torch.eye(3, device=x.device)).tanh()

    with pytest.warns(UserWarning, match="will run in PyTorch"):
        fast = check(model, torch.rand(3, 3), device=device, fallback=True)
    assert [step.name for step in fast.plan][:2] == ["elementwise", "pytorch"]


def test_a_draw_that_nothing_uses_is_no_obstacle(device):
    def model(x, training=False):
        chance = torch.rand([])
        return x if training and chance < 0.1 else x.tanh()

    check(model, torch.rand(3, 3), device=device)


def test_an_unused_draw_still_shifts_those_that_are_left_to_pytorch(interpreter):
    def model(x):
        torch.rand(5)
        return x + torch.rand(3)

    with pytest.warns(UserWarning, match="will run in PyTorch"):
        fast = tensmith.compile(model, (torch.ones(3),), target="cuda", fallback=True)
    results = []
    for run in (fast, model):
        torch.manual_seed(0)
        results.append(run(torch.ones(3)))
    assert_same(*results)


def test_with_no_gpu_it_builds_but_does_not_run(monkeypatch, tmp_path):
    monkeypatch.setenv("CC", str(tmp_path / "no-compiler"))
    fast = tensmith.compile(torch.tanh, (torch.ones(3),), target="cuda")
    assert "libdevice.tanh" in fast.source and fast.plan[0].ops == ("aten.tanh.default",)
    with pytest.raises(TensmithError, match=r"tensors are on the CPU.*TRITON_INTERPRET=1"):
        fast(torch.ones(3))
    for write in (fast.save, fast.export):
        with pytest.raises(TensmithError, match="it calls PyTorch and Triton as it runs"):
            write(tmp_path / "model.c")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (torch.tanh, {"precision": "int8"}, "precision int8 is not supported on a GPU"),
        (torch.tanh, {"precision": "bf16"}, r"\.bfloat16\(\)"),
        (torch.tanh, {"delegate": True}, "needs a target with an NPU"),
        (lambda x: x.to(torch.float8_e5m2), {}, r"test_interface.py:\d+.*FP8 is not supported"),
        (lambda x: F.conv1d(x.long(), x.long()), {}, "convolves only floats"),
        (lambda x: x + torch.rand([]), {}, "draws random numbers"),
        (lambda x: x.uniform_(), {}, "draws random numbers"),
        (lambda x: torch.linalg.qr(x), {}, "linalg_qr.*only on a CPU"),
    ],
)
def test_refusals(model, options, message):
    with pytest.raises(TensmithError, match=message):
        tensmith.compile(model, (torch.ones(1, 1, 3),), target="cuda", **options)


def test_an_exported_program_checks_its_inputs(interpreter):
    fast = tensmith.compile(torch.export.export(nn.Tanh(), (torch.ones(3),)), target="cuda")
    with pytest.raises(TensmithError, match=r"expected float32\[3\], got float16\[3\]"):
        fast(torch.ones(3).half())


def test_the_command_refuses(capsys):
    assert cli.main(["compile", "example:mobilenetv2", "--target", "cuda"]) == 1
    assert "cannot be written to a file" in " ".join(capsys.readouterr().err.split())


@pytest.fixture
def pretend():
    """Makes stand-ins for tensors on a GPU, which is as far as tracing needs one."""
    mode, empty = FakeTensorMode(allow_non_fake_inputs=True), torch.empty

    def make(*shape, device=None, **rest):
        if not str(device).startswith("cuda"):
            return empty(*shape, device=device, **rest)
        with mode:
            return empty(*shape, device=device, **rest)

    with mock.patch.object(torch, "empty", make):
        yield lambda x, device="cuda:0": make(x.shape, dtype=x.dtype, device=device)


def test_a_trace_on_a_gpu_means_the_same(pretend):
    def model(x, w):
        y = F.rms_norm(x, (8,)) * torch.tensor(2.0) + torch.arange(8, device=x.device)
        return torch.lstm_cell(y, (x, x), w, w, w.sum(1), w.mean(1))

    inputs = torch.randn(2, 8), torch.randn(32, 8)
    call = bind(signature_of(model), list(map(pretend, inputs)), {})
    results = interpret(import_graph(capture_model(model, call)), [x.numpy() for x in inputs])
    assert_same(list(map(torch.from_numpy, results)), model(*inputs))
    assert options_on(call.device, read_options()).target.name == "cuda"
    with pytest.raises(TensmithError, match="on cuda:0, but the target is cortex-m33"):
        options_on(call.device, read_options(target="cortex-m33"))


def test_a_factorisation_can_be_left_to_pytorch(pretend):
    def model(x):
        return torch.linalg.inv(x * 2) + 1

    capture = capture_model(model, bind(signature_of(model), [pretend(torch.eye(3))], {}))
    (problem,) = partition(capture, (), read_options(target="cuda").target).problems
    assert "linalg_inv_ex" in str(problem.origin) and "only on a CPU" in problem.reason


def test_mixed_devices(pretend):
    def add(a, b):
        return (a + b).cpu()

    x, layer = torch.ones(2, 3), nn.Linear(3, 3)
    for other, place in ((x, "cpu"), (pretend(x, "cuda:1"), "cuda:1")):
        with pytest.raises(TensmithError, match=f"b is on {place}, but argument a is on cuda:0"):
            tensmith.compile(add, (pretend(x), other))
    with pytest.raises(TensmithError, match="weight is on cpu, but the input is on cuda:0"):
        tensmith.compile(layer, (pretend(x),))
    with pytest.raises(TensmithError, match="it gives a result on the CPU"):
        tensmith.compile(add, (pretend(x), torch.tensor(1.0)))


def test_overlap_is_found_from_addresses_alone():
    def elsewhere(x):
        names = "numel", "data_ptr", "shape", "stride", "itemsize"
        return to_addresses(SimpleNamespace(is_cpu=False, **{n: getattr(x, n) for n in names}))

    x = torch.ones(4, 4)
    refuse_overlap("ab", [elsewhere(x[:, :2]), elsewhere(x[:, 2:])], [0])
    with pytest.raises(TensmithError, match="overlaps"):
        refuse_overlap("ab", [elsewhere(x[:, :2]), elsewhere(x[1])], [0])
