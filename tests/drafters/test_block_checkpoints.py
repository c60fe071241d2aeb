"""What a block head's config means, and what is refused at start-up."""

import json
import shutil

import pytest
import torch
from vllm import EngineArgs
from vllm.config import set_current_vllm_config

from hpu_specdec.config.settings import ENTRY, FIXED_K
from hpu_specdec.drafters.dflash.checkpoint import BlockCheckpoint, read_mask_embedding
from hpu_specdec.drafters.dflash.config import read_config
from tests.support.checkpoints.block_heads import HEADS, MASK, BlockHead, make_block_head
from tests.support.checkpoints.models import HIDDEN, VOCAB
from tests.support.devices import wide
from tests.support.engine import speculation

TARGET = {"hidden_size": HIDDEN, "vocab_size": VOCAB, "num_hidden_layers": 8}
FULL = ["full_attention"] * 2


def published(target, name, nested=(), **changes):
    config = BlockHead(target, **HEADS[name]).config() | changes
    inner = "transformer_layer_config" if "speculators" in name else "dflash_config"
    return config | {inner: config.get(inner, {}) | dict(nested)}


def engine_config(target, folder, config, k=3, method="dflash", **options):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    asked = speculation(folder, k, method)
    return EngineArgs(str(target), speculative_config=asked, **options).create_engine_config()


@pytest.mark.parametrize(
    ("nested", "changes", "windows", "causal"),
    [
        ({}, {}, [12, None], [True, False]),
        ({"causal": False}, {}, [12, None], [False, False]),
        ({"causal": False}, {"is_causal": True}, [12, None], [True, True]),
        ({"causal_head": True}, {"layer_types": FULL}, [None, None], [True, True]),
        (
            {"use_swa": True},
            {"layer_types": None, "use_sliding_window": None},
            [12, 12],
            [False] * 2,
        ),
        ({"use_swa": True, "swa_window_size": 5}, {"layer_types": FULL}, [5, 5], [False, False]),
        ({}, {"layer_types": None, "max_window_layers": 1}, [None, 12], [False, True]),
    ],
)
def test_masks(target, nested, changes, windows, causal):
    config = read_config(published(target, "dflash", nested, **changes), TARGET)
    assert (config.sliding_windows, config.causal_layers) == (windows, causal)


def test_defaults(target):
    spread = published(target, "dflash", {"target_layer_ids": None}, num_target_layers=36)
    spread |= {"num_hidden_layers": 5, "layer_types": None, "block_size": None}
    config = read_config(spread, TARGET | {"num_hidden_layers": 36})
    assert (config.aux_layer_ids, config.max_drafts) == ((2, 10, 18, 26, 34), 15)
    for name, changes, drafts in [
        ("speculators dspark", {}, 6),
        ("speculators dspark", {"sample_from_anchor": False}, 5),
        ("dspark", {"dspark_bonus_anchor": True}, 3),
    ]:
        assert read_config(published(target, name, **changes), TARGET).max_drafts == drafts


@pytest.mark.parametrize(
    ("name", "nested", "changes", "message"),
    [
        ("dflash", {}, {"hidden_size": 128}, "for another model.* size 128.* size 64"),
        ("dflash", {}, {"vocab_size": 32000}, "for another model: its vocab_size is 32000"),
        ("dspark", {}, {"num_target_layers": 36}, "for another model: its num_target_layers is 36"),
        ("dflash", {"target_layer_ids": [1, 8]}, {}, r"target_layer_ids \[1, 8\] must be"),
        ("dflash", {"target_layer_ids": [3, 1]}, {}, "in order"),
        ("dflash", {"target_layer_ids": "1"}, {}, "'1' for target_layer_ids"),
        ("dflash", {"mask_token_id": None}, {}, "mask_token_id is missing"),
        ("dflash", {"mask_token_id": VOCAB}, {}, "mask_token_id must be below 100"),
        ("dflash", {"block_size": 1}, {}, "block_size must leave room"),
        ("dflash", {"block_size": 10**6}, {}, "1000000 for block_size"),
        ("dflash", {"attention_sink_bias": True}, {}, "support attention_sink_bias"),
        ("dflash", {"use_aux_hidden_state": False}, {}, "False for use_aux_hidden_state"),
        ("dflash", {}, {"eagle_aux_hidden_state_layer_ids": [2, 3]}, "layer_ids must agree"),
        ("dflash", {"attention_value_scale": 0.6}, {}, "dflash_config.attention_value_scale"),
        ("dflash", {}, {"kv_lora_rank": 512}, "kv_lora_rank"),
        ("dflash", {}, {"partial_rotary_factor": 0.5}, "0.5 for partial_rotary_factor"),
        ("dflash", {}, {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "rope_type dynamic"),
        ("dflash", {}, {"use_sliding_window": False}, "needs a sliding_window"),
        ("dflash", {}, {"hidden_act": "gelu"}, "'gelu' for hidden_act"),
        ("dflash2", {"conv_group_size": 7}, {}, "conv_group_size must divide"),
        ("dflash2", {"conv_kernel_size": 7}, {}, "conv_kernel_size must not exceed"),
        ("dflash2", {"selector_top_k": 101}, {}, "selector_top_k must be from 1 to 100"),
        ("dflash2", {}, {"draft_vocab_size": 50}, "selector_rank cannot be combined"),
        ("dspark", {}, {"markov_head_type": "rnn"}, "'rnn' for markov_head_type"),
        ("dspark", {}, {"markov_rank": 0}, "confidence_head_with_markov needs"),
        ("dspark", {}, {"architectures": ["Gemma4DSparkModel"]}, "Gemma4DSparkModel.* in architec"),
        ("speculators dspark", {}, {"aux_hidden_state_layer_ids": None}, "lacks aux_hidden_state"),
        ("speculators dspark", {}, {"speculators_model_type": "eagle3"}, "'eagle3' in speculators"),
        ("speculators dspark", {"num_hidden_layers": 3}, {}, "layer_types must have one entry"),
    ],
)
def test_a_config_is_refused_by_its_key(target, name, nested, changes, message):
    with pytest.raises(ValueError, match=message):
        read_config(published(target, name, nested, **changes), TARGET)


def test_refusals_come_before_any_weight_is_read(target, tmp_path):
    """The folder has no weights."""
    config = published(target, "dflash")
    with pytest.raises(ValueError, match=r"num_speculative_tokens above 5 .* block_size of 6"):
        engine_config(target, tmp_path, config, k=6, additional_config={ENTRY: FIXED_K})
    with pytest.raises(ValueError, match="for another model"):
        engine_config(target, tmp_path, config | {"num_target_layers": 36})
    with pytest.raises(ValueError, match='set "method" to "dflash" or "dspark"'):
        engine_config(target, tmp_path, config, method=None)
    with pytest.raises(ValueError, match='set "method" to "dflash" or "dspark"'):
        engine_config(target, tmp_path, published(target, "speculators dspark"), method="eagle3")


@pytest.mark.parametrize("method", ["dflash", "dspark"])
@pytest.mark.parametrize("name", HEADS)
def test_either_method_takes_any_head_and_keeps_the_token_budget(target, tmp_path, name, method):
    sizes = {"max_num_batched_tokens": 32, "max_num_seqs": 16}
    config = engine_config(target, tmp_path, published(target, name), method=method, **sizes)
    assert config.scheduler_config.max_num_scheduled_tokens == 32
    assert config.scheduler_config.max_num_active_seqs is None
    assert config.scheduler_config.async_scheduling


@pytest.mark.parametrize(("of_target", "of_head"), [("fp8", None), (None, "fp8")])
def test_a_head_does_not_take_its_targets_format(target, tmp_path, of_target, of_head):
    (tmp_path / "config.json").write_text(json.dumps(published(target, "dflash")))
    asked = speculation(tmp_path, 3, "dspark", quantization=of_head)
    args = EngineArgs(str(target), speculative_config=asked, quantization=of_target)
    assert args.create_engine_config().speculative_config.draft_model_config.quantization == of_head


def test_a_heads_own_context_does_not_shorten_the_targets(target, tmp_path):
    rope = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 16}
    head = published(target, "dflash", rope_parameters=rope, max_position_embeddings=32)
    config = engine_config(target, tmp_path, head, max_model_len=100)
    config.__post_init__()  # vLLM runs it again in the engine's process.
    assert config.model_config.max_model_len == 100


@wide
def test_a_draft_model_below_a_folder_named_dspark(pairs, tmp_path):
    pair = pairs("llama+draft_model")
    asked = speculation(shutil.copytree(pair.drafter, tmp_path / "dspark"), method="draft_model")
    config = EngineArgs(str(pair.target), speculative_config=asked).create_engine_config()
    speculative = config.speculative_config
    assert (speculative.method, speculative.parallel_drafting) == ("draft_model", False)
    assert speculative.draft_model_config.architectures == ["LlamaForCausalLM"]
    assert speculative.draft_model_config.hf_config.model_type == "llama"


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        ({"mask_token_id": 7, "embedding": torch.ones(HIDDEN)}, "is for the mask_token_id 7"),
        ({"mask_token_id": MASK}, "holds no embedding"),
        (range(3), "cannot be read as tensors"),
    ],
)
def test_a_wrong_mask_embedding(target, tmp_path, stored, message):
    torch.save(stored, tmp_path / "mask_embedding.pt")
    config = read_config(published(target, "dflash"), TARGET)
    with pytest.raises(ValueError, match=message):
        read_mask_embedding(config, tmp_path)


def build(config, tensors):
    with set_current_vllm_config(config):
        return BlockCheckpoint(config, tensors.items()).build(32)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("dflash", {"mask_embedding": torch.ones(3)}, r"mask_embedding has shape \[3\]"),
        ("dflash", {"markov_head.markov_w1.weight": torch.ones(3)}, "have no place for"),
        ("dspark", {"confidence_head.proj.bias": None}, "lacks the tensor confidence_head"),
        ("dflash2", {"layers.1.mlp_conv.base_kernel": None}, "lacks the tensor layers.1.mlp_conv"),
        ("speculators dspark", {"lm_head.weight": None}, "lacks the tensor lm_head"),
        ("speculators dspark", {"d2t": torch.full((90,), 20)}, "d2t points outside"),
    ],
)
def test_wrong_tensors(target, tmp_path, name, changes, message):
    head = make_block_head(target, name, steps=0)
    tensors = {key: t for key, t in (head.tensors | changes).items() if t is not None}
    config = engine_config(target, tmp_path, head.config())
    with pytest.raises(ValueError, match=message):
        build(config, tensors)


@pytest.mark.parametrize("target_vocab", [VOCAB - 1, VOCAB + 4])
def test_vocabularies_that_are_padded_differently(target, tmp_path, target_vocab):
    head, padded = make_block_head(target, "dspark", steps=0), {"vocab_size": target_vocab}
    built = build(engine_config(target, tmp_path, head.config(), hf_overrides=padded), head.tensors)
    last = torch.tensor([target_vocab - 1])
    hidden = built(last, torch.tensor([0]), [lambda queries, keys, values: queries] * 2)[:, 0]
    scores = built.logits(hidden) + built.markov_bias(hidden, last[None])[:, 0]
    assert scores.shape == (1, min(VOCAB, target_vocab)) and not built.d2t.any()
