"""Weights count against the memory that the NPU reads them from."""

import re

import pytest
import torch
from networks import Convnet, images
from npu.oracles import delegated
from torch import nn

from tensmith import TensmithError
from tensmith.targets.executorch.summary import read_program
from tensmith.targets.npu.devices import NPUS
from tensmith.targets.npu.ethos import Vela
from tensmith.targets.npu.files import finish_deferred
from tensmith.targets.npu.vendor import Settings
from tensmith.targets.target import Export

WEIGHTS = 256 * 256
TOO_LARGE = r"(?s)does not fit.* of RAM.*weights of the NPU, which it cannot read from flash"


def two_regions(target):
    model = nn.Sequential(nn.Linear(256, 128), nn.Softsign(), nn.Linear(128, 256))
    return delegated(model, lambda: (torch.randn(1, 256),), target)


def payload_bytes(path):
    return sum(x.bytes for x in read_program(path)[1].plans[0].delegates)


def test_9_mib_of_weights_do_not_fit_the_imxrt700(tmp_path):
    fast = delegated(nn.Linear(3072, 3072), lambda: (torch.randn(1, 3072),), "imxrt700", 2)
    with pytest.raises(TensmithError, match=r"(?s)at least 9\.0.*has 7\.5.*without --delegate"):
        fast.export(tmp_path / "m.pte", deferred=True)
    assert not any(tmp_path.iterdir())


def test_neutron_has_the_weights_of_all_regions_in_ram(neutron_double, tmp_path):
    fast, path, later = two_regions("imxrt700"), tmp_path / "m.pte", tmp_path / "later.pte"
    direct, deferred = fast.export(path), fast.export(later, deferred=True)
    assert direct.regions > 1 and direct.weights_in_ram == payload_bytes(path)
    assert direct.ram == direct.arena + direct.scratch + direct.weights_in_ram
    assert WEIGHTS < deferred.weights_in_ram < 1.05 * WEIGHTS
    assert f"the NPU's weights {direct.weights_in_ram:,} bytes" in str(direct)
    for options, report in (({}, direct), ({"deferred": True}, deferred)):
        with pytest.raises(TensmithError, match=TOO_LARGE):
            fast.export(path, ram=report.ram - 1, **options)

    # A limit on the deferred program holds for the finished one too, unless another is given.
    fast.export(later, deferred=True, ram=deferred.ram)
    with pytest.raises(TensmithError, match=TOO_LARGE):
        finish_deferred(later, NPUS["imxrt700"], Export(path))
    assert finish_deferred(later, NPUS["imxrt700"], Export(path, direct.ram)).ram == direct.ram


@pytest.mark.parametrize("way", ["version 1", "version 0"])
@pytest.mark.sample(1)
def test_prefetched_weights_stay_in_flash(way, neutron_double, tmp_path, monkeypatch):
    monkeypatch.setenv("NEUTRON_DOUBLE", way)
    fast = delegated(nn.Linear(256, 256), lambda: (torch.randn(1, 256),), "imxrt700")
    path, later, small = tmp_path / "m.pte", tmp_path / "later.pte", WEIGHTS // 2
    with pytest.raises(TensmithError, match=f"{TOO_LARGE}.*--fetch-constants-to-sram"):
        fast.export(later, deferred=True, ram=small)
    report = fast.export(path, ram=small, fetch_constants_to_sram=True)
    assert (report.weights_in_ram, report.scratch) == (0, 4321 + 2048)
    assert report.flash > WEIGHTS and "-DEXTERNAL_MEM" in str(report)
    (delegate,) = read_program(path)[1].plans[0].delegates
    assert delegate.specs["fetch_constants_to_sram"] == "True"

    # A deferred program remembers the option.
    direct = path.read_bytes()
    fast.export(later, deferred=True, ram=small, fetch_constants_to_sram=True)
    assert finish_deferred(later, NPUS["imxrt700"], Export(path)).ram == report.ram
    assert path.read_bytes() == direct

    with pytest.raises(TensmithError, match="has no microcode"):
        fast.export(tmp_path / "m.tflite", fetch_constants_to_sram=True)
    monkeypatch.setenv("NEUTRON_DOUBLE", "no prefetch")
    with pytest.raises(TensmithError, match="has no fetchConstantsToSRAM"):
        fast.export(path, fetch_constants_to_sram=True)


def test_ethos_has_them_there_in_sram_only_mode(tmp_path):
    fast, path, later = two_regions("ethos-u85-256"), tmp_path / "m.pte", tmp_path / "later.pte"
    report = fast.export(path)
    assert report.weights_in_ram == payload_bytes(path) > 0.9 * WEIGHTS
    assert "reads its weights from SRAM" in str(report)
    assert not re.search("Vela estimates.*flash", str(report))
    assert "need RAM too" in str(fast.export(later, deferred=True, ram=WEIGHTS // 2))
    with pytest.raises(TensmithError, match=f"{TOO_LARGE}.*Shared_Sram"):
        finish_deferred(later, NPUS["ethos-u85-256"], Export(path))
    shared = fast.export(path, ram=WEIGHTS // 2, memory_mode="Shared_Sram")
    assert shared.weights_in_ram == 0 and "reads its weights from DRAM" in str(shared)


def test_vela_gives_up_speed_to_leave_room_for_them(tmp_path):
    fast, path = delegated(Convnet(), lambda: (images(1, 128),), io="int8"), tmp_path / "m.pte"
    free = fast.export(path, memory_mode="Sram_Only")
    tight = fast.export(path, memory_mode="Sram_Only", ram=free.ram - 1)
    assert tight.ram < free.ram and tight.weights_in_ram == payload_bytes(path)


@pytest.mark.parametrize(
    ("target", "mode", "reads_ram"),
    [
        ("ethos-u55-128", None, False),
        ("ethos-u55-128", "Sram_Only", True),
        ("ethos-u65-256", None, False),
        ("ethos-u65-256", "Sram_Only", True),
        ("ethos-u65-256", "Shared_Sram", False),
    ],
)
def test_velas_own_modes(target, mode, reads_ram):
    assert Vela(target, Settings(memory_mode=mode)).reads_ram is reads_ram


def test_a_mode_is_known_by_its_ports_and_not_by_its_name(tmp_path):
    (config := tmp_path / "board.ini").write_text(
        "[System_Config.Board]\naxi0_port=Sram\naxi1_port=OnChipFlash\n"
        "[Memory_Mode.Sram_Only]\nconst_mem_area=Axi1\narena_mem_area=Axi0\n"
        "[Memory_Mode.Heir]\ninherit=Memory_Mode.Sram_Only\n"
        "[Memory_Mode.Small]\ninherit=Memory_Mode.Heir\nconst_mem_area=Axi0\n"
        "[Memory_Mode.Circle]\ninherit=Memory_Mode.Circle\n"
    )

    def reads_ram(mode):
        return Vela("ethos-u55-128", Settings(config, "Board", mode)).reads_ram

    assert list(map(reads_ram, ("Sram_Only", "Heir", "Small"))) == [False, False, True]
    with pytest.raises(TensmithError, match="Circle inherits from itself"):
        reads_ram("Circle")
