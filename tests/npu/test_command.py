"""`tensmith compile` for an NPU, and `tensmith inspect` on programs."""

import json
import random
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from executorch.exir import schema
from executorch.exir._serialize import _deserialize_pte_binary
from npu.oracles import run_program
from runtime.handmade import run_python

MOBILENET = "compile example:mobilenetv2 --precision int8 --calibration random --delegate"
SMALL = "compile net.py:build --precision int8 --calibration random"
STORED = Path(__file__).parents[1] / "stored" / "deferred-1.pte"


@pytest.fixture
def net(write):
    write(
        "net.py",
        """
        class Net(torch.nn.Linear):
            def forward(self, x):
                return super().forward(x.sin()).relu()
        def build():
            return Net(8, 3), torch.randn(2, 8)
        """,
    )


def tensmith(words, folder):
    command = [sys.executable, "-m", "tensmith", *words.split()]
    return subprocess.check_output(command, cwd=folder, text=True)


def assert_three_instructions(path, backend):
    (plan,) = _deserialize_pte_binary(path.read_bytes()).program.execution_plan
    (chain,), (delegate,) = plan.chains, plan.delegates
    first, middle, last = (x.instr_args for x in chain.instructions)
    assert list(map(type, (first, middle, last))) == [
        schema.KernelCall,
        schema.DelegateCall,
        schema.KernelCall,
    ]
    assert (plan.name, delegate.id) == ("forward", backend)
    assert (first.op_index, middle.delegate_index, last.op_index) == (0, 0, 1)
    assert [x.name for x in plan.operators] == [
        f"quantized_decomposed::{x}_per_tensor" for x in ("quantize", "dequantize")
    ]
    assert [first.args[0], *middle.args, last.args[-1]] == [
        *plan.inputs,
        first.args[-1],
        last.args[0],
        *plan.outputs,
    ]


@pytest.mark.long
def test_mobilenetv2_for_ethos(tmp_path):
    output = tensmith(f"{MOBILENET} --target ethos-u55-128 -o m.pte", tmp_path)
    assert_three_instructions(tmp_path / "m.pte", "EthosUBackend")
    assert "Ethos_U55_High_End_Embedded (default), memory mode Shared_Sram (default)" in output
    cycles = re.search(r"estimates ([\d,]+) cycles.*SRAM.*flash.*leaves 0 operators", output)[1]
    assert 4e6 < int(cycles.replace(",", "")) <= 8e6


@pytest.mark.long
def test_mobilenetv2_for_neutron_at_once_and_deferred(neutron_double, tmp_path):
    tensmith(f"{MOBILENET} --target imxrt700 -o direct.pte", tmp_path)
    assert_three_instructions(tmp_path / "direct.pte", "NeutronBackend")
    output = tensmith(f"{MOBILENET} --target imxrt700 --deferred -o m.pte", tmp_path)
    assert_three_instructions(tmp_path / "m.pte", "TfliteBackend")
    tensmith(re.search("Finish it: tensmith (.*)", output)[1], tmp_path)
    assert (tmp_path / "final.pte").read_bytes() == (tmp_path / "direct.pte").read_bytes()


def test_the_report_and_inspect(cli, net):
    output = cli.succeeds(*SMALL.split(), "--target", "ethos-u85-256", "--delegate")
    assert re.search(
        r"1 operation:\n  net.py:4  \(model\)  aten.sin.default: the NPU has no such", output
    )
    assert (
        "Operators to link: aten::sin.out, quantized_decomposed::quantize_per_tensor.out" in output
    )
    (plan,) = json.loads(cli.succeeds("inspect", "net.pte", "--json"))["plans"]
    assert plan["instructions"][2] == "delegate 0: EthosUBackend"
    assert f"planned arena {plan['arenas'][0]:,} bytes" in output
    assert re.search(
        r"input 0: float32 2x8(?s:.*)EthosUBackend.*target=ethos-u85-256",
        cli.succeeds("inspect", "net.pte"),
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--target ethos-u55 --delegate", "target must be one of"),
        ("--target ethos-u55-128", "add --delegate"),
        ("--delegate", "needs a target with an NPU"),
        ("--target imxrt700 -o m.pte", "--delegate"),
        ("--target imxrt700 --deferred", "--deferred needs --delegate"),
        ("--target ethos-u55-128 --delegate -o m.tsm", "must end in .pte or .tflite"),
        ("--target ethos-u55-128 --delegate --precision bf16", "computes in int8"),
        ("--target ethos-u55-128 --delegate --memory-mode Big", "it has Sram_Only, Shared_Sram"),
        ("--target ethos-u55-128 --delegate --vela-config no.ini", "No such file"),
        ("--target ethos-u55-128 --delegate --ram 100", "does not fit"),
        ("--target ethos-u55-128 --delegate --require-full-delegation", "aten.sin.default"),
        ("--target imxrt700 --delegate --memory-mode Sram_Only", "are for Ethos-U"),
        ("--target ethos-u55-128 --delegate --fetch-constants-to-sram", "is for Neutron"),
        ("--target imxrt700 --fetch-constants-to-sram", "needs --delegate"),
        ("--target imxrt700 -o m.tflite", "1 operation would stay on the CPU"),
    ],
)
def test_mistakes(cli, net, options, message):
    assert message in cli.fails(*SMALL.split(), *options.split())


def test_without_the_sdk_the_other_ways_are_named(cli, net, monkeypatch):
    monkeypatch.setitem(sys.modules, "eiq_neutron_sdk", None)
    message = cli.fails(*SMALL.split(), "--target", "imxrt700", "--delegate")
    assert re.search(
        r"(?s)eiq-neutron-sdk.*package index.*model.tflite.*--deferred.*Cortex-M33", message
    )


def test_a_stored_deferred_file_is_finished_without_torch(neutron_double, tmp_path):
    script = """
        import sys
        sys.modules["torch"] = sys.modules["executorch"] = sys.modules["tensorflow"] = None
        from tensmith.cli import main
        main(["compile", sys.argv[1], "--target", "imxrt700", "--delegate", "-o", sys.argv[2]])
        main(["inspect", sys.argv[2]])
    """
    output = run_python(script, STORED, tmp_path / "m.pte")
    assert "2 regions for NeutronBackend" in output and "delegate 1: NeutronBackend" in output


@pytest.mark.needs("c++")
def test_a_stored_deferred_file_still_runs():
    x = torch.linspace(-2, 2, 16).reshape(2, 8)
    torch.testing.assert_close(
        run_program(STORED, x)[0], x.tanh().sin().sigmoid(), atol=0.01, rtol=0
    )


def test_what_cannot_be_finished(cli, neutron_double):
    words = ["--target", "imxrt700", "--delegate", "-o", "out.pte"]
    assert "rules of 'imxrt700'" in cli.fails(
        "compile", STORED, *words, "--target", "ethos-u55-128"
    )
    assert "give --target, --delegate and -o" in cli.fails("compile", STORED)
    assert "its regions already" in cli.fails("compile", STORED, *words, "--io", "int8")
    damaged = bytearray(STORED.read_bytes())
    damaged[-100] ^= 1
    Path("damaged.pte").write_bytes(damaged)
    assert "does not match its checksum" in cli.fails("compile", "damaged.pte", *words)
    cli.succeeds("compile", STORED, *words[:-1], "final.pte")
    assert "is not deferred" in cli.fails("compile", "final.pte", *words)


@pytest.mark.parametrize("in_segments", [True, False])
@pytest.mark.long
def test_inspect_reads_executorchs_own_files(cli, in_segments):
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import ExecutorchBackendConfig, to_edge_transform_and_lower

    class Net(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x).cumsum(1) + torch.cond(
                x.sum() > 0, torch.asin, torch.acos, (x[0, :3],)
            )

    exported = torch.export.export(Net(8, 3), (torch.ones(2, 8),))
    lowered = to_edge_transform_and_lower(
        exported, partitioner=[XnnpackPartitioner()], constant_methods={"version": 7}
    )
    data = lowered.to_executorch(
        ExecutorchBackendConfig(extract_delegate_segments=in_segments)
    ).buffer
    Path("theirs.pte").write_bytes(data)
    program = _deserialize_pte_binary(data).program
    theirs, (ours, _) = (
        program.execution_plan[0],
        json.loads(cli.succeeds("inspect", "theirs.pte", "--json"))["plans"],
    )
    assert list(ours["operators"]) == [f"{x.name}.{x.overload}" for x in theirs.operators]
    assert (
        len(ours["instructions"]) == len(theirs.chains[0].instructions)
        and "JumpFalse" in ours["instructions"]
    )
    payloads = [program.backend_delegate_data[x.processed.index].data for x in theirs.delegates]
    assert [(x["id"], x["bytes"]) for x in ours["delegates"]] == [
        ("XnnpackBackend", len(x)) for x in payloads
    ]
    assert ours["arenas"] == theirs.non_const_buffer_sizes[1:] and payloads
    assert "Plan version returns 7" in cli.succeeds("inspect", "theirs.pte")


@pytest.mark.long
def test_damage_gives_only_clear_errors(cli):
    data, chance, path = STORED.read_bytes(), random.Random(0), Path("m.pte")
    for length in range(0, len(data) - 16, 37):
        path.write_bytes(data[:length])
        assert re.search("is damaged|is not an ExecuTorch program", cli.fails("inspect", path))
    statuses = set()
    for _ in range(600):
        damaged = bytearray(data)
        for _ in range(chance.randint(1, 4)):
            damaged[chance.randrange(len(data) // 2)] = chance.choice(
                [0, 1, 127, 255, chance.randrange(256)]
            )
        path.write_bytes(damaged)
        outcome = cli("inspect", path, *chance.choice([(), ("--json",)]))
        assert len(outcome.err.splitlines()) == outcome.status
        statuses.add(outcome.status)
    assert statuses == {0, 1}
