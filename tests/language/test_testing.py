"""`tensmith.testing`, on a clock that only the timed function moves."""

from types import SimpleNamespace

import pytest
import torch

from tensmith import TensmithError
from tensmith.testing import Benchmark, assert_close, do_bench, perf_report, timing


def test_do_bench(monkeypatch):
    def bench(**options):
        seconds, now = iter([99, 50, 1, 2, 6]), [0]
        monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: now[-1]))
        return do_bench(lambda: now.append(now[-1] + next(seconds)), rep=9000, **options)

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    assert bench() == 3000 and bench(return_mode="all") == [1000, 2000, 6000]
    assert bench(quantiles=[0.5, 0, 0.75]) == [2000, 1000, 4000]
    weight = SimpleNamespace(grad=1)
    assert bench(quantiles=[1], grad_to_none=[weight]) == 6000 and weight.grad is None
    with pytest.raises(TensmithError, match="return_mode must be one of"):
        bench(return_mode="best")
    with pytest.raises(TensmithError, match="from 0 to 1"):
        bench(quantiles=[50])


def test_assert_close():
    x = torch.tensor([1, torch.nan], requires_grad=True).bfloat16()
    assert_close(x, [1.009, float("nan")])
    assert_close(x, x * 2, rtol=lambda dtype: 0.5 * (dtype == torch.bfloat16))
    with pytest.raises(AssertionError, match="too far"):
        assert_close(x, [1.011, float("nan")], err_msg="too far")


@perf_report(Benchmark(["m", "n"], [2, (3, 4)], "gain", [1, 10], ["A", "B"], "area", {"extra": 1}))
def area(m, n, gain, extra):
    value = m * n * gain + extra
    return value if gain == 1 else (value, value - 1, value + 1)


def test_a_report_is_printed(capsys):
    area.run(print_data=True)
    assert capsys.readouterr().out == "area:\nm  n   A    B\n2  2   5   41\n3  4  13  121\n"


@pytest.mark.long
def test_a_report_is_saved(tmp_path):
    frame = area.run(save_path=tmp_path / "new", return_df=True)
    assert frame["B"].tolist() == [41, 121]
    assert (tmp_path / "new/area.csv").read_text().split() == ["m,n,A,B", "2,2,5,41", "3,4,13,121"]
    assert (tmp_path / "new/area.png").read_bytes().startswith(b"\x89PNG")
