"""An option is honoured, or refused, or the log says why not."""

import json
from dataclasses import fields

import pytest
from vllm import AsyncEngineArgs, EngineArgs
from vllm.config import SpeculativeConfig
from vllm.utils.argparse_utils import FlexibleArgumentParser

from tests.support.engine import Engine, speculation
from tests.support.learning import settings

# These fields of `EngineArgs` work as in vLLM, through its code or ours.
HONOURED = """
    model model_weights served_model_name tokenizer hf_config_path skip_tokenizer_init seed
    tokenizer_mode trust_remote_code download_dir safetensors_load_strategy load_format revision
    safetensors_prefetch_num_threads safetensors_prefetch_block_size config_format max_model_len
    master_addr master_port nnodes node_rank distributed_timeout_seconds numa_bind numa_bind_nodes
    cpu_distributed_timeout_seconds numa_bind_cpus device_ids tensor_parallel_size block_size
    data_parallel_rank data_parallel_start_rank data_parallel_size_local data_parallel_address
    data_parallel_rpc_port data_parallel_hybrid_lb data_parallel_external_lb enable_prefix_caching
    data_parallel_multi_port_external_lb enable_expert_parallel disable_nccl_for_dp_synchronization
    _api_process_count _api_process_rank max_parallel_loading_workers prefix_caching_hash_algo
    disable_sliding_window disable_cascade_attn gpu_memory_utilization kv_cache_memory_bytes
    max_num_batched_tokens max_num_scheduled_tokens max_num_seqs
    long_prefill_token_threshold max_logprobs disable_log_stats hf_token
    aggregate_engine_logging code_revision hf_overrides model_class_overrides tokenizer_revision
    allow_deprecated_quantization enforce_eager disable_custom_all_reduce language_model_only
    io_processor_plugin renderer_num_workers enable_lora max_loras max_lora_rank max_cpu_loras
    lora_target_modules num_gpu_blocks_override model_loader_extra_config ignore_patterns watermark
    enable_chunked_prefill scheduler_reserve_full_isl prefill_schedule_interval reasoning_parser
    disable_hybrid_kv_cache_manager reasoning_parser_plugin spec_model spec_tokens kv_cache_metrics
    show_hidden_metrics_for_version otlp_traces_endpoint collect_detailed_traces scheduling_policy
    kv_cache_metrics_sample enable_mfu_metrics enable_logging_iteration_details worker_cls
    worker_extension_cls kv_events_config reasoning_config generation_config use_tqdm_on_load
    override_generation_config pt_load_map_location async_scheduling stream_interval tokens_only
    performance_mode shutdown_timeout fail_on_environ_validation max_num_active_seqs logging_config
    long_prefill_token_threshold_adaptive max_num_queued_reqs max_num_queued_tokens log_level
    per_request_spec_decode_metrics custom_histogram_buckets log_config_file watchdog_config
    enable_shm_tensor_arena
"""
# Of these, each value is either honoured or refused.
CHECKED = """
    enable_return_routed_experts runner convert enable_prompt_embeds dtype kv_cache_dtype
    distributed_executor_backend pipeline_parallel_size prefill_context_parallel_size enable_eplb
    decode_context_parallel_size data_parallel_size data_parallel_backend enable_elastic_ep
    cpu_offload_gb offload_group_size logprobs_mode use_fp64_gumbel quantization quantization_config
    enable_mm_embeds default_mm_loras lora_dtype enable_tower_connector_lora ray_workers_use_nsight
    structured_outputs_config speculative_config spec_method diffusion_config scheduler_cls
    profiler_config kv_transfer_config ec_transfer_config enable_sleep_mode model_impl
    attention_backend kv_cache_dtype_skip_layers prefix_match_unit
    additional_config logits_processors kv_offloading_size weight_transfer_config
    return_sampling_mask enable_trace_replay aux_output_config watermark_config engram_config
    enable_fault_tolerance
"""
# These only adjust something that is refused, as do those for images, video and audio.
DETAILS = """
    dcp_comm_backend dcp_kv_cache_interleave_size cp_kv_cache_interleave_size eplb_config
    offload_backend cpu_offload_params offload_num_in_group offload_prefetch_step offload_params
    pooler_config kv_offloading_backend dcp_q_replicate elastic_ep_max_dp_size dp_sync_interval
    max_lora_cls_labels ec_manager_config sleep_mode_backend sleep_mode_offload_cudagraph
    sleep_preserve_parameter_names enable_nccl_comm_suspend swa_bounded_replay
    fault_tolerance_config
"""
# These keys of the speculative config are honoured or refused, or vLLM fills them in.
IN_SPECULATION = """
    enforce_eager num_speculative_tokens model method draft_tensor_parallel_size quantization
    tensor_parallel_size attention_backend kv_cache_dtype max_model_len revision code_revision
    draft_lm_head_quantization use_heterogeneous_vocab prompt_lookup_max prompt_lookup_min
    parallel_drafting target_model_config target_parallel_config draft_model_config xpress_topc
    num_speculative_tokens_per_batch_size draft_parallel_config draft_load_config dspark_draft_topk
    rejection_sample_method synthetic_acceptance_rates synthetic_acceptance_length
    enable_adaptive_verification draft_sample_method
"""


def start(model, **options):
    return EngineArgs(str(model), skip_tokenizer_init=True, **options).create_engine_config()


def test_every_engine_argument_is_accounted_for():
    from hpu_specdec.config.ignored import IGNORED

    names = {field.name for field in fields(EngineArgs)}
    for_media = {name for name in names if {"mm", "media", "video"} & {*name.split("_")}}
    listed = " ".join([HONOURED, CHECKED, DETAILS, *IGNORED.values()]).split()
    assert {*listed} | for_media == names and len(listed) == len({*listed})


def test_every_speculative_option_is_accounted_for():
    from hpu_specdec.config.ignored import IGNORED_IN_SPECULATION

    listed = " ".join([IN_SPECULATION, *IGNORED_IN_SPECULATION.values()]).split()
    assert sorted(listed) == sorted(field.name for field in fields(SpeculativeConfig))


def test_the_defaults_bring_no_warning(target, head_folder, log):
    Engine(target, speculation(head_folder), enforce_eager=True)
    parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())
    args = AsyncEngineArgs.from_cli_args(parser.parse_args(["--model", str(target)]))
    args.create_engine_config()
    args.create_engine_config()
    assert "hpu-specdec ignores" not in log.text


@pytest.mark.parametrize(
    ("options", "speculative", "words"),
    [
        ({"expert_placement_strategy": "round_robin"}, None, "--expert-placement-strategy, since"),
        ({"enable_ep_weight_filter": True}, None, "--enable-ep-weight-filter, since"),
        ({"mamba_cache_mode": "align"}, None, "--mamba-cache-mode, since"),
        ({"mamba_block_size": 64}, None, "--mamba-block-size, since"),
        ({"compilation_config": {"mode": 3}}, None, "--compilation-config, since"),
        (settings(spool_mb=5), None, "spool_mb, since there is no setting spool"),
        ({}, {"moe-backend": "triton"}, "moe_backend in the speculative config, since"),
        (settings(lookup=False), {"prompt_lookup_min": 2}, "since the setting lookup is off"),
        (settings(tree_nodes=3), {}, "lowers num_speculative_tokens to 2"),
    ],
)
def test_an_option_without_effect_is_logged(target, head_folder, log, options, speculative, words):
    config = None if speculative is None else speculation(head_folder) | speculative
    start(target, speculative_config=config, **options)
    assert log.text.count(words) == 1


@pytest.mark.parametrize("name", ["VLLM_COMPUTE_NANS_IN_LOGITS", "VLLM_RAISE_ON_LOGIT_NANS"])
def test_vllms_checks_of_logits_are_named(target, log, monkeypatch, name):
    monkeypatch.setenv(name, "1")
    start(target)
    assert name in log.text and "ends a request" in log.text


def test_lookups_lengths_must_be_in_order(target, head_folder):
    config = speculation(head_folder, prompt_lookup_min=5, prompt_lookup_max=4)
    with pytest.raises(ValueError, match="prompt_lookup_min=5 must be <= prompt_lookup_max=4"):
        start(target, speculative_config=config, **settings(lookup=True))


def test_bucket_options_that_others_outrank(target, tmp_path, monkeypatch, log):
    def ignored(**options):
        log.clear()
        start(target, block_size=16, **options)
        found = (message.partition("hpu-specdec ignores ")[2] for message in log.messages)
        return [message.partition(", since")[0] for message in found if message]

    for name in ("PROMPT_QUERY_BUCKET_MAX", "PROMPT_SEQ_BUCKET_MAX", "DECODE_BS_BUCKET_STEP"):
        monkeypatch.setenv(f"VLLM_{name}", "64")
    assert ignored() == ["VLLM_PROMPT_SEQ_BUCKET_MAX"]

    (theirs := tmp_path / "buckets.txt").write_text("([1, 2], 32, 0)")
    monkeypatch.setenv("VLLM_BUCKETING_FROM_FILE", str(theirs))
    assert ignored() == [
        "the batch sizes of the file's prompt buckets",
        "VLLM_PROMPT_QUERY_BUCKET_MAX, VLLM_PROMPT_SEQ_BUCKET_MAX",
    ]

    monkeypatch.delenv("VLLM_PROMPT_SEQ_BUCKET_MAX")
    file = {"version": 1, "block_size": 16, "prefill": [], "decode": [[4, 8]]}
    (ours := tmp_path / "buckets.json").write_text(json.dumps(file))
    expected = ["VLLM_BUCKETING_FROM_FILE", "VLLM_DECODE_BS_BUCKET_STEP"]
    assert ignored(**settings(buckets=ours)) == expected
