"""What a grammar forces is drafted, with each back end and a real tokenizer's words."""

import json

import pytest
from vllm.sampling_params import StructuredOutputsParams

from hpu_specdec import DEMO_TARGET
from tests.support.checkpoints.models import save_target
from tests.support.devices import not_on_sim, wide
from tests.support.engine import Engine, prompt

pytestmark = not_on_sim
KEYS = "favourite_colour_of_the_customer", "wants_a_receipt"
SCHEMA = {
    "type": "object",
    "properties": {KEYS[0]: {"enum": ["red", "green"]}, KEYS[1]: {"type": "boolean"}},
    "required": list(KEYS),
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def wordy(tmp_path_factory):
    return save_target(tmp_path_factory.mktemp("wordy"), vocab_size=49152, num_hidden_layers=1)


def engine_of(wordy, k, backend, **options):
    config = {"method": "ngram_gpu", "num_speculative_tokens": k} if k else None
    options |= {"tokenizer": DEMO_TARGET, "structured_outputs_config": {"backend": backend}}
    return Engine(wordy, config, enforce_eager=True, **options)


def ask(engine, **options):
    grammar = StructuredOutputsParams(json=SCHEMA)
    return engine.run([prompt(9)], 40, structured_outputs=grammar, ignore_eos=False, **options)[0]


@pytest.mark.parametrize(
    ("backend", "is_async"),
    [
        ("xgrammar", True),
        *(pytest.param(name, False, marks=wide) for name in ("xgrammar", "guidance", "outlines")),
    ],
)
def test_keys_and_punctuation(wordy, backend, is_async):
    engine = engine_of(wordy, 16, backend, async_scheduling=is_async)
    tokenizer = engine.llm.get_tokenizer()
    # A random model writes as a trained one does if it is allowed only these tokens.
    usual = tokenizer.encode(json.dumps({KEYS[0]: "red", KEYS[1]: True}))
    options = {"allowed_token_ids": [*usual, tokenizer.eos_token_id]}
    answer, plain = ask(engine, **options), engine_of(wordy, 0, backend)
    assert answer.tokens == ask(plain, **options).tokens and ask(engine).tokens == ask(plain).tokens
    assert len(answer.bursts) <= len(answer.tokens) / 2, tokenizer.decode(answer.tokens)
    samples = dict(engine.worker.hpu_specdec_take_metrics())
    assert samples["accepted_drafts_by_source", "grammar"] >= 10


def test_a_stream_whose_grammar_has_ended(wordy):
    engine = engine_of(wordy, 4, "xgrammar", async_scheduling=False)
    engine.add(
        prompt(9), 9, structured_outputs=StructuredOutputsParams(regex="a"), ignore_eos=False
    )
    [request] = engine.scheduler.requests.values()
    engine.drain()
    assert engine.scheduler.forced_drafts.extend(request, [5, 6]) == [5, 6]


def test_a_token_that_the_model_lacks_is_not_drafted(tmp_path):
    small = save_target(tmp_path, vocab_size=1000, num_hidden_layers=1)
    grammar = StructuredOutputsParams(regex="a international")
    [answer] = engine_of(small, 4, "auto").run([prompt(9)], 20, structured_outputs=grammar)
    assert answer.finish_reason == "stop" and max(answer.tokens) < 1000
