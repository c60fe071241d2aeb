"""Streamed input, whose prompt grows after each answer, among other requests in a small cache."""

import pytest
from vllm.v1.core.sched.interface import PauseState

from tests.support.engine import MAX_LEN, prompt
from tests.support.streams import Client


@pytest.fixture(
    params=[
        pytest.param((3, True), id="async"),
        pytest.param((3, False), id="sync", marks=pytest.mark.wide),
        pytest.param((0, True), id="plain", marks=pytest.mark.wide),
    ]
)
def client(engines, request):
    k, asynchronous = request.param
    sizes = {"num_gpu_blocks_override": 9, "max_num_seqs": 3}
    client = Client(engines(k, async_scheduling=asynchronous, enforce_eager=True, **sizes))
    yield client
    client.close()


@pytest.mark.parametrize("pause", [False, True])
def test_streams_that_fill_the_cache_both_finish(client, pause):
    for length in (56, 12):
        for seed, name in enumerate("ab"):
            client.send(name, prompt(length, seed), 2)
        if pause:
            client.run()
    client.run()
    client.assert_answered()


def test_a_pause_waits_for_running_requests_beside_a_stream_without_blocks(client):
    client.send("stream", prompt(20), 2)
    client.run()
    engine = client.engine
    engine.llm.reset_prefix_cache(reset_running_requests=True)
    answer = engine.add(prompt(5), 30)
    engine.step(3)
    engine.scheduler.set_pause_state(PauseState.PAUSED_NEW)
    unfinished = engine.scheduler.get_num_unfinished_requests()
    engine.scheduler.set_pause_state(PauseState.UNPAUSED)
    engine.abort(answer)
    assert unfinished == 1


@pytest.mark.parametrize("pause", [False, True])
def test_a_stream_that_is_preempted_as_its_answer_ends(client, pause):
    before = client.engine.preemptions
    for length in (58, 59, 60, 63):
        client.send("other", prompt(length), 10, resumable=False)
        client.send("stream", prompt(50), 2)
        if pause:
            client.run()
        client.send("stream", prompt(3), 2)
        client.run()
        client.assert_answered()
        client.close()
    asynchronous = client.engine.scheduler.scheduler_config.async_scheduling
    assert client.engine.preemptions > before or not asynchronous


@pytest.mark.parametrize("lengths", [[100], [3, 4, 5]], ids=["blocks", "max_num_seqs"])
def test_idle_streams_keep_nobody_waiting(client, lengths):
    for length in lengths:
        client.send(f"idle{length}", prompt(length), 2)
    client.run()
    client.send("other", prompt(60), 5, resumable=False)
    client.run()
    client.assert_answered()
    client.send(f"idle{lengths[0]}", prompt(2), 2)
    client.run()
    client.assert_answered()


def test_an_idle_stream_outlives_a_reset_of_the_cache(client):
    client.send("stream", prompt(40), 3)
    client.run()
    assert client.engine.llm.reset_prefix_cache(reset_running_requests=True)
    client.send("stream", prompt(5), 3)
    client.run()
    client.assert_answered()


def test_each_piece_has_its_own_max_tokens(client):
    for max_tokens in (3, 7, 1):
        client.send("stream", prompt(5, max_tokens), max_tokens)
    client.run()
    client.assert_answered()


def test_more_input_for_a_full_context_ends_only_that_stream(client):
    client.send("stream", prompt(MAX_LEN - 2), 2)
    client.run()
    client.send("stream", prompt(1), 2)
    client.run()
    assert str(client.outputs["stream"][-1].finish_reason) == "error"
    assert not client.engine.scheduler.requests
