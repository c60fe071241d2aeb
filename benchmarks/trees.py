"""The acceptance length of the head that ships, at depth 7, for a chain and for trees.

    python benchmarks/trees.py [NODES]...

The requests are `bench`'s eight chat prompts, with answers cut at 128 tokens. Every size of tree
must give the chain's text.
"""

import os
import sys
from itertools import pairwise
from statistics import mean

os.environ.setdefault("HPU_SPECDEC_DEVICE", "cpu")
os.environ.update(VLLM_TARGET_DEVICE="hpu", VLLM_ENABLE_V1_MULTIPROCESSING="0")
os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", VLLM_LOGGING_LEVEL="ERROR")

from vllm import LLM, SamplingParams

from hpu_specdec import DEMO_HEAD, DEMO_TARGET
from hpu_specdec.config.settings import FIXED_K
from hpu_specdec.tools.bench.prompts import load_prompts
from hpu_specdec.training.stepping import submit

TEMPERATURES = (0, 1)


def answers(llm: LLM, temperature: float) -> list[list[list[int]]]:
    """For each request, its tokens after each step."""
    chats, engine = load_prompts("chat"), llm.llm_engine
    prompts = llm.get_tokenizer().apply_chat_template(
        chats, add_generation_prompt=True, return_dict=False
    )
    for number, prompt in enumerate(prompts):
        params = SamplingParams(temperature=temperature, seed=number, max_tokens=128)
        submit(llm, number, prompt, params)
    steps = [[] for _ in prompts]
    while engine.has_unfinished_requests():
        for output in engine.step():
            steps[int(output.request_id)].append(list(output.outputs[0].token_ids))
    return steps


def main(sizes: list[int]) -> None:
    print("| Nodes | Greedy | Temperature 1 |\n|---|---|---|")
    head = {"method": "eagle3", "model": DEMO_HEAD, "num_speculative_tokens": 7}
    texts = {}
    for nodes in (None, *sizes):
        llm = LLM(
            DEMO_TARGET,
            dtype="float32",
            max_model_len=384,
            max_num_seqs=8,
            num_gpu_blocks_override=128,
            enforce_eager=True,
            speculative_config=head | {"draft_sample_method": "probabilistic"},
            additional_config={"hpu_specdec": FIXED_K | {"tree_nodes": nodes}},
            use_tqdm_on_load=False,
        )
        cells = []
        for temperature in TEMPERATURES:
            found = answers(llm, temperature)
            text = [steps[-1] for steps in found]
            assert texts.setdefault(temperature, text) == text
            # The first step is the prefill's, and the last may have been cut short.
            pairs = (pair for steps in found for pair in pairwise(steps[:-1]))
            cells.append(f"{mean(len(after) - len(before) for before, after in pairs):.2f}")
        print(f"| {nodes or 'A chain'} | {' | '.join(cells)} |", flush=True)
        llm.llm_engine.engine_core.shutdown()


if __name__ == "__main__":
    main([int(nodes) for nodes in sys.argv[1:]] or [4, 8, 16, 32, 64])
