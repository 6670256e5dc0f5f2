import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tensmith import TensmithError
from tensmith.cli.shapes import DTYPES, parse_input_shape
from tensmith.models.inputs import inputs_for
from tensmith.models.shapes import InputShape, spell_shape


@settings(derandomize=True, deadline=None, max_examples=50)
@given(
    st.sampled_from([None, "x", "input_ids", "attention_mask", "position_ids"]),
    st.lists(st.integers(1, 9), max_size=4).map(tuple),
    st.sampled_from(DTYPES),
)
def test_any_spelled_shape_gives_such_a_tensor(name, shape, dtype):
    parsed = parse_input_shape(f"{f'{name}=' if name else ''}{spell_shape(shape)}:{dtype}")
    assert parsed == InputShape(name, shape, dtype)
    args, kwargs = inputs_for(lambda *args, **kwargs: None, [parsed])
    (tensor,) = *args, *kwargs.values()
    assert (tensor.shape, tensor.dtype) == (shape, getattr(torch, dtype))
    assert tensor.is_contiguous()


@pytest.mark.parametrize(
    "text", ["", "x", "1x", "=1", "1x-2", "1x0", "1x2:float", "1x2\n", "99999x99999", "9" * 5000]
)
def test_a_bad_shape_is_refused(text):
    with pytest.raises(TensmithError):
        parse_input_shape(text)


def test_tokens_fit_the_table_and_masks_have_some_padding():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table = torch.nn.Embedding(7, 2)

        def forward(self, input_ids, attention_mask, scale): ...

    shapes = map(parse_input_shape, ["4x64", "scale=3", "attention_mask=2x8"])
    (tokens,), named = inputs_for(Model(), list(shapes))
    assert tokens.dtype == torch.int64
    assert tokens.unique().tolist() == list(range(7))
    assert named["attention_mask"].tolist() == [[1] * 6 + [0] * 2] * 2
    assert named["scale"].dtype == torch.float32
