"""A request that is accepted is scheduled, however the cache and the token budget were sized."""

import os
import subprocess
import sys

import pytest

from tests.support.checkpoints.reference import assert_greedy
from tests.support.devices import wide
from tests.support.engine import BLOCK, MAX_LEN, Engine, prompt, speculation
from tests.support.trees import with_trees

BLOCK_BYTES = 9 * BLOCK * 2 * 2 * 16 * 4  # nine layers, keys and values, two heads of 16, float32
BY_MEMORY = {"num_gpu_blocks_override": None, "kv_cache_memory_bytes": 9 * BLOCK_BYTES}


@pytest.mark.parametrize(
    "options",
    [
        BY_MEMORY | {"max_model_len": -1},
        BY_MEMORY | {"max_model_len": -1} | with_trees(64),
        {"num_gpu_blocks_override": 9, "async_scheduling": False},
    ],
    ids=["auto", "auto with a tree", "a number of blocks"],
)
def test_a_cache_that_vllm_takes_to_hold_just_one_sequence(target, head_folder, options):
    engine = Engine(target, speculation(head_folder), enforce_eager=True, **options)
    assert engine.scheduler.max_model_len == MAX_LEN
    answers = [engine.add(prompt(n), MAX_LEN - n) for n in (MAX_LEN - 10, 60, MAX_LEN - 1)]
    answers += engine.run([prompt(3)], 4)
    assert {answer.finish_reason for answer in answers} == {"length"}
    assert_greedy(target, answers)


def test_a_whole_prompt_that_may_not_be_chunked_beside_a_draft_model(pairs):
    pair = pairs("llama+draft_model")
    sizes = {"enable_chunked_prefill": False, "max_num_batched_tokens": MAX_LEN}
    engine = pair.engine(enforce_eager=True, **sizes)
    assert_greedy(pair.target, engine.run([prompt(MAX_LEN - 3), prompt(3)], 3))


SCRIPT = """
import sys, torch
from vllm import LLM, SamplingParams
torch.set_num_threads(2)
torch.ones(1000, 1000).add(1)
llm = LLM(sys.argv[1], dtype="float32", max_model_len=128, max_num_seqs=8, enforce_eager=True)
[output] = llm.generate("w5 w6", SamplingParams(max_tokens=3, ignore_eos=True))
print("tokens", len(output.outputs[0].token_ids))
"""


@wide
def test_an_offline_engine_in_a_script_that_has_used_pytorch(target, tmp_path):
    """Like the script in the docs, it does not check `__name__`."""
    (script := tmp_path / "script.py").write_text(SCRIPT)
    settings = {"VLLM_ENABLE_V1_MULTIPROCESSING": "1", "OMP_NUM_THREADS": "2"}
    environment = os.environ | settings | {"VLLM_WORKER_MULTIPROC_METHOD": "fork"}
    command = ["timeout", "--kill-after=5", "300", sys.executable, script, target]
    assert "tokens 3" in subprocess.check_output(command, env=environment, text=True)
