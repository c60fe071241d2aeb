"""`vllm serve` and vLLM's metrics, as a client and an operator see them."""

import asyncio
import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from hpu_specdec.cli import main
from hpu_specdec.compat.server.middleware import StreamRefusals, validating
from hpu_specdec.config.settings import ENTRY, FIXED_K
from hpu_specdec.online.spool import read_recorded, waiting
from hpu_specdec.tools.server import serve
from tests.support.checkpoints.reference import assert_greedy, greedy_choices
from tests.support.devices import FORKING
from tests.support.engine import Answer, Engine, prompt, speculation
from tests.support.learning import until
from tests.support.options import assert_follows

pytestmark = pytest.mark.order(3)  # A server needs much memory, so it runs while little is held.
PROMPTS = [prompt(n) for n in (20, 1, 7, 1, 40)]
REASONING = {"reasoning_start_str": "w40", "reasoning_end_str": "w50"}


@pytest.fixture(scope="module")
def spool(tmp_path_factory):
    return tmp_path_factory.mktemp("server") / "spool"


@pytest.fixture(scope="module")
def url(target, head_folder, spool):
    arguments = ["--dtype", "float32", "--max-model-len", "128", "--max-num-seqs", "4"]
    arguments += ["--served-model-name", "tiny", "--distributed-executor-backend", "mp"]
    arguments += ["--speculative-config", json.dumps(speculation(head_folder))]
    arguments += ["--additional-config", json.dumps({ENTRY: FIXED_K | {"spool": str(spool)}})]
    arguments += ["--enable-scale-out", "--per-request-spec-decode-metrics", "detailed"]
    arguments += ["--reasoning-config", json.dumps(REASONING)]
    arguments += ["--override-generation-config", '{"min_p": 1.0}']
    with serve(str(target), arguments, WITHOUT_PLAIN_STEPS="1", **FORKING) as address:
        yield address


@pytest.fixture
def client(url):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0) as connection:
        yield connection


def complete(client, tokens, **options):
    extra = {"ignore_eos": True, "return_token_ids": True}
    options = {"temperature": 0, "max_tokens": 30} | options
    return client.completions.create(model="tiny", prompt=tokens, extra_body=extra, **options)


def expected_metrics(head, answers, has_every_count=True):
    accepted = []
    for answer in answers:
        # The last step's drafts count even where they run past `max_tokens`.
        longer = Answer(answer.id, answer.prompt, list(answer.tokens))
        for _ in range(4):
            longer.tokens.append(greedy_choices(head.target, longer.prompt + longer.tokens)[-1])
        done = 1
        for burst in head.bursts(longer, 3)[1:]:
            if done < len(answer.tokens):
                accepted.append(burst - 1)
            done += burst
    assert set(accepted) == {0, 1, 2, 3} or not has_every_count
    return {
        "num_drafts": len(accepted),
        "num_draft_tokens": 3 * len(accepted),
        "num_accepted_tokens": sum(accepted),
        "num_accepted_tokens_per_pos": [sum(n > place for n in accepted) for place in range(3)],
    }


def scrape(url):
    with urlopen(f"{url}/metrics") as response:
        families = text_string_to_metric_families(response.read().decode())
    return {
        family.name.removeprefix("vllm:spec_decode_"): [s.value for s in family.samples]
        for family in families
        if family.name.startswith("vllm:spec_decode_") and family.type == "counter"
    }


def test_answers_and_prometheus_metrics(client, url, head, target):
    before = scrape(url)
    with ThreadPoolExecutor(len(PROMPTS)) as pool:
        replies = list(pool.map(lambda tokens: complete(client, tokens), PROMPTS))
    answers = [
        Answer("", tokens, reply.choices[0].token_ids)
        for tokens, reply in zip(PROMPTS, replies, strict=True)
    ]
    assert_greedy(target, answers)

    after = scrape(url)
    for name, expected in expected_metrics(head, answers).items():
        change = [new - old for new, old in zip(after[name], before[name], strict=True)]
        assert change == (expected if isinstance(expected, list) else [expected]), name


def test_each_response_has_its_own_acceptance(client, head):
    reply = complete(client, PROMPTS[0])
    expected = expected_metrics(head, [Answer("", PROMPTS[0], reply.choices[0].token_ids)], False)
    found = reply.metrics["speculative_decoding"]
    assert found["num_spec_steps"] == len(found["per_step_accepted"]) == expected["num_drafts"]
    assert found["num_draft_tokens"] == expected["num_draft_tokens"]
    assert found["num_accepted_draft_tokens"] == expected["num_accepted_tokens"] > 0


def test_options_that_vllm_refuses_under_speculation(url, target):
    options = {"temperature": 1.0, "seed": 1, "min_p": 0.3, "logit_bias": {9: 4.0}}
    options |= {"thinking_token_budget": 5, "max_tokens": 24, "ignore_eos": True}
    messages = [{"role": "user", "content": "w7 w40 w8"}]
    bodies = {
        "/v1/completions": {"prompt": [7, 40, 8]} | options,
        "/v1/chat/completions": {"messages": messages} | options,
        "/inference/v1/generate": {"token_ids": [7, 40, 8], "sampling_params": options},
    }
    for route, body in bodies.items():
        reply = json.loads(post(url, route, body | {"return_token_ids": True}))
        tokens, metrics = reply["choices"][0]["token_ids"], reply["metrics"]
        answer = Answer("", reply.get("prompt_token_ids") or [7, 40, 8], tokens)
        assert_follows(target, answer, options | {"reasoning_markers": ([40], [50])})
        assert 50 in tokens and metrics["speculative_decoding"]["num_accepted_draft_tokens"]
    forced = {"input": "w7", "max_output_tokens": 3, "logit_bias": {9: 100}}
    assert b"w9 w9 w9" in post(url, "/v1/responses", forced)


def test_a_models_default_min_p(client, target):
    """The server's default is 1, with which only the best token is ever drawn."""
    reply = complete(client, PROMPTS[0], temperature=1.5)
    assert_greedy(target, [Answer("", PROMPTS[0], reply.choices[0].token_ids)])


@pytest.mark.parametrize("asynchronous", [True, False])
def test_offline_metrics(target, head, head_folder, asynchronous):
    config = speculation(head_folder)
    engine = Engine(
        target, config, disable_log_stats=False, enforce_eager=True, async_scheduling=asynchronous
    )
    answers = []
    # vLLM would pad a one-token prompt that joins decodes with false drafts.
    for tokens in PROMPTS:
        answers.append(engine.add(tokens, 30))
        engine.step(3)
    engine.drain()
    found = {
        metric.name.removeprefix("vllm:spec_decode_"): getattr(metric, "values", None)
        or metric.value
        for metric in engine.llm.get_metrics()
        if metric.name.startswith("vllm:spec_decode_")
    }
    assert found == expected_metrics(head, answers)


def test_our_metrics_are_in_vllms_and_compare_finds_a_server_equal_to_itself(url, monkeypatch):
    def ours():
        with urlopen(f"{url}/metrics") as response:
            families = text_string_to_metric_families(response.read().decode())
        totals = Counter()
        for sample in (sample for family in families for sample in family.samples):
            totals[sample.name.removeprefix("hpu_specdec:")] += sample.value
        return totals

    monkeypatch.setattr("signal.signal", lambda *_: None)
    before = ours()
    assert (
        main(["compare", url, url, "--every", "4", "--max-tokens", "8", "--tolerance", "0.001"])
        == 0
    )
    after, again = ours(), ours()
    assert after["decoded_tokens_total"] > before["decoded_tokens_total"]
    assert again["decoded_tokens_total"] == after["decoded_tokens_total"]
    assert after["estimated_speed_up"] > 0 and after["break_even_acceptance_length"] > 1
    assert again["estimated_speed_up"] == after["estimated_speed_up"]  # A scrape changes nothing.


def test_streams_equal_whole_answers_and_may_be_dropped(client):
    seeded = {"temperature": 0.8, "seed": 11}
    with complete(client, PROMPTS[0], stream=True, max_tokens=100) as dropped:
        next(dropped)
    chunks = complete(client, PROMPTS[0], stream=True, **seeded)
    streamed = "".join(chunk.choices[0].text for chunk in chunks)
    assert streamed == complete(client, PROMPTS[0], **seeded).choices[0].text != ""


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("option", [{"repetition_penalty": 1e9}, {"bad_words": [" "]}])
def test_unsupported_options_get_400(client, option, stream):
    [name] = option
    with pytest.raises(openai.BadRequestError, match=name):
        client.completions.create(model="tiny", prompt="w5", stream=stream, extra_body=option)
    with pytest.raises(openai.BadRequestError, match=name):
        messages = [{"role": "user", "content": "w5"}]
        client.chat.completions.create(
            model="tiny", messages=messages, stream=stream, extra_body=option
        )
    assert complete(client, PROMPTS[0]).usage.completion_tokens == 30


@pytest.mark.parametrize(
    ("route", "body", "name"),
    [
        ("responses", {"input": "w5", "repetition_penalty": 1e9}, "repetition_penalty"),
        ("messages", {"messages": [{"role": "user", "content": "w5"}], "top_k": 2**63}, "top_k"),
        ("completions", {"prompt": "w5", "logit_bias": {"999": 1}}, "logit_bias"),
    ],
)
def test_other_refused_streams_get_400(client, route, body, name):
    body = {"model": "tiny", "stream": True, "max_tokens": 4} | body
    with pytest.raises(openai.BadRequestError, match=name):
        client.post(f"/{route}", body=body, cast_to=str)


def test_a_stream_with_one_bad_prompt_gets_400(client):
    with pytest.raises(openai.BadRequestError, match="vocabulary"):
        complete(client, [[5], [10**6]], stream=True)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"vllm_xargs": {"a": 2**70}}, "extra_args"),
        ({"kv_transfer_params": json.loads('{"a":' * 600 + "1" + "}" * 600)}, "nested"),
        ({"structured_outputs": {"regex": "a\0"}}, "NUL"),
        ({"structured_outputs": {"grammar": "root ::= root"}}, "rule root"),
    ],
)
def test_what_would_fail_in_the_engine_gets_400(client, url, body, cause, stream):
    with pytest.raises(HTTPError) as refusal:
        post(url, "/v1/completions", {"prompt": "w5", "stream": stream} | body)
    assert refusal.value.code == 400 and cause in refusal.value.read().decode()
    assert complete(client, PROMPTS[0]).usage.completion_tokens == 30


def test_seeds_that_would_count_past_64_bits_get_400(url):
    def generate(seed):
        params = {"seed": seed, "n": 2, "max_tokens": 2}
        return post(url, "/inference/v1/generate", {"token_ids": [5], "sampling_params": params})

    assert json.loads(generate(2**64 - 2))["choices"]
    with pytest.raises(HTTPError) as refusal:
        generate(2**64 - 1)
    assert refusal.value.code == 400 and "seeds" in refusal.value.read().decode()


def post(url, route, body):
    data = json.dumps({"model": "tiny"} | body).encode()
    with urlopen(Request(url + route, data, {"Content-Type": "application/json"})) as response:
        return response.read()


def test_which_requests_are_captured_on_each_route(url, spool):
    def bodies(token):
        tokens = [token] * 6
        text = " ".join(f"w{token}" for token in tokens)
        chat = [{"role": "user", "content": text}]
        return {
            "/v1/completions": {"prompt": text},
            "/v1/chat/completions": {"messages": chat},
            "/v1/chat/completions/batch": {"messages": [chat]},
            "/v1/responses": {"input": text, "max_output_tokens": 4},
            "/invocations": {"messages": chat},
            "/v1/messages": {"messages": chat},
            "/inference/v1/generate": {"token_ids": tokens, "sampling_params": short},
        }

    short = {"max_tokens": 4, "temperature": 0, "ignore_eos": True}
    cases = []
    for route in bodies(0):
        cases += [
            (route, {}, route not in ("/v1/messages", "/inference/v1/generate")),
            (route, {"vllm_xargs": {"hpu_specdec_capture": 0}}, False),
            (route, {"vllm_xargs": {"hpu_specdec_capture": "False"}}, False),
            (route, {"hpu_specdec_capture": 0}, False),
        ]
    for wish in (0, 1):
        params = short | {"extra_args": {"hpu_specdec_capture": wish}}
        cases.append(("/inference/v1/generate", {"sampling_params": params}, bool(wish)))
    beams = {"use_beam_search": True, "vllm_xargs": {"hpu_specdec_capture": 0}}
    cases += [("/v1/completions", beams, False), ("/v1/completions", {}, True)]
    for token, (route, fields, _) in enumerate(cases, 10):
        post(url, route, short | bodies(token)[route] | fields)

    def captured():
        starts = [read_recorded(path).tokens[1:6].tolist() for path in waiting(spool)]
        return {start[0] for start in starts if start == start[:1] * 5}

    until(lambda: 10 + len(cases) - 1 in captured())  # Samples are written in order.
    found = captured()
    assert [(r, f, token in found) for token, (r, f, _) in enumerate(cases, 10)] == cases


def test_an_accepted_stream_is_not_held_back():
    sent = []

    async def send(message):
        sent.append(message.get("body"))

    async def app(scope, receive, send):
        await send(
            {"type": "http.response.start", "headers": [(b"content-type", b"text/event-stream")]}
        )
        assert sent == []
        with validating():
            pass
        for count, body in enumerate([b"a", b"b"], 2):
            await send({"type": "http.response.body", "body": body, "more_body": True})
            assert len(sent) == count

    asyncio.run(StreamRefusals(app)({"type": "http", "method": "POST"}, None, send))
    assert sent == [None, b"a", b"b"]


def test_a_stream_that_waits_in_the_queue_gets_its_headers():
    async def app(scope, receive, send):
        headers = [(b"content-type", b"text/event-stream")]
        await send({"type": "http.response.start", "headers": headers})
        with validating():
            pass
        assert (await asyncio.wait_for(sent.get(), 30))["headers"] == headers
        await send({"type": "http.response.body", "body": b"a"})
        assert sent.get_nowait()["body"] == b"a" and sent.empty()

    sent = asyncio.Queue()
    asyncio.run(StreamRefusals(app)({"type": "http", "method": "POST"}, None, sent.put))


@pytest.mark.parametrize("stream", [False, True])
def test_a_predictions_usage(client, stream):
    def ask(**options):
        messages = [{"role": "user", "content": "w7 w8 w9"}]
        fixed = {"model": "tiny", "temperature": 0, "max_tokens": 20}
        return client.chat.completions.create(messages=messages, **fixed | options)

    words = (plain := ask()).choices[0].message.content.split()
    parts = [" ".join(words[:10]), " w5" * 4]
    prediction = {"type": "content", "content": [{"type": "text", "text": t} for t in parts]}
    if stream:
        *chunks, last = ask(prediction=prediction, stream=True, stream_options={"include_usage": 1})
        text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    else:
        text = (last := ask(prediction=prediction)).choices[0].message.content
    details = last.usage.completion_tokens_details
    assert text == plain.choices[0].message.content and "w5 w5" not in text
    assert (details.accepted_prediction_tokens, details.rejected_prediction_tokens) == (10, 4)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "content", [None, 5, [{"type": "image_url"}], "w5 " * 40_000, "w" * 2**18], ids=list("abcde")
)
def test_a_bad_prediction(client, content, stream):
    prediction = {"prediction": {"type": "content", "content": content}}
    with pytest.raises(openai.BadRequestError, match="A prediction"):
        client.completions.create(model="tiny", prompt=[5], stream=stream, extra_body=prediction)
