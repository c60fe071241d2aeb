"""A client cannot tell that speculation is on, even with the options that vLLM refuses under it."""

import pytest
import torch

from hpu_specdec import allow_all_options
from tests.support.checkpoints.reference import load_target
from tests.support.devices import marked, not_on_sim, wide_on_sim
from tests.support.engine import prompt
from tests.support.options import assert_follows
from tests.support.trees import with_trees

pytestmark = wide_on_sim

START, END = [40, 41], [50, 51, 50, 52]
REASONING = {"reasoning_start_str": "w40 w41", "reasoning_end_str": "w50 w51 w50 w52"}
THINKING = {"reasoning_markers": (START, END)}
PROMPT = [*prompt(9), *START, 7, 8]
SAMPLING = [{}, {"temperature": 0.5, "seed": 3}]


@pytest.fixture(params=["chains", *marked(not_on_sim, "trees", "plain")])
def engine(engines, request):
    options = with_trees(8) if request.param == "trees" else {}
    k = 0 if request.param == "plain" else 3
    engine = engines(k, max_num_seqs=4, reasoning_config=REASONING, **options)
    allow_all_options(engine.llm)
    return engine


def run_and_check(engine, target, tokens, cases, length=40):
    """All run in one batch. Each token is the one that plain decoding in `transformers` gives."""
    cases = [case | sampling for case in cases for sampling in SAMPLING]
    answers = [engine.add(tokens, length, **case) for case in cases]
    engine.drain()
    for answer, case in zip(answers, cases, strict=True):
        assert_follows(target, answer, case | THINKING)
        assert not engine.k or max(answer.bursts) > 1, f"no draft was accepted under {case}"
    return answers


def test_min_p_and_logit_bias(engine, target):
    hot = {"temperature": 1.2, "seed": 1}
    free, hot_free = (engine.run([PROMPT], 40, **each)[0].tokens for each in ({}, hot))
    bias = {"logit_bias": dict.fromkeys(free[2::7], -3.0) | {9: 1.0}}
    biased, _ = run_and_check(engine, target, PROMPT, [bias])
    assert biased.tokens != free
    for options in ({"min_p": 0.4}, {"min_p": 0.2, "top_k": 9, "top_p": 0.9} | bias):
        [answer] = engine.run([PROMPT], 40, **hot, **options)
        assert_follows(target, answer, hot | options)
        assert answer.tokens != hot_free and (not engine.k or max(answer.bursts) > 1)


def test_a_thinking_budget_ends_at_each_offset_of_a_burst(engine, target):
    budgets = [0, *range(4, 11)]
    cases = [{"thinking_token_budget": budget} for budget in budgets]
    answers = run_and_check(engine, target, PROMPT, [*cases, {"frequency_penalty": 0.1}])
    for budget, answer in zip(budgets, answers[::2], strict=False):
        # Two tokens of the prompt are reasoning already.
        assert answer.tokens[max(budget - 2, 0) :][: len(END)] == END


@not_on_sim
def test_reasoning_that_starts_among_drafts_and_is_resumed(engines, target):
    [free] = engines().run([prompt(33)], 30)
    at = next(sum(free.bursts[:n]) for n, burst in enumerate(free.bursts) if burst > 2)
    start = free.tokens[at : at + 2]
    reasoning = REASONING | {"reasoning_start_str": "w{} w{}".format(*start)}
    engine = engines(max_num_seqs=1, reasoning_config=reasoning, enforce_eager=True)
    for budget, is_resumed in [(0, False), (1, False), (5, False), (5, True)]:
        answer = engine.add(prompt(33), 30, thinking_token_budget=budget)
        while engine.busy:
            engine.step(3)
            if is_resumed:
                engine.llm.reset_prefix_cache(reset_running_requests=True)
        engine.drain()
        options = {"thinking_token_budget": budget, "reasoning_markers": (start, END)}
        assert_follows(target, answer, options)
        assert answer.tokens[at + 2 + budget :][: len(END)] == END


def test_a_budget_does_nothing_once_reasoning_has_ended(engine):
    ended = [*PROMPT, *END]
    [free], [bound] = engine.run([ended]), engine.run([ended], thinking_token_budget=0)
    assert bound.tokens == free.tokens


def test_logprob_token_ids(engine, target):
    """A request may name more tokens than `--max-logprobs`, beside one that wants the best."""
    lists = [[3, 97, 0], list(range(99, 9, -1))]
    best = engine.add(PROMPT, 20, logprobs=5)
    cases = [{"logprob_token_ids": ids} for ids in lists]
    answers = run_and_check(engine, target, PROMPT, cases, 20)
    for answer, ids in zip([best, *answers], [None, lists[0], *lists, lists[1]], strict=True):
        logits = load_target(str(target))(torch.tensor([PROMPT + answer.tokens])).logits[0]
        expected = logits[len(PROMPT) - 1 : -1].log_softmax(1)
        found = answer.output.outputs[0].logprobs
        for token, scores, row in zip(answer.tokens, found, expected, strict=True):
            assert scores.keys() == {token, *(ids or row.topk(5).indices.tolist())}
            values = [each.logprob for each in scores.values()]
            assert values == pytest.approx(row[list(scores)].tolist(), abs=1e-4)
