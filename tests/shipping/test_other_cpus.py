"""One file for every CPU of an architecture, whether or not that is this machine's."""

import dataclasses
import functools
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from networks import Convnet, Encoder, images, relative, sentences
from runtime.handmade import RUNTIME, run_python, variants
from shipping.machines import (
    CPUS,
    EACH_CPU,
    LEDGER,
    assert_portable,
    compile_ledger,
    compiler_of,
    emulator,
    needs_emulator,
    run_c,
    run_vector,
)
from standalone import ZIG

import tensmith
from tensmith import TensmithError
from tensmith.models.example import example
from tensmith.runtime import host, native
from tensmith.runtime.tsm import read_artifact
from tensmith.targets.c.files import write_c
from tensmith.targets.c.signature import CModel
from tensmith.targets.cpu.compilers import Compiler
from tensmith.targets.cpu.platform import ARCHITECTURES, Platform
from tensmith.targets.cpu.toolchain import build_library, build_pool

HERE = host.architecture()
(FOREIGN,) = set(ARCHITECTURES) - {HERE}
ERRORS = {"fp32": 1e-5, "int8": 0.06}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    @functools.cache
    def build(network, precision, target):
        torch.manual_seed(0)
        make = {"cnn": lambda: (images(2),), "transformer": lambda: sentences(2)}[network]
        model, inputs = {"cnn": Convnet, "transformer": Encoder}[network](), make()
        data = [make() for _ in range(8)] if precision == "int8" else None
        fast = tensmith.compile(model, inputs, target=target, precision=precision, calibration=data)
        path = tmp_path_factory.mktemp(network) / "model.tsm"
        fast.save(path)
        return fast, path, inputs, model(*inputs)

    return build


@pytest.fixture(scope="module")
def loader(tmp_path_factory):
    @functools.cache
    def build(architecture):
        path, headers = tmp_path_factory.mktemp("loader") / "loader", Path(native.__file__).parent
        source = Path(__file__).with_name("loader.c")
        subprocess.run([*compiler_of(architecture), f"-I{headers}", source, "-o", path], check=True)
        return path

    return build


def run_variant(command, code, tensors, folder):
    """How the loader ended, and all the tensors as the call left them."""
    files = {"model.so": code.library, "pool.so": code.pool}
    files |= {f"weight.{n}": weight.data.tobytes() for n, weight in enumerate(code.weights)}
    given = {str(number): np.asarray(x) for number, x in enumerate(tensors)}
    for name, data in (files | {name: x.tobytes() for name, x in given.items()}).items():
        (folder / name).write_bytes(data)
    done = subprocess.run([*command, *given], cwd=folder, capture_output=True, timeout=300)
    return done, [np.fromfile(folder / name, x.dtype).reshape(x.shape) for name, x in given.items()]


@pytest.mark.parametrize("cpu", EACH_CPU)
@pytest.mark.parametrize("precision", ERRORS)
@pytest.mark.parametrize("network", ["cnn", "transformer"])
@pytest.mark.sample(1)
def test_the_chosen_variant_matches_eager(
    network, precision, cpu, built, loader, tmp_path, monkeypatch
):
    architecture, features = CPUS[cpu]
    fast, path, inputs, reference = built(network, precision, architecture)
    assert relative(fast(*inputs), reference) < ERRORS[precision]

    artifact, command = read_artifact(path), (*emulator(cpu), loader(architecture))
    monkeypatch.setattr(host, "architecture", lambda: architecture)
    monkeypatch.setattr(host, "features", lambda: frozenset(features))
    chosen = native.best_code(variants(artifact))
    with_dot = "neon_dot" if precision == "int8" else "neon"
    expected = {"neoverse-n1": with_dot, "cortex-a53": "neon", "Haswell": "avx2"}
    expected |= {
        "max": "neon_mmla" if precision in ("int8", "bf16") else "neon",
        "Nehalem": "generic",
    }
    assert chosen.isa == expected[cpu]
    arguments = (*inputs, torch.zeros(reference.shape)), tmp_path
    done, (*_, result) = run_variant(command, chosen, *arguments)
    assert done.returncode == 0, done.stderr
    assert relative(result, reference) < ERRORS[precision]
    if chosen is not (best := variants(artifact)[0]):  # The emulated CPU truly lacks something.
        assert run_variant(command, best, *arguments)[0].returncode == -signal.SIGILL


@needs_emulator(HERE)
@pytest.mark.long
def test_python_picks_the_baseline_on_an_old_cpu(built, tmp_path):
    script = """
        import sys, numpy, tensmith
        from tensmith.runtime.tsm import read_artifact
        from tensmith.runtime.native import best_code
        numpy.save(sys.argv[2], tensmith.load(sys.argv[1])(numpy.load(sys.argv[2])))
        (entry,) = read_artifact(sys.argv[1]).entries.values()
        print(*best_code(entry.variants).features, end="none")
    """
    _, path, (x,), reference = built("cnn", "int8", HERE)
    np.save(tmp_path / "x.npy", x)
    old = emulator({"x86_64": "Nehalem", "aarch64": "cortex-a53"}[HERE])
    assert run_python(script, path, tmp_path / "x.npy", launcher=old) == "none"
    assert relative(np.load(tmp_path / "x.npy"), reference) < ERRORS["int8"]


@pytest.mark.parametrize("cpu", EACH_CPU)
@pytest.mark.long
def test_a_shared_library_picks_its_own_variant(cpu, built, tmp_path):
    architecture = CPUS[cpu][0]
    fast, _, inputs, reference = built("transformer", "int8", architecture)
    fast.export(tmp_path / "model.so", test_vector=inputs)
    assert_portable(tmp_path / "model.so")
    how = {"compiler": compiler_of(architecture), "runner": emulator(cpu)}
    result, _ = run_vector(tmp_path / "model.so", **how)
    assert relative(result.copy(), reference.flatten()) < ERRORS["int8"]


@pytest.fixture(scope="module")
def ledger():
    return functools.cache(compile_ledger)


@pytest.mark.parametrize("cpu", EACH_CPU)
@pytest.mark.sample(1)
def test_entries_of_a_file_write_their_state_in_place(cpu, ledger, loader, tmp_path, monkeypatch):
    def call(name, inputs, *outputs):
        entry = artifact.entries[name]
        names, code = [x.name for x in entry.signature.state], native.best_code(entry.variants)
        done, left = run_variant(
            command, code, [*inputs, *map(state.get, names), *outputs], tmp_path
        )
        state.update(zip(names, left[len(inputs) :], strict=False))
        return done.returncode, *(x.ravel().tolist() for x in left[len(inputs) + len(names) :])

    architecture, features = CPUS[cpu]
    ledger(architecture).save(tmp_path / "m.tsm")
    artifact, command = read_artifact(tmp_path / "m.tsm"), (*emulator(cpu), loader(architecture))
    monkeypatch.setattr(host, "architecture", lambda: architecture)
    monkeypatch.setattr(host, "features", lambda: frozenset(features))
    x, room = np.float32([1, 2, 3, 4]), np.zeros(32 * 4, np.float32)
    state = {"rows": room, **artifact.state}
    assert call("append", [x, 1], room[:4]) == (0, [1, 2, 3, 4])
    assert call("bump", [1], room[:4]) == (0, [12, 13, 14, 15])
    assert call("append", [x, 32], room[:4])[0] == call("bump", [5], room[:4])[0] == 2
    assert state["rows"].sum() == 14 and state["position"] == 2
    status, found, count = call("above", [np.float32(3.5)], room, 0)
    assert (status, found[:2], count) == (0, [4, 5], [2])


@pytest.mark.parametrize("cpu", EACH_CPU)
@pytest.mark.long
def test_a_shared_library_has_variants_of_each_entry(cpu, ledger, tmp_path):
    architecture = CPUS[cpu][0]
    ledger(architecture).export(tmp_path / "model.so")
    text = LEDGER.read_text() + '#include <stdio.h>\nint main(void) { printf("%d", use_ledger()); }'
    how = {"compiler": compiler_of(architecture), "runner": emulator(cpu)}
    assert run_c(tmp_path, text, tmp_path / "model.so", **how) == b"0"


def test_each_variant_brings_its_own_plan(built, monkeypatch):
    _, path, (x,), reference = built("cnn", "int8", HERE)
    artifact, has = read_artifact(path), host.features()
    runnable = [code for code in variants(artifact) if has.issuperset(code.features)]
    for code in runnable:
        monkeypatch.setattr(host, "features", functools.partial(frozenset, code.features))
        model = tensmith.load(path)
        assert model.plan == code.plan.steps
        assert relative(model(x.numpy()), reference) < ERRORS["int8"]
    assert runnable[-1].features == ()


@pytest.mark.long
def test_the_variants_add_little_to_the_file(tmp_path, monkeypatch):
    """In int8, where the weights are smallest and the variants most."""
    subject = example(())
    (x,) = subject.inputs.args
    options = {"target": "x86_64", "precision": "int8", "calibration": [x]}
    tensmith.compile(subject.eager, (x,), **options).save(tmp_path / "all.tsm")
    artifact = read_artifact(tmp_path / "all.tsm")
    isas = "avx512_vnni", "avx512", "avx2_vnni", "avx2", "generic"
    assert tuple(code.isa for code in variants(artifact)) == isas
    monkeypatch.setenv("TENSMITH_ISA", "generic")
    tensmith.compile(subject.eager, (x,), **options).save(tmp_path / "one.tsm")
    assert len(variants(read_artifact(tmp_path / "one.tsm"))) == 1
    assert (tmp_path / "all.tsm").stat().st_size < 1.2 * (tmp_path / "one.tsm").stat().st_size


@pytest.mark.parametrize("target", ["native", *ARCHITECTURES])
def test_the_code_needs_no_glibc_newer_than_manylinux(target, built, tmp_path):
    for code in variants(read_artifact(built("cnn", "fp32", target)[1])):
        for library in (code.library, code.pool):
            (tmp_path / "library.so").write_bytes(library)
            assert_portable(tmp_path / "library.so")


def test_zig_needs_no_newer_glibc_for_this_machine_either(tmp_path):
    (tmp_path / "pool.so").write_bytes(build_pool(Compiler(ZIG)))
    assert_portable(tmp_path / "pool.so")


@pytest.mark.needs("musl-gcc")
@pytest.mark.parametrize("own_compiler", [True, False], ids=["cc", "zig"])
def test_a_file_runs_under_musl(own_compiler, built, tmp_path):
    _, path, inputs, reference = built("cnn", "fp32", HERE)
    artifact, source = read_artifact(path), Path(__file__).with_name("loader.c")
    code = native.best_code(variants(artifact))
    if not own_compiler:
        code = dataclasses.replace(code, pool=build_pool(Compiler(ZIG)))
    subprocess.run(["musl-gcc", f"-I{RUNTIME}", source, "-o", tmp_path / "loader"], check=True)
    arguments = (*inputs, torch.zeros(reference.shape)), tmp_path
    done, (*_, result) = run_variant([tmp_path / "loader"], code, *arguments)
    assert done.returncode == 0, done.stderr
    assert relative(result, reference) < ERRORS["fp32"]


def test_a_foreign_file_is_refused_by_name(built):
    with pytest.raises(TensmithError, match=f"built for {FOREIGN} linux, but this is {HERE}"):
        tensmith.load(built("cnn", "fp32", FOREIGN)[1])


def test_cross_compiling_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ziglang", None)
    with pytest.raises(TensmithError, match=rf"{FOREIGN}.*\[toolchain\]"):
        tensmith.compile(torch.relu, (torch.ones(3),), target=FOREIGN)


@pytest.mark.long
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_everything_builds_for_macos(architecture, built, tmp_path, monkeypatch):
    """None of it is run."""
    fast = built("cnn", "int8", architecture)[0]
    compiler = Compiler((*ZIG, "-target", f"{architecture}-macos"))
    model = fast._latest.whole().generated["forward"]
    code = model.variants[0].code
    libraries = [
        build_pool(compiler),
        build_library(code.source, code.isa.flags, compiler=compiler),
    ]
    fast.export(tmp_path / "model.c")
    command = [
        *compiler.command,
        "-O1",
        "-g0",
        "-shared",
        tmp_path / "model.c",
        "-o",
        "model.dylib",
    ]
    subprocess.run(command, cwd=tmp_path, check=True)
    monkeypatch.setenv("CC", shlex.join(compiler.command))
    on_a_mac = Platform("native", "darwin", architecture, (code.isa,))
    exported = CModel("model", on_a_mac, {"forward": model}, {}, None)
    write_c(exported, tmp_path / "model.so")
    standalone = (tmp_path / "model.so").read_bytes()
    assert b"@rpath/model.so\0" in standalone and b"_model_run\0" in standalone
    assert standalone.index(b"".join(exported.weights.pieces)) % 64 == 0
    for library in (*libraries, (tmp_path / "model.dylib").read_bytes(), standalone):
        assert library.startswith(bytes.fromhex("cffaedfe"))  # Mach-O
