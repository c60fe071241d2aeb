"""What we cannot serve is refused by name, at start-up or in the request."""

import pytest
from transformers import AutoConfig
from vllm import EngineArgs, envs
from vllm.config import ECTransferConfig, KVTransferConfig, StructuredOutputsConfig
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams

from hpu_specdec.config import validation as refusals
from tests.support.checkpoints.models import SIZES, save_target
from tests.support.engine import Engine, prompt, speculation
from tests.support.learning import settings

NGRAM = {"method": "ngram", "num_speculative_tokens": 3}


def start(model, **options):
    return EngineArgs(str(model), skip_tokenizer_init=True, **options).create_engine_config()


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"enable_lora": True, "lora_dtype": "float16"}, "a --lora-dtype other"),
        ({"quantization": "awq"}, "quantised weights"),
        ({"quantization": "fp8_per_block"}, "quantised weights"),
        ({"quantization": "inc"}, "--quantization inc without QUANT_CONFIG"),
        ({"kv_cache_dtype": "fp8_e5m2"}, "a KV cache in fp8_e5m2"),
        ({"return_sampling_mask": True}, "--return-sampling-mask"),
        ({"enable_trace_replay": True}, "--enable-trace-replay"),
        ({"watermark_config": {"key": 1}}, "watermarks"),
        ({"speculative_config": {"method": "medusa", "model": "heads"}}, "method 'medusa'"),
        (
            {"speculative_config": NGRAM | {"enable_adaptive_verification": True}},
            "setting adaptive",
        ),
        ({"quantization": "fp8", "quantization_config": {"linear": "mxfp8"}}, "another format"),
        ({"kv_cache_dtype_skip_layers": ["0"]}, "--kv-cache-dtype-skip-layers"),
        ({"additional_config": {"hpu_specdec": {"snapshot_mb": 1}}}, "snapshot_mb without"),
        (
            {"kv_transfer_config": KVTransferConfig("ExampleConnector", kv_role="kv_both")},
            "KV connectors",
        ),
        ({"kv_offloading_size": 1}, "KV offloading"),
        ({"runner": "pooling"}, "pooling"),
        ({"pipeline_parallel_size": 2}, "pipeline parallelism"),
        ({"distributed_executor_backend": "external_launcher"}, "the executor"),
        ({"distributed_executor_backend": "ray"}, "Ray; use the executor 'mp'"),
        ({"data_parallel_size": 2, "data_parallel_backend": "ray"}, "Ray; use the executor 'mp'"),
        ({"spec_method": "suffix", "spec_tokens": 2}, "'suffix'; use 'ngram_gpu'"),
        ({"weight_transfer_config": {"backend": "nccl"}}, "--weight-transfer-config"),
        ({"ec_transfer_config": ECTransferConfig()}, "--ec-transfer-config"),
        ({"use_fp64_gumbel": True}, "--use-fp64-gumbel"),
        ({"cpu_offload_gb": 1}, "weight offloading"),
        ({"scheduler_cls": "vllm.v1.core.sched.scheduler.Scheduler"}, "another scheduler"),
        ({"logprobs_mode": "raw_logits"}, "--logprobs-mode"),
        ({"dtype": "float16"}, "float16"),
        ({"enable_prompt_embeds": True}, "prompt embeddings"),
        (
            {
                "speculative_config": {
                    "method": "ngram",
                    "num_speculative_tokens": 2,
                    "prompt_lookup_max": 33,
                }
            },
            "prompt_lookup_max above 32",
        ),
        (
            {"additional_config": {"hpu_specdec": {"adaptive": "yes"}}},
            "'yes' for the setting 'adaptive'",
        ),
        (
            {"additional_config": {"hpu_specdec": {"lookup": True}}},
            "without a --speculative-config",
        ),
        ({"additional_config": {"hpu_specdec": {"adaptve": True}}}, "setting 'adaptve'"),
        ({"additional_config": {"hpu_specdec": True}}, "must be an object"),
        *(
            ({"additional_config": {key: {"adaptive": True}}}, f"the entry '{key}'")
            for key in ("hpu-specdec", "HPU_SpecDec", "specdec", "hpu_spedec", "adaptive")
        ),
        ({"additional_config": {"hpu_specdec": {"spool_all_routes": True}}}, "without spool"),
        *(
            (settings(**{name: "~no-such-user/x"}), f"for the setting '{name}': the home folder")
            for name in ("buckets", "trace", "spool", "watch")
        ),
        (settings(history="all"), "history without a --speculative-config"),
        (settings(history=True), "True for the setting 'history'"),
        ({"prefix_match_unit": 16}, "--prefix-match-unit other than the --block-size"),
    ],
)
def test_engine_options(target, options, name):
    with pytest.raises(ValueError, match=f"hpu-specdec does not support [^.]*{name}"):
        start(target, **options)


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"method": "custom_class"}, "the speculation method 'custom_class'"),
        ({"method": "suffix"}, "the speculation method 'suffix'; use 'ngram_gpu'"),
        ({"prompt_lookup_max": 33}, "prompt_lookup_max above 32"),
        ({"prompt_lookup_min": 33}, "prompt_lookup_min above 32"),
        ({"tree-nodes": 8}, "'tree-nodes' in the speculative config; it belongs in --additional"),
        ({"hpu_specdec": {}}, "'hpu_specdec' in the speculative config; it belongs in"),
        ({"k": 65}, "num_speculative_tokens above 64"),
        ({"parallel_drafting": True}, "parallel_drafting"),
        ({"max_model_len": 64}, "max_model_len in the speculative config"),
        ({"rejection_sample_method": "block"}, "rejection_sample_method"),
    ],
)
def test_speculation_options(target, head_folder, options, name):
    with pytest.raises(ValueError, match=f"hpu-specdec does not support {name}"):
        start(target, speculative_config=speculation(head_folder, **options))


@pytest.mark.parametrize(
    ("ours", "name"),
    [({"lookup": False}, "above 16 without lookup"), ({"tree_nodes": 32}, "a tree with num_spec")],
)
def test_only_lookups_chains_are_deep(target, head_folder, ours, name):
    with pytest.raises(ValueError, match=name):
        start(target, speculative_config=speculation(head_folder, 17), **settings(**ours))


@pytest.mark.parametrize(
    ("model_type", "options", "name"),
    [
        ("jamba", {"architectures": ["JambaForCausalLM"]}, "recurrent layers other than"),
        ("deepseek_v2", {"architectures": ["DeepseekV2ForCausalLM"], "index_topk": 8}, "sparse"),
        (
            "paligemma",
            {"architectures": ["PaliGemmaForConditionalGeneration"]},
            "--language-model-only",
        ),
        ("olmo2", {"architectures": ["Olmo2ForCausalLM"]}, "Transformers back end"),
    ],
)
def test_models(tmp_path, model_type, options, name):
    sizes = {} if model_type == "paligemma" else SIZES
    AutoConfig.for_model(model_type, **sizes | options).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=f"hpu-specdec does not support [^.]*{name}"):
        start(tmp_path, dtype="bfloat16")


def test_entries_of_others_in_the_additional_config_are_left_alone(target):
    others = {"gdn_prefill_backend": "triton", "hpu": 1}
    assert start(target, additional_config=others).additional_config == others


@pytest.mark.parametrize("block_size", [None, 128])
def test_a_prefix_match_unit_of_a_whole_block(target, block_size):
    config = start(target, prefix_match_unit=128, block_size=block_size)
    assert config.cache_config.block_size == 128


@pytest.mark.parametrize("name", ["VLLM_USE_RUST_FRONTEND", "VLLM_BATCH_INVARIANT"])
def test_variables(target, monkeypatch, name):
    monkeypatch.setitem(envs.environment_variables, name, lambda: True)
    envs.disable_envs_cache()
    with pytest.raises(ValueError, match=f"hpu-specdec does not support .*{name}"):
        start(target)


def test_vllm_versions(target, monkeypatch):
    monkeypatch.setattr(refusals, "version", lambda _: "0.33.0+empty")
    assert start(target).model_config.model == str(target)
    monkeypatch.setattr(refusals, "version", lambda _: "0.26.0")
    with pytest.raises(ValueError, match=r"needs vLLM 0\.33, but vLLM 0\.26\.0 is installed"):
        start(target)


def test_no_silent_fallback_to_the_cpu(target, monkeypatch):
    monkeypatch.delenv("HPU_SPECDEC_DEVICE")
    with pytest.raises(ValueError, match="set HPU_SPECDEC_DEVICE=cpu"):
        start(target)
    monkeypatch.setenv("HPU_SPECDEC_DEVICE", "gpu")
    with pytest.raises(ValueError, match="not 'gpu'"):
        start(target)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"watermarking": True}, "does not support the sampling option watermarking"),
        ({"prompt_logprob_token_ids": [[3], [4]]}, "the sampling option prompt_logprob_token_ids"),
        ({"seed": 2**64}, "seed from -9223372036854775808 to 18446744073709551615"),
        ({"top_k": 2**63}, "top_k from -1 to"),
        ({"repetition_penalty": 1e-9}, "repetition_penalty from 1e-06 to"),
        ({"bad_words": [f"w{n}" for n in range(3000)]}, "8192 bytes of bad_words"),
        ({"bad_words": [" "]}, "only white space"),
        ({"prompt_logprobs": 1, "skip_reading_prefix_cache": False}, "from the prefix cache"),
    ],
)
def test_sampling_options(engines, options, complaint):
    with pytest.raises(ValueError, match=f"hpu-specdec .*{complaint}"):
        engines(0).add(prompt(3), temperature=1, **options)


@pytest.mark.parametrize("options", [{"max_tokens": 10.0}, {"seed": 1.5}])
def test_what_the_engine_could_not_decode(engines, options):
    with pytest.raises(ValueError, match=f"not valid.*{list(options)[-1]}"):
        engines(0).add(prompt(3), **options)


def test_grammar_back_ends_that_cannot_take_a_draft_back(target, head_folder):
    with pytest.raises(ValueError, match="back end lm-format-enforcer under speculation"):
        start(
            target,
            speculative_config=speculation(head_folder),
            structured_outputs_config=StructuredOutputsConfig("lm-format-enforcer"),
        )


@pytest.mark.parametrize("token", [-1, 2**31])
def test_tokens_outside_the_vocabulary(engines, token):
    with pytest.raises(VLLMValidationError, match=f"Token id {token} is out"):
        engines(0).add([5, token])
    with pytest.raises(VLLMValidationError, match="stop_token_ids"):
        engines(0).add([5], stop_token_ids=[token])


def test_each_engine_of_a_process_has_its_own_limits(engines, tmp_path):
    """The tokenizer is larger than the model's vocabulary here, which vLLM's own check allows."""
    large = engines(0)
    model = save_target(tmp_path, vocab_size=64, num_hidden_layers=1)
    small = Engine(model, max_model_len=32, enforce_eager=True)
    with pytest.raises(ValueError, match="Token id 80 is outside the vocabulary of 64"):
        small.add([5, 80])
    with pytest.raises(VLLMValidationError, match="min_tokens"):
        small.add([5], None, min_tokens=40)
    [answer] = large.run([[80] * 80], None, min_tokens=40)
    assert len(answer.tokens) == 48


def test_every_sampling_option_is_applied_or_refused():
    ours = {
        *("temperature", "seed", "top_k", "top_p", "min_p", "logprobs", "prompt_logprobs"),
        *("presence_penalty", "frequency_penalty", "repetition_penalty", "min_tokens"),
        *("logit_bias", "allowed_token_ids", "bad_words", "structured_outputs"),
        *("thinking_token_budget", "logprob_token_ids"),
    }
    applied_by_vllm = {
        *("n", "max_tokens", "stop", "stop_token_ids", "ignore_eos", "repetition_detection"),
        *("detokenize", "skip_special_tokens", "spaces_between_special_tokens", "output_kind"),
        *("include_stop_str_in_output", "output_text_buffer_length", "skip_reading_prefix_cache"),
        "stream_interval",
    }
    no_effect_alone = {"flat_logprobs", "skip_clone", "extra_args", "routed_experts_prompt_start"}
    no_effect_alone.add("prompt_logprob_start")
    public = {name for name in SamplingParams.__struct_fields__ if not name.startswith("_")}
    assert public - ours - applied_by_vllm - no_effect_alone == set(refusals.NOT_APPLIED)


@pytest.mark.parametrize(
    ("nodes", "speculative", "cause"),
    [
        (1, {}, "1 for the setting 'tree_nodes'.*greater than or equal to 2"),
        (129, {}, "129 for the setting 'tree_nodes'.*less than or equal to 128"),
        ([[0], [0, 0]], {}, "for the setting 'tree_nodes'.*valid integer"),
        (True, {}, "for the setting 'tree_nodes'.*valid integer"),
        (64, {}, "a tree of 64 nodes, since a request has room in the KV cache for only 64"),
        (8, None, "tree_nodes without a --speculative-config"),
        (8, {"method": "ngram", "model": None}, "ngram but no history, which makes chains"),
        (
            8,
            {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": 2},
            "tree_nodes with synthetic acceptance",
        ),
    ],
)
def test_trees(target, head_folder, nodes, speculative, cause):
    config = None if speculative is None else speculation(head_folder) | speculative
    ours = {"hpu_specdec": {"tree_nodes": nodes}}
    with pytest.raises(ValueError, match=cause):
        start(target, speculative_config=config, additional_config=ours, max_model_len=64)
