"""The other families and drafters under tensor parallelism. The CPU device runs these too."""

import gc

import pytest
import torch
from safetensors.torch import load_file, save_file
from vllm.model_executor.models import deepseek_mtp  # noqa: F401  # So that forked ranks need not import it.

from hpu_specdec.config.settings import PREDICTION
from hpu_specdec.config.widths import DraftPlan
from tests.support import edges
from tests.support.checkpoints.architectures import (
    answer_prompts,
    assert_equal_to,
    save_tiny,
    small_engine,
)
from tests.support.checkpoints.block_heads import make_block_head
from tests.support.checkpoints.families import EXPERTS
from tests.support.checkpoints.fp8 import save_fp8
from tests.support.checkpoints.lora import LINEAR, TABLES, merged, save_adapter
from tests.support.checkpoints.models import save_target
from tests.support.checkpoints.mxfp4 import save_mxfp4
from tests.support.checkpoints.reference import assert_greedy, load_target
from tests.support.checkpoints.vision import make_vision_model, picture
from tests.support.devices import marked, not_on_sim, runs_first, wide, worker_start
from tests.support.dynamo import dynamo_once, without_dynamo
from tests.support.engine import Engine, force_plans, prompt, speculation
from tests.support.learning import settings
from tests.support.options import assert_follows
from tests.support.trees import with_trees

pytestmark = [runs_first, wide]


def first_experts(worker):
    return {m.first_expert for m in worker.get_model().modules() if hasattr(m, "first_expert")}


@pytest.mark.parametrize(
    "name",
    [
        "qwen3_5_moe+mtp",
        "glm4_moe+mtp",
        "deepseek_v3+mtp",
        *marked(not_on_sim, "mixtral+eagle3", "llama+draft_model"),
    ],
)
def test_text_and_acceptance(pairs, name, monkeypatch):
    pair = pairs(name)
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", worker_start())
    is_split = name.startswith(("mixtral", "deepseek", "glm"))  # The others' experts are sliced.
    options = {"tensor_parallel_size": 2, "enable_expert_parallel": is_split}
    # These have the collectives, which are all that no test of one rank shows Dynamo.
    collectives = "_run_first_region", "_draft_one", "_gather_tree", "_compute_logits"
    with dynamo_once(only=collectives if "glm" in name else ()):
        engine = pair.engine(max_num_seqs=1, max_num_batched_tokens=24, **options)
    try:
        answers = engine.run([prompt(45), prompt(9)], 20, logprobs=3)
        first, second = engine.llm.collective_rpc(first_experts)
    finally:
        engine.core.model_executor.shutdown()
    assert first <= {0} and second == ({2 if "mixtral" in name else 4} if is_split else first)
    assert_equal_to(load_target(str(pair.target)), answers)
    assert [answer.bursts for answer in answers] == [pair.reference.bursts(a, 3) for a in answers]


def test_history_and_a_prediction(target, monkeypatch):
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", worker_start())
    config = {"method": "ngram_gpu", "num_speculative_tokens": 20}
    with without_dynamo():
        engine = Engine(target, config, tensor_parallel_size=2, **settings(history="all"))
    try:
        greedy = [engine.run([prompt(9)], 30)[0] for _ in range(2)]
        seeded = {"temperature": 1, "seed": 5}
        [first] = engine.run([prompt(9)], 30, salt="a", **seeded)
        [second] = engine.run([prompt(9)], 30, extra_args={PREDICTION: first.tokens}, **seeded)
    finally:
        engine.core.model_executor.shutdown()
    assert_greedy(target, greedy)
    assert first.tokens == second.tokens and max(greedy[1].bursts) == max(second.bursts) == 21


def test_ranks_verify_one_tree_although_their_drafters_differ(target, head_folder, monkeypatch):
    def spoil_second_drafter(worker):
        if worker.rank == 1:
            with torch.inference_mode():
                worker.runner.drafter.head.norm.weight.neg_()

    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", worker_start())
    config = speculation(head_folder, 7, draft_tensor_parallel_size=1)
    with without_dynamo():
        engine = Engine(target, config, tensor_parallel_size=2, **edges.TIGHT, **with_trees(16))
    engine.llm.collective_rpc(spoil_second_drafter)
    answers = edges.cache_hits(engine) + edges.to_max_model_len(engine)
    assert_greedy(target, answers)
    assert max(answers[0].bursts) > 2
    seeded = {"temperature": 1.0, "seed": 5}
    assert_follows(target, engine.run([prompt(9)], **seeded)[0], seeded)


@not_on_sim
def test_ranks_follow_every_kind_of_plan(target, head_folder, monkeypatch):
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", worker_start())
    options = settings(adaptive=True, lookup=True) | {"tensor_parallel_size": 2}
    engine, prompts = (
        Engine(target, speculation(head_folder, 4), **options),
        list(map(prompt, range(3, 11))),
    )
    answers = engine.run(prompts, 40)  # These are under its own plans.
    rest, head, lookup = DraftPlan(), DraftPlan(4, ("eagle3",), 2, 2), DraftPlan(4, ("ngram",))
    force_plans(engine, rest, rest, head, lookup)
    answers += engine.run(prompts, 40)
    assert_greedy(target, answers)
    assert max(max(answer.bursts) for answer in answers[8:]) > 2


@not_on_sim
@pytest.mark.parametrize(
    ("name", "is_split"), [("fp8 block", False), ("fp8 block", True), ("compressed dynamic", False)]
)
def test_fp8_weights_and_their_scales_are_split_alike(name, is_split, tmp_path, monkeypatch):
    options = EXPERTS | {"num_hidden_layers": 2, "mlp_only_layers": [0]}
    checkpoint, twin = save_fp8(
        save_target(tmp_path / "source", "qwen3_moe", **options), tmp_path, name
    )
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", worker_start())
    engine = Engine(
        checkpoint, tensor_parallel_size=2, enable_expert_parallel=is_split, enforce_eager=True
    )
    assert_equal_to(load_target(str(twin)), engine.run([prompt(25)], 6, logprobs=3))


@not_on_sim
@pytest.mark.parametrize("name", ["GptOss", "Gemma2", "MiniMaxM2", "GraniteMoeHybrid", "NemotronH"])
def test_sinks_tied_logits_and_norms_across_ranks(name, tmp_path, monkeypatch):
    sizes = {} if name.endswith(("H", "Hybrid")) else {"num_hidden_layers": 2}
    model = save_tiny(f"{name}ForCausalLM", tmp_path, **sizes)
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", worker_start())
    engine = Engine(tmp_path, tensor_parallel_size=2, enforce_eager=True)
    assert_equal_to(model, engine.run([prompt(30)], 6, logprobs=3))


@not_on_sim
@pytest.mark.parametrize("is_split", [False, True])
def test_mxfp4_experts(is_split, tmp_path, monkeypatch):
    """When they are sliced, the first rank has two groups of each, and the second only one."""
    model = save_mxfp4(tmp_path)
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", worker_start())
    options = {"tensor_parallel_size": 2, "enable_expert_parallel": is_split}
    engine = Engine(tmp_path, enforce_eager=True, **options)
    assert_equal_to(model, engine.run([prompt(30)], 6, logprobs=3))


def test_adapters_are_split_as_their_layers_and_a_refusal_leaves_ranks_in_step(
    tmp_path, monkeypatch
):
    # Both ranks have the one head of keys.
    target = save_target(tmp_path / "target", num_hidden_layers=2, num_key_value_heads=1)
    covered = f"{LINEAR}|{TABLES}"
    good, bad = (save_adapter(target, tmp_path / str(r), r, r, covered) for r in (4, 17))
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", worker_start())
    engine = small_engine(target, tensor_parallel_size=2, enable_lora=True, enforce_eager=True)
    with pytest.raises(RuntimeError, match="rank 17 is greater than max_lora_rank"):
        engine.core.add_lora(bad)
    # vLLM leaves a failed call in a cycle with its sockets. ZeroMQ hangs if that is their last use.
    gc.collect()
    answers = [engine.add(prompt(9), 8, lora=lora, logprobs=3) for lora in (good, None, bad)]
    engine.drain()
    assert_equal_to(load_target(merged(good)), answers[:1])
    assert_equal_to(load_target(str(target)), answers[1:2])
    assert answers[2].finish_reason == "error"


@not_on_sim
@pytest.mark.parametrize("is_split", [False, True])
def test_adapters_on_experts(is_split, tmp_path, monkeypatch):
    target = save_target(tmp_path / "target", "qwen3_moe", num_hidden_layers=1, **EXPERTS)
    lora = save_adapter(target, tmp_path / "lora", 1, size=0.3)
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", worker_start())
    options = {"tensor_parallel_size": 2, "enable_expert_parallel": is_split}
    engine = Engine(target, enable_lora=True, enforce_eager=True, **options)
    assert_equal_to(load_target(merged(lora)), engine.run([prompt(9)], 4, lora=lora, logprobs=3))


@not_on_sim
@pytest.mark.parametrize(("name", "mode"), [("qwen3_vl", "weights"), ("smolvlm", "data")])
def test_images(name, mode, tmp_path, monkeypatch):
    model = make_vision_model(name, tmp_path)
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", worker_start())
    options = {"tensor_parallel_size": 2, "mm_encoder_tp_mode": mode}
    engine = small_engine(model.folder, enforce_eager=True, **options)
    prompts = [model.prompt(20, picture(56, 24), 2, picture(24, 24), 1), model.prompt(4)]
    model.assert_equal(engine.run(prompts, 8, logprobs=3))


@not_on_sim
def test_ranks_break_ties_alike(head_folder, tmp_path, monkeypatch):
    """vllm#17498: ranks accepted different numbers of tokens, and waited for each other."""
    target = save_target(tmp_path)
    weights = load_file(target / "model.safetensors")
    head = weights["lm_head.weight"]
    head[64:] = head[:36]  # The second rank's rows, each the twin of one of the first's.
    save_file(weights, target / "model.safetensors", {"format": "pt"})

    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", worker_start())
    config = speculation(head_folder)
    engine = Engine(target, config, dtype="bfloat16", tensor_parallel_size=2, max_num_seqs=2)
    answers = engine.run([prompt(5), prompt(9)], 60)
    first, second = engine.llm.collective_rpc(
        lambda worker: worker.runner.tables.num_computed_tokens.tolist()
    )
    engine.core.model_executor.shutdown()
    tokens = torch.tensor([answer.tokens for answer in answers])
    assert first == second and (tokens < 36).any() and (tokens < 64).all()
    assert any(burst > 1 for answer in answers for burst in answer.bursts)


@not_on_sim
def test_a_norm_over_all_heads_on_two_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", worker_start())
    model = save_tiny("Olmo3ForCausalLM", tmp_path)
    engine = small_engine(tmp_path, tensor_parallel_size=2, enforce_eager=True)
    assert_equal_to(model, answer_prompts(engine))


@not_on_sim
@pytest.mark.parametrize("name", ["dflash2", "speculators dspark"])
def test_block_heads(tmp_path, monkeypatch, name):
    """One head shares the target's `lm_head`, and the other has a part of its own on each rank."""
    target = save_target(tmp_path / "target", num_hidden_layers=4)
    head = make_block_head(target, name)
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", worker_start())
    config = speculation(head.save(tmp_path / "head"), 3, head.method)
    engine = Engine(target, config, tensor_parallel_size=2, enforce_eager=True, max_num_seqs=2)
    answers = engine.run([prompt(25), prompt(9)], 24)
    assert_greedy(target, answers)
    assert [answer.bursts for answer in answers] == [head.bursts(a, 3) for a in answers]
    assert max(burst for answer in answers for burst in answer.bursts) > 2
