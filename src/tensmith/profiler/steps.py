"""Names a native step, and gives its metrics, by the model's own modules and source lines."""

from collections.abc import Hashable

from tensmith.core.origin import enclosing
from tensmith.profiler import tree
from tensmith.profiler.stacks import Names
from tensmith.runtime.observing import Workload


def describe_step(
    workload: Workload, number: int, count: int
) -> tuple[Names, dict[str, tree.Value]]:
    """A step's path, through its innermost enclosing module, and metrics for `count` runs."""
    step, cost = workload.steps[number], workload.costs[number]
    positions = dict.fromkeys(origin.position for origin in step.origins if origin.position)
    return (*enclosing(step.modules), step.label(number)), {
        **tree.work(count, cost.flops, cost.bytes, cost.bits, bool(workload.gpu)),
        tree.WEIGHT_BYTES: count * cost.weight_bytes,
        tree.MODEL_BYTES: workload.weight_bytes,
        tree.SOURCE: ", ".join(positions),
        tree.MODULES: ", ".join(filter(None, step.modules)),
        tree.OPERATORS: ", ".join(dict.fromkeys(step.ops)),
    }


class StepNames:
    """Keeps the steps of different models apart, where they would have the same path."""

    def __init__(self) -> None:
        self._seen: dict[Names, dict[Hashable, int]] = {}

    def distinct(self, path: Names, workload: Workload, number: int) -> Names:
        seen = self._seen.setdefault(path, {})
        count = seen.setdefault((workload.steps[number], workload.weight_bytes), len(seen) + 1)
        return path if count == 1 else (*path[:-1], f"{path[-1]} ({count})")
