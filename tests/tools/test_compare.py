"""`hpu-specdec compare` tells rounding from a real difference."""

import json
import math
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from hpu_specdec.cli import main
from hpu_specdec.tools.compare import difference
from hpu_specdec.tools.server import free_port

SURE, TIED = {"a": -0.1, "b": -3.0}, {"c": -0.70, "d": -0.75}


@pytest.mark.parametrize(
    ("second", "gap", "diverges_at"),
    [
        ([SURE, TIED, SURE], 0, None),
        ([SURE, {"d": -0.6, "c": -0.8}, {"z": 0}], 0.15, 1),  # What follows a swap does not count.
        ([{"b": -0.1, "a": -3.0}], 2.9, 0),
        ([{"a": -1.1, "b": -1.2}, TIED, SURE], 1.0, None),  # The text alone would hide this one.
        ([{"z": -0.1, "y": -3.0}], math.inf, 0),
        ([SURE, TIED], math.inf, 2),
    ],
)
def test_the_difference_of_two_answers(second, gap, diverges_at):
    found = difference([SURE, TIED, SURE], second)
    assert (found.gap, found.diverges_at) == (pytest.approx(gap), diverges_at)


@pytest.fixture
def answering(monkeypatch):
    """Start a server that gives every prompt one token, with these log-probabilities."""
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    servers = []

    def start(position, models=({"id": "m"},)):
        tops = [{"token": token, "logprob": logprob} for token, logprob in position.items()]
        choice = {"logprobs": {"content": [tops[0] | {"top_logprobs": tops}]}}
        body = {"data": models, "choices": [choice], "usage": {"completion_tokens": 1}}

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                self.rfile.read(int(self.headers.get("Content-Length", 0)))
                self.send_response(200)
                self.send_header("Content-Type", "application/json")
                self.end_headers()
                self.wfile.write(json.dumps(body).encode())

            do_POST = do_GET

        servers.append(server := HTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        return f"http://127.0.0.1:{server.server_port}"

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


def test_the_exit_status(answering, capsys):
    first, swapped, other = map(answering, (TIED, {"d": -0.7, "c": -0.75}, {"d": -0.1, "c": -2.4}))
    assert main(["compare", first, f"{swapped}/v1/"]) == 0
    assert "8 of 8 answers have different texts. All differences are" in capsys.readouterr().out
    assert main(["compare", first, other]) == 1
    assert main(["compare", first, other, "--tolerance", "2.4"]) == 0
    assert main(["compare", first, answering(TIED, models=[])]) == 2
    assert main(["compare", first, nobody := f"http://127.0.0.1:{free_port()}"]) == 2
    assert f"{nobody} did not answer" in capsys.readouterr().err


def test_a_fault_that_a_certain_token_hides(answering, capsys):
    right = {"a": -0.01, "b": -5.0, "c": -6.0}
    rounded, faulty = (right | {"b": -5.0 - error, "c": -6.0 + error} for error in (0.15, 0.6))
    assert main(["compare", answering(right), answering(rounded)]) == 0
    assert main(["compare", answering(right), answering(faulty)]) == 1
    assert capsys.readouterr().out.count("| 0.000 | 0.400 | DIFFERENT |") == 8
