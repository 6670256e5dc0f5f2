"""Maps an Embedder over Dask or Ray Data. The workers need neither PyTorch nor the model's file."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np

from tensmith.tasks import Embedder

TEXTS_PER_TASK = 256


def with_dask(model: Embedder, texts: list[str], address: str | None) -> np.ndarray:
    from dask.distributed import Client

    local = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": "127.0.0.1:0"}
    parts = [texts[n : n + TEXTS_PER_TASK] for n in range(0, len(texts), TEXTS_PER_TASK)]
    with Client(address) if address else Client(**local) as client:
        shared = client.scatter(model, broadcast=True, hash=False)  # one pickle for each worker
        tasks = [
            client.submit(Embedder.embed, shared, part, pure=False)
            for part in client.scatter(parts, hash=False)
        ]
        return np.concatenate(client.gather(tasks))


def with_ray(model: Embedder, texts: list[str], address: str | None) -> np.ndarray:
    import ray

    class Embed:
        def __init__(self) -> None:
            self.model = ray.get(shared)

        def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
            return {"number": batch["number"], "vector": self.model.embed(batch["text"])}

    with ray.init(address) if address else ray.init(num_cpus=3, include_dashboard=False):
        shared, actors = ray.put(model), ray.data.ActorPoolStrategy(size=2)
        rows = ray.data.from_items([{"number": n, "text": x} for n, x in enumerate(texts)])
        found = rows.map_batches(Embed, batch_size=TEXTS_PER_TASK, compute=actors).take_all()
        return np.array([x["vector"] for x in sorted(found, key=lambda x: x["number"])])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cluster", choices=["dask", "ray"])
    parser.add_argument("model", help="a name, a folder or a .tsm file")
    parser.add_argument("texts", type=Path, help="a text on each line")
    parser.add_argument("vectors", help="the .npy file to write")
    parser.add_argument("--address", help="of the cluster; without one, two workers start here")
    arguments = parser.parse_args()

    model = Embedder(arguments.model, threads=1)  # The cluster has a worker for each core.
    texts = arguments.texts.read_text("utf-8-sig").removesuffix("\n").split("\n")
    run = with_dask if arguments.cluster == "dask" else with_ray
    np.save(arguments.vectors, run(model, texts, arguments.address))


if __name__ == "__main__":
    main()
