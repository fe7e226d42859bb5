"""`vllm serve` on a free loopback port."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path
from typing import NamedTuple

import openai
from prometheus_client.parser import text_string_to_metric_families

from tests.support.engine import SMALL_ENGINE, engine_environment


class Server(NamedTuple):
    client: openai.OpenAI
    model: str
    log_file: Path

    def log(self):
        return self.log_file.read_text()

    def samples(self, name):
        with urllib.request.urlopen(str(self.client.base_url.join("/metrics"))) as page:
            families = text_string_to_metric_families(page.read().decode())
        return [s for family in families for s in family.samples if s.name == f"vllm:{name}"]

    def metric(self, name, engine=0):
        (value,) = (s.value for s in self.samples(name) if s.labels["engine"] == str(engine))
        return value


def _flags(args):
    for key, value in args.items():
        flag = key.replace("_", "-")
        if value is None:  # vLLM's default
            continue
        if isinstance(value, bool):
            yield f"--{flag}" if value else f"--no-{flag}"
        else:
            yield f"--{flag}={value if isinstance(value, str) else json.dumps(value)}"


@contextlib.contextmanager
def serve(model, environment=None, flags=(), **engine_args):
    """Yields a `Server`, once it answers."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    args = SMALL_ENGINE | {"host": "127.0.0.1", "port": port} | engine_args
    environment = engine_environment(args) | (environment or {})
    del environment["VLLM_ENABLE_V1_MULTIPROCESSING"]
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model]
    command += [*flags, *_flags(args)]
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
    with tempfile.NamedTemporaryFile("w+") as log:
        server = subprocess.Popen(
            command, env=environment, stdout=log, stderr=log, start_new_session=True
        )
        try:
            deadline = time.monotonic() + 900
            while not _answers(client):
                assert server.poll() is None, "the server stopped"
                assert time.monotonic() < deadline, "the server did not start"
                time.sleep(1)
            yield Server(client, str(model), Path(log.name))
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGTERM)
            server.wait()
            log.seek(0)
            print(log.read()[-8000:])


def _answers(client):
    try:
        client.models.list()
    except openai.APIConnectionError:
        return False
    return True
