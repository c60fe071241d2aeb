"""A whole model with its EAGLE-3 head, as scripts/gaudi-ci names them. Without names, tiny ones."""

import os
import time
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
from vllm import LLM, SamplingParams

from hpu_specdec.config.settings import FIXED_K
from tests.support.devices import DEVICE, also_lazy, on_gaudi, wide
from tests.support.dynamo import without_dynamo
from tests.support.engine import BLOCK, MAX_LEN, prompt, speculation

TARGET, HEAD = os.environ.get("GAUDI_CI_TARGET"), os.environ.get("GAUDI_CI_HEAD")
pytestmark = [wide, also_lazy] if TARGET else [wide, on_gaudi]
FLOORS = [float(floor) for floor in os.environ.get("GAUDI_CI_FLOORS", "0.3,0.2").split(",")]
DRAFTS = range(1, len(FLOORS) + 1)
# In bfloat16, a token this close to the best in log-probability is the best within rounding.
ROUNDING = 0.25 if TARGET else 1e-3
QUESTIONS = [
    "The history of the printing press begins",
    "To make a good vegetable soup, first",
    "def merge_sorted(left, right):",
    "The three states of matter are",
    "Dear hiring manager, I am writing to",
    "A train leaves at noon at 80 km/h. Step by step, we find",
    "The main rivers of Europe are",
    "Once upon a time, in a village by the sea,",
]


def measure(llm, prompts):
    tokens = int(os.environ.get("GAUDI_CI_TOKENS", 40))
    params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
    [ready] = llm.collective_rpc("hpu_specdec_stats")
    together = llm.generate(prompts, params, use_tqdm=False)
    counts = {metric.name: getattr(metric, "value", 0) for metric in llm.get_metrics()}
    began = time.perf_counter()
    alone = [llm.generate(one, params, use_tqdm=False)[0] for one in prompts[:2]]
    seconds = time.perf_counter() - began
    [after] = llm.collective_rpc("hpu_specdec_stats")
    return SimpleNamespace(
        answers=[(out.prompt_token_ids, out.outputs[0].token_ids) for out in together + alone],
        seconds=seconds,
        accepted=counts.get("vllm:spec_decode_num_accepted_tokens"),
        drafted=counts.get("vllm:spec_decode_num_draft_tokens"),
        fallbacks=after["cpu_fallbacks"] - ready["cpu_fallbacks"],
        compiled=after["compilations_after_warmup"] - ready["compilations_after_warmup"],
    )


def shortfalls(plain, answers):
    """How far each token's log-probability is below the best's, in the plain engine's view."""
    texts = [{"prompt_token_ids": [*asked, *said]} for asked, said in answers]
    outputs = plain.generate(texts, SamplingParams(max_tokens=1, prompt_logprobs=1), use_tqdm=False)
    return [
        max(score.logprob for score in entry.values()) - entry[token].logprob
        for (asked, said), output in zip(answers, outputs, strict=True)
        for token, entry in zip(said, output.prompt_logprobs[len(asked) :], strict=True)
    ]


@pytest.fixture(scope="module")
def runs(request):
    """By k. One engine at a time has the card, and the plain one comes last to judge them all."""
    if TARGET:
        target, head, prompts = TARGET, HEAD, QUESTIONS
        longest = int(os.environ["GAUDI_CI_TOKENS"]) + 128
        options = {"dtype": "bfloat16", "max_model_len": longest, "max_num_seqs": 8}
    else:
        target, head = map(request.getfixturevalue, ("target", "head_folder"))
        prompts = [{"prompt_token_ids": prompt(n)} for n in range(3, 11)]
        options = {"dtype": "float32", "max_model_len": MAX_LEN, "max_num_seqs": 2}
        options |= {"block_size": BLOCK, "num_gpu_blocks_override": 256}

    runs = {}
    options |= {"disable_log_stats": False, "additional_config": {"hpu_specdec": FIXED_K}}
    for k in [*DRAFTS, 0]:
        config = speculation(head, k) if k else None
        with nullcontext() if TARGET else without_dynamo():
            llm = LLM(str(target), speculative_config=config, **options)
        runs[k] = measure(llm, prompts)
        for run in () if k else runs.values():
            run.shortfalls = shortfalls(llm, run.answers)
        llm.llm_engine.engine_core.shutdown()
    return runs


@pytest.mark.parametrize("k", DRAFTS)
def test_greedy_agreement(runs, k, record_property):
    same = sum(a == b for a, b in zip(runs[k].answers, runs[0].answers, strict=True))
    record_property("identical answers", f"{same} of {len(runs[k].answers)}")
    record_property("largest shortfall", max(runs[k].shortfalls))
    assert max(runs[k].shortfalls) <= ROUNDING


@pytest.mark.parametrize("k", DRAFTS)
def test_acceptance_floor(runs, k, record_property):
    record_property("acceptance", rate := runs[k].accepted / runs[k].drafted)
    assert rate >= FLOORS[k - 1]


def test_no_compilation_after_ready(runs):
    assert {k: run.compiled for k, run in runs.items()} == dict.fromkeys(runs, 0)


def test_no_operator_runs_on_the_host(runs):
    assert {k: run.fallbacks for k, run in runs.items()} == dict.fromkeys(runs, 0)


@pytest.mark.skipif(DEVICE != "hpu" or not TARGET, reason="needs a card and a real model")
def test_speed_up(runs, record_property):
    """A benchmark: the ratio at batch 1, of the best k against plain decoding in the same run."""
    record_property("speed-up", ratio := runs[0].seconds / min(runs[k].seconds for k in DRAFTS))
    assert ratio >= float(os.environ["GAUDI_CI_SPEED_UP"])
