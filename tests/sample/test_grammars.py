"""Structured output gives the text that plain decoding gives, and still accepts drafts."""

import json
import re
import time
from functools import partial
from importlib import import_module
from itertools import accumulate

import pytest
from msgspec.structs import replace
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import StructuredOutputsParams

from tests.support.checkpoints.models import make_head, save_head, save_letters
from tests.support.checkpoints.reference import assert_greedy
from tests.support.devices import marked, not_on_sim, wide, wide_on_sim
from tests.support.engine import Engine, prompt, speculation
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


@pytest.fixture(params=[True, *marked([wide, not_on_sim], False)], ids=["async", "sync"])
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


@pytest.mark.parametrize("is_async", [True, False])
@wide_on_sim
def test_different_grammars_and_numbers_of_drafts_in_one_batch(spelling, expected, is_async):
    """Each request has k + 1 masks, even if an earlier one in the batch has fewer drafts."""
    engine = spelling(3, async_scheduling=is_async, enforce_eager=True)
    step, counts = engine.runner.step, []

    def watched(masks):
        counts.append([len(drafts) for drafts in masks.drafts] if masks else [])
        return step(masks)

    engine.runner.step = watched
    answers = submit(engine)
    # The batch's first request gets one draft at most, as it would near the context's end.
    while engine.busy:
        for request in engine.scheduler.running[:1]:
            request.spec_token_ids = request.spec_token_ids[:1]
        engine.step()
    engine.drain()
    assert [answer.tokens for answer in answers] == expected
    assert sum(each[0] < max(each) for each in counts if each) > 5


@pytest.mark.parametrize("sits_out", [False, True])
def test_as_many_drafts_are_accepted_as_the_reference_gets_right(engine, head, sits_out):
    """A right draft is one that the grammar allows, so the grammar should cost none."""
    grammar = StructuredOutputsParams(regex="[!-~]{200}")
    other = engine.add(prompt(3), 120)
    engine.step(2)
    answer, missed = engine.add(prompt(8), 40, structured_outputs=grammar), 0
    # Were the other to run on while a thread compiles the grammar, the two would outgrow the cache.
    [waiting] = (each for each in engine.scheduler.requests.values() if each.use_structured_output)
    while not waiting.structured_output_request.is_grammar_ready:
        time.sleep(0.01)
    while answer.finish_reason is None:
        # With this budget, only the request that came first is scheduled.
        short = sits_out and len(answer.bursts) > missed and other.finish_reason is None
        engine.scheduler.max_num_scheduled_tokens, missed = 1 if short else 14, missed + short
        engine.step()
    engine.scheduler.max_num_scheduled_tokens = 14
    engine.drain()
    assert answer.bursts == head.bursts(answer, 3) and max(answer.bursts) > 2
    assert missed > 10 or not sits_out


@pytest.mark.parametrize(
    "options",
    [
        {"min_tokens": 9, "stop_token_ids": [0], "ignore_eos": False},
        {"bad_words": ["y", "a"], "ignore_eos": False},
        {"ignore_eos": True},
    ],
)
def test_a_grammar_outranks_other_options(engine, options):
    grammar = StructuredOutputsParams(choice=["yes"])
    [answer] = engine.run([prompt(5)], structured_outputs=grammar, detokenize=True, **options)
    assert (answer.output.outputs[0].text, answer.finish_reason) == ("yes", "stop")


@wide_on_sim
def test_up_to_the_end_of_the_context(engine, spelling):
    grammar = StructuredOutputsParams(regex="[!-~]{200}")
    prompts = [prompt(n) for n in range(116, 124)]
    plain, fast = (
        [answer.tokens for answer in e.run(prompts, 20, structured_outputs=grammar)]
        for e in (spelling(0), engine)
    )
    assert plain == fast and [len(tokens) for tokens in fast] == list(range(12, 4, -1))


@pytest.mark.parametrize("asynchronous", [True, False])
@not_on_sim
def test_reasoning_that_ends_inside_a_burst(engines, target, head_folder, tmp_path, asynchronous):
    [free] = engines().run([prompt(33)], 30)
    starts = accumulate(free.bursts, initial=0)
    end = next(at for at, burst in zip(starts, free.bursts, strict=False) if burst > 2)
    assert free.tokens.index(free.tokens[end]) == end, "the marker would be an accepted draft"

    tokenizer = save_letters(tmp_path, {2: "<think>", free.tokens[end]: "</think>"})
    options = {"reasoning_parser": "deepseek_r1", "async_scheduling": asynchronous}
    engine = Engine(target, speculation(head_folder), tokenizer=str(tokenizer), **options)
    engine.llm.llm_engine.input_processor.process_inputs = reasoning_first(engine)
    grammar = StructuredOutputsParams(regex="[0-4]{6}")
    [answer] = engine.run([prompt(33)], 60, structured_outputs=grammar, detokenize=True)
    assert answer.tokens[: end + 1] == free.tokens[: end + 1]
    assert re.fullmatch("[0-4]{6}", answer.output.outputs[0].text.partition("</think>")[2])


# What vLLM's `auto` gives to outlines, to guidance and to xgrammar, each with what it allows.
BY_BACKEND = [
    (
        {
            "json": {
                "type": "object",
                "properties": {"a": {"const": 7}},
                "patternProperties": {"^b$": {"const": 8}},
                "required": ["a"],
                "maxProperties": 2,
                "additionalProperties": False,
            }
        },
        r'\s*\{\s*"a"\s*:\s*7\s*(,\s*"b"\s*:\s*8\s*)?\}\s*',
    ),
    ({"json": {"type": "integer", "multipleOf": 37, "minimum": 1, "maximum": 99}}, "37|74"),
    ({"choice": ["yes", "no"]}, "yes|no"),
]


@pytest.fixture(scope="module")
def byte_letters(tmp_path_factory):
    """Like `letters`, but a byte-level tokenizer, since guidance reads no other kind."""
    names = ["<unk>", "<eos>", "<a>", "<b>", "<c>", "\u0120", *map(chr, range(33, 127))]
    letters = Tokenizer(models.BPE({name: n for n, name in enumerate(names)}, []))
    letters.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    letters.decoder = decoders.ByteLevel()
    folder = tmp_path_factory.mktemp("byte_letters")
    PreTrainedTokenizerFast(tokenizer_object=letters, eos_token="<eos>").save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("asynchronous", [True, False])
@not_on_sim
def test_drafts_that_a_grammar_refuses_count_as_wrong(target, letters, tmp_path, log, asynchronous):
    untrained = speculation(save_head(make_head(target, own=["lm_head"], steps=0), tmp_path), 1)
    options = {"tokenizer": str(letters), "async_scheduling": asynchronous}
    engine = Engine(target, untrained, enforce_eager=True, **options)
    grammar = {"structured_outputs": StructuredOutputsParams(regex="[xyz]{80}"), "detokenize": True}
    engine.run([prompt(4, n) for n in range(8)], 75, **grammar)
    assert engine.stats["low_acceptance"] == 1
    assert any("first drafts are accepted" in message for message in log.messages)


@not_on_sim
def test_the_first_grammar_does_not_choose_the_back_end_of_the_rest(engines, byte_letters):
    options = {"ignore_eos": False, "detokenize": True, "temperature": 0.5}
    found = []
    for first, k in enumerate([3, 0, 2]):
        engine, answers = engines(k, tokenizer=byte_letters, enforce_eager=True), {}
        for n in [*range(first, 12), *range(first)]:
            grammar = StructuredOutputsParams(**BY_BACKEND[n % 3][0])
            answers[n] = engine.add(
                prompt(5, n), 100, structured_outputs=grammar, seed=n, **options
            )
        engine.drain()
        assert {answer.finish_reason for answer in answers.values()} == {"stop"}
        found.append({n: answer.output.outputs[0].text for n, answer in answers.items()})
    assert found[0] == found[1] == found[2]
    assert all(re.fullmatch(BY_BACKEND[n % 3][1], text) for n, text in found[0].items())


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        ({"regex": "a\0b"}, "NUL"),
        ({"grammar": "root ::= root"}, "rule root recurses"),
        ({"grammar": 'root ::= "a|" x\nx ::= y "b" | x\ny ::= x [|]'}, "rule x recurses"),
    ],
)
@not_on_sim
def test_grammars_that_cannot_run_are_refused(engines, byte_letters, grammar, cause):
    engine = engines(3, tokenizer=byte_letters, enforce_eager=True)
    with pytest.raises(VLLMValidationError, match=cause):
        engine.add(prompt(5), structured_outputs=StructuredOutputsParams(**grammar))


@pytest.mark.parametrize(
    "grammar",
    ['root ::= root "a" | "b"', 'root ::= x{2,3} "b"\nx ::= "" | [a\\]"] x', 'start: "b" "a"*'],
    ids=["left recursion", "repeats", "Lark"],
)
@not_on_sim
def test_recursive_grammars_that_can_run_are_served(engines, byte_letters, grammar):
    engine = engines(3, tokenizer=byte_letters, enforce_eager=True)
    constraint = StructuredOutputsParams(grammar=grammar)
    [answer] = engine.run([prompt(5)], 6, structured_outputs=constraint, detokenize=True)
    assert re.fullmatch(r'ba*|[a\]"]+b?', answer.output.outputs[0].text)


@not_on_sim
def test_a_grammar_that_the_tokenizer_cannot_spell_harms_no_other(engines, byte_letters, target):
    engine = engines(3, tokenizer=byte_letters, enforce_eager=True)
    stuck = engine.add(prompt(5), structured_outputs=StructuredOutputsParams(regex="a\u00e9"))
    assert_greedy(target, engine.run([prompt(9)]))
    assert stuck.finish_reason == "error"


@not_on_sim
def test_the_back_end_outlines(engines, byte_letters):
    def run(k):
        options = {"enforce_eager": True, "structured_outputs_config": {"backend": "outlines"}}
        answers = submit(engine := engines(k, tokenizer=byte_letters, **options))
        engine.drain()
        return answers

    plain, drafted = run(0), run(3)
    assert [answer.tokens for answer in drafted] == [answer.tokens for answer in plain]
    assert {answer.output.outputs[0].text for answer in drafted[2::3]} <= set(CHOICES)
    assert "error" not in {answer.finish_reason for answer in drafted}
    assert max(drafted[1].bursts) > 1


@not_on_sim
def test_a_back_end_that_fails_on_import(engines, byte_letters):
    options = {"structured_outputs_config": {"backend": "lm-format-enforcer"}}
    engine = engines(0, tokenizer=byte_letters, enforce_eager=True, **options)
    with pytest.raises(ValueError, match=r"back end lm-format-enforcer.*use auto"):
        engine.add(prompt(5), structured_outputs=StructuredOutputsParams(choice=["yes"]))
    with pytest.raises(ImportError):  # Once it is mended, this fails, and the refusal can go.
        import_module("lmformatenforcer.integrations.vllm")


def reasoning_first(engine):
    """As the chat route marks a request, so that a marker in the random prompt does not count."""
    process = engine.llm.llm_engine.input_processor.process_inputs
    return lambda *args, **options: replace(process(*args, **options), reasoning_ended=False)
