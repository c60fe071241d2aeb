"""Faults that other back ends have shipped, and that no other test here would meet."""

import multiprocessing
import os
import shutil
from itertools import pairwise

import pytest
from transformers import AutoTokenizer
from vllm import LLM, EngineArgs
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.parser import ParserManager
from vllm.sampling_params import StructuredOutputsParams

from tests.support.checkpoints.models import make_head, save_head, save_letters, save_target
from tests.support.checkpoints.reference import assert_greedy
from tests.support.devices import wide
from tests.support.engine import MAX_LEN, Engine, prompt, speculation
from tests.support.workloads import EVERY_OPTION


@pytest.mark.parametrize("asynchronous", [True, False])
def test_resumed_requests_run_to_the_limit(engines, target, asynchronous):
    """vllm#53812: a resumed request was padded with drafts for which it had no room."""
    engine = engines(1, max_num_seqs=3, num_gpu_blocks_override=10, async_scheduling=asynchronous)
    before = engine.preemptions
    answers = engine.run([prompt(30, n) for n in range(4)], MAX_LEN)
    text = answers[-1].prompt + answers[-1].tokens
    answers += engine.run([text[:-n] for n in (1, 2, 3)], 5)
    assert engine.preemptions > before and answers[-3].cached
    assert {len(answer.prompt + answer.tokens) for answer in answers} == {MAX_LEN}
    assert_greedy(target, answers)


@wide
def test_grammars_that_outrun_the_drafters_positions(target, letters, tmp_path):
    """vllm#27969 and vllm#24662: past its own limit, the drafter's output broke the grammar."""
    head = make_head(target, steps=60, max_position_embeddings=32)
    engine = Engine(target, speculation(save_head(head, tmp_path), 4), tokenizer=str(letters))
    grammar = StructuredOutputsParams(regex="[a-zA-Z]{60}")
    plain = engine.add(prompt(10), 60)
    prompts = [prompt(n) for n in range(5, 35)]
    answers = engine.run(prompts, 70, structured_outputs=grammar, detokenize=True)
    texts = [answer.output.outputs[0].text for answer in answers]
    assert all(text.isalpha() and len(text) == 60 for text in texts)
    assert_greedy(target, [plain])
    assert max(plain.bursts[10:]) > 1


def test_real_traffic_fits_in_the_profiled_memory(tmp_path):
    """vllm#37521: the profile left out the full width of a verify."""
    target = save_target(tmp_path, num_hidden_layers=2, vocab_size=8192)
    config = {"method": "ngram_gpu", "num_speculative_tokens": 7}
    sizes = {"max_num_seqs": 64, "num_gpu_blocks_override": None, "enforce_eager": True}
    engine = Engine(target, config, **sizes)
    for n in range(64):
        engine.add(prompt(4, n), 4, **EVERY_OPTION)
    engine.step()
    peak = engine.runner.device.peak_memory(lambda: engine.step(1))
    engine.drain()
    assert 64 * 8 * 8192 * 4 < peak <= engine.stats["working_memory_bytes"]


def test_a_draft_model_below_a_folder_named_like_a_head(target, tmp_path):
    """vllm#47486: the path outranked the method."""
    folder = shutil.copytree(target, tmp_path / "eagle-runs" / "draft")
    engine = Engine(target, speculation(folder, method="draft_model"), enforce_eager=True)
    [answer] = engine.run([prompt(9)], 9)
    assert_greedy(target, [answer])
    assert answer.bursts == [1, 4, 4], "the target is its own drafter"


VLLM_RAISES_FIRST = pytest.mark.xfail(
    raises=ValueError, strict=True, reason="vLLM raises before it calls a platform"
)


@pytest.mark.parametrize("name", ["EAGLE3", pytest.param("dflash", marks=VLLM_RAISES_FIRST)])
def test_other_paths_that_name_a_method(pairs, tmp_path, name):
    pair = pairs("llama+draft_model")
    asked = speculation(shutil.copytree(pair.drafter, tmp_path / name), method="draft_model")
    config = EngineArgs(str(pair.target), speculative_config=asked).create_engine_config()
    assert config.speculative_config.method == "draft_model"


@pytest.mark.parametrize(
    ("reasoning_parser", "tool_parser"),
    [("qwen3", None), ("qwen3", "hermes"), ("deepseek_r1", None), ("deepseek_r1", "qwen3_coder")],
)
@pytest.mark.parametrize("content", ["\n\nYes", "a<b"])
def test_text_in_the_burst_that_ends_reasoning(
    target, tmp_path, reasoning_parser, tool_parser, content
):
    names = {2: "<think>", 3: "</think>", 4: "<tool_call>", 5: "\n", 6: "</tool_call>"}
    tokenizer = AutoTokenizer.from_pretrained(save_letters(tmp_path, names))
    args = EngineArgs(str(target), tokenizer=str(tmp_path), reasoning_parser=reasoning_parser)
    args.create_engine_config()
    parser_class = ParserManager.get_parser(tool_parser, reasoning_parser, bool(tool_parser))
    request = ChatCompletionRequest(messages=[{"role": "user", "content": "?"}])
    tokens = tokenizer.convert_tokens_to_ids([*"Hm", "</think>", *content])

    def stream(cuts):
        parser, deltas = parser_class(tokenizer), []
        for start, end in pairwise([0, *cuts, len(tokens)]):
            burst, last = tokens[start:end], end == len(tokens)
            text = tokenizer.decode(burst)
            deltas.append(parser.parse_delta(text, burst, request, [2], finished=last))
        return [
            "".join(getattr(delta, part, None) or "" for delta in deltas)
            for part in ("reasoning", "content")
        ]

    plain = stream(range(1, len(tokens)))
    assert plain == ["Hm", content]
    for cut in range(1, len(tokens)):
        assert stream([cut]) == plain, cut


def generate_and_return(target):
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="1", VLLM_WORKER_MULTIPROC_METHOD="fork")
    config = {"method": "ngram_gpu", "num_speculative_tokens": 2}
    llm = LLM(target, speculative_config=config, enforce_eager=True, num_gpu_blocks_override=32)
    assert llm.generate({"prompt_token_ids": prompt(5)})[0].finished


@wide
def test_an_offline_engine_in_a_spawned_process_ends(target):
    """vllm-gaudi#1562: the engine's own process was never shut down."""
    process = multiprocessing.get_context("spawn").Process(
        target=generate_and_return, args=(str(target),)
    )
    process.start()
    process.join(300)
    process.kill()
    assert process.exitcode == 0
