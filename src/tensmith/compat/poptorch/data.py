"""PopTorch's `DataLoader`, whose batches hold all the micro-batches of one call."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils import data

from tensmith.compat.poptorch.enums import DataLoaderMode
from tensmith.compat.poptorch.options import Options, positive
from tensmith.errors import TensmithError


class DataLoader(data.DataLoader[Any]):
    """`batch_size` is that of a micro-batch. Only `num_workers` loads ahead, whatever the mode."""

    def __init__(
        self,
        options: Options,
        dataset: data.Dataset[Any],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        num_workers: int = 0,
        drop_last: bool = True,
        persistent_workers: bool | None = None,
        auto_distributed_partitioning: bool = True,
        mode: DataLoaderMode = DataLoaderMode.Sync,
        async_options: Mapping[str, Any] | None = None,
        rebatched_worker_size: int | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(options, Options):
            raise TensmithError(f"DataLoader takes an Options first, got {type(options).__name__}")
        if not isinstance(mode, DataLoaderMode):
            raise TensmithError(f"mode must be a DataLoaderMode, got {mode!r}")
        self.options, self.combinedBatchSize = options, None
        self._micro_batches = options._use(is_training=True).count
        if batch_size is not None:
            self.combinedBatchSize = positive("batch_size", batch_size) * self._micro_batches
        is_iterable = isinstance(dataset, data.IterableDataset)
        self._rebatches = mode is DataLoaderMode.AsyncRebatched and is_iterable and num_workers > 1
        batching: dict[str, Any] = {}
        if (sampler := kwargs.pop("batch_sampler", None)) is not None:
            if batch_size != 1:
                raise TensmithError("a batch_sampler decides the sizes: leave batch_size out")
            self.combinedBatchSize = None
            batching["batch_sampler"] = _Combined(sampler, self._micro_batches, drop_last)
        else:
            batching["batch_size"] = self.combinedBatchSize
            batching["drop_last"] = drop_last and batch_size is not None
        if persistent_workers is None:
            persistent_workers = num_workers > 0
        super().__init__(
            dataset,
            shuffle=shuffle,
            num_workers=num_workers,
            persistent_workers=persistent_workers,
            **batching,
            **kwargs,
        )

    def terminate(self) -> None:
        """There is no process of its own to end."""

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        if self._rebatches and self.combinedBatchSize is not None:
            return self._rebatched(self.combinedBatchSize)
        return super().__iter__()

    def _rebatched(self, size: int) -> Iterator[Any]:
        """Batches are formed here, for each worker would drop a remainder of its own."""
        parts = data.DataLoader(
            self.dataset,
            batch_size=size,
            num_workers=self.num_workers,
            collate_fn=list,
            worker_init_fn=self.worker_init_fn,
            multiprocessing_context=self.multiprocessing_context,
            generator=self.generator,
            timeout=self.timeout,
        )
        samples = itertools.chain.from_iterable(parts)
        for batch in data.BatchSampler(samples, size, self.drop_last):
            yield self.collate_fn(batch)


class _Combined:
    """Joins the micro-batches of a batch sampler into those of whole calls."""

    def __init__(self, sampler: Any, count: int, drop_last: bool) -> None:
        self._calls: Any = data.BatchSampler(sampler, count, drop_last)

    def __iter__(self) -> Iterator[list[int]]:
        for call in self._calls:
            yield list(itertools.chain.from_iterable(call))

    def __len__(self) -> int:
        return len(self._calls)
