"""PopTorch's batching: axis 0 of an argument holds micro-batches, and the model sees one at a time.

With 2 iterations and 2 replicas, 8 rows are run as [0 1] [2 3], and then [4 5] [6 7].
The order of the axes is iterations, steps of accumulation, replicas, and then the model's batch.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum

import torch
from torch import Tensor

from tensmith.errors import TensmithError


class OutputMode(IntEnum):
    """Which iterations' results a call returns. Each replica has its own."""

    Final = 0
    EveryN = 1
    All = 2
    Sum = 3
    Default = 4  # All for inference, and Final for training


class CommGroupType(IntEnum):
    """How replicas form groups. Of four in pairs, 0 is with 1, or orthogonally with 2."""

    All = 0
    Consecutive = 1
    Orthogonal = 2
    NoGrouping = 3


@dataclass(frozen=True)
class Batching:
    iterations: int = 1
    replicas: int = 1
    group_size: int = 1  # of the replicas that get the same micro-batch
    grouping: CommGroupType = CommGroupType.Consecutive
    accumulation: int = 1
    mode: OutputMode = OutputMode.Default
    period: int = 1  # for `EveryN`
    averages: bool = True  # the gradients of replicas and of accumulation, or else sums them
    broadcasts_buffers: bool = True  # If not, inference lets the replicas' buffers drift apart.

    @property
    def groups(self) -> int:
        return self.replicas // self.group_size

    @property
    def count(self) -> int:
        """Of the micro-batches in an argument."""
        return self.iterations * self.accumulation * self.groups

    def check(self, is_training: bool) -> None:
        """Validates the options together, as they may be set in any order."""
        if self.accumulation != 1 and not is_training:
            raise TensmithError(
                f"gradientAccumulation must be 1 for inference, but is {self.accumulation}: "
                "use deviceIterations to run several micro-batches in a call"
            )
        if self.replicas % self.group_size:
            raise TensmithError(
                f"the group size of inputReplicaGrouping, {self.group_size}, "
                f"must divide replicationFactor, {self.replicas}"
            )
        if self.iterations % self.period:
            raise TensmithError(
                f"the period of OutputMode.EveryN, {self.period}, "
                f"must divide deviceIterations, {self.iterations}"
            )

    def split(self, names: Sequence[str], tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
        """The micro-batches as views, by step and within that by group of replicas."""
        count = self.count
        if count == 1:
            yield list(tensors)
            return
        for name, tensor in zip(names, tensors, strict=True):
            if tensor.ndim == 0 or len(tensor) % count:
                raise TensmithError(
                    f"argument {name} has the shape {tuple(tensor.shape)}, but its axis 0 must be "
                    f"a multiple of {count}: {self.iterations} of deviceIterations, times "
                    f"{self.accumulation} of gradientAccumulation, times "
                    f"{self.groups} of replicationFactor that have inputs of their own"
                )
        for n in range(count):
            # An argument that is passed twice stays one object.
            views = {id(x): x.narrow(0, n * len(x) // count, len(x) // count) for x in tensors}
            yield [views[id(x)] for x in tensors]

    def join(self, results: Sequence[Tensor]) -> Tensor:
        """One output, from its value for each micro-batch of `split`."""
        extents = self.iterations, self.accumulation, self.groups
        table = torch.unflatten(torch.stack(list(results)), 0, extents)
        match self.mode:
            case OutputMode.Final:
                table = table[-1:, -1:]
            case OutputMode.EveryN:
                table = table[self.period - 1 :: self.period]
            case OutputMode.Sum:  # Bools are counted.
                dtype = None if table.dtype == torch.bool else table.dtype
                table = table.sum((0, 1), keepdim=True, dtype=dtype)
        # The replicas of a group agree, so only one of them has run.
        rows = table[:, :, list(map(self.group_of, range(self.replicas)))].flatten(0, 2)
        return rows[0] if len(rows) == 1 else rows.flatten(0, min(1, rows.ndim - 1))

    def group_of(self, replica: int) -> int:
        is_orthogonal = self.grouping is CommGroupType.Orthogonal
        return replica % self.groups if is_orthogonal else replica // self.group_size
