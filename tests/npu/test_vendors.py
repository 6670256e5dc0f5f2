"""Payloads, against ExecuTorch's own code for them; and what happens when a vendor's tool fails."""

import importlib.util
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tflite
import torch
from executorch.exir._serialize import _deserialize_pte_binary
from networks import Convnet, images
from npu.oracles import LiteRT, delegated

from tensmith import TensmithError
from tensmith.targets.executorch.summary import read_program
from tensmith.targets.npu import devices, rules
from tensmith.targets.npu.files import finish_deferred
from tensmith.targets.target import Export

STORED = Path(__file__).parents[1] / "stored" / "deferred-1.pte"


def two_by_two(a, b):
    return (a + b).tanh(), a.sigmoid() * b


def pairs():
    return torch.randn(4, 8), torch.randn(4, 8) * 3


def payload_of(fast, path, **options):
    fast.export(path, **options)
    (blob,) = _deserialize_pte_binary(path.read_bytes()).program.backend_delegate_data
    return bytes(blob.data)


def vela_flags(folder):
    flags = "--accelerator-config=ethos-u55-128 --config=Arm/vela.ini --memory-mode=Shared_Sram"
    return [*flags.split(), "--system-config=Ethos_U55_High_End_Embedded", f"--output-dir={folder}"]


def test_the_ethos_payload_is_what_executorch_packs(tmp_path, monkeypatch):
    from executorch.backends.arm import arm_vela

    fast = delegated(Convnet(), lambda: (images(1),))
    network = payload_of(fast, tmp_path / "m.pte", deferred=True)

    def run_vela(_):  # on our TFLite file, in place of the TOSA that it expects
        (tmp_path / "out.tflite").write_bytes(network)
        options = [*vela_flags(tmp_path / "output"), "--output-format=raw", tmp_path / "out.tflite"]
        subprocess.run([sys.executable, "-m", "ethosu.vela", *options], check=True)

    monkeypatch.setattr(arm_vela.vela, "main", run_vela)
    assert payload_of(fast, tmp_path / "m.pte") == arm_vela.vela_compile(
        b"", [], False, str(tmp_path)
    )


def test_vela_keeps_the_order_of_ends_that_look_alike(tmp_path):
    fast = delegated(two_by_two, pairs)
    (tmp_path / "m.tflite").write_bytes(
        network := payload_of(fast, tmp_path / "m.pte", deferred=True)
    )
    options = [*vela_flags(tmp_path), "--output-format=raw", tmp_path / "m.tflite"]
    subprocess.run([sys.executable, "-m", "ethosu.vela", *options], check=True)
    litert = LiteRT(network)
    with np.load(tmp_path / "m_vela.npz", allow_pickle=True) as arrays:
        for side, ends in (("input", litert.inputs), ("output", litert.outputs)):
            scales = [np.ravel(x["scale"])[0] for x in arrays[f"{side}_quantization"]]
            assert scales == pytest.approx([end["quantization"][0] for end in ends])
            assert scales[0] != pytest.approx(scales[1], 0.1)


@pytest.mark.parametrize("target", ["ethos-u55-32", "ethos-u65-256", "ethos-u85-2048"])
def test_each_family_has_its_estimates_and_its_memories(target, tmp_path):
    report = delegated(Convnet(), lambda: (images(1),), target).export(tmp_path / "m.pte")
    assert report.backend == "EthosUBackend" and 1000 < report.cycles < 10**6
    assert (report.fast_scratch > 0) == ("u65" in target) and report.scratch >= 3 * 32 * 32
    assert report.flash == (tmp_path / "m.pte").stat().st_size


@pytest.mark.long
def test_vela_gives_up_speed_to_fit(tmp_path):
    fast, path = delegated(Convnet(), lambda: (images(1, 128),), io="int8"), tmp_path / "m.pte"
    free = fast.export(path)
    tight = fast.export(path, ram=free.ram - 30_000)
    assert tight.ram <= free.ram - 30_000 and tight.cycles >= free.cycles
    path.unlink()
    with pytest.raises(
        TensmithError, match=r"(?s)not fit ethos-u55-128.*scratch of the NPU.*int8 input 'image'"
    ):
        fast.export(path, ram=free.arena + 1000)
    with pytest.raises(TensmithError, match="of flash"):
        fast.export(path, flash=free.flash - 1)
    assert not any(tmp_path.iterdir())


def test_a_config_of_ones_own(tmp_path):
    config = tmp_path / "my board; rm.ini"
    config.write_text(
        "\ufeff[System_Config.Mine]\ncore_clock=1e6\naxi0_port=Sram\naxi1_port=OffChipFlash\n"
        "Sram_clock_scale = 1.0  ; as fast as the core\r\nOffChipFlash_clock_scale=0.5\n"
        "[Memory_Mode.Shared_Sram]\nconst_mem_area=Axi1\narena_mem_area=Axi0\ncache_mem_area=Axi0\n"
    )
    fast, path = delegated(two_by_two, pairs), tmp_path / "m.pte"
    report = fast.export(path, vela_config=config, system_config="Mine")
    assert "system config Mine, memory mode Shared_Sram (default)" in str(report)
    assert f"({report.cycles / 1e3:.2f} ms)" in str(report)
    with pytest.raises(
        TensmithError, match=r"no system config 'Ethos_U55_High_End_Embedded'; it has Mine"
    ):
        fast.export(path, vela_config=config)
    config.write_text(config.read_text().replace("=Axi1", "=Nowhere"))
    with pytest.raises(TensmithError, match=r"(?s)Vela failed with status \d\n  \S"):
        fast.export(tmp_path / "other.pte", vela_config=config, system_config="Mine")
    assert sorted(tmp_path.iterdir()) == [path, config]


def test_vela_is_believed_over_our_rules(tmp_path, monkeypatch):
    lax = devices.Npu("ethos-u55-128", rules.ETHOS_U85, devices.Vela)
    monkeypatch.setitem(devices.NPUS, lax.name, lax)
    fast = delegated(torch.nn.Upsample(scale_factor=3), lambda: (images(1),))
    with pytest.raises(TensmithError, match=r"(?s)Vela .*RESIZE_NEAREST_NEIGHBOR"):
        fast.save(tmp_path / "m.pte")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(("way", "version"), [("", 1), ("version 0", 0)])
def test_the_neutron_payload(way, version, neutron_double, tmp_path, monkeypatch):
    from eiq_neutron_sdk import neutron_converter
    from executorch.backends.nxp.neutron_node_extraction import extract_artifacts_from_neutron_node

    monkeypatch.setenv("NEUTRON_DOUBLE", way)
    fast, path = delegated(two_by_two, pairs, "imxrt700"), tmp_path / "m.pte"
    network, context = payload_of(fast, path, deferred=True), neutron_converter.CompilationContext()
    context.targetOpts = neutron_converter.getNeutronTarget("imxrt700")
    theirs = extract_artifacts_from_neutron_node(
        bytes(neutron_converter.convertModel(list(network), context))
    )
    assert (theirs.input_indices, theirs.payload_version) == ([1, 0], version)
    header = [2, 2, 2, 0, 0, 0, 0, *theirs.input_indices, *theirs.output_indices, version]
    parts = map(bytes, (header, theirs.microcode, theirs.weights, theirs.kernels))
    assert payload_of(fast, path) == b"".join(part + bytes(-len(part) % 16) for part in parts)
    assert fast.export(path).scratch == neutron_converter.SCRATCH_BYTES


@pytest.mark.parametrize(
    ("way", "message"),
    [
        ("abort", r"was killed by signal 6\n  internal error in pass 7"),
        ("exit", "ended without a result"),
        ("refuse", "did not put a whole region on the NPU, but gave ADD, TANH"),
        ("garbage", "not of the form that is known"),
        ("magic", "not of the form that is known"),
    ],
)
def test_a_failure_of_the_converter_keeps_the_old_file(
    way, message, neutron_double, tmp_path, monkeypatch
):
    monkeypatch.setenv("NEUTRON_DOUBLE", way)
    (path := tmp_path / "m.pte").write_text("old")
    with pytest.raises(TensmithError, match=message):
        delegated(two_by_two, pairs, "imxrt700").save(path)
    assert [x.read_text() for x in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(
    ("modules", "stated", "version"),
    [
        (["neutron_converter"], "", "3.2.0"),
        (["neutron_compiler"], "__version__ = '3.3.0'", "3.3.0"),
        (["neutron_compiler"], "", "unknown"),
        ([], "", None),
    ],
)
def test_each_release_of_the_sdk(modules, stated, version, tmp_path, monkeypatch):
    double, sdk = Path(__file__).with_name("double"), tmp_path / "eiq_neutron_sdk"
    shutil.copytree(double / sdk.name, sdk, ignore=shutil.ignore_patterns("neutron_conv*"))
    text = (double / sdk.name / "neutron_converter.py").read_text()
    for name in modules:
        function = "compileModel" if name == "neutron_compiler" else "convertModel"
        (sdk / f"{name}.py").write_text(text.replace("convertModel", function))
    (sdk / "__init__.py").write_text(stated)
    if version == "3.2.0":
        (record := tmp_path / "eiq_neutron_sdk-3.2.0.dist-info").mkdir()
        (record / "METADATA").write_text("Name: eiq-neutron-sdk\nVersion: 3.2.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    npu, request = devices.NPUS["imxrt700"], Export(tmp_path / "m.pte")
    if version is None:
        with pytest.raises(TensmithError, match="neither neutron_compiler nor neutron_converter"):
            finish_deferred(STORED, npu, request)
        return
    assert f"Neutron SDK {version}: the firmware's driver" in str(
        finish_deferred(STORED, npu, request)
    )
    delegates = read_program(request.path)[1].plans[0].delegates
    assert [x.specs["sdk_version"] for x in delegates] == [version] * 2


@pytest.mark.skipif(not importlib.util.find_spec("eiq_neutron_sdk"), reason="needs NXP's SDK")
def test_the_real_converter(tmp_path):
    model = Convnet()
    model.right[0] = torch.nn.Conv2d(18, 12, 1)
    payload = payload_of(delegated(model, lambda: (images(1),), "imxrt700"), tmp_path / "m.pte")
    assert payload[:3] == bytes([1, 1, 1]) and struct.unpack_from("<I", payload, 16) == (
        0x64434D6E,
    )
    assert not tflite.Model.ModelBufferHasIdentifier(payload, 0)
