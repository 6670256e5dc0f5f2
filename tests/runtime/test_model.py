import re
from collections import UserDict

import numpy as np
import pytest
from runtime.handmade import (
    TENSOR,
    constant,
    lookup,
    lookup_inputs,
    lookup_model,
    named,
    offset_model,
    run_python,
    variants,
)

from tensmith import TensmithError
from tensmith.core.trees import Tree
from tensmith.runtime.model import load

INDEX, SCALE, PAIRS, GAIN = lookup_inputs(5)
EXPECTED = lookup(INDEX, SCALE, PAIRS, GAIN)
PAIR, MORE = (INDEX, SCALE), {"pairs": PAIRS, "gain": GAIN}


@pytest.fixture
def nested(saved):
    arguments = named(
        pair=Tree("tuple", (TENSOR, TENSOR, constant(None))),
        mode=constant(1),
        more=named(pairs=TENSOR, limit=constant(float("nan")), gain=TENSOR),
    )
    results = Tree("dict", (Tree("list", (TENSOR, constant("ok"))), TENSOR), ("y", 3))
    return load(saved(lookup_model(), arguments=arguments, results=results), threads=4)


def test_by_position_and_by_name(saved):
    model = load(saved(lookup_model()))
    for result in (model(*PAIR, PAIRS, GAIN), model(INDEX, gain=GAIN, pairs=PAIRS, scale=SCALE)):
        assert type(result) is tuple
        np.testing.assert_array_equal(result[0], EXPECTED)
    assert model.plan == variants(lookup_model())[0].plan.steps


def test_dlpack_in_and_one_array_out(saved):
    class Foreign:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    model = load(saved(offset_model(), arguments=named(self=TENSOR)))
    x = np.arange(6, dtype=np.float32).reshape(3, 2).T
    np.testing.assert_array_equal(model(self=Foreign(x)), x + 1, strict=True)
    with pytest.raises(TensmithError, match="input 'x' cannot be read by DLPack"):
        model(Foreign(x.astype(object)))


def test_nesting_and_constants(nested):
    for result in (
        nested(PAIR, more=MORE),
        nested([*PAIR, None], np.int64(1), UserDict(gain=GAIN, limit=np.nan, pairs=PAIRS)),
    ):
        np.testing.assert_array_equal(result["y"].pop(0), EXPECTED)
        assert result == {"y": ["ok"], 3: 4}


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((PAIR, 1, MORE, 0), {}, "takes 3 arguments (pair, mode, more), but got 4"),
        ((PAIR,), {}, "argument 'more' is missing"),
        ((PAIR, 1, MORE), {"less": 0}, "unknown argument 'less'"),
        ((PAIR, 1, MORE), {"mode": 1}, "argument 'mode' twice"),
        ((PAIR, 2, MORE), {}, "argument mode was fixed at 1 when the model was compiled, got 2"),
        ((PAIR, True, MORE), {}, "got True"),
        ((PAIR, INDEX, MORE), {}, "got ndarray"),
        (((*PAIR, 0), 1, MORE), {}, "argument pair[2] was fixed at None"),
        ((PAIR[:1], 1, MORE), {}, "argument pair: expected a tuple of 3, got a tuple of 1"),
        ((INDEX[:2], 1, MORE), {}, "argument pair: expected a tuple of 3, got ndarray"),
        ((PAIR, 1, {"pairs": PAIRS}), {}, "argument more['gain'] is missing"),
        ((PAIR, 1, MORE | {"z": 0}), {}, "got a dict with keys ['pairs', 'gain', 'z']"),
    ],
)
def test_wrong_arguments(nested, args, kwargs, message):
    with pytest.raises(TensmithError, match=re.escape(message)):
        nested(*args, **kwargs)


def test_a_bare_process_loads_runs_and_forks(saved):
    script = """
        import os, sys
        import numpy as np
        from tensmith.runtime.model import load

        model = load(sys.argv[1], threads=2)

        def right(value):  # The arena is large, so it is a mapping that a fork must not share.
            index, ones = np.full(300_000, value), np.ones(600_000, np.float32)
            results = (model(index, ones[::2], ones, np.float32(0))[0] for _ in range(3))
            return all((y == value + 0.5).all() for y in results)

        assert right(0)
        if os.fork() == 0:
            os._exit(0 if right(1) and len(os.listdir("/proc/self/task")) == 2 else 1)
        assert right(2) and os.wait()[1] == 0
        print(*{"torch", "rich", "platformdirs", "tensmith.targets"} & sys.modules.keys())
    """
    assert run_python(script, saved(lookup_model()), PATH="", CC="missing") == ""
