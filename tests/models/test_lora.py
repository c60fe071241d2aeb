"""LoRA adapters under speculation. Each answer must be that of the adapter's merged model."""

import json
import shutil
import threading
from pathlib import Path

import huggingface_hub
import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file, save_file
from vllm.lora.request import LoRARequest

from hpu_specdec.config.widths import DraftPlan
from tests.support import edges
from tests.support.checkpoints.architectures import (
    assert_equal_to,
    change_config,
    save_tiny,
    small_engine,
)
from tests.support.checkpoints.fp8 import save_fp8
from tests.support.checkpoints.lora import LINEAR, TABLES, as_parameters, merged, save_adapter
from tests.support.checkpoints.models import save_target
from tests.support.checkpoints.reference import assert_greedy, load_target
from tests.support.devices import also_lazy, marked, not_on_sim, wide, wide_on_sim
from tests.support.dynamo import without_dynamo
from tests.support.engine import BLOCK, MAX_LEN, Engine, force_plans, prompt, speculation
from tests.support.streams import Client

LORA = {"enable_lora": True, "max_loras": 2, "max_lora_rank": 8}


@pytest.fixture(scope="module")
def adapters(target, tmp_path_factory):
    """They differ in their ranks, their scaling and the layers that they change."""
    root = tmp_path_factory.mktemp("adapters")
    return [
        save_adapter(target, root / "all", 1, rank=8, covered=f"{LINEAR}|{TABLES}", size=0.1),
        save_adapter(target, root / "attention", 2, rank=3, covered="[qv]_proj", size=0.3),
        save_adapter(target, root / "mlp", 3, covered=r"[1-5]\.mlp", use_rslora=True, size=0.1),
    ]


@pytest.fixture(scope="module")
def engine(target, head_folder):
    with pytest.MonkeyPatch.context() as patch:
        for name in ("PROMPT_QUERY", "DECODE_BS", "DECODE_BLOCK"):
            patch.setenv(f"VLLM_{name}_BUCKET_MIN", "1024")
        return Engine(target, speculation(head_folder), warm=True, **LORA, **edges.TIGHT)


def ask(engine, lora, tokens, max_tokens=16):
    """Logprobs show a wrong adapter that tokens would not."""
    return engine.add(tokens, max_tokens, lora=lora, logprobs=2)


def answer_each(engine, loras, tokens, max_tokens=16):
    answers = [ask(engine, lora, tokens, max_tokens) for lora in loras]
    engine.drain()
    return answers


def assert_merged(target, loras, answers):
    for lora, answer in zip(loras, answers, strict=True):
        assert answer.finish_reason == "length"
        assert_equal_to(load_target(merged(lora) if lora else str(target)), [answer])


@also_lazy
def test_three_adapters_and_the_base_with_room_for_two(engine, target, adapters):
    loras = [*adapters, None, adapters[0]]
    for lora in adapters[:2]:  # Else whichever two are read first would run first.
        engine.core.add_lora(lora)
    answers = [ask(engine, lora, prompt(5), 20) for lora in loras]
    while sum(bool(answer.tokens) for answer in answers) < 4:
        engine.step()
    assert [bool(answer.tokens) for answer in answers] == [True, True, False, True, True]
    engine.drain()
    assert_merged(target, loras, answers)
    assert len({tuple(answer.tokens) for answer in answers}) == 4
    assert all(max(answer.bursts) > 1 for answer in answers)
    stats = engine.stats
    assert stats["lora_copies"] == 3
    assert stats["captures_after_warmup"] == stats["compilations_after_warmup"] == 0


@not_on_sim
def test_preempted_requests_keep_their_adapters(engine, target, adapters):
    before, loras = engine.preemptions, [*adapters, None] * 2
    answers = [ask(engine, lora, prompt(20 + n, 6), 44) for n, lora in enumerate(loras)]
    engine.drain()
    assert engine.preemptions > before
    assert_merged(target, loras, answers)


@not_on_sim
def test_a_request_that_sits_a_step_out_keeps_its_adapters_place(engine, target, adapters):
    """vLLM would give that place to a third adapter, and then stop on its own assertion."""
    for length in range(MAX_LEN - 12, MAX_LEN - 6):
        answers = [ask(engine, adapters[0], prompt(2), 40)]
        answers.append(ask(engine, adapters[1], prompt(length), MAX_LEN - length))
        answers.append(ask(engine, adapters[2], prompt(3), 12))
        engine.drain()
        assert_merged(target, adapters, answers)


@not_on_sim
def test_waiting_for_an_adapters_place_costs_no_idle_stream_its_blocks(engine, adapters):
    client = Client(engine)
    client.send("idle", prompt(5), 2)
    client.run()
    answer_each(engine, adapters, prompt(3), 8)
    [idle] = engine.scheduler.requests.values()
    assert idle.num_computed_tokens == 6
    client.close()


@not_on_sim
def test_the_prefix_cache_keeps_adapters_apart(engine, target, adapters):
    loras, tokens = [None, *adapters[:2]], prompt(2 * BLOCK + 3, seed=9)
    cold, warm = ([answer_each(engine, [lora], tokens, 6)[0] for lora in loras] for _ in range(2))
    assert [answer.cached for answer in cold + warm] == [0] * 3 + [2 * BLOCK] * 3
    assert_merged(target, loras * 2, cold + warm)
    assert [answer.bursts for answer in warm] == [answer.bursts for answer in cold]


@not_on_sim
@pytest.mark.parametrize("how", ["in place", "by a request", "under a new id"])
def test_new_weights_under_an_old_name(engine, target, tmp_path, how):
    """They find none of the old ones' blocks, and a running request ends as it began."""
    lora, tokens = save_adapter(target, tmp_path / "new", 10), prompt(2 * BLOCK + 3, seed=how)
    old = shutil.copytree(merged(lora), tmp_path / "old")
    running = ask(engine, lora, tokens, 40)
    while not running.tokens:
        engine.step()
    save_adapter(target, tmp_path / "new", 11)
    if how == "in place":
        engine.core.add_lora(replace(lora, load_inplace=True))
    else:
        lora = replace(lora, **{"load_inplace": True} if "request" in how else {"lora_int_id": 11})
    [later] = answer_each(engine, [lora], tokens)
    assert later.cached == 0
    assert_merged(old, [None, lora], [running, later])


@not_on_sim
def test_weights_change_only_when_they_are_loaded(engine, target, adapters, tmp_path):
    """vLLM's server leaves `load_inplace` set in each request after such a load."""
    lora = replace(save_adapter(target, tmp_path / "live", 12), load_inplace=True)
    old = shutil.copytree(merged(lora), tmp_path / "old")
    engine.core.add_lora(lora)
    Path(lora.lora_path, "adapter_model.safetensors").write_bytes(b"half saved")
    answers = answer_each(engine, [lora], prompt(6))
    save_adapter(target, tmp_path / "live", 13)
    assert_merged(old, [None] * 2, answers + answer_each(engine, [lora], prompt(6)))

    for other in adapters:
        engine.core.add_lora(other)
    [evicted] = answer_each(engine, [lora], prompt(6))
    assert "files have changed since it was loaded" in evicted.output.outputs[0].stop_reason
    engine.core.add_lora(lora)
    assert_merged(target, [lora], answer_each(engine, [lora], prompt(6)))


@not_on_sim
def test_others_go_on_while_the_hub_is_asked(engine, target, adapters, monkeypatch):
    def ask_the_hub(repo_id):
        asked.append(repo_id)
        assert may_answer.wait(20), "a step has waited for the Hub"
        raise OSError("not found")

    asked, may_answer = [], threading.Event()
    monkeypatch.setattr("huggingface_hub.HfApi.snapshot_download", staticmethod(ask_the_hub))
    lost = [ask(engine, LoRARequest("lost", 51, "adapters/gone"), prompt(4)) for _ in range(3)]
    others = [ask(engine, lora, prompt(5)) for lora in (None, adapters[0], adapters[1])]
    while not all(answer.finish_reason for answer in others):
        engine.step()
    assert [answer.finish_reason for answer in lost] == [None] * 3
    for answer in lost:  # Clients that give up and ask again start no further read.
        engine.abort(answer)
    engine.step(2)
    lost = [ask(engine, LoRARequest("lost", 51, "adapters/gone"), prompt(4)) for _ in range(3)]
    engine.step(2)
    may_answer.set()
    engine.drain()
    assert [answer.finish_reason for answer in lost] == ["error"] * 3
    assert asked == ["adapters/gone"]
    assert_merged(target, [None, *adapters[:2]], others)


@not_on_sim
def test_many_more_adapters_than_the_host_keeps(engine, target, tmp_path):
    """Some are aborted while their adapters are being read."""
    loras = [save_adapter(target, tmp_path / str(n), 60 + n) for n in range(10)]
    answers = [ask(engine, lora, prompt(4), 4) for lora in loras]
    engine.step()
    for answer in answers[:4]:
        engine.abort(answer)
    engine.drain()
    assert_merged(target, loras[4:], answers[4:])
    assert len(engine.core.list_loras()) == 2


@not_on_sim
def test_a_new_folder_takes_the_place_of_the_old(engine, target, tmp_path):
    other, first = (save_adapter(target, tmp_path / str(n), n) for n in (70, 71))
    second = save_adapter(target, tmp_path / "second", 72).lora_path
    for lora in (other, first, replace(first, lora_path=second, load_inplace=True)):
        engine.core.add_lora(lora)
    assert engine.core.list_loras() == {70, 71}


@not_on_sim
def test_adding_pinning_and_removing(engine, target, adapters, tmp_path):
    core, own = engine.core, save_adapter(target, tmp_path / "own", 20)
    assert core.add_lora(own) and core.pin_lora(20)
    shutil.rmtree(own.lora_path)  # What has been read needs no file.
    for lora in adapters:
        core.add_lora(lora)
    assert core.list_loras() == {20, 3}
    assert_merged(target, [own], answer_each(engine, [replace(own, load_inplace=True)], prompt(4)))
    assert core.remove_lora(20) and not core.remove_lora(20) and core.list_loras() == {3}
    with pytest.raises(ValueError, match="No adapter with the id 20 is loaded"):
        core.pin_lora(20)
    [gone] = answer_each(engine, [own], prompt(4))
    assert "No adapter found" in gone.output.outputs[0].stop_reason


STEM = "base_model.model.model.layers.2.self_attn.k_proj"


@not_on_sim
@pytest.mark.parametrize(
    ("options", "tensors", "message"),
    [
        ({"r": 9}, {}, "rank 9 is greater than max_lora_rank 8"),
        ({"r": 2}, {}, r"lora_A is \[4, 64\], and should be \[2, 64\]"),
        ({"r": "4"}, {}, "its adapter_config.json is not valid"),
        ({"use_dora": True}, {}, "DoRA"),
        ({"alpha_pattern": {"q_proj": 1}}, {}, "its option alpha_pattern"),
        ({"init_lora_weights": "pissa_niter_4"}, {}, "base model"),
        ({"init_lora_weights": "lora_ga"}, {}, "for an altered base model"),
        ({}, {f"{STEM}.lora_B.weight": torch.ones(64, 4)}, r"k_proj.lora_B is \[64, 4\]"),
        ({}, {f"{STEM}.lora_B.weight": None}, "k_proj.lora_B is missing"),
        ({}, {f"{STEM}.lora_A.weight": torch.full((4, 64), torch.nan)}, "not finite"),
        ({}, {f"{STEM}.lora_B.bias": torch.ones(32)}, "lora_B.bias is unsupported"),
        (
            {},
            {"base_model.model.model.norm.lora_A.weight": torch.ones(4, 64)},
            "changes model.norm",
        ),
        ({}, {"base_model.model.lm_head.base_layer.weight": torch.ones(100, 64)}, "differs from"),
        ({}, {STEM.replace("2", "8") + ".lora_A.weight": torch.ones(4, 64)}, "layers.8"),
        ({}, None, "its adapter_model.safetensors cannot be read"),
    ],
)
def test_a_bad_adapter_is_refused_and_others_go_on(
    engine, target, adapters, tmp_path, options, tensors, message
):
    bad = save_adapter(target, tmp_path / "bad", 30)
    config, file = (
        Path(bad.lora_path, f"adapter_{n}") for n in ("config.json", "model.safetensors")
    )
    config.write_text(json.dumps(json.loads(config.read_text()) | options))
    save_file({k: v for k, v in (load_file(file) | (tensors or {})).items() if v is not None}, file)
    if tensors is None:
        file.write_bytes(file.read_bytes()[:-9])

    with pytest.raises(ValueError, match=f"The adapter bad is refused: .*{message}") as refusal:
        engine.core.add_lora(bad)
    first, refused, last = answer_each(engine, [adapters[0], bad, None], prompt(4), 6)
    assert (refused.tokens, refused.finish_reason) == ([], "error")
    assert refused.output.outputs[0].stop_reason == str(refusal.value)
    assert_merged(target, [adapters[0], None], [first, last])


@not_on_sim
@pytest.mark.parametrize(
    "path", ["adapters/mistyped", "~nobody-here/x", "/" + "x" * 300, "/a\0b"], ids=lambda p: p[:9]
)
def test_a_bad_path_ends_only_its_request(engine, target, path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    refused, plain = answer_each(engine, [LoRARequest("lost", 50, path), None], prompt(4), 6)
    assert refused.finish_reason == "error" and "lost" in refused.output.outputs[0].stop_reason
    assert_merged(target, [None], [plain])


@not_on_sim
def test_an_adapter_in_bfloat16_and_in_pytorchs_format(engine, target, tmp_path):
    lora = save_adapter(target, tmp_path / "old", 40)
    file = Path(lora.lora_path, "adapter_model.safetensors")
    torch.save({k: v.bfloat16() for k, v in load_file(file).items()}, file.with_suffix(".bin"))
    file.unlink()
    config = file.with_name("adapter_config.json")
    config.write_text(config.read_text(), "utf-8-sig")
    [answer] = answer_each(engine, [lora], prompt(6))
    assert_equal_to(load_target(merged(lora)), [answer], tolerance=0.1)


@wide
@not_on_sim
@pytest.mark.parametrize("nodes", [8, None])
def test_trees_and_pruned_passes(target, head_folder, adapters, nodes):
    settings = {"additional_config": {"hpu_specdec": {"adaptive": True, "tree_nodes": nodes}}}
    engine = Engine(target, speculation(head_folder, 4), enforce_eager=True, **LORA, **settings)
    force_plans(engine, DraftPlan(4, ("eagle3",), budget=2))
    loras = [adapters[0], None, adapters[1], None, adapters[0]]
    answers = [ask(engine, lora, prompt(4 + n), 20) for n, lora in enumerate(loras)]
    engine.drain()
    assert len({len(answer.verifies[0].drafts) for answer in answers}) > 1
    assert_merged(target, loras, answers)


@wide
@not_on_sim
@pytest.mark.parametrize(
    ("name", "covered"),
    [
        ("llama+draft_model", "_proj"),
        ("qwen3_5+mtp", r"^model.*_proj\w*\.weight"),
        (
            "deepseek_v3+mtp",
            r"layers\.[012]\.(self_attn\.(?!kv_b)|mlp\.).*_proj|^lm_head|^model\.embed",
        ),
    ],
)
def test_other_targets_and_drafters(pairs, tmp_path, name, covered):
    pair = pairs(name)
    loras = [save_adapter(pair.target, tmp_path, 1, covered=covered), None]
    answers = answer_each(pair.engine(enforce_eager=True, **LORA), loras, prompt(20), 30)
    assert_merged(pair.target, loras, answers)
    assert max(answers[0].bursts) > 1


@wide
@not_on_sim
@pytest.mark.parametrize("name", ["Phi3", "Glm4", "Llama4"])
def test_projections_that_are_stored_fused_or_in_another_order(tmp_path, name):
    save_tiny(f"{name}ForCausalLM", target := tmp_path / "target", num_hidden_layers=2)
    lora = save_adapter(target, tmp_path / "lora", 1, size=0.3)
    engine = small_engine(target, enforce_eager=True, **LORA)
    assert_equal_to(load_target(merged(lora)), answer_each(engine, [lora], prompt(9)))


@pytest.mark.parametrize("name", ["Qwen3Moe", *marked([wide, not_on_sim], "Mixtral", "NemotronH")])
def test_routed_experts_in_both_of_pefts_forms(tmp_path, name):
    """The long prompt has a Gaudi run every expert, and a decode has it gather the chosen ones."""
    options = {"num_hidden_layers": 2} if name != "NemotronH" else {}
    save_tiny(f"{name}ForCausalLM", target := tmp_path / "target", **options)
    covered = rf"{LINEAR}|\.w[123]\.weight" + f"|{TABLES}" * (name == "NemotronH")
    loras = [save_adapter(target, tmp_path / str(n), n, 8, covered, size=0.2) for n in (1, 2)]
    if name != "NemotronH":
        as_parameters(loras[1], (".base_layer", "")[:: -1 if name == "Qwen3Moe" else 1])
    engine = small_engine(target, None, **LORA)
    assert_merged(target, [*loras, None], answer_each(engine, [*loras, None], prompt(20), 4))
    assert_merged(target, loras[1:], answer_each(engine, loras[1:], prompt(3), 4))


@wide_on_sim
def test_experts_do_without_their_fused_kernel_only_while_an_adapter_changes_them(
    tmp_path, monkeypatch
):
    """The two adapters take turns in one slot, so the second must clear what the first left."""
    for name in ("PROMPT_QUERY", "DECODE_BS", "DECODE_BLOCK"):
        monkeypatch.setenv(f"VLLM_{name}_BUCKET_MIN", "1024")
    save_tiny("Qwen3MoeForCausalLM", target := tmp_path / "target", num_hidden_layers=1)
    in_experts = save_adapter(target, tmp_path / "experts", 1, size=0.3)
    in_attention = save_adapter(target, tmp_path / "attention", 2, covered="q_proj", size=0.3)
    with without_dynamo():
        engine = Engine(target, warm=True, enable_lora=True, max_loras=1, max_num_seqs=2)
        for lora in (None, in_experts, in_attention, in_experts, None):
            assert_merged(target, [lora], answer_each(engine, [lora], prompt(20), 3))
            assert engine.runner.target.lora.adapts_experts == (lora is in_experts)
    assert engine.stats["captures_after_warmup"] == 0


@not_on_sim
def test_an_lm_head_that_is_narrower_than_the_layers(tmp_path):
    model = save_tiny("OPTForCausalLM", tmp_path, word_embed_proj_dim=32, num_hidden_layers=1)
    assert_equal_to(model, answer_each(small_engine(tmp_path, None, **LORA), [None], [5], 3))


@wide
@not_on_sim
def test_a_table_that_is_both_embedding_and_lm_head_has_an_adapter_for_each(tmp_path):
    save_tiny("GemmaForCausalLM", target := tmp_path / "target", num_hidden_layers=1)
    twin = shutil.copytree(target, tmp_path / "twin")
    weights = load_file(twin / "model.safetensors")
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()
    save_file(weights, twin / "model.safetensors", {"format": "pt"})
    change_config(twin, tie_word_embeddings=False)
    loras = [save_adapter(twin, tmp_path / "lora", 1, covered=TABLES, size=0.5)]
    assert_merged(twin, loras, answer_each(small_engine(target, **LORA), loras, prompt(9)))


@wide
def test_a_model_in_bfloat16_whose_routers_are_in_float32(tmp_path):
    save_tiny("MiniMaxM2ForCausalLM", target := tmp_path / "target", num_hidden_layers=2)
    lora = save_adapter(target, tmp_path / "lora", 1, size=0.3)
    engine = small_engine(target, dtype="bfloat16", enforce_eager=True, **LORA)
    assert_greedy(merged(lora), answer_each(engine, [lora], prompt(9)), share=0.8)


@wide
@not_on_sim
def test_on_weights_in_fp8_and_only_the_listed_modules(tmp_path):
    source = save_target(tmp_path / "source", num_hidden_layers=2)
    checkpoint, twin = save_fp8(source, tmp_path, "compressed dynamic")
    loras = [save_adapter(twin, tmp_path / n, 1 + len(n), covered=n) for n in ("v_proj", "up_proj")]
    engine = small_engine(checkpoint, enforce_eager=True, lora_target_modules=["v_proj"], **LORA)
    served, refused = answer_each(engine, loras, prompt(9))
    assert_equal_to(load_target(merged(loras[0])), [served])
    assert "left out by --lora-target-modules" in refused.output.outputs[0].stop_reason
