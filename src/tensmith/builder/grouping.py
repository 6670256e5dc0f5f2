"""Groups of replicas, and how a variable's data on the host is dealt out to them."""

import math
from dataclasses import dataclass

import numpy as np

from tensmith.builder.checks import integer, public
from tensmith.core.dtypes import Array
from tensmith.graph.ir import require


@dataclass(frozen=True)
class ReplicaGrouping:
    """Each group has `group_size` replicas, `stride` apart. `Ir.replica_grouping` makes one."""

    num_replicas: int
    stride: int
    group_size: int

    @staticmethod
    def of(count: int, stride: object = 1, group_size: object = None) -> "ReplicaGrouping":
        step = integer(stride, "the stride", 1, count)
        size = count // step if group_size is None else integer(group_size, "group_size", 1, count)
        step = step if size > 1 else 1
        require(count % (step * size) == 0, f"{count} replicas do not form such groups")
        return ReplicaGrouping(count, step, size)

    @property
    def num_groups(self) -> int:
        return self.num_replicas // self.group_size

    @property
    def assignment(self) -> list[int]:
        """The group of each replica."""
        block = self.stride * self.group_size
        return [n // block * self.stride + n % self.stride for n in range(self.num_replicas)]

    def peers(self, replica: int) -> list[int]:
        """The members of its group, in order."""
        groups = self.assignment
        return [n for n, group in enumerate(groups) if group == groups[replica]]

    @public
    def transpose(self) -> "ReplicaGrouping":
        """The first replica of each group forms a group, as does the second, and so on."""
        if self.stride == 1:
            return self.of(self.num_replicas, self.group_size)
        require(self.stride == self.num_groups, "the result would not be evenly spaced")
        return self.of(self.num_replicas, 1, self.stride)


@dataclass(frozen=True)
class Dealing:
    """Between a variable's data on the host, and an array with a row for each replica."""

    grouping: ReplicaGrouping | None  # None is one group of all
    shape: tuple[int, ...]  # of one group's data
    gives_all: bool = False  # the replicas when it is read, and not the first of each group
    is_sharded: bool = False  # whether the members of a group each hold a flat part

    @property
    def is_uniform(self) -> bool:
        return not self.is_sharded and (self.grouping is None or self.grouping.num_groups == 1)

    @property
    def host_shape(self) -> tuple[int, ...]:
        count = self.grouping.num_groups if self.grouping else 1
        return (count,) * (count > 1) + self.shape

    @property
    def replica_shape(self) -> tuple[int, ...]:
        if self.is_sharded and self.grouping:
            return (math.prod(self.shape) // self.grouping.group_size,)
        return self.shape

    def deal(self, data: Array, replicas: int) -> Array:
        grouping = self.grouping or ReplicaGrouping.of(replicas)
        parts = grouping.group_size if self.is_sharded else 1
        table = data.reshape(grouping.num_groups, parts, *self.replica_shape)
        ranks = [grouping.peers(n).index(n) % parts for n in range(replicas)]
        return np.ascontiguousarray(table[grouping.assignment, ranks])

    def collect(self, rows: Array) -> Array:
        grouping = self.grouping or ReplicaGrouping.of(len(rows))
        if self.is_sharded:
            rows = rows[[grouping.peers(n) for n in range(len(rows))]].reshape(-1, *self.shape)
        if self.gives_all:
            return np.array(rows if len(rows) > 1 else rows[0])
        firsts = [grouping.assignment.index(group) for group in range(grouping.num_groups)]
        return rows[firsts].reshape(self.host_shape)
