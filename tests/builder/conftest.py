import numpy as np
import pytest

from tensmith import builder
from tensmith.builder import ops


@pytest.fixture(params=["cpu", "reference"])
def device(request):
    return request.param


@pytest.fixture
def compute(device):
    """Runs a function of tensors on arrays, with a stream for each argument and result."""

    def run(function, *arrays):
        ir = builder.Ir()
        with ir.main_graph:
            inputs = [builder.h2d_stream(x.shape, x.dtype) for x in arrays]
            results = function(*map(ops.host_load, inputs))
            outputs = [builder.d2h_stream(y.shape, y.dtype) for y in results]
            for stream, y in zip(outputs, results, strict=True):
                ops.host_store(stream, y)
        with builder.Session(ir, device) as session:
            given = session.run(dict(zip(inputs, arrays, strict=True)))
        return [given[stream] for stream in outputs]

    return run


@pytest.fixture
def rng():
    return np.random.default_rng(0)
