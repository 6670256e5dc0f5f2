"""Benchmarks and comparisons in the manner of `triton.testing`. See docs/kernels.md."""

from tensmith.testing.comparing import assert_close
from tensmith.testing.reports import Benchmark, perf_report
from tensmith.testing.timing import do_bench

__all__ = ["Benchmark", "assert_close", "do_bench", "perf_report"]
