"""Whatever cannot be allocated is a MemoryError, and harms nothing."""

import functools

import numpy as np
import pytest
from runtime.handmade import counter_model, make_artifact, offset_model, run_python

import tensmith
from tensmith.runtime.manifest import SizeRange, TensorSpec

# The start of each script below.
TOOLS = """
        import contextlib, pickle, resource, sys
        from pathlib import Path
        import numpy as np
        import tensmith

        @contextlib.contextmanager
        def with_room(megabytes):
            used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
            limits = resource.getrlimit(resource.RLIMIT_AS)
            resource.setrlimit(resource.RLIMIT_AS, (used + (megabytes << 20), limits[1]))
            try:
                yield
            except MemoryError:
                print("refused")
            finally:
                resource.setrlimit(resource.RLIMIT_AS, limits)
"""


@functools.cache
def greedy_model():
    """Its inputs' lengths are the logarithms of its arena, its scratch and its output's sides."""
    text = """
    tsm_int tensmith_run(tsm_context *context) {
      *context->arena = 3, *context->scratch = 4;
      *(float *)context->tensors[3] = *context->arena + *context->scratch;
      return 0;
    }
    tsm_int tensmith_measure(const tsm_int *sizes, tsm_int *out) {
      out[0] = 1ul << sizes[0], out[1] = 64ul << sizes[1];
      out[2] = sizes[0], out[3] = sizes[1], out[4] = sizes[2];
      out[5] = out[6] = 1ul << sizes[2];
      return 0;
    }"""
    names = "arena", "scratch", "side"
    return make_artifact(
        text,
        tuple(TensorSpec(name, "bool", (name,)) for name in names),
        (TensorSpec("y", "float32", ("2**side", "2**side")),),
        sizes=tuple(SizeRange(name, 0, 63) for name in names),
        arena_bytes=1 << 63,
    )


@pytest.mark.parametrize(
    "lengths",
    [(60, 0, 0), (63, 0, 0), (0, 50, 0), (0, 56, 0), (0, 0, 28), (0, 0, 31), (0, 0, 62)],
    ids=str,
)
def test_sizes_beyond_any_machine(saved, lengths):
    model = tensmith.load(saved(greedy_model()), threads=4)
    for _ in range(2):
        with pytest.raises(MemoryError):
            model(*(np.ones(length, bool) for length in lengths))
        assert model(*np.ones((3, 1), bool))[0, 0] == 7


def test_a_call_under_a_limit(saved):
    script = """
        model = tensmith.load(sys.argv[1], threads=1)
        for lengths in ((26, 0, 0), (0, 20, 0), (0, 0, 12)):
            inputs = [np.ones(length, bool) for length in lengths]
            with with_room(16):
                model(*inputs)
            print(model(*inputs)[0, 0])
    """
    assert run_python(TOOLS + script, saved(greedy_model())).split() == ["refused", "7.0"] * 3


def test_a_failed_call_keeps_the_state_and_ends_its_turn(saved, monkeypatch):
    def refuse(shape, dtype):
        raise MemoryError

    model, gate = tensmith.load(saved(counter_model())), np.array(0)
    assert model(gate) == 101
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(np, "empty", refuse)
        model(gate)
    assert model(gate) == 102


def test_mapping_a_file_and_unpickling_under_a_limit(saved):
    script = """
        with with_room(4):
            tensmith.load(sys.argv[1])
        pickled = pickle.dumps(tensmith.load(sys.argv[1]))
        with with_room(12):
            pickle.loads(pickled)
        print(pickle.loads(pickled)(np.array(0)))
    """
    path = saved(counter_model(8 << 20))
    assert run_python(TOOLS + script, path).split() == ["refused", "refused", "101"]


def test_loading_code_under_a_limit(saved):
    script = """
        from tensmith.runtime.tsm import read_artifact
        from tensmith.runtime.executable import Executable

        artifact = read_artifact(sys.argv[1])
        with with_room(1):
            Executable(artifact)
        print(Executable(artifact).run([np.zeros((2, 3), np.float32)])[0][0, 0])
    """
    text = '__attribute__((used, visibility("default"))) const char ballast[4 << 20] = {1};'
    large = offset_model(1, text)
    assert run_python(TOOLS + script, saved(large)).split() == ["refused", "1.0"]


def test_a_call_does_without_threads_that_cannot_start(saved):
    script = """
        import concurrent.futures.thread

        model = tensmith.load(sys.argv[1], threads=4)
        with with_room(2):
            print(model(np.array(0)))
        print(model(np.array(0)))
    """
    path = saved(counter_model(), may_not_end=True)
    assert run_python(TOOLS + script, path).split() == ["101", "102"]
