"""Sees what each stage of a build makes, and for `dump=` writes it for people to read."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TypeAlias

from tensmith.errors import TensmithError
from tensmith.graph.ir import Graph
from tensmith.graph.printer import format_graph
from tensmith.graph.rewrite import everywhere
from tensmith.kernel.ir import Procedure
from tensmith.kernel.printer import format_procedure
from tensmith.runtime.files import replacing
from tensmith.runtime.manifest import Step

Pass: TypeAlias = Callable[[Graph], Graph]


class Dump:
    """The files of one build, named `BUILD.STAGE-NAME`. Earlier builds' files stay."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._build = 0
        self._stages = itertools.count()

    def run(self, passes: Iterable[Pass], graph: Graph) -> Graph:
        for change in passes:
            graph = self.graph(getattr(change, "func", change).__name__, everywhere(change, graph))
        return graph

    def graph(self, stage: str, graph: Graph) -> Graph:
        self.write(f"{stage}.txt", partial(format_graph, graph))
        return graph

    def procedure(self, procedure: Procedure) -> Procedure:
        self.write("kernels.txt", partial(format_procedure, procedure))
        return procedure

    def plan(self, steps: Sequence[Step]) -> None:
        def lines() -> Iterator[str]:
            for number, step in enumerate(steps):
                yield f"{number} {step.name}: {step.flops:,} flops, {step.bytes:,} bytes"
                yield from (f"    {origin}" for origin in step.origins)

        self.write("plan.txt", lambda: "\n".join(lines()))

    def write(self, name: str, text: Callable[[], str]) -> None:
        folder = self._folder
        if folder is None:
            return
        try:
            folder.mkdir(parents=True, exist_ok=True)
            free = (n for n in itertools.count(1) if not any(folder.glob(f"{n}.00-*")))
            self._build = self._build or next(free)
            with replacing(folder / f"{self._build}.{next(self._stages):02}-{name}") as file:
                file.write(f"{text()}\n".encode(errors="backslashreplace"))
        except OSError as error:
            raise TensmithError(f"cannot dump into {str(folder)!r}: {error.strerror}") from None
