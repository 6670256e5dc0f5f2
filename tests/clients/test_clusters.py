"""An Embedder over Dask and Ray Data, and behind HAProxy. Run `make test-clients`."""

import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import encoders
import numpy as np
import pytest
from serving.running import serving, wait_for

from tensmith.tasks import Embedder

EXAMPLES, TEXTS = Path(__file__).parents[2] / "examples", encoders.texts(700)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clusters")
    Embedder(encoders.save(folder)).save(folder / "vectors.tsm")
    return folder / "vectors.tsm"


@pytest.mark.parametrize("cluster", ["dask", "ray"])
def test_an_embedder_is_mapped_over_a_cluster(cluster, saved, tmp_path):
    (tmp_path / "texts.txt").write_text("\n".join(TEXTS), "utf-8")
    command = [
        sys.executable,
        EXAMPLES / "embed_on_a_cluster.py",
        cluster,
        saved,
        "texts.txt",
        "out.npy",
    ]
    alone = {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }  # on loopback
    subprocess.run(command, cwd=tmp_path, env=os.environ | alone, check=True)
    assert np.array_equal(np.load(tmp_path / "out.npy"), Embedder(saved).embed(TEXTS))


@pytest.mark.needs("haproxy")
def test_a_replica_stops_and_no_request_fails(saved, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def is_up():
        with socket.socket() as connection:
            return connection.connect_ex(("127.0.0.1", port)) == 0

    with serving(saved, key="key") as first, serving(saved, key="key") as second:
        config = (EXAMPLES / "haproxy.cfg").read_text()
        for shown, own in ((8000, port), (8001, first.port), (8002, second.port)):
            config = config.replace(f":{shown}", f":{own}")
        (tmp_path / "haproxy.cfg").write_text(config)
        client = first.client.with_options(base_url=f"http://127.0.0.1:{port}/v1")

        def ask(number):
            if number == len(TEXTS) // 2:
                assert (
                    'status="200"' in first.http.get("/metrics", headers=client.auth_headers).text
                )
                first.process.terminate()
            return (
                client.embeddings.create(model="vectors", input=[TEXTS[number]]).data[0].embedding
            )

        with subprocess.Popen(["haproxy", "-q", "-f", tmp_path / "haproxy.cfg"]) as balancer:
            try:
                wait_for(is_up)
                with ThreadPoolExecutor(8) as pool:
                    rows = list(pool.map(ask, range(len(TEXTS))))
            finally:
                balancer.terminate()
        first.process.wait(30)
    assert np.array_equal(rows, Embedder(saved).embed(TEXTS))
