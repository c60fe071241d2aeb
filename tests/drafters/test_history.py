"""Drafts from earlier answers and from predictions: who gets them, and that the text is kept."""

import pytest
from vllm.exceptions import VLLMValidationError

from hpu_specdec.config.settings import CAPTURE, PREDICTION
from tests.support.checkpoints.block_heads import make_block_head
from tests.support.checkpoints.lora import save_adapter
from tests.support.checkpoints.reference import assert_greedy
from tests.support.devices import also_lazy, not_on_sim, wide, wide_on_sim
from tests.support.dynamo import without_dynamo
from tests.support.edges import EDGES, TIGHT
from tests.support.engine import Engine, prompt, speculation
from tests.support.learning import settings
from tests.support.operators import per_steady_step
from tests.support.trees import assert_longest_paths

SEEDED = {"temperature": 1, "seed": 5}  # Such an answer seldom repeats itself.


def ngram(k):
    return {"method": "ngram_gpu", "num_speculative_tokens": k}


def ask(engine, length=60, tokens=None, **options):
    return engine.run([tokens or prompt(9)], length, **SEEDED | options)[0]


def drafts_of(answer):
    return [verify.drafts for verify in answer.verifies]


def sources(engine):
    samples = engine.worker.hpu_specdec_take_metrics()
    return {key[1]: n for key, n in samples if key[0] == "accepted_drafts_by_source" and n}


@pytest.fixture(scope="module")
def sharing(target):
    with pytest.MonkeyPatch.context() as patch:
        for name in ("PROMPT_QUERY", "DECODE_BS", "DECODE_BLOCK"):
            patch.setenv(f"VLLM_{name}_BUCKET_MIN", "1024")
        # Under some secrets, two endings of an answer would compete for a row of so small a table.
        patch.setattr("hpu_specdec.scheduler.history.secrets.randbits", lambda _: 0x2545F491)
        ours = settings(history="all", history_tokens=1024)
        return Engine(target, ngram(20), warm=True, max_num_seqs=2, **ours)


@pytest.fixture
def engine(sharing):
    assert sharing.llm.reset_prefix_cache()
    return sharing


@also_lazy
def test_an_answer_is_drafted_the_second_time(engine, engines):
    before = engine.stats["compilations_after_warmup"]
    first = ask(engine)
    sources(engine)
    second = ask(engine)
    assert engine.stats["compilations_after_warmup"] == before
    assert engine.stats["captures_after_warmup"] == 0
    assert first.tokens == second.tokens == ask(engines(0)).tokens
    assert len(first.bursts) > 40 and second.bursts == [1, 21, 21, 17]
    assert sources(engine)["history"] >= 40


@not_on_sim
@pytest.mark.parametrize(
    ("history", "first", "second", "is_shared"),
    [
        (None, None, None, False),
        (None, "a", "a", False),
        ("salt", None, None, False),
        ("salt", "a", "a", True),
        ("salt", "a", "b", False),
        ("salt", "a", None, False),
        ("all", "a", "a", True),
        ("all", "a", "b", False),
        ("all", "a", None, False),
        ("all", None, "a", False),
    ],
)
def test_who_shares(target, history, first, second, is_shared):
    """Where nothing is shared, every single draft is as if the other had never asked."""
    ours = settings(history=history) if history else {}
    engine = Engine(target, ngram(8), enforce_eager=True, **ours)
    alone = ask(engine, 30, salt=second, extra_args={CAPTURE: 0})
    ask(engine, 30, salt=first)
    assert (drafts_of(ask(engine, 30, salt=second)) != drafts_of(alone)) == is_shared


@not_on_sim
def test_an_adapter_has_a_history_of_its_own(target, tmp_path):
    lora = save_adapter(target, tmp_path / "faint", 1, size=1e-6)
    options = {"enable_lora": True, "enforce_eager": True} | settings(history="salt")
    engine = Engine(target, ngram(8), **options)
    base, adapted, again = (ask(engine, 30, salt="a", lora=each) for each in (None, lora, lora))
    assert base.tokens == adapted.tokens and drafts_of(base) == drafts_of(adapted)
    assert len(again.bursts) == 5
    # Its version becomes part of its salt, which must not count as one that its client gave.
    assert [ask(engine, 30, lora=lora).bursts for _ in range(2)] == [base.bursts] * 2


@not_on_sim
def test_what_is_never_kept(engine):
    fresh = ask(engine, extra_args={CAPTURE: 0})
    assert drafts_of(ask(engine, extra_args={CAPTURE: 0})) == drafts_of(fresh)
    ask(engine, 1, fresh.prompt + fresh.tokens)  # It has that answer as its prompt.
    ask(engine, extra_args={CAPTURE: 0, PREDICTION: fresh.tokens})
    assert len(ask(engine).bursts) > 40
    engine.llm.reset_prefix_cache()
    assert drafts_of(ask(engine)) == drafts_of(fresh)


@not_on_sim
def test_the_oldest_answers_make_room(engine):
    for seed in range(11):
        ask(engine, 100, seed=seed)
    assert len(ask(engine, 100, seed=10).bursts) < 12 < 60 < len(ask(engine, 100, seed=0).bursts)


@not_on_sim
def test_a_failed_answer_is_not_kept(engine):
    answer = engine.add(prompt(9), 60, **SEEDED)
    engine.step(40)
    engine.scheduler._end_with_error(engine.scheduler.running[0], "It was made to fail.")
    engine.drain()
    assert answer.finish_reason == "error" and max(ask(engine).bursts) < 5


@wide_on_sim
def test_a_prediction_is_picked_up_after_each_difference(target):
    engine = Engine(target, ngram(16))
    tokens = ask(engine, 110).tokens
    assert ask(engine, 110, extra_args={PREDICTION: tokens}).bursts == [1, *[17] * 6, 7]
    sources(engine)
    changed = [*tokens[:20], 3, *tokens[21:50], 4, 5, 6, *tokens[50:80], *tokens[85:]]
    answer = ask(engine, 110, extra_args={PREDICTION: changed})
    assert answer.tokens == tokens and len(answer.bursts) <= 22
    assert sources(engine)["prediction"] >= 85
    text = engine.llm.get_tokenizer().decode(tokens[:20])
    assert ask(engine, 110, extra_args={PREDICTION: text}).bursts[1] == 17


@not_on_sim
@pytest.mark.parametrize(
    "bad",
    [7, [1.5], [True], [-1], [10**6], [5] * 32769, "w" * 2**18, "\ud800"],
    ids=lambda bad: repr(bad)[:9],
)
def test_a_bad_prediction_is_refused(engine, bad):
    with pytest.raises(VLLMValidationError, match="A prediction"):
        ask(engine, extra_args={PREDICTION: bad})


@not_on_sim
def test_a_chain_of_64_beside_a_head(target, head, head_folder):
    """History works without lookup in the request's own text, and the head keeps its drafts."""
    engine = Engine(target, speculation(head_folder, 64), **settings(history="all"))
    first, second = (engine.run([prompt(9)], 110)[0] for _ in range(2))
    assert_greedy(target, [first, second])
    assert first.bursts == head.bursts(first, 16) and max(second.bursts) > 33
    assert max(ask(engine, 110, extra_args={PREDICTION: ask(engine, 110).tokens}).bursts) == 65
    assert sources(engine).keys() == {"drafter", "history", "prediction"}


@wide_on_sim
@pytest.mark.parametrize("has_head", [False, pytest.param(True, marks=[wide, not_on_sim])])
def test_a_tree_holds_several_earlier_answers(target, head_folder, has_head):
    config = speculation(head_folder, 4) if has_head else ngram(4)
    engine = Engine(target, config, **settings(history="all", tree_nodes=24))
    options = {"temperature": 1.5, "allowed_token_ids": [4, 5, 6, 7]}
    answers = [ask(engine, 24, seed=seed, **options) for seed in range(4)]
    again = [ask(engine, 24, seed=seed, **options) for seed in range(4)]
    assert [answer.tokens for answer in again] == [answer.tokens for answer in answers]
    assert assert_longest_paths(answers + again) > 0
    assert sum(len(answer.bursts) for answer in again) <= 32


@wide
@pytest.mark.parametrize("is_async", [True, pytest.param(False, marks=not_on_sim)])
def test_at_every_edge(target, is_async):
    config = ngram(3) | {"method": "ngram"}  # vLLM's own runner refuses that to be asynchronous.
    engine = Engine(target, config, async_scheduling=is_async, **TIGHT, **settings(history="all"))
    assert_greedy(target, [answer for edge in EDGES for answer in edge(engine)])
    assert sources(engine).keys() == {"lookup", "history"}


@wide
def test_with_a_recurrent_target(pairs):
    pair = pairs("qwen3_5+mtp")
    with without_dynamo():
        engine = Engine(pair.target, ngram(20), language_model_only=True, **settings(history="all"))
    answers = [engine.run([prompt(9)], 44)[0] for _ in range(2)]
    assert_greedy(pair.target, answers)
    assert max(answers[1].bursts) == 21
    assert ask(engine, 30).tokens == ask(engine, 30).tokens


def test_it_adds_a_launch_to_a_step_and_another_to_keep_an_answer(engine, target):
    keys = "launches", "host_reads", "uploads"
    without = per_steady_step(Engine(target, ngram(20)), 2, keys, steps=1, **SEEDED)
    own = per_steady_step(engine, 2, keys, steps=1, **SEEDED)
    assert own == (without[0] + 1, 1, 1)
    engine.scheduler.history.corpus.add(prompt(900), 1, 2)
    before = engine.stats
    engine.worker.execute_model(engine.scheduler.schedule())
    engine.scheduler._in_flight.pop()
    assert [engine.stats[key] - before[key] for key in keys] == [1, 0, 1]


@not_on_sim
def test_the_answers_to_one_request_share_a_copy_of_its_prediction(engine):
    corpus = engine.scheduler.history.corpus
    before = corpus._end
    ask(engine, 8, n=2, extra_args={CAPTURE: 0, PREDICTION: prompt(100)})
    assert 100 < corpus._end - before < 200


@not_on_sim
def test_lookup_goes_beyond_a_block_heads_block(target, tmp_path):
    folder = make_block_head(target, "dspark", steps=0, block=4).save(tmp_path / "head")
    engine = Engine(target, speculation(folder, 12, "dspark"), **settings(history="all"))
    answers = [engine.run([prompt(9)], 40)[0] for _ in range(2)]
    assert_greedy(target, answers)
    assert max(answers[1].bursts) == 13
