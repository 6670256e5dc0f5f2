"""Benchmarks in the manner of `triton.testing`. See docs/kernels.md."""

from tensmith.testing.reports import Benchmark, perf_report
from tensmith.testing.timing import do_bench

__all__ = ["Benchmark", "do_bench", "perf_report"]
