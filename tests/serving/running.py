"""Starts `tensmith serve` on a free port of this machine, where torch cannot be imported."""

import subprocess
import sys
import time
from contextlib import contextmanager
from types import SimpleNamespace

import openai
from hub import http

_MAIN = (
    "import sys; sys.modules['torch'] = None; {}; from tensmith.cli import main; sys.exit(main())"
)


@contextmanager
def serving(*words, key=None, **limits):
    changes = f"from tensmith.serving import limits; vars(limits).update({limits})"
    command = [sys.executable, "-c", _MAIN.format(changes), "serve", *words, "--port", "0"]
    command += ["--api-key", key] if key else []
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            lines = []
            while "Listening" not in (line := process.stderr.readline()):
                lines.append(line)
                assert line, "".join(lines)
            url = line.split()[-1]
            client = openai.OpenAI(base_url=f"{url}/v1", api_key=key or "none", max_retries=0)
            with client, http.Client(base_url=url, trust_env=False, timeout=60) as plain:
                yield SimpleNamespace(
                    url=url,
                    port=int(url.rpartition(":")[2]),
                    client=client,
                    http=plain,
                    process=process,
                )
        finally:
            process.terminate()
            log = process.stderr.read()
    assert (process.returncode, log) == (0, ""), f"status {process.returncode}:\n{log}"


def metric(server, name):
    lines = server.http.get("/metrics").text.splitlines()
    return sum(float(x.split()[-1]) for x in lines if x.startswith(name))


def wait_for(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
