"""Running a real `vllm serve` on loopback for as long as it is needed.

vLLM's own `ServerProcess` turns on the routes for developers, keeps no log, and only kills.
"""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple
from urllib.request import ProxyHandler, build_opener

_HOST = "127.0.0.1"
_READY_SECONDS = 3600  # The first start downloads the model, and on a Gaudi compiles it.
_EXIT_SECONDS = 30


class Server(NamedTuple):
    process: subprocess.Popen
    url: str
    log: Path

    def healthy(self) -> bool:
        with suppress(OSError), build_opener(ProxyHandler({})).open(f"{self.url}/health", None, 5):
            return True
        return False

    def wait_until(self, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + _READY_SECONDS
        while not condition():
            if self.process.poll() is not None or time.monotonic() > deadline:
                tail = "\n".join(self.log.read_text(errors="replace").splitlines()[-80:])
                raise ChildProcessError(f"the server did not start. Its log ends:\n{tail}")
            time.sleep(0.25)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((_HOST, 0))
        return probe.getsockname()[1]


@contextmanager
def launch(model: str, arguments: Sequence[str], **settings: str) -> Iterator[Server]:
    """Start a server with these environment variables, and leave no process behind."""
    port = free_port()
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model, *arguments]
    ours = {"VLLM_TARGET_DEVICE": "hpu", "VLLM_HOST_IP": _HOST, "VLLM_NO_USAGE_STATS": "1"}
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(
            [*command, "--host", _HOST, "--port", str(port)],
            env=os.environ | ours | settings,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            yield Server(process, f"http://{_HOST}:{port}", Path(log.name))
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(_EXIT_SECONDS)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


@contextmanager
def serve(model: str, arguments: Sequence[str], **settings: str) -> Iterator[str]:
    """Like `launch`, but wait until the server is ready, and yield its URL."""
    with launch(model, arguments, **settings) as server:
        server.wait_until(server.healthy)
        yield server.url
