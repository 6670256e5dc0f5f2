"""FP8 in the builder. ml_dtypes is the oracle."""

import numpy as np
import pytest
import torch

import tensmith
from tensmith import TensmithError, builder
from tensmith.builder import Ir, Session, float8_143, float8_152, ops
from tensmith.builder.fp8_utils import host_pow2scale_cast_from_fp8, host_pow2scale_cast_to_fp8

FORMATS = (float8_143, float8_152)
CODES = np.arange(256, dtype=np.uint8)


@pytest.mark.parametrize(
    ("kind", "value", "scale", "clamps", "code"),
    [
        *(
            (float8_143, 0.75, scale, False, code)
            for scale, code in ((0, 0x3C), (-2, 0x2C), (1, 0x44))
        ),
        (float8_143, 250, 0, True, 0x7F),
        (float8_143, 250, 0, False, 0x80),
        (float8_143, 1.0625, 0, False, 0x40),
        (float8_143, 1.1875, 0, False, 0x42),
        (float8_143, 1 + 2**-4 + 2**-40, 0, False, 0x41),
        (float8_143, np.inf, 0, True, 0x80),
        (float8_143, -1e308, 31, True, 0xFF),
        (float8_152, 0.25, 0, False, 0x38),
        (float8_152, 0.25, -3, False, 0x2C),
        (float8_152, 70000, 0, True, 0x7F),
        (float8_152, 70000, 0, False, 0x80),
    ],
)
def test_known_bytes(kind, value, scale, clamps, code):
    result = host_pow2scale_cast_to_fp8(np.float64([value]), kind, scale, not clamps)
    assert result.dtype == kind.as_numpy() and result.view(np.uint8).tolist() == [code]


def test_a_round_trip_on_the_host_negates_the_scale():
    x = np.float32([[0.75, -96]])
    packed = host_pow2scale_cast_to_fp8(torch.from_numpy(x), float8_143, -2)
    back = host_pow2scale_cast_from_fp8(packed, builder.float16, 2)
    assert back.dtype == np.float16 and (back == x).all()
    for scale in (32, -33, 0.5):
        with pytest.raises(TensmithError, match="log2_scale"):
            host_pow2scale_cast_to_fp8(x, float8_143, scale)


@pytest.mark.parametrize("kind", FORMATS, ids=str)
@pytest.mark.parametrize("shape", [(), (1,), (0, 3), (3, 5, 17), (256,)], ids=str)
@pytest.mark.parametrize("transfers", [1, 2])
def test_a_stream_carries_every_byte(kind, shape, transfers, device):
    ir = Ir()
    ir.num_host_transfers = transfers
    with ir.main_graph:
        source, sink = builder.h2d_stream(shape, kind), builder.d2h_stream(shape, kind)
        ops.repeat(ir.create_graph(lambda: ops.host_store(sink, ops.host_load(source))), transfers)
    data = np.resize(np.roll(CODES, 128), (transfers,) * (transfers - 1) + shape)
    with Session(ir, device) as session:
        for given in (data, data.view(kind)):
            result = session.run({source: given})[sink]
            assert result.dtype == getattr(builder.dtypes, f"np_dtype_{kind}")
            assert result.shape == data.shape and result.tobytes() == data.tobytes()


def test_products_take_both_formats_and_a_scale_from_a_stream(compute, rng):
    x = rng.integers(-8, 9, (2, 4, 6, 20)).astype(np.float32)
    w = rng.integers(-7, 8, (20, 4, 3, 3)).astype(np.float32)

    def products(x, scale):
        kernel = builder.variable(w, float8_152, log2_scale=-2)
        return (
            ops.conv_pow2scaled(x, kernel, scale, padding=(1, 1, 1, 1)),
            ops.matmul_pow2scaled(x, kernel.reshape((20, -1)), scale),
        )

    convolved, multiplied = compute(products, x.astype(float8_143), np.int32(-3))
    expected = torch.conv2d(torch.from_numpy(x), torch.from_numpy(w), padding=1).numpy()
    assert convolved.dtype == multiplied.dtype == np.float16
    assert (convolved == np.float16(expected / 32)).all()
    assert (multiplied == np.float16(x @ w.reshape(20, -1) / 32)).all()
    with pytest.raises(TensmithError, match="log2_scale must be from -32 to 31"):
        compute(products, x.astype(float8_143), np.int32(32))


def test_fp8_weights_and_state_survive_a_file(tmp_path):
    ir = Ir()
    with ir.main_graph:
        kept = builder.variable(CODES, float8_152)
        ops.host_store(builder.d2h_stream([256], float8_152, "old"), kept)
        ops.var_updates.copy_var_update_(kept, ops.host_load(builder.h2d_stream([256], float8_152)))
    Session(ir).save(tmp_path / "m.tsm")
    loaded, new = tensmith.load(tmp_path / "m.tsm"), CODES[::-1].view(float8_152)
    assert [loaded(new)["old"].tobytes() for _ in range(2)] == [CODES.tobytes(), new.tobytes()]
