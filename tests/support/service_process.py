"""Runs a real server on a loopback port of its own choosing, and always ends it."""

import contextlib
import os
import re
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

import aiogpu
from support.polling import DEADLINE, block_until

HERE = Path(__file__).parent
ROOT = HERE.parent.parent
START_SECONDS = 300  # for a real model, on a busy machine


class Server:
    def __init__(self, process, log):
        self.process, self._log = process, log
        self.port = int(
            self.wait_for_log(r"http://127\.0\.0\.1:([1-9]\d*)", seconds=START_SECONDS)[0]
        )
        self.url = f"http://127.0.0.1:{self.port}"
        self.client = httpx.Client(
            base_url=self.url,
            trust_env=False,
            verify=False,  # plain HTTP, so spare loading the certificates
            timeout=60,
            headers={"connection": "close"},
        )

    @property
    def log(self):
        return self._log.read_text()

    def wait_for_log(self, pattern, count=1, seconds=DEADLINE):
        def matches():
            ended = self.process.poll() is not None
            found = re.findall(pattern, self.log)
            assert len(found) >= count or not ended, self.log
            return len(found) >= count and found

        return block_until(matches, seconds)

    def metric(self, name, **labels):
        """The sum of the samples that have these labels."""
        families = text_string_to_metric_families(self.client.get("/metrics").text)
        return sum(
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == f"aiogpu_{name}" and labels.items() <= sample.labels.items()
        )

    def begin_post(self, path, body, length=None):
        """A socket on which a request has been sent and no answer has been read."""
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=60)
        head = f"POST {path} HTTP/1.1\r\nhost: test\r\ncontent-length: {length or len(body)}\r\n"
        connection.sendall(head.encode() + b"connection: close\r\n\r\n" + body)
        return connection


def answer(connection):
    with connection, connection.makefile("rb") as file:
        head, _, body = file.read().partition(b"\r\n\r\n")
    return int(head.split()[1]), body


@contextlib.contextmanager
def serving(*module_and_arguments, device="cpu", **variables):
    paths = [HERE.parent, Path(aiogpu.__file__).parent.parent, os.environ.get("PYTHONPATH", ROOT)]
    variables.update(AIOGPU_DEVICE=device, PYTHONPATH=os.pathsep.join(map(str, paths)))
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(
            [sys.executable, "-u", "-m", *module_and_arguments],
            cwd=ROOT,
            env=os.environ | variables,
            stdout=log,
            stderr=log,
        )
        try:
            server = Server(process, Path(log.name))
            with server.client:
                yield server
            assert "Traceback" not in server.log, server.log
        finally:
            if process.poll() is None:
                for child in psutil.Process(process.pid).children():
                    child.kill()
                process.kill()
                process.wait()
