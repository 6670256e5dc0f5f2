"""`export`, and the C programs that call what it writes."""

import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from networks import Convnet, Encoder, images, relative, sentences
from runtime.handmade import on_small_disk, run_python
from shipping.machines import (
    LEDGER,
    STRICT,
    assert_portable,
    compile_ledger,
    dynamic_section,
    run_c,
    run_vector,
)
from standalone import SANITIZING, UNRANDOMISED, ZIG
from torch import nn
from torch.export import Dim

import tensmith
from tensmith import TensmithError

PRELUDE = """
#undef NDEBUG
#include <assert.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
"""
CHECKED = {"compiler": (*SANITIZING, *STRICT), "runner": UNRANDOMISED}


@pytest.fixture(scope="module")
def encoder():
    torch.manual_seed(0)
    model, inputs = Encoder(), sentences(2)
    return tensmith.compile(model, inputs), inputs, model(*inputs)


@pytest.mark.parametrize(
    "compiler",
    [
        ("cc", *STRICT),
        ("cc", *STRICT, "-std=c11", "-O3", "-march=native", "-ffp-contract=fast"),
        (
            *ZIG,
            *STRICT,
            "-O2",
            "-g0",
            "-ffp-contract=on",
            "-fassociative-math",
            "-fno-signed-zeros",
            "-freciprocal-math",
        ),
    ],
    ids=["plain", "aggressive", "clang"],
)
@pytest.mark.sample(1)
def test_the_flags_of_a_program_change_no_bit(encoder, compiler, tmp_path):
    fast, inputs, reference = encoder
    fast.export(tmp_path / "model.c", test_vector=inputs)
    result, expected = run_vector(tmp_path / "model.c", compiler=compiler)
    assert result.tobytes() == expected.tobytes() == fast(*inputs).numpy().tobytes()
    assert relative(result.copy(), reference.flatten()) < 1e-5


@pytest.mark.parametrize("flag", ["-ffast-math", "-ffinite-math-only"])
def test_fast_math_is_refused(encoder, flag, tmp_path):
    encoder[0].export(tmp_path / "model.c")
    command = ["cc", flag, "-E", "model.c", "-o", "model.i"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode and "-fno-fast-math" in done.stderr


def test_a_shared_library_offers_only_its_interface(encoder, tmp_path):
    fast, inputs, _ = encoder
    fast.export(library := tmp_path / "encoder.so", test_vector=inputs)
    assert_portable(library)
    assert dynamic_section(library)[1] == {
        *("encoder_run", "encoder_measure", "encoder_message"),
        *("tensmith_parallel_for", "tensmith_clock"),  # the pool, which all models share
    }
    result, expected = run_vector(library)
    assert result.tobytes() == expected.tobytes()


@pytest.mark.needs("c++")
def test_a_header_serves_cpp(encoder, tmp_path):
    encoder[0].export(tmp_path / "model.so")
    text = "#include \"model.h\"\nint main() { return *model_message(TENSMITH_OK) != 'n'; }"
    run_c(tmp_path, text, "model.so", compiler=("c++", *STRICT))


@pytest.mark.parametrize("suffix", [".c", ".so"])
def test_two_models_share_a_program_and_a_pool(suffix, tmp_path):
    x = torch.randn(24, 128)
    for name in ("first", "second"):
        model = nn.Sequential(nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 16))
        tensmith.compile(model, (x,), threads=3).export(tmp_path / (name + suffix), test_vector=[x])
    text = """
        #include <dirent.h>
        #include "first.h"
        #include "second.h"
        #include "first_test.h"
        #include "second_test.h"
        static void *repeat(void *unused) {
          for (int n = 0; n < 200; n++) {
            float y[FIRST_OUT_OUTPUT_COUNT];
            assert(!first_run(first_test_in_input, y, 0));
            assert(!memcmp(y, first_test_out_output, sizeof y));
            assert(!second_run(second_test_in_input, y, 0));
            assert(!memcmp(y, second_test_out_output, sizeof y));
          }
          return unused;
        }
        int main(void) {
          assert(*first_test_out_output != *second_test_out_output);
          repeat(0);
          int threads = -2;
          for (DIR *tasks = opendir("/proc/self/task"); readdir(tasks);) threads++;
          printf("%d", threads);
          pthread_t callers[4];
          for (int n = 0; n < 4; n++) pthread_create(callers + n, 0, repeat, 0);
          for (int n = 0; n < 4; n++) pthread_join(callers[n], 0);
        }
    """
    assert run_c(tmp_path, PRELUDE + text, "first" + suffix, "second" + suffix) == b"3"


@pytest.mark.needs("musl-gcc")
def test_a_library_loads_under_musl_and_survives_a_fork(encoder, tmp_path):
    fast, inputs, _ = encoder
    fast.export(tmp_path / "model.so", test_vector=inputs)
    arguments = ", ".join(re.findall(r"model_test_in_\w+", (tmp_path / "model_test.h").read_text()))
    text = f"""
        #include <dirent.h>
        #include <dlfcn.h>
        #include <sys/wait.h>
        #include <unistd.h>
        #include "model.h"
        #include "model_test.h"
        static int call_and_count_threads(__typeof__(model_run) *run) {{
          static float y[MODEL_OUT_OUTPUT_COUNT];
          assert(!run({arguments}, y, &(tensmith_options){{.threads = 2}}));
          assert(!memcmp(y, model_test_out_output, sizeof y));
          int threads = -2;
          for (DIR *tasks = opendir("/proc/self/task"); readdir(tasks);) threads++;
          return threads;
        }}
        int main(void) {{
          void *library = dlopen("{tmp_path}/model.so", RTLD_NOW);
          if (!library) return fputs(dlerror(), stderr), 1;
          int status, threads = call_and_count_threads(dlsym(library, "model_run"));
          if (!fork()) _exit(call_and_count_threads(dlsym(library, "model_run")));
          wait(&status);
          printf("%d %d", threads, WEXITSTATUS(status));
        }}
    """
    assert run_c(tmp_path, PRELUDE + text, compiler=("musl-gcc",)) == b"2 2"


def test_the_default_threads_follow_the_quota(tmp_path):
    """The program reads its /proc from a folder of ours."""
    x = torch.ones(1 << 18)
    tensmith.compile(lambda x: x.abs().sqrt(), (x,)).export(tmp_path / "m.c")
    (tmp_path / "cgroup").write_text("0::/\n")
    (tmp_path / "mountinfo").write_text(f"1 2 0:3 / {tmp_path} rw - cgroup2 none rw\n")
    (tmp_path / "cpu.max").write_text("150000 100000\n")
    text = """
        #define _GNU_SOURCE
        #include <stdio.h>
        #include <string.h>
        #define fopen(path, mode) fopen(strrchr(path, '/') + 1, mode)
        #include "m.c"
        int main(void) { return chdir(FOLDER) || printf("%d", count_threads(0)) < 0; }
    """
    assert run_c(tmp_path, text, f'-DFOLDER="{tmp_path}"') == b"1"


def test_a_library_can_be_unloaded_and_replaced(tmp_path):
    x = torch.ones(1 << 18)
    for factor in (2, 3):
        (tmp_path / str(factor)).mkdir()
        fast = tensmith.compile(lambda x, n=factor: x.abs().sqrt() * n, (x,), threads=3)
        fast.export(tmp_path / str(factor) / "m.so")
    script = """
        import _ctypes, ctypes, os, sys, time, numpy
        os.chdir(sys.argv[1])
        x, y = numpy.ones((2, 1 << 18), "float32")
        alone = len(os.listdir("/proc/self/task"))
        for factor, pause in (("2", 0), ("3", 0.05)):
            os.replace(f"{factor}/m.so", "m.so")
            library = ctypes.CDLL("./m.so")
            library.m_run(x.ctypes, y.ctypes, None)
            print(y[-1], len(os.listdir("/proc/self/task")) - alone, end=" ")
            time.sleep(pause)  # for the workers to fall asleep
            _ctypes.dlclose(library._handle)
            while len(os.listdir("/proc/self/task")) > alone:
                time.sleep(0.001)
    """
    assert run_python(script, tmp_path) == "2.0 2 3.0 2"


def test_a_vector_goes_with_its_model(encoder, tmp_path):
    fast, inputs, _ = encoder
    fast.export(tmp_path / "m.c", test_vector=inputs)
    with pytest.raises(TensmithError, match=r"m_test.h': it exists"):
        fast.export(tmp_path / "m_test.c")
    fast.export(tmp_path / "m.c")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m.c", "m.h"]


class Tally(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.total = nn.Buffer(torch.arange(5.0) * 10), nn.Buffer(torch.ones(2))

    def forward(self, ids, seen):
        values = self.table[ids]
        self.total += values.sum(0)
        seen += 1
        return {"values": values.cumsum(0) * values.sum(), "total": self.total + 0}


def test_sizes_state_arenas_and_error_codes(tmp_path):
    inputs = torch.zeros(3, 2, dtype=torch.int64), torch.zeros(1, dtype=torch.int32)
    fast = tensmith.compile(Tally(), inputs, dynamic_shapes=({0: Dim("rows", max=9)}, None))
    fast.export(tmp_path / "tally.c")
    text = """
        #include "tally.h"
        int main(void) {
          int64_t ids[] = {1, 2, 3, 4};
          int32_t seen = 0;
          float values[4], total[TALLY_OUT_TOTAL_COUNT];
          tally_state state = {0};
          assert(tally_run(2, ids, &seen, values, total, &state, 0) == TENSMITH_BAD_ARGUMENT);
          tally_reset(&state);
          assert(!tally_run(2, ids, &seen, values, total, &state, 0));
          assert(values[0] == 1000 && values[3] == 6000 && total[0] == 41 && total[1] == 61);

          tally_needs needs;
          assert(!tally_measure(2, 2, &needs));
          assert(needs.out_values[0] == 2 && needs.out_values[1] == 2 && needs.out_total[0] == 2);
          char *memory = malloc(needs.arena_bytes + 1);
          tensmith_options own = {memory + 1, needs.arena_bytes, 2};
          assert(!tally_run(2, ids, &seen, values, total, &state, &own) && total[0] == 81);

          #define FAILS(code, ...) assert(tally_run(__VA_ARGS__) == TENSMITH_##code)
          FAILS(BAD_SIZE, TALLY_N_ROWS_MAX + 1, ids, &seen, values, total, &state, 0);
          FAILS(BAD_SIZE, TALLY_N_ROWS_MIN - 1, ids, &seen, values, total, &state, 0);
          FAILS(BAD_ARGUMENT, 2, 0, &seen, values, total, &state, 0);
          FAILS(BAD_ARGUMENT, 2, ids, &seen, values, total, 0, 0);
          FAILS(BAD_ARGUMENT, 1, (void *)((char *)ids + 1), &seen, values, total, &state, 0);
          FAILS(BAD_ARGUMENT, 2, ids, &seen, values, total, &state, &(tensmith_options){0, 0, -1});
          FAILS(OVERLAP, 2, ids, &seen, values, values + 2, &state, 0);
          FAILS(OVERLAP, 2, ids, &seen, values, (void *)(memory + 16), &state, &own);
          own.arena_bytes--;
          FAILS(SMALL_ARENA, 2, ids, &seen, values, total, &state, &own);
          ids[3] = 5;
          const int code = tally_run(2, ids, &seen, values, total, &state, 0);
          assert(code > 0 && seen == 2 && state.state_total[0] == 81);
          puts(tally_message(code)), puts(tally_message(code + 100));
          free(memory);
        }
    """
    own, unknown = run_c(tmp_path, PRELUDE + text, "tally.c", **CHECKED).decode().splitlines()
    assert "out of range" in own and unknown == "unknown error code"


def test_entries_share_one_state_and_one_list_of_errors(tmp_path):
    fast = compile_ledger("native")
    fast.export(tmp_path / "model.c")
    assert fast.entries["append"].source.count("undo") and fast.entries["bump"].source.count("undo")
    text = LEDGER.read_text() + 'int main(void) { printf("%d", use_ledger()); }'
    assert run_c(tmp_path, PRELUDE + text, "model.c", **CHECKED) == b"0"
    with pytest.raises(TensmithError, match="a test vector is for a model with one entry"):
        fast.export(tmp_path / "model.c", test_vector=[torch.ones(())])


def test_a_result_of_a_computed_size_and_its_vector(tmp_path):
    x, mask = torch.arange(21.0).reshape(7, 3), torch.tensor([1, 0, 0, 1, 1, 0, 0]).bool()
    shapes = ({0: Dim("n", min=2, max=9)},) * 2
    fast = tensmith.compile(lambda x, mask: x[mask].T * 2, (x, mask), dynamic_shapes=shapes)
    fast.export(tmp_path / "m.c", test_vector=[x, mask])
    text = """
        #include "m.h"
        #include "m_test.h"
        int main(void) {
          m_needs needs;
          assert(!m_measure(M_TEST_N_N, 1, &needs));
          assert(needs.out_output[0] == 3 && needs.out_output[1] == 7 && needs.out_extents[0] == 1);
          float *y = malloc(3 * 7 * sizeof *y);
          int64_t extent;
          assert(!m_run(M_TEST_N_N, m_test_in_x, m_test_in_mask, y, &extent, 0));
          assert(extent == *m_test_out_extents);
          assert(sizeof m_test_out_output == 3 * extent * sizeof *y);
          assert(!memcmp(y, m_test_out_output, sizeof m_test_out_output));
          fwrite(y, sizeof *y, 3 * extent, stdout);
          assert(!m_run(2, m_test_in_x, m_test_in_mask + 1, y, &extent, 0) && extent == 0);
          assert(m_run(2, m_test_in_x, m_test_in_mask, y, 0, 0) == TENSMITH_BAD_ARGUMENT);
        }
    """
    assert run_c(tmp_path, PRELUDE + text, "m.c", **CHECKED) == (x[mask].T * 2).numpy().tobytes()
    assert "axis 1 of out_output in out_extents[0]" in (tmp_path / "m.h").read_text()


@pytest.mark.parametrize(
    "text", ["*/ #error no /*", 'a"\n#error no\n', "??/", "\\", "int", "__LINE__", "é\0\ud800", ""]
)
def test_names_stay_text(text, tmp_path):
    class Named(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleDict({"*/ x /*\\\n??/": nn.Embedding(4, 3)})

        def forward(self, given):
            (layer,) = self.layers.values()
            return {text: layer(given[text]), text + "!": given[text.upper() + "?"] + 1}

    given = {text: torch.tensor([1, 3]), text.upper() + "?": torch.ones(2)}
    fast = tensmith.compile(Named(), (given,))
    fast.export(tmp_path / '9 "lives*.c', test_vector=list(given.values()))
    for path in tmp_path.iterdir():
        assert path.read_bytes().isascii()
        command = ["cc", *STRICT, "-trigraphs", "-fsyntax-only", "-Wno-unused", "-xc", path]
        subprocess.run(command, check=True)
    assert "int model_9_lives_run(" in (tmp_path / '9 "lives*.h').read_text()


def test_a_test_vector_keeps_every_bit(tmp_path):
    x = torch.tensor([0.1, -0.0, 1e-45, 3.4e38, torch.inf, -torch.inf, 1 / 3])
    inputs = x, x.double() / 3, x.bfloat16(), torch.tensor([-(2**63), 2**63 - 1]), x > 0
    tensmith.compile(lambda *xs: xs[0] + 1, inputs).export(tmp_path / "m.c", test_vector=inputs)
    names = re.findall(r"m_test_in_\w+", (tmp_path / "m_test.h").read_text())
    writes = "".join(f"fwrite({name}, sizeof {name}, 1, stdout);" for name in names)
    text = f'{PRELUDE}#include "m_test.h"\nint main(void) {{ {writes} }}'
    assert run_c(tmp_path, text) == b"".join(x.view(torch.uint8).numpy().tobytes() for x in inputs)


@pytest.mark.long
def test_int8_ends_have_their_scales_in_the_header(tmp_path):
    model, x, data = Convnet(), images(2), [images(2) for _ in range(8)]
    fast = tensmith.compile(model, (x,), precision="int8", calibration=data, io="int8")
    fast.export(tmp_path / "model.so", test_vector=[x])
    codes, expected = run_vector(tmp_path / "model.so", np.int8)
    assert codes.tobytes() == expected.tobytes()
    macros = dict(
        re.findall(r"#define MODEL_(\w+) \(?([-\d.e]+)", (tmp_path / "model.h").read_text())
    )
    scale, zero = (np.float32(macros[f"OUT_OUTPUT_{x}"]) for x in ("SCALE", "ZERO_POINT"))
    assert np.array_equal((codes - zero) * scale, fast(x).flatten())
    assert relative(fast(x), model(x)) < 0.06
    assert "const int8_t *in_image, int8_t *out_output" in (tmp_path / "model.h").read_text()


def test_mistakes_leave_the_folder_as_it_was(encoder, tmp_path):
    fast, (ids, mask), _ = encoder
    (tmp_path / "mine.h").write_text("int mine;")
    for name, options, message in [
        ("model.tsm", {}, "must end in .c or .so"),
        ("mine.c", {}, "mine.h': it exists, and Tensmith did not write it"),
        ("nowhere/model.c", {}, "folder"),
        ("m" * 300 + ".c", {}, "too long"),
        ("model.c", {"ram": 1 << 20}, "ram is a limit for a microcontroller"),
        ("model.c", {"test_vector": [ids]}, "input tensors: 2 here"),
        ("model.c", {"test_vector": [ids, mask.float()]}, "int64"),
        ("model.c", {"test_vector": [ids + 200, mask]}, "out of range"),
    ]:
        with pytest.raises(TensmithError, match=message):
            fast.export(tmp_path / name, **options)
    assert [(x.name, x.read_text()) for x in tmp_path.iterdir()] == [("mine.h", "int mine;")]


@pytest.mark.long
def test_a_full_disk_keeps_the_old_pair_of_files(tmp_path):
    script = """
        import os, sys, tensmith, torch
        os.chdir(sys.argv[1])
        tensmith.compile(torch.relu, (torch.ones(3),)).export("m.c")
        before = {name: open(name).read() for name in os.listdir()}
        try:
            tensmith.compile(torch.nn.Linear(300, 300), (torch.ones(300),)).export("m.c")
        except tensmith.TensmithError as error:
            print(error, before == {name: open(name).read() for name in os.listdir()})
    """
    output = run_python(script, tmp_path, launcher=on_small_disk(tmp_path, "size=256k"))
    assert output == "cannot write 'm.c': No space left on device True"


@pytest.mark.needs("cmake", "make")
def test_the_example(tmp_path):
    model, x = Convnet(), images(1)
    tensmith.compile(model, (x,)).export(tmp_path / "model.c")
    source = Path(__file__).parents[2] / "examples" / "c_program"
    for arguments in (
        ["-S", source, "-B", "build", f"-DMODEL_DIR={tmp_path}"],
        ["--build", "build"],
    ):
        subprocess.run(["cmake", *arguments], cwd=tmp_path, check=True)
    x.numpy().tofile(tmp_path / "image.bin")
    output = subprocess.check_output(
        [tmp_path / "build/classify", tmp_path / "image.bin"], text=True
    )
    best, score = re.fullmatch(r"class (\d+), score (\S+)\n", output).groups()
    assert int(best) == model(x).argmax() and float(score) == pytest.approx(
        model(x).max().item(), 1e-4
    )
