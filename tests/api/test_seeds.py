"""What decides a model's random numbers, and which dropout runs."""

import json
import pickle
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from npu.oracles import delegated
from runtime.handmade import run_python
from shipping import boards
from shipping.machines import run_c
from torch import nn
from torch.export import Dim, export

import tensmith
from tensmith import TensmithError
from tensmith.frontends.torch.aten import RULES

X = torch.ones(4, 64)


def noisy(x):
    return x + torch.randn_like(x)


class Prenet(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(64, 64)

    def forward(self, x):
        return F.dropout(self.layer(x), 0.5, training=True)


@torch.library.custom_op("seeds_test::opaque", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    return x * 2


opaque.register_fake(torch.empty_like)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("seeds") / "noisy.tsm"
    tensmith.compile(noisy, (X,)).save(path)
    return path


def are_distinct(results):
    return len({np.asarray(x).tobytes() for x in results}) == len(results)


@pytest.mark.filterwarnings("ignore:.*will run in PyTorch")
@pytest.mark.parametrize(
    "build",
    [
        lambda: tensmith.compile(
            noisy, dynamic_shapes=({0: Dim("rows", min=1, max=9)},), tune=True
        ),
        lambda: tensmith.compile(lambda x: noisy(opaque(noisy(x))), fallback=True),
        lambda: torch.compile(noisy, backend="tensmith", options={"fallback": False}),
    ],
    ids=["whole", "parts", "backend"],
)
@pytest.mark.sample(1)
def test_manual_seed_governs_calls_whether_or_not_they_build(build):
    fast, runs = build(), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        runs.append(torch.stack([fast(X) for _ in range(3)]))
    assert runs[0].equal(runs[1]) and are_distinct([*runs[0], *runs[2]])


def test_building_saving_and_verifying_leave_the_generator_alone(tmp_path):
    def model(x):
        return noisy(x) * x.is_contiguous()

    before = torch.get_rng_state()
    shapes = ({0: Dim("rows", min=1, max=9)},)
    tensmith.compile(model, (X,), dynamic_shapes=shapes).save(tmp_path / "model.tsm")
    assert tensmith.verify(model, (X,))
    assert torch.get_rng_state().equal(before)
    assert tensmith.load(tmp_path / "model.tsm")(X[:1]).shape == (1, 64)


@pytest.mark.long
def test_verify_still_finds_a_wrong_module_after_a_draw(monkeypatch):
    model = nn.Sequential(Prenet(), nn.Tanh()).eval()
    assert tensmith.verify(model, (X,))
    monkeypatch.setitem(RULES, torch.ops.aten.tanh.default, RULES[torch.ops.aten.sin.default])
    assert tensmith.verify(model, (X,)).first_divergence == "1"


def test_a_loaded_model_takes_a_seed(saved):
    def run(seed):
        model = tensmith.load(saved, seed=seed)
        session = model.session()
        return [x(X) for x in (model, model, session, model.session(), session.session())]

    np.testing.assert_array_equal(run(7), run(7))
    assert are_distinct([x for seed in (0, 1, 2**64 - 1, None, None) for x in run(seed)])
    np.testing.assert_array_equal(tensmith.load(saved).session(seed=7)(X), run(7)[0])
    sent = pickle.dumps(tensmith.load(saved, seed=0))
    assert are_distinct([pickle.loads(sent)(X), pickle.loads(sent)(X), run(0)[0]])
    for seed in (-1, 2**64, 1.5, True, "0"):
        with pytest.raises(TensmithError, match="seed must be an integer"):
            tensmith.load(saved, seed=seed)


def test_results_do_not_depend_on_threads(tmp_path):
    tensmith.compile(lambda: torch.randn(300, 1001), ()).save(tmp_path / "model.tsm")
    one, three = (tensmith.load(tmp_path / "model.tsm", threads=n, seed=0) for n in (1, 3))
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda _: three().tobytes(), range(12)))
    assert sorted(together) == sorted({one().tobytes() for _ in range(12)})


def test_only_a_file_that_draws_asks_its_reader_for_that(saved, tmp_path):
    tensmith.compile(torch.sin, (X,)).save(tmp_path / "plain.tsm")
    draws, plain = (
        zipfile.Path(x, "tensmith.json").read_text() for x in (saved, tmp_path / "plain.tsm")
    )
    assert json.loads(draws)["requires"] == ["random"]
    assert json.loads(plain)["requires"] == [] and "draws" not in plain


FORKS = """
    import os, sys, torch, tensmith

    def in_child(call, seed=None):
        if os.fork() == 0:
            if seed is not None:
                torch.manual_seed(seed)
            print(float(call(x)[0, 0]), flush=True)
            os._exit(0)
        assert os.wait()[1] == 0

    x, loaded = torch.ones(4, 64), tensmith.load(sys.argv[1], seed=0)
    fast = tensmith.compile(lambda x: x + torch.randn_like(x), (x,))
    torch.manual_seed(0)
    for call in (loaded, fast):
        in_child(call), in_child(call)
        print(float(call(x)[0, 0]), flush=True)
    in_child(fast, 0), in_child(fast, 5), in_child(fast, 5)
"""


@pytest.mark.long
def test_forked_workers_differ_until_they_are_seeded(saved):
    *unseeded, as_parent, five, again = run_python(FORKS, saved).split()
    assert len({*unseeded, five}) == 7 and as_parent == unseeded[-1] and five == again


@pytest.mark.long
def test_state_entries_and_calibration(tmp_path):
    class Walk(Prenet):
        def __init__(self):
            super().__init__()
            self.place = nn.Buffer(torch.zeros(4, 64))

        def forward(self, x):
            self.place += super().forward(x)
            return self.place * 1

        def peek(self):
            return self.place * 1

    data = [("forward", (torch.randn(4, 64),)) for _ in range(8)] + [("peek", ())] * 8
    entries = {"forward": (data[0][1][0],), "peek": ()}
    fast = tensmith.compile(Walk().eval(), entries=entries, precision="int8", calibration=data)
    assert 0 < fast.report().error < 0.05  # With other masks on each side, it would be near 1.
    fast.save(tmp_path / "model.tsm")
    loaded = tensmith.load(tmp_path / "model.tsm", seed=0)
    zeros = [(loaded(data[0][1][0]) == 0).mean() for _ in range(2)]
    assert 0.35 < zeros[0] < 0.65 and 0.12 < zeros[1] < 0.38
    np.testing.assert_array_equal(loaded.entries["peek"](), loaded.state["place"])


class Sampler(nn.Module):
    def forward(self, x):
        return self.noise(x)

    def noise(self, x):
        return F.dropout(x, 0.5, self.training)


DROPOUT, PRENET, LINEAR = nn.Dropout(), Prenet().eval(), nn.Linear(64, 64)


@pytest.mark.parametrize(
    "model",
    [PRENET, nn.Sequential(PRENET), lambda x: F.dropout(LINEAR(x), 0.5, True)],
    ids=["in eval mode", "wrapped", "in a function"],
)
def test_dropout_that_is_asked_for_outright_runs(model):
    assert 0.35 < (tensmith.compile(model)(X) == 0).float().mean() < 0.65


@pytest.mark.parametrize(
    "model",
    [
        Prenet(),
        Sampler().noise,
        lambda x: DROPOUT(x),
        lambda x: torch.cond(x.sum() > 0, lambda x: DROPOUT(x) + 1, torch.sin, (x,)),
        nn.TransformerEncoderLayer(64, 2, 8),
        nn.GRU(64, 4, 2, dropout=0.5),
    ],
    ids=["outright", "method", "global", "branch", "attention", "recurrent"],
)
@pytest.mark.sample(3)
def test_a_forgotten_eval_is_refused(model):
    with pytest.raises(TensmithError, match=r"applies dropout.*\.eval\(\)"):
        tensmith.compile(model, (X,))


@pytest.mark.long
def test_an_exported_program_may_draw_but_cannot_show_that_dropout_is_meant():
    with pytest.raises(TensmithError, match="applies dropout"):
        tensmith.compile(export(PRENET, (X,)), (X,))
    program = export(type("Noisy", (nn.Module,), {"forward": lambda _, x: noisy(x)})(), (X,))
    assert 0.8 < tensmith.compile(program)(X).std() < 1.2


@pytest.mark.long
def test_the_backend_tells_the_two_apart():
    def run(model):
        with torch.no_grad():
            return torch.compile(model, backend="tensmith", options={"fallback": False})(X)

    assert 0.35 < (run(PRENET) == 0).float().mean() < 0.65
    with pytest.raises(TensmithError, match=r"\.eval\(\)"):
        run(Sampler())


def test_a_generator_is_refused_or_left_to_pytorch():
    generator = torch.Generator()

    def model(x):
        return x + torch.rand(64, generator=generator)

    with pytest.raises(TensmithError, match=r"aten.rand.generator: .*torch.Generator"):
        tensmith.compile(model, (X,))
    with pytest.raises(TensmithError, match=r"aten.normal.*: .*torch.Generator"):
        tensmith.compile(lambda x: (x * 1).normal_(generator=generator), (X,))
    with pytest.warns(UserWarning, match="will run in PyTorch"):
        fast = tensmith.compile(model, (X,), fallback=True)
    generator.manual_seed(3)
    expected = model(X)
    generator.manual_seed(3)
    assert fast(X).equal(expected)


@pytest.mark.parametrize("own", [None, torch.Generator()])
def test_a_model_that_seeds_itself_is_refused(own):
    def model(x):
        (own or torch).manual_seed(1)
        return x + torch.randn(64, generator=own)

    with pytest.raises(TensmithError, match="seeds PyTorch's generator"):
        tensmith.compile(model, (X,), fallback=True)


@pytest.mark.long
def test_noise_that_the_model_keeps():
    class Kept(nn.Module):
        noise = None

        def once(self, x):
            self.noise = torch.randn(64) if self.noise is None else self.noise
            return x + self.noise

        def each_time(self, x):
            self.noise = torch.randn(64)
            return x + self.noise

    with pytest.raises(TensmithError, match="noise"):
        tensmith.compile(Kept().once, (X,))
    fast = tensmith.compile((model := Kept()).each_time)
    assert all(fast(X).equal(X + model.noise) for _ in range(2))


def test_a_gpu_and_an_npu_refuse_by_name():
    refusal = r"aten.randn_like.default: it draws random numbers"
    with pytest.raises(TensmithError, match=refusal):
        tensmith.compile(noisy, (X,), target="cuda")
    with pytest.raises(TensmithError, match=refusal):
        delegated(lambda x: LINEAR(noisy(x)), lambda: (torch.randn(4, 64),))


PROGRAM = """
    #include <stdio.h>
    #include <sys/wait.h>
    #include <unistd.h>
    #include "model.h"
    static void call(void) {
      float x[256] = {0}, y[256];
      if (!model_run(x, y, 0)) fwrite(y, sizeof y, 1, stdout), fflush(stdout);
    }
    int main(void) {
      call(), model_seed(7), call();
      if (!fork()) return call(), 0;
      return wait(0), call(), 0;
    }
"""


@pytest.mark.parametrize("suffix", [".c", ".so"])
@pytest.mark.sample(1)
def test_c_draws_what_a_loaded_model_does(suffix, saved, tmp_path):
    tensmith.compile(noisy, (X,)).export(path := tmp_path / f"model{suffix}")
    first, second = (
        np.frombuffer(run_c(tmp_path, PROGRAM, path), np.float32).reshape(4, 4, 64)
        for _ in range(2)
    )
    loaded = tensmith.load(saved, seed=7)
    np.testing.assert_array_equal(first[1::2], [loaded(X * 0), loaded(X * 0)])
    assert are_distinct([*first, *second[::2]])


@pytest.mark.needs("qemu-system-arm")
@pytest.mark.long
def test_a_board_draws_the_test_vector(tmp_path):
    fast = tensmith.compile(lambda x: noisy(x) + torch.randint(9, (64,)), (X,), target="cortex-m33")
    fast.export(tmp_path / "model.c", test_vector=(X,))
    assert boards.run(boards.link(tmp_path, "cortex-m33"), "cortex-m33")[:2] == (0, 0)
