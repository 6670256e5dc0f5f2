"""Traces a model again until every size in its declared ranges is served, as a file needs."""

from collections import Counter
from collections.abc import Callable

from tensmith.errors import TensmithError
from tensmith.frontends.torch.calling.build import Build
from tensmith.frontends.torch.calling.coverage import Grid
from tensmith.frontends.torch.calling.probing import eager_takes
from tensmith.frontends.torch.calls import Call

MOST_TRACES = 16
_MOST_FAILURES = 4  # among sizes of one kind, before the rest are taken to fail too


def cover_ranges(
    first: Build, build_for: Callable[[Call], Build], warn: Callable[[str], None]
) -> list[Build]:
    """For the sizes that `first` does not serve, and that the model itself takes."""
    model, capture, builds = first.entry.model, first.capture, list[Build]()
    assert callable(model)
    grid, failures = Grid(first.domain, capture.sizes.declared), Counter[bytes]()
    if grid.nearest() is None:
        return builds
    # The data for trying sizes is made up. If that is no good to the model, only a trace can tell.
    can_try = eager_takes(capture, model, first.call)
    while (point := grid.nearest()) is not None:
        call = first.call.without_data(grid.shapes_at(point))
        if not can_try or eager_takes(capture, model, call) is not False:
            if len(builds) + 1 == MOST_TRACES:
                warn(
                    f"{MOST_TRACES} traces do not serve the whole range of sizes, so the file will "
                    f"refuse some, as where {grid.spelled(point)}. Narrow the range, or make it "
                    "one of multiples, as with 8 * Dim('n')."
                )
                break
            try:
                builds.append(build := build_for(call))
                grid.close(build.domain)
                grid.give_up(point, whole_kind=False)
                continue
            except TensmithError as error:
                if can_try and eager_takes(capture, model, call):
                    warn(
                        f"the file will refuse some sizes, as where {grid.spelled(point)}: {error}"
                    )
        failures[kind := grid.kind_of(point)] += 1
        grid.give_up(point, whole_kind=failures[kind] == _MOST_FAILURES)
    return builds
