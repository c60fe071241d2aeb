"""Each sampling option is right at every position of a verify, and costs other rows nothing."""

from unittest.mock import Mock

import pytest
import torch
from vllm import SamplingParams, envs

from hpu_specdec.config.limits import MAX_DEPTH
from hpu_specdec.runner.sample import logits_processors
from tests.support.checkpoints.models import VOCAB
from tests.support.checkpoints.reference import assert_greedy, load_target
from tests.support.devices import not_on_sim, wide, wide_on_sim
from tests.support.edges import TIGHT
from tests.support.engine import prompt
from tests.support.options import assert_follows


def words(tokens, length):
    return [" ".join(f"w{t}" for t in tokens[n : n + length]) for n in range(0, 36, 5)]


@pytest.fixture(scope="module")
def requests(engines):
    """Prompts with options that are aimed at what the target would otherwise say."""
    prompts = [prompt(20 + n) for n in range(12)]
    free = [answer.tokens for answer in engines(0).run(prompts, 44)]
    few = list(range(30, 44))
    options = [
        {"frequency_penalty": 1.5},
        {"presence_penalty": -2.0},
        {"repetition_penalty": 1.3},
        {"frequency_penalty": -0.7, "presence_penalty": 1.0, "repetition_penalty": 0.8},
        {"min_tokens": 14, "stop_token_ids": free[4][1:30:2]},
        {"bad_words": words(free[5], 1)[:2] + words(free[5], 2)},
        {"bad_words": words(free[6], 4) + words(free[6][9:], 3)[:4]},
        {"allowed_token_ids": few, "frequency_penalty": 0.5},
        {"temperature": 1.0, "seed": 1, "top_k": 3},
        {"temperature": 0.7, "seed": 2, "top_p": 0.6},
        {"temperature": 1.5, "seed": 3, "top_k": 12, "top_p": 0.7, "repetition_penalty": 1.5},
        {"temperature": 1.0, "seed": 4, "allowed_token_ids": few[:3], "bad_words": ["w30 w30 w31"]},
    ]
    return list(zip(prompts, options, free, strict=True))


def run_together(engine, target, requests):
    plain = engine.add(prompt(7), 44)
    answers = [engine.add(tokens, 44, **options) for tokens, options, _ in requests]
    engine.drain()
    assert_greedy(target, [plain])
    for answer, (_, options, free) in zip(answers, requests, strict=True):
        assert_follows(target, answer, options)
        assert answer.tokens != free[: len(answer.tokens)], f"{options} change nothing here"
    assert answers[4].finish_reason == "stop" and len(answers[4].tokens) > 14
    return answers


@wide
@pytest.mark.parametrize("k", [0, 1, MAX_DEPTH])
@not_on_sim
def test_for_other_numbers_of_drafts(engines, target, requests, k):
    answers = run_together(engines(k, max_num_seqs=2), target, requests)
    assert not k or all(max(answer.bursts) > 1 for answer in answers[:7])


def test_in_a_crowd_that_is_preempted(tight, target, requests):
    before = tight.preemptions
    run_together(tight, target, requests)
    assert tight.preemptions > before


@wide_on_sim
def test_alone_and_resumed_after_every_step(tight, target, requests):
    """A resumed request's counts and half-said words are rebuilt from its output."""
    for tokens, options, _ in requests:
        answer = tight.add(tokens, 16, **options)
        while tight.busy:
            tight.step(3)
            tight.llm.reset_prefix_cache(reset_running_requests=True)
        tight.drain()
        assert_follows(target, answer, options)


@pytest.mark.parametrize("least", range(1, 9))
@wide_on_sim
def test_min_tokens_ends_at_each_offset_of_a_burst(engines, target, least):
    [free] = engines().run([prompt(33)], 12)
    assert max(free.bursts) > 2
    options = {"min_tokens": least, "stop_token_ids": [free.tokens[least]]}
    for options["min_tokens"] in (least, least + 1):
        assert_follows(target, engines().run([prompt(33)], 12, **options)[0], options)


def test_min_tokens_beyond_the_context(tight):
    [answer] = tight.run([prompt(120)], 50, min_tokens=50)
    assert (len(answer.tokens), answer.finish_reason) == (8, "length")


def test_the_extremes_of_min_p_and_logit_bias(engines, target):
    engine = engines(0)
    assert_greedy(target, engine.run([prompt(5)], temperature=1, min_p=1.0))
    assert engine.run([prompt(5)], 9, logit_bias={7: 100})[0].tokens == [7] * 9


def test_a_greedy_batch_runs_no_other_stage(engines, monkeypatch):
    engine = engines()
    engine.run([prompt(5)], temperature=1, top_p=0.5, repetition_penalty=2, logprobs=1)
    for stage in ("_apply_grammar", "_apply_processors", "_truncate", "_update_processors"):
        monkeypatch.setattr(engine.runner.sampler, stage, None)
    monkeypatch.setattr(engine.runner.sampler, "_reset_processors", None)
    monkeypatch.setattr(engine.runner.sampler.logprobs, "compute", None)
    for stage in ("_logits", "_truncate_small", "_choose"):  # One graph does all that it needs.
        monkeypatch.setattr(engine.runner.sampler, stage, None)
    assert [len(answer.tokens) for answer in engine.run([prompt(5), prompt(6)])] == [24, 24]


def assert_scores(found, tokens, logprobs, best):
    assert len(found) == len(tokens)
    for entry, token, expected in zip(found, tokens, logprobs, strict=False):
        assert set(entry) == {token, *expected.topk(best).indices.tolist()}
        for listed, score in entry.items():
            assert score.logprob == pytest.approx(float(expected[listed]), abs=1e-3)
            assert score.rank == (expected >= expected[listed]).sum()


@pytest.mark.parametrize(
    ("k", "asynchronous"), [(3, True), (0, False), pytest.param(3, False, marks=wide)]
)
@wide_on_sim
def test_logprobs(engines, target, k, asynchronous):
    """In a mix, on chunked prompts, through preemption and a reset of the cache."""
    engine = engines(k, **TIGHT, **({} if asynchronous else {"async_scheduling": False}))
    mix = [
        (20, None, 1),
        (65, 0, 1),
        (33, 5, 0),
        (1, 20, 3),
        (32, 1, None),
        (70, None, 20),
        (2, 2, 2),
    ]
    answers = [
        engine.add(prompt(n), 40, logprobs=best, prompt_logprobs=before, temperature=n % 2, top_k=4)
        for n, best, before in mix
    ]
    preemptions = engine.preemptions
    engine.step()
    engine.llm.reset_prefix_cache(reset_running_requests=True)
    engine.drain()
    assert engine.preemptions > preemptions + 2

    for answer, (length, best, before) in zip(answers, mix, strict=True):
        tokens = torch.tensor([answer.prompt + answer.tokens])
        expected = load_target(str(target))(tokens).logits[0].log_softmax(1)
        of_prompt, of_answer = answer.output.prompt_logprobs, answer.output.outputs[0].logprobs
        assert (of_prompt is None, of_answer is None) == (before is None, best is None)
        if before is not None:
            assert of_prompt[0] is None
            assert_scores(of_prompt[1:], answer.prompt[1:], expected, before)
        if best is not None:
            assert_scores(of_answer, answer.tokens, expected[length - 1 :], best)
        assert max(answer.bursts) > 1 or not k


@wide_on_sim
def test_a_stop_inside_a_burst_cuts_ids_and_logprobs_too(engines):
    tokens = {"prompt_token_ids": prompt(33)}
    [whole] = engines().run([prompt(33)], 20)
    assert max(whole.bursts) > 2
    asked = [{"stop_token_ids": [t]} for t in whole.tokens]
    asked += [{"stop": [f" w{t} "]} for t in whole.tokens]
    params = [SamplingParams(temperature=0, logprobs=2, max_tokens=24, **stop) for stop in asked]
    params.append(SamplingParams(n=3, seed=1, temperature=1, logprobs=0))
    plain, fast = (
        [
            [(c.text, c.token_ids, len(c.logprobs), c.finish_reason) for c in output.outputs]
            for output in engines(k).llm.generate([tokens] * len(params), params, use_tqdm=False)
        ]
        for k in (0, 3)
    )
    assert plain == fast
    assert fast[3][0][3] == fast[23][0][3] == "stop" and len({c[0] for c in fast[-1]}) == 3


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1e-6},
        {"temperature": 2, "top_p": 1e-9},
        {"temperature": 2, "top_p": 1e-300},
        {"temperature": 2, "top_k": 1},
    ],
    ids=lambda options: str(options)[:40],
)
def test_extremes_that_amount_to_greedy(engines, target, options):
    assert_greedy(target, engines().run([prompt(9)], 8, seed=5, **options))


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 2, "seed": -(2**63), "top_k": 2**40},
        {"temperature": 1, "seed": 2**64 - 1, "top_k": VOCAB + 1, "top_p": 0.999},
        {"repetition_penalty": 1e6},
        {"repetition_penalty": 1e-6, "allowed_token_ids": [3, 4]},
        {"bad_words": [f"w{a} w{b}" for a in range(10, 100) for b in range(10, 20)]},
    ],
    ids=lambda options: str(options)[:40],
)
def test_other_extremes(engines, target, options, monkeypatch):
    monkeypatch.setattr(envs, "VLLM_MAX_NUM_BAD_WORDS", 2000, raising=False)
    assert_follows(target, engines().run([prompt(9)], 30, **options)[0], options)


@not_on_sim
def test_a_penalty_does_not_search_for_bad_words(engines, target, monkeypatch):
    """That search costs more than a small model's whole step."""
    search = Mock(wraps=logits_processors.ban_words)
    monkeypatch.setattr(logits_processors, "ban_words", search)
    engine, options = engines(enforce_eager=True), {"frequency_penalty": 1.0}
    assert_follows(target, engine.run([prompt(9)], 12, **options)[0], options)
    assert not search.called
    engine.run([prompt(9)], 4, bad_words=["w7"], detokenize=True)
    assert search.called
