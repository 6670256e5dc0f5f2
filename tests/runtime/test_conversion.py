import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from tensmith import TensmithError
from tensmith.runtime.conversion import converted
from tensmith.runtime.manifest import TensorSpec

TYPES = st.sampled_from(
    ["bool", "int8", "uint8", "int32", "int64", "uint64", "float16", "float32", "float64"]
)


@given(TYPES.flatmap(lambda x: arrays.arrays(x, 2)), TYPES)
def test_a_conversion_is_made_exactly_when_it_changes_no_value(array, dtype):
    with np.errstate(all="ignore"):  # Python compares integers with floats exactly.
        pairs = zip(array.tolist(), array.astype(dtype).tolist(), strict=True)
    is_exact = all(a == b or (a != a and b != b) for a, b in pairs)
    try:
        assert converted(array, TensorSpec("x", dtype, (2,))).dtype == dtype and is_exact
    except TensmithError:
        assert not is_exact
