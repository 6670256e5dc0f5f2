import pytest
from gpu.harness import check
from sundries import Sundries, inputs


@pytest.mark.long
def test_resampling_segments_and_special_functions(interpreter):
    check(Sundries().eval(), *inputs())
