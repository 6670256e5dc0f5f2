"""Spreads batches over Dask's workers, which need neither PyTorch nor the model's file."""

import argparse
from collections.abc import Callable

import numpy as np
from dask.distributed import Client

import tensmith


def predict(batch: np.ndarray, model: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    return model(batch)


def connect(scheduler: str | None) -> Client:
    if scheduler:
        return Client(scheduler)
    return Client(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a .tsm file with one input and one output")
    parser.add_argument("batches", help="a .npy file that stacks inputs along a new first axis")
    parser.add_argument("results", help="the .npy file to write, stacked in the same way")
    parser.add_argument("--scheduler", help="its address; without one, two workers start here")
    arguments = parser.parse_args()

    model = tensmith.load(arguments.model, threads=1)  # Dask already has a thread for each core.
    batches = list(np.load(arguments.batches))
    with connect(arguments.scheduler) as client:
        # One pickle for each worker, not one for each task.
        copies = client.scatter(model, broadcast=True, hash=False)
        results = client.gather(client.map(predict, batches, model=copies, pure=False))
    np.save(arguments.results, np.stack(results))
    print(f"{len(results)} batches: wrote {arguments.results}")


if __name__ == "__main__":
    main()
