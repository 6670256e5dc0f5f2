import re
from pathlib import Path

import numpy as np
import pytest
import torch

import tensmith
from tensmith.frontends.torch.calling.comparison import disagreement, peak_error
from tensmith.models.example import example

LINEAR = """
def build():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Dropout())
"""
X = np.random.default_rng(0).standard_normal((2, 4), np.float32)


def linear():
    torch.manual_seed(0)
    return torch.nn.Linear(4, 3).requires_grad_(False)


def assert_is_linear(path):
    expected = linear()(torch.from_numpy(X))
    np.testing.assert_allclose(tensmith.load(path)(X), expected, rtol=1e-5, atol=1e-6)


def printed_error(text):
    return float(re.search(r"relative error against eager: (\S+)", text)[1])


def test_a_factory_in_a_file_is_compiled_checked_and_named_after_it(cli, write):
    write("net.py", LINEAR)
    outcome = cli("compile", "net.py:build", "--input-shape", "2x4")
    assert outcome.status == 0, outcome.err
    assert printed_error(outcome.out) < 1e-5
    assert "Tracing the model" in outcome.err
    assert_is_linear("net.tsm")


def test_a_factory_in_a_module_may_bring_its_inputs(cli, write):
    write("cli_test_layers.py", LINEAR)
    write(
        "cli_test_zoo.py",
        """
        from cli_test_layers import build
        def by_name(): return build(), {"input": torch.ones(2, 4)}
        def alone(): return build(), torch.ones(2, 4)
        """,
    )
    for factory in ("by_name", "alone"):
        cli.succeeds("compile", f"cli_test_zoo:{factory}")
        assert_is_linear(f"{factory}.tsm")


def test_an_exported_program_carries_its_shapes(cli):
    torch.export.save(torch.export.export(linear(), (torch.ones(2, 4),)), "net.pt2")
    cli.succeeds("compile", "net.pt2", "-o", "out.tsm")
    assert_is_linear("out.tsm")


def test_a_wrong_result_fails_and_keeps_the_old_file(cli, write):
    # Export sees one branch, and eager takes the other.
    write(
        "net.py",
        """
        def build():
            return lambda x: x * (1.01 if torch.compiler.is_exporting() else 1.0), torch.ones(4)
        """,
    )
    Path("net.tsm").write_text("old")
    assert "relative error of 1.0e-02" in cli.fails("compile", "net.py:build")
    assert Path("net.tsm").read_text() == "old"


def test_bench_of_a_model_prints_the_check_and_both_speeds(cli, write):
    write("net.py", LINEAR)
    text = cli.succeeds("bench", "net.py:build", "--input-shape", "2x4", "--threads", 1)
    assert printed_error(text) < 1e-5
    assert re.search(
        r"on 1 thread .*\neager +[\d.]+ .?s +1.00x\ntensmith +[\d.]+ .?s +[\d.]+x", text
    )
    assert not list(Path().glob("*.tsm"))


def test_the_example_is_mobilenetv2_with_lively_seeded_outputs():
    subject = example([])
    model, (image,) = subject.eager, subject.inputs.args
    assert "random weights" in subject.remarks[0]
    assert sum(weight.numel() for weight in model.parameters()) == 3_504_872
    with torch.no_grad():
        logits = model(image)
        assert logits.shape == (1, 1000)
        assert 0.05 < logits.std() < 10
        assert peak_error(model(-image), logits) > 0.05
        assert torch.equal(example([]).eager(image), logits)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("\ndef build():\n    return 1 / 0", ["net.py:3: ZeroDivisionError"]),
        ("\ndef build():\n    return torch.nn.Linear(-1, 1)", ["net.py:3: RuntimeError"]),
        ("\ndef build(:", ["net.py:2: SyntaxError"]),
        ("\nimport no_such_package", ["net.py:2: ModuleNotFoundError", "no_such_package"]),
        ("\nraise SystemExit(0)", ["net.py:2: SystemExit"]),
        ("\ndef other(): pass", ["nothing named 'build'"]),
        ("\nbuild = torch.nn.ReLU()", ["must be a function", "ReLU"]),
        ("\ndef build(): pass", ["must return a model", "NoneType"]),
        ("\ndef build(size): pass", ["TypeError", "size"]),
        ("\ndef build(): return torch.nn.ReLU(), 3", ["example inputs", "int"]),
        ("\ndef build(): return torch.nn.ReLU()", ["(input)", "--input-shape"]),
        ("\ndef build(): return torch.nn.Linear(4, 3), torch.ones(5)", ["eager", "5:float32"]),
    ],
)
def test_a_mistake_in_a_factory_is_named(cli, write, body, words):
    write("net.py", body)
    message = cli.fails("compile", "net.py:build")
    assert all(word in message for word in words), message


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["absent.py:build"], "no file 'absent.py'"),
        (["absent.pt2"], "no file 'absent.pt2'"),
        (["no_such_module:build"], "No module named 'no_such_module'"),
        (["net.py"], "net.py:FACTORY"),
        (["resnet"], "is not a model"),
        ([""], "is not a model"),
        (["."], "no config.json"),
        (["example:resnet"], "example:mobilenetv2"),
        (["net.tsm"], "is a compiled model"),
        (["text.pt2"], "cannot read 'text.pt2'"),
        (["arrays.pt2"], "cannot read 'arrays.pt2'"),
        (["net.py:build", "-o", "net.py"], "must end in .tsm"),
        (["net.py:build", "-o", "absent/net.tsm"], "folder does not exist"),
        (["net.py:build", "--threads", "0"], "from 1 to"),
        (["net.py:build", "--input-shape", "2;4"], "is not a shape"),
        (["net.py:build", "--input-shape", "x=2x4"], "takes (input)"),
        (["net.py:build", "--input-shape", "2x4", "--input-shape", "2x4"], "too many"),
    ],
)
def test_a_mistake_in_the_arguments_is_named(cli, write, words, expected):
    write("net.py", LINEAR)
    Path("text.pt2").write_text("hello")
    with Path("arrays.pt2").open("wb") as file:
        np.savez(file, X)
    assert expected in cli.fails("compile", *words)


@pytest.mark.parametrize(
    ("result", "reference", "error"),
    [
        ([1.0, -4.5], [1.0, -4.0], 0.125),
        ([1e-30, 0.0], [2e-30, 0.0], 0.5),
        ([np.nan, -np.inf, 3.0], [np.nan, -np.inf, 2.0], 0.5),
        ([np.nan, 1.0], [1.0, 1.0], np.inf),
        ([1.0, 1.0], [np.nan, 1.0], np.inf),
        ([np.inf], [-np.inf], np.inf),
        ([0.5], [0.0], 0.5),
        ([10**9, 1], [10**9 + 1, 1], 0.5),
        ([True], [False], 1.0),
    ],
)
def test_relative_error(result, reference, error):
    assert peak_error(torch.tensor(result), torch.tensor(reference)) == pytest.approx(error)


@pytest.mark.parametrize("results", [[], [torch.ones(1)], [torch.ones(2).double()]])
def test_the_check_neither_broadcasts_nor_converts(results):
    assert disagreement(results, [torch.ones(2)])


def test_dynamic_sizes_verify_and_dump(cli, write):
    write("net.py", "\ndef build(): return lambda x, y: x.sum(1) + y")
    shapes = "--input-shape", "x=B:1..4,L:1..9", "--input-shape", "y=B:int64"
    assert "agree with eager" in cli.succeeds(
        "compile", "net.py:build", *shapes, "--verify", "--dump", "d"
    )
    (path,) = Path().glob("*.tsm")
    model = tensmith.load(path)
    assert model(np.ones((1, 9), np.float32), np.array([1])).tolist() == [10]
    with pytest.raises(tensmith.TensmithError, match=r"\(L\): expected from 1 to 9, got 10"):
        model(np.ones((1, 10), np.float32), np.array([1]))
    assert list(Path("d").glob("*.c")) and "a call" in cli.succeeds("bench", path)
    assert "range once" in cli.fails(
        "compile", "net.py:build", "--input-shape", "B,2", "--input-shape", "B"
    )


def test_verify_names_the_module_behind_a_disagreement(cli, write):
    write(
        "net.py",
        """
        class TwoFaced(torch.nn.Module):
            def forward(self, x):
                return x + torch.compiler.is_compiling()
        def build():
            return torch.nn.Sequential(torch.nn.ReLU(), TwoFaced()), torch.ones(3)
        """,
    )
    assert "--verify" in cli.fails("compile", "net.py:build")
    assert "1 is the first module" in cli.fails("compile", "net.py:build", "--verify")


def test_for_a_microcontroller(cli, write):
    write("net.py", LINEAR)
    words = "compile", "net.py:build", "--input-shape", "2x4", "--target", "cortex-m33"
    assert "of RAM, and has 100 bytes" in cli.fails(*words, "--ram", "100")
    assert "of flash, and has 1.0 KiB" in cli.fails(*words, "--flash", "1kB", "-o", "m.c")
    output = cli.succeeds(*words, "--ram", "0.5M", "--test-vector", "-o", "m.c")
    assert re.search(r"Flash .*: weights .*\nRAM .*: arena .*\nWrote m.c .*, m.h, m_test.h", output)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--target z80", "target must be one of native, x86_64, aarch64, cortex-m33"),
        ("--target cortex-m33 -o m.tsm", ".c"),
        ("--ram 1M", "need a microcontroller"),
        ("--target cortex-m33 --ram lots", "such as 65536, 512K or 7.5M"),
        ("--target cortex-m33 --flash 0", "such as 65536"),
        ("--test-vector", "write a .c or a .so file"),
        ("--io int8 -o m.c", "calibration"),
    ],
)
def test_deployment_options_that_do_not_go_together(cli, write, options, message):
    write("net.py", LINEAR)
    assert message in cli.fails("compile", "net.py:build", "--input-shape", "2x4", *options.split())
