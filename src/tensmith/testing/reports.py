"""Runs a benchmark over a range of sizes, and prints, plots or saves the table."""

import csv
import importlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from tensmith.errors import TensmithError


@dataclass
class Benchmark:
    """A table with a row for each of `x_vals`, and a column for each of `line_vals`."""

    x_names: Sequence[str]
    x_vals: Sequence[Any]  # each is one value for all the names, or a value for each
    line_arg: str
    line_vals: Sequence[Any]
    line_names: Sequence[str]
    plot_name: str
    args: Mapping[str, Any]
    xlabel: str = ""
    ylabel: str = ""
    x_log: bool = False
    y_log: bool = False
    styles: Sequence[tuple[str, str]] | None = None  # a colour and a line style for each line

    def __post_init__(self) -> None:
        if len(self.line_names) != len(self.line_vals):
            raise TensmithError(f"{self.plot_name} needs one of line_names for each of line_vals")


class _Row(NamedTuple):
    x: list[Any]
    results: list[tuple[Any, ...]]  # for each line a value, and perhaps its two bounds

    def cells(self) -> list[Any]:
        return [*self.x, *(result[0] for result in self.results)]


def perf_report(
    benchmarks: Benchmark | Sequence[Benchmark],
) -> Callable[[Callable[..., Any]], "Report"]:
    """Decorates a function that gives one cell: a value, or a value and its two bounds."""
    return lambda fn: Report(fn, benchmarks)


@dataclass
class Report:
    fn: Callable[..., Any]
    benchmarks: Benchmark | Sequence[Benchmark]

    def run(
        self,
        show_plots: bool = False,
        print_data: bool = False,
        save_path: str | Path = "",
        return_df: bool = False,
        **kwargs: Any,
    ) -> Any:
        """Other keywords go to the function. With `return_df`, it gives pandas' tables."""
        pyplot = _optional("matplotlib.pyplot", "a plot") if show_plots or save_path else None
        pandas = _optional("pandas", "return_df") if return_df else None
        given, frames = self.benchmarks, []
        for benchmark in [given] if isinstance(given, Benchmark) else given:
            rows = [self._measure(benchmark, x, kwargs) for x in benchmark.x_vals]
            header, cells = [*benchmark.x_names, *_labels(benchmark)], [x.cells() for x in rows]
            if print_data:
                print(f"{benchmark.plot_name}:\n{_aligned([header, *cells])}")
            if save_path:
                _save(Path(save_path, f"{benchmark.plot_name}.csv"), [header, *cells])
            if pyplot and benchmark.plot_name:
                figure = _plot(pyplot, benchmark, rows)
                if save_path:
                    figure.savefig(Path(save_path, f"{benchmark.plot_name}.png"))
                if show_plots:
                    pyplot.show()
                pyplot.close(figure)
            if pandas:
                frames.append(pandas.DataFrame(cells, columns=header))
        if not return_df:
            return None
        return frames[0] if isinstance(given, Benchmark) else frames

    def _measure(self, benchmark: Benchmark, x: Any, kwargs: Mapping[str, Any]) -> _Row:
        names = benchmark.x_names
        values = list(x) if isinstance(x, list | tuple) else [x] * len(names)
        if len(values) != len(names):
            raise TensmithError(f"{x} is not one value for each of {', '.join(names)}")
        row = _Row(values, [])
        for line in benchmark.line_vals:
            arguments = dict(zip(names, values, strict=True)) | {benchmark.line_arg: line}
            result = self.fn(**arguments, **benchmark.args, **kwargs)
            row.results.append(tuple(result) if isinstance(result, list | tuple) else (result,))
        return row


def _optional(module: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError:
        package = module.partition(".")[0]
        raise TensmithError(f"{purpose} needs {package}. Run: pip install {package}") from None


def _labels(benchmark: Benchmark) -> list[str]:
    unit = f" ({benchmark.ylabel})" if benchmark.ylabel else ""
    return [f"{name}{unit}" for name in benchmark.line_names]


def _aligned(table: Sequence[Sequence[Any]]) -> str:
    texts = [[f"{x:.6g}" if isinstance(x, float) else str(x) for x in row] for row in table]
    widths = [max(map(len, column)) for column in zip(*texts, strict=True)]
    return "\n".join("  ".join(map(str.rjust, row, widths)) for row in texts)


def _save(path: Path, table: Sequence[Sequence[Any]]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(table)


def _plot(pyplot: Any, benchmark: Benchmark, rows: Sequence[_Row]) -> Any:
    figure, axes = pyplot.subplots()
    positions = [row.x[0] for row in rows]
    for number, label in enumerate(_labels(benchmark)):
        colour, style = benchmark.styles[number] if benchmark.styles else (None, None)
        results = [row.results[number] for row in rows]
        values = [result[0] for result in results]
        (line,) = axes.plot(positions, values, label=label, color=colour, linestyle=style)
        if results and all(len(result) == 3 for result in results):
            _, lows, highs = zip(*results, strict=True)
            axes.fill_between(positions, lows, highs, color=line.get_color(), alpha=0.2)
    axes.set(xlabel=benchmark.xlabel or benchmark.x_names[0], ylabel=benchmark.ylabel)
    if benchmark.x_log:
        axes.set_xscale("log")
    if benchmark.y_log:
        axes.set_yscale("log")
    axes.legend()
    return figure
