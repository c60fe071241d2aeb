"""Running a real `vllm serve` on loopback for as long as it is needed."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from http.client import HTTPConnection

_HOST = "127.0.0.1"
_READY_SECONDS = 900  # The first start downloads the model.
_EXIT_SECONDS = 30


@contextmanager
def serve(model: str, arguments: Sequence[str]) -> Iterator[str]:
    """Start a server, yield its URL once it is ready, and leave no process behind."""
    with socket.socket() as probe:
        probe.bind((_HOST, 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model, *arguments]
    settings = {"VLLM_TARGET_DEVICE": "hpu", "VLLM_HOST_IP": _HOST, "VLLM_NO_USAGE_STATS": "1"}

    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(
            [*command, "--host", _HOST, "--port", str(port)],
            env=os.environ | settings,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            deadline = time.monotonic() + _READY_SECONDS
            while not _healthy(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    tail = "".join(log.readlines()[-80:])
                    raise ChildProcessError(f"the server did not start. Its log ends:\n{tail}")
                time.sleep(0.25)
            yield f"http://{_HOST}:{port}"
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(_EXIT_SECONDS)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _healthy(port: int) -> bool:
    connection = HTTPConnection(_HOST, port, timeout=5)
    try:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    except OSError:
        return False
    finally:
        connection.close()
