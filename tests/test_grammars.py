"""Structured output gives the text that plain decoding gives, and still accepts drafts."""

import json
import re
from functools import partial

import pytest
from vllm.sampling_params import StructuredOutputsParams

from tests.support.engine import prompt
from tests.support.reference import assert_greedy
from tests.support.workloads import SCHEMA

PATTERN = r"[a-zA-Z0-9]{20}-[!-~]{12}"
CHOICES = ["a fairly long choice", "another one", "and a third"]
GRAMMARS = [{"json": SCHEMA}, {"regex": PATTERN}, {"choice": CHOICES}]


@pytest.fixture(scope="module")
def spelling(engines, letters):
    """Engines whose tokens are single characters."""
    compact = {"backend": "xgrammar", "disable_any_whitespace": True}
    return partial(engines, tokenizer=str(letters), structured_outputs_config=compact)


def submit(engine, count=9):
    return [
        engine.add(
            prompt(12 + n),
            100,
            structured_outputs=StructuredOutputsParams(**GRAMMARS[n % 3]),
            temperature=n % 2 * 0.5,
            seed=n,
            ignore_eos=False,
            detokenize=True,
        )
        for n in range(count)
    ]


@pytest.fixture(scope="module")
def expected(spelling):
    engine = spelling(0)
    answers = submit(engine)
    engine.drain()
    assert {answer.finish_reason for answer in answers} == {"stop"}
    texts = [answer.output.outputs[0].text for answer in answers]
    assert all(json.loads(text).keys() == SCHEMA["properties"].keys() for text in texts[0::3])
    assert all(re.fullmatch(PATTERN, text) for text in texts[1::3])
    assert set(texts[2::3]) <= set(CHOICES)
    return [answer.tokens for answer in answers]


@pytest.fixture(params=[True, False], ids=["async", "sync"])
def engine(spelling, request):
    sizes = {"max_num_batched_tokens": 14, "num_gpu_blocks_override": 10}
    return spelling(3, warm=True, async_scheduling=request.param, **sizes)


def test_among_plain_rows_that_sit_out_and_are_preempted(engine, expected, target):
    before = engine.preemptions
    plain = [engine.add(prompt(30 + n), 50) for n in range(2)]
    answers = submit(engine)
    engine.drain()
    assert [answer.tokens for answer in answers] == expected
    assert_greedy(target, plain)
    assert engine.preemptions > before and engine.stats["captures_after_warmup"] == 0
    assert all(max(answer.bursts) > 1 for answer in answers[1::3] + plain)


@pytest.mark.parametrize("sits_out", [False, True])
def test_as_many_drafts_are_accepted_as_the_reference_gets_right(engine, head, sits_out):
    """A right draft is one that the grammar allows, so the grammar should cost none."""
    grammar = StructuredOutputsParams(regex="[!-~]{200}")
    other = engine.add(prompt(3), 120)
    engine.step(2)
    answer, missed = engine.add(prompt(8), 40, structured_outputs=grammar), 0
    while answer.finish_reason is None:
        # With this budget, only the request that came first is scheduled.
        short = sits_out and len(answer.bursts) > missed and other.finish_reason is None
        engine.scheduler.max_num_scheduled_tokens, missed = 1 if short else 14, missed + short
        engine.step()
    engine.scheduler.max_num_scheduled_tokens = 14
    engine.drain()
    assert answer.bursts == head.bursts(answer, 3) and max(answer.bursts) > 2
    assert missed > 10 or not sits_out


def test_a_grammar_outranks_min_tokens(engine):
    grammar = StructuredOutputsParams(choice=["yes"])
    [answer] = engine.run(
        [prompt(5)], min_tokens=9, structured_outputs=grammar, ignore_eos=False, detokenize=True
    )
    assert (answer.output.outputs[0].text, answer.finish_reason) == ("yes", "stop")
