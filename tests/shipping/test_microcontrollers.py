"""Freestanding C, linked without a C library and run on QEMU's Cortex-M boards."""

import re
import subprocess
import sys

import pytest
import torch
from networks import Convnet, Encoder, images, relative, sentences
from precision.test_pt2e import Static
from shipping import boards
from shipping.machines import LEDGER, compile_ledger, run_c
from test_other_builds import Everything
from torch import nn

import tensmith
from tensmith import TensmithError

needs_board = pytest.mark.needs("qemu-system-arm")


def check_on_board(fast, inputs, target, folder):
    footprint = fast.export(folder / "model.c", test_vector=inputs)
    status, wrong_bytes, stack = boards.run(boards.link(folder, target), target)
    assert (status, wrong_bytes) == (0, 0)
    assert 0 < stack <= footprint.stack


@pytest.mark.long
@needs_board
def test_int8_mobilenetv2_on_the_rt700_equals_the_host(tmp_path):
    command = "compile example:mobilenetv2 --precision int8 --calibration random "
    command += "--target imxrt700 --io int8 --test-vector -o model.c"
    output = subprocess.check_output(
        [sys.executable, "-m", "tensmith", *command.split()], cwd=tmp_path, text=True
    )
    flash, ram = re.search(r"Flash ([\d.]+) MiB.*\nRAM ([\d.]+) KiB", output).groups()
    assert 3.4 < float(flash) < 3.8 and float(ram) < 600
    # The linker holds the program to the figure that was printed, and the harness's own stack.
    elf = boards.link(tmp_path, "imxrt700", ram=f"{int(float(ram)) - 147 + 66}K")
    assert boards.run(elf, "imxrt700")[:2] == (0, 0)
    assert "smlad" in (tmp_path / "model.c").read_text()
    codes = re.findall(r"-?\d+", (tmp_path / "model_test.h").read_text().rpartition("= {")[2])
    assert len(codes) == 1000 and len(set(codes)) > 100


@needs_board
@pytest.mark.parametrize("target", ["cortex-m33", "cortex-m55"])
@pytest.mark.parametrize("precision", ["fp32", "int8"])
@pytest.mark.parametrize("network", [Convnet, Encoder])
@pytest.mark.sample(1)
def test_a_board_gives_the_bits_of_the_host(network, precision, target, tmp_path):
    make = (lambda: (images(1),)) if network is Convnet else lambda: sentences(1)
    model, inputs = network(), make()
    data = [make() for _ in range(16)] if precision == "int8" else None
    fast = tensmith.compile(model, inputs, target=target, precision=precision, calibration=data)
    assert relative(fast(*inputs), model(*inputs)) < (0.06 if data else 1e-5)
    check_on_board(fast, inputs, target, tmp_path)


@needs_board
@pytest.mark.long
def test_every_kind_of_kernel_with_32_bit_addresses(tmp_path):
    everything, inputs = Everything(), (torch.randn(2, 3, 30, 27), torch.randint(7, (2, 19)))

    def model(image, ids):
        results = *everything(image, ids), (ids << 40) // 7 % 1000, image.sort(-1).values.sin()
        return torch.cat([x.float().flatten() for x in results])

    fast = tensmith.compile(model, inputs, target="cortex-m33")
    torch.testing.assert_close(fast(*inputs), model(*inputs))
    check_on_board(fast, inputs, "cortex-m33", tmp_path)


@needs_board
def test_numbers_made_of_sizes_have_64_bits(tmp_path):
    def model(x):
        n = x.shape[0]
        numbers = n**3, n * 10**6, n**3 // 10**7, n**3 % 1009, torch.sym_max(n**3, 2**31 - 5)
        return torch.stack([x[:2].long() + number for number in numbers])

    x, axes = torch.ones(3000), ({0: torch.export.Dim("n", min=2, max=4000)},)
    fast = tensmith.compile(model, (x[:9],), target="cortex-m33", dynamic_shapes=axes)
    assert torch.equal(fast(x), model(x))
    check_on_board(fast, [x], "cortex-m33", tmp_path)


@needs_board
def test_a_quantised_graph_keeps_its_scales_at_its_ends(tmp_path):
    x = torch.randn(1, 3, 9, 9)
    fast = tensmith.compile(Static(torch.uint8), (x,), target="cortex-m33", io="int8")
    check_on_board(fast, [x], "cortex-m33", tmp_path)
    stated = re.findall(
        r"#define \w+(?:SCALE|POINT) \(?([-\d.e]+)", (tmp_path / "model.h").read_text()
    )
    assert list(map(float, stated)) == pytest.approx([0.03, -8, 0.04, 0])


@needs_board
def test_entries_share_one_state_and_one_arena(tmp_path):
    footprint = compile_ledger("cortex-m33").export(tmp_path / "model.c")
    calls = "#define CALL use_ledger()\nstatic const char model_test_out_output[1];\n"
    (tmp_path / "model_test.h").write_text(LEDGER.read_text() + calls)
    failed_line, _, stack = boards.run(boards.link(tmp_path, "cortex-m33"), "cortex-m33")
    assert failed_line == 0 and 0 < stack <= footprint.stack


@needs_board
def test_the_harness_sees_a_wrong_byte(tmp_path):
    x = torch.arange(4, dtype=torch.int32)
    tensmith.compile(lambda x: x * 111, (x,), target="cortex-m33").export(
        tmp_path / "model.c", test_vector=[x]
    )
    vector = tmp_path / "model_test.h"
    vector.write_text(vector.read_text().replace("333", "332"))
    assert boards.run(boards.link(tmp_path, "cortex-m33"), "cortex-m33")[:2] == (0, 1)


def test_the_limits_hold_to_the_byte_and_the_peak_is_named(tmp_path):
    model = nn.Sequential(nn.Linear(8, 500), nn.Softmax(0), nn.Linear(500, 4))
    fast, path = (
        tensmith.compile(model, (torch.randn(30, 8),), target="cortex-m33"),
        tmp_path / "m.c",
    )
    needs = fast.export(path)
    assert fast.export(path, ram=needs.ram, flash=needs.flash) == needs
    for file in list(tmp_path.iterdir()):
        file.unlink()
    with pytest.raises(TensmithError, match=rf"needs .*\({needs.flash:,} bytes\) of flash"):
        fast.export(path, flash=needs.flash - 1)
    with pytest.raises(TensmithError, match=rf"needs .*\({needs.ram:,} bytes\) of RAM") as refusal:
        fast.export(path, ram=needs.ram - 1)
    assert re.search(r"58.6 KiB  float32 result of aten.*softmax", str(refusal.value))
    assert "960 B  float32 input 'input'" in str(refusal.value)
    assert not any(tmp_path.iterdir())


def test_the_part_has_limits_of_its_own(tmp_path):
    fast = tensmith.compile(torch.relu, (torch.ones(1 << 20),), target="imxrt700")
    with pytest.raises(
        TensmithError, match=r"not fit imxrt700: it needs at least 8.0 MiB .*7.5 MiB"
    ):
        fast.export(tmp_path / "model.c")


def test_a_call_that_interrupts_another_does_not_share_its_arena(tmp_path):
    fast = tensmith.compile(torch.relu, (torch.ones(3),), target="cortex-m33")
    fast.export(tmp_path / "model.c")
    text = """
        #include "model.c"
        #include <stdio.h>
        int main(void) {
          float x[3] = {0}, y[3];
          char *const memory = take_memory(1); /* as the interrupted call has */
          const int during = model_run(x, y, 0);
          return_memory(memory);
          return printf("%d %d", during == TENSMITH_NO_MEMORY, model_run(x, y, 0)) < 0;
        }
    """
    assert run_c(tmp_path, text) == b"1 0"


def test_only_c_is_written(tmp_path):
    fast = tensmith.compile(torch.relu, (torch.ones(3),), target="cortex-m55")
    with pytest.raises(TensmithError, match=r"cannot load a .tsm file"):
        fast.save(tmp_path / "model.tsm")
    with pytest.raises(TensmithError, match=r"must end in .c$"):
        fast.export(tmp_path / "model.so")
    with pytest.raises(TensmithError, match="ram must be a positive number of bytes, got '1M'"):
        fast.export(tmp_path / "model.c", ram="1M")
