"""The resampling, segment and special operators in int8, in C and beside an NPU."""

import numpy as np
import pytest
from networks import relative
from npu.oracles import delegated
from shipping.machines import run_vector
from sundries import Sundries, inputs

import tensmith

pytestmark = pytest.mark.long


@pytest.mark.needs("cc")
def test_in_int8_and_as_c(tmp_path):
    model, data = Sundries().eval(), [inputs() for _ in range(4)]
    fast = tensmith.compile(model, data[0], precision="int8", calibration=data)
    assert relative(fast(*data[0]), model(*data[0])) < 0.02
    fast.export(tmp_path / "model.c", test_vector=data[0])
    result, expected = run_vector(tmp_path / "model.c")
    np.testing.assert_allclose(result, expected, rtol=1e-5, atol=1e-6)


def test_beside_an_npu(tmp_path):
    model, given = Sundries().eval(), inputs()
    fast = delegated(model, inputs)
    assert relative(fast(*given), model(*given)) < 0.05
    with pytest.raises(tensmith.TensmithError, match="logcumsumexp"):
        fast.export(tmp_path / "model.pte", deferred=True)
