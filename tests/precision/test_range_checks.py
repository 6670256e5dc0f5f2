"""What a fixed range would ruin fails the call."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from networks import relative
from precision.test_pt2e import rounded
from shipping.machines import run_c
from torch import nn

import tensmith
from tensmith import TensmithError
from tensmith.cli import main

FAR, NAN = "over a tenth of", "a NaN"


def network():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 4, 3)).eval()


def pictures(count=1):
    return torch.rand(count, 3, 12, 12)


def quantised(model, count=1, **options):
    options.setdefault("calibration", [pictures(count) for _ in range(8)])
    return tensmith.compile(model, (pictures(count),), precision="int8", **options)


def with_pixel(x, value):
    x = x.clone()
    x[-1, :, 5, 5] = value
    return x


def assert_guarded(run, x):
    run(with_pixel(x, 1e30))
    last_is_far = torch.cat([x[:-1], x[-1:] * 255])
    cases = (last_is_far, FAR), (x * -255, FAR), (with_pixel(x, torch.nan), NAN)
    for bad, words in (*cases, (with_pixel(x, -torch.inf), "an infinity")):
        with pytest.raises(TensmithError, match=f"{words}.*range_check=False"):
            run(bad)
    run(x)


def test_a_model_its_file_and_its_c_refuse_what_the_range_would_ruin(tmp_path):
    fast = quantised(network(), 16)
    assert fast.plan[0].name == "quantize" and fast.plan[1].name.endswith("_int8")
    assert_guarded(fast, pictures(16))
    fast.save(tmp_path / "m.tsm")
    loaded = tensmith.load(tmp_path / "m.tsm")
    assert_guarded(lambda x: loaded(x.numpy()), pictures(16))

    fast.export(tmp_path / "m.c")
    text = """
        #include <stdio.h>
        #include "m.h"
        static float x[M_IN_INPUT_COUNT], y[M_OUT_OUTPUT_COUNT];
        int main(void) {
          if (m_run(x, y, 0)) return 1;
          for (int n = 0; n < M_IN_INPUT_COUNT; n++) x[n] = 255;
          return puts(m_message(m_run(x, y, 0))) < 0;
        }
    """
    assert FAR.encode() in run_c(tmp_path, text, "m.c")


@pytest.mark.parametrize(
    "options",
    [
        {"io": "int8"},
        {"target": "ethos-u55-128", "delegate": True},
        {"dynamic_shapes": ({0: torch.export.Dim("batch", max=4)},)},
    ],
    ids=["io", "npu", "dynamic"],
)
def test_other_builds_check_too(options):
    assert_guarded(quantised(network(), 2, **options), pictures(2))


def test_the_check_is_where_float_layers_end():
    net = network()
    fast = quantised(lambda x: net(nn.functional.instance_norm(x)))
    x = pictures() * 255  # which the norm takes care of
    assert relative(fast(x), net(nn.functional.instance_norm(x))) < 0.03
    with pytest.raises(TensmithError, match=NAN):
        fast(with_pixel(x, torch.nan))
    with pytest.raises(TensmithError, match=FAR):
        quantised(net, keep_float=["0"])(x)


def test_a_small_input_is_not_lost_in_a_concatenation():
    def model(a, b):
        return rounded(torch.cat([a, b], 1), 0.01, 0)

    with pytest.raises(TensmithError, match=f"{FAR} input 'b'"):
        tensmith.compile(model)(torch.rand(1, 95), torch.rand(1, 5) + 100)


def test_a_nan_that_the_model_makes_is_refused_unless_it_drops_it():
    def model(x, drops):
        x = rounded(x, 0.01, 0)
        return rounded(torch.where(drops & (x <= 0), 0, x.sqrt()), 0.01, 0)

    fast, x = tensmith.compile(model), torch.linspace(-1, 1, 20)
    assert fast(x, torch.tensor(True)).equal(model(x, torch.tensor(True)))
    with pytest.raises(TensmithError, match=NAN):
        fast(x, torch.tensor(False))


def test_the_rule_on_any_counts():
    fast = tensmith.compile(lambda x: rounded(x, 0.5, 0))

    @settings(max_examples=60)
    @given(st.lists(st.integers(0, 9), min_size=3, max_size=3), st.randoms(use_true_random=True))
    def agrees(counts, random):
        x = torch.full((3, 67), 4 * 64.0)
        for row, count in zip(x, counts, strict=True):
            row[random.sample(range(67), count)] = random.choice([-257, 257, 3e38])
        if max(counts) <= 6:
            assert fast(x).equal(rounded(x.clamp(-999, 999), 0.5, 0))
        else:
            with pytest.raises(TensmithError, match=FAR):
                fast(x)

    agrees()


def test_errors_are_still_measured_on_samples_that_a_call_refuses():
    data = [pictures() for _ in range(8)]
    data[3] *= 255  # the one that is held out
    assert quantised(network(), calibration=data, max_error=2.0).report().error > 0.9


def test_the_check_can_be_switched_off(tmp_path):
    model, x = network(), pictures() * 255
    assert quantised(model, range_check=False)(with_pixel(x, torch.nan)).isfinite().all()

    torch.export.save(torch.export.export(model, (x,)), tmp_path / "m.pt2")
    np.save(tmp_path / "data.npy", pictures(3).numpy() / 1000)
    command = f"compile {tmp_path}/m.pt2 --precision int8 --calibration {tmp_path}/data.npy -o"
    assert main([*command.split(), f"{tmp_path}/checked.tsm"]) == 0  # though the example is far
    assert main([*command.split(), f"{tmp_path}/free.tsm", "--no-range-check"]) == 0
    assert np.isfinite(tensmith.load(tmp_path / "free.tsm")(x.numpy())).all()
    with pytest.raises(TensmithError, match="--no-range-check"):
        tensmith.load(tmp_path / "checked.tsm")(x.numpy())


def test_a_range_for_each_token_lets_an_infinity_spoil_its_token():
    model, x = nn.Linear(32, 8).eval(), torch.randn(4, 32)
    x[0, 3], x[1, 31], x[2, 0] = torch.inf, -torch.inf, torch.nan
    result = tensmith.compile(model, precision="int8")(x)
    assert not result[:3].isfinite().any() and relative(result[3], model(x)[3]) < 0.03
