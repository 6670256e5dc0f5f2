"""`poptorch.DataLoader` gives all the micro-batches of a call."""

import pytest
from torch.utils import data

from tensmith.compat.poptorch import CommGroupType, DataLoader, DataLoaderMode, Error, Options


def batches(loader):
    return [x.tolist() for x in loader]


@pytest.mark.parametrize("drop_last", [True, False])
def test_batches_are_combined(drop_last):
    options = Options().deviceIterations(2).replicationFactor(4)
    options.inputReplicaGrouping(2, CommGroupType.Consecutive).Training.gradientAccumulation(3)
    expected = batches(data.DataLoader(range(130), 60, drop_last=drop_last))
    loader = DataLoader(options, range(130), 5, drop_last=drop_last, mode=DataLoaderMode.Async)
    assert batches(loader) == expected and len(loader) == len(expected)
    assert loader.combinedBatchSize == 60 and loader.options is options
    sampler = data.BatchSampler(range(130), 5, False)
    sampled = DataLoader(options, range(130), batch_sampler=sampler, drop_last=drop_last)
    assert batches(sampled) == expected and len(sampled) == len(expected)
    assert list(DataLoader(options, range(3), None, drop_last=drop_last)) == [0, 1, 2]


class Shards(data.IterableDataset):
    def __iter__(self):
        worker = data.get_worker_info()
        return iter(range(worker.id, 14, worker.num_workers))


@pytest.mark.long
def test_rebatching_keeps_the_remainders_of_workers():
    options = Options().deviceIterations(2)
    loader = DataLoader(options, Shards(), 2, num_workers=2, mode=DataLoaderMode.AsyncRebatched)
    assert batches(loader) == [[0, 2, 4, 6], [1, 3, 5, 7], [8, 10, 12, 9]]


def test_mistakes():
    with pytest.raises(Error, match="takes an Options first"):
        DataLoader(range(4), 2)
    with pytest.raises(Error, match="batch_size must be a positive integer"):
        DataLoader(Options(), range(4), 0)
    DataLoader(options := Options(), range(4))
    with pytest.raises(Error, match="would not see the change"):
        options.deviceIterations(2)
