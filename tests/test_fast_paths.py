"""`nn.Transformer`'s layers against eager, whose fast paths change their results."""

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import tensmith
from tensmith.frontends.torch.tracer import Tracer

pytestmark = pytest.mark.filterwarnings("ignore:.*(nested|enable_nested_tensor)")


@pytest.fixture(autouse=True)
def inference():
    torch.compiler.reset()
    with torch.no_grad():
        yield


@pytest.fixture(params=["compile", "backend"])
def compile_whole(request):
    if request.param == "compile":
        return tensmith.compile
    return lambda model: torch.compile(model, backend="tensmith", options={"fallback": False})


def layer(heads=2, **settings):
    return nn.TransformerEncoderLayer(8, heads, 16, batch_first=True, **settings).eval()


def encoder(count=1, first=None, **settings):
    return nn.TransformerEncoder(first or layer(), count, **settings).eval()


def after(*lengths):
    return torch.arange(4) >= torch.tensor(lengths)[:, None]


HOLES = torch.tensor([[0, 1, 0, 0], [0, 0, 0, 0], [1, 0, 0, 1]]).bool()
PADDINGS = after(4, 2, 3), after(3, 0, 1), after(4, 4, 4), HOLES, HOLES | after(4, 0, 4)


def same(fast, model, *inputs):
    assert_close(fast(*inputs), model(*inputs), rtol=1e-4, atol=1e-5, equal_nan=True)


def test_an_encoder_gives_zeros_where_eager_drops_the_padding(compile_whole):
    normed, hooked = encoder(2, norm=nn.LayerNorm(8)), encoder(2)
    nn.init.normal_(normed.norm.bias)
    hooked.layers[1].linear2.register_forward_hook(lambda module, args, y: y * 2)

    def model(x, padding):
        by_hand = normed.layers[1](normed.layers[0](x, None, padding), None, padding)
        return normed(x, None, padding), hooked(x, src_key_padding_mask=padding), by_hand

    fast, x = compile_whole(model), torch.randn(3, 4, 8)
    assert not model(x, PADDINGS[0])[1][1, 2:].any()
    for padding in PADDINGS:
        same(fast, model, x, padding)
    same(fast, model, x.masked_fill(PADDINGS[0][..., None], torch.nan), PADDINGS[0])


def test_an_encoder_keeps_the_padding_where_eager_does(compile_whole):
    plain, odd, stock = encoder(enable_nested_tensor=False), encoder(1, layer(1)), encoder()
    early = encoder(1, layer(norm_first=True, activation="gelu"))
    causal = torch.ones(4, 4).triu(1).bool()

    def model(x, padding):
        return *(e(x, None, padding) for e in (plain, odd, early)), stock(x, causal, padding, True)

    fast, x = compile_whole(model), torch.randn(3, 4, 8)
    for padding in PADDINGS:
        same(fast, model, x, padding)


def test_an_encoder_that_does_not_check_its_mask_counts_it():
    model, x = encoder(mask_check=False), torch.randn(3, 4, 8)
    fast = tensmith.compile(model.forward)
    for padding in PADDINGS:
        same(fast, model, x, None, padding)


def test_a_subclass_that_calls_the_stock_encoder(compile_whole):
    class Pooled(nn.TransformerEncoder):
        def forward(self, x, padding):
            return super().forward(x, src_key_padding_mask=padding).mean(1)

    model = Pooled(layer(), 1).eval()
    same(compile_whole(model), model, torch.randn(3, 4, 8), PADDINGS[0] * -1.0)


def test_padding_with_dynamic_sizes():
    model, sizes = encoder(), {0: Dim("batch", max=8), 1: Dim("length", max=8)}
    inputs = torch.randn(3, 4, 8), None, PADDINGS[0]
    fast = tensmith.compile(model, inputs, dynamic_shapes=(sizes, None, sizes))
    build = fast.plan
    same(fast, model, torch.randn(2, 3, 8), None, after(1, 2)[:, :3])
    assert fast.plan is build


def test_attention_to_no_key_is_nan_only_on_the_fast_path(compile_whole):
    attention = nn.MultiheadAttention(8, 2, batch_first=True).eval()
    earlier = torch.ones(4, 4).tril(-1).bool()

    def model(x, padding):
        return (
            attention(x, x, x, padding, False)[0],
            attention(x, x, x, padding, True, earlier),
            attention(x, x, x, None, False, earlier, is_causal=True)[0],
            attention(x, x + 0, x, padding, False)[0],
            attention(x, x, x, torch.where(padding, -torch.inf, 0), False)[0],
        )

    fast, x = compile_whole(model), torch.randn(3, 4, 8)
    assert [y.isnan().any() for y in model(x, PADDINGS[1])[::3]] == [True, False]
    same(fast, model, x, PADDINGS[1])


def test_nothing_changes_with_the_fast_path_turned_off(compile_whole):
    stock = encoder()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        inputs = torch.randn(3, 4, 8), None, PADDINGS[1]
        same(compile_whole(stock), stock, *inputs)
    finally:
        torch.backends.mha.set_fastpath_enabled(True)


def test_a_model_with_no_side_effect_is_traced_once(compile_whole, monkeypatch):
    traces, trace, plain = [], Tracer.trace, nn.MultiheadAttention.forward
    monkeypatch.setattr(Tracer, "trace", lambda *a, **k: traces.append(1) or trace(*a, **k))
    attention = nn.MultiheadAttention(8, 2, batch_first=True).eval()

    def model(x):
        return attention(x, x, x)[0]

    same(compile_whole(model), model, torch.randn(3, 4, 8))
    assert len(traces) == 1 and nn.MultiheadAttention.forward is plain
