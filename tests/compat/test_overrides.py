"""An override of a method that vLLM has renamed is never called, and raises no error."""

import inspect
import pkgutil
from collections import defaultdict
from importlib import import_module

from vllm.v1.worker.gpu_worker import Worker

import hpu_specdec
from hpu_specdec.runner.worker import HPUWorker

# For each of vLLM's classes that ours derive from, these are the methods that we override.
OVERRIDDEN = {
    "AsyncModelRunnerOutput": "get_kv_connector_output get_output",
    "AttentionBackend": "get_builder_cls get_impl_cls get_name",
    "AttentionImpl": "forward",
    "Fp8Config": "from_config get_config_filenames",
    "FusedMoEMethodBase": """
        create_weights get_fused_moe_quant_config process_weights_after_loading
    """,
    "Gemma3Model": "forward",
    "Gemma4Model": "forward",
    "LayerNorm": "forward",
    "GptOssMxfp4Config": "get_quant_method",
    "LinearMethodBase": "apply create_weights process_weights_after_loading",
    "MiniMaxM2Attention": "forward",
    "MixtralModel": "forward",
    "MultiHeadLatentAttentionWrapper": "forward",
    "Platform": """
        apply_config_platform_defaults check_and_update_config get_attn_backend_cls
        get_device_communicator_cls get_device_name import_kernels is_pin_memory_available
        manual_seed_all pre_register_and_update set_device supported_dtypes
        update_block_size_for_backend use_custom_op_collectives validate_request verify_quantization
    """,
    "QuantizationConfig": "from_config get_config_filenames get_min_capability get_name",
    "Scheduler": """
        _free_request _handle_blocked_waiting_request _handle_stopped_request
        _mamba_block_aligned_split _preempt_request _update_after_schedule
        get_num_unfinished_requests _try_schedule_encoder_inputs
        _update_request_as_session _update_request_with_output get_grammar_bitmask
        reset_prefix_cache schedule update_draft_token_ids update_draft_token_ids_in_output
        update_from_output
    """,
    "StructuredOutputBackend": "allocate_token_bitmask compile_grammar destroy",
    "UnquantizedEmbeddingMethod": "apply",
    "UnquantizedLinearMethod": "apply embedding",
    "VocabParallelEmbedding": "forward",
    "WorkerBase": """
        add_lora compile_or_warm_up_model execute_model get_kv_cache_spec get_model init_device
        list_loras load_model pin_lora remove_lora sample_tokens shutdown synchronize_device
    """,
}
# Simulating Intel's bridge, which these need, would change this process.
NEED_THE_BRIDGE = ("hpu_specdec.devices.hpu", "hpu_specdec.devices.sim")


def our_classes():
    for found in pkgutil.walk_packages(hpu_specdec.__path__, "hpu_specdec."):
        if not found.name.startswith(NEED_THE_BRIDGE):
            classes = inspect.getmembers(import_module(found.name), inspect.isclass)
            yield from (each for _, each in classes if each.__module__ == found.name)


def methods_of(cls):
    kinds = classmethod, staticmethod, property
    found = (n for n, v in vars(cls).items() if inspect.isfunction(v) or isinstance(v, kinds))
    return {name for name in found if not name.startswith("__")}


def test_every_method_that_we_override_is_in_its_base_class():
    overridden = defaultdict(set)
    for cls in our_classes():
        if base := next((each for each in cls.mro() if each.__module__.startswith("vllm.")), None):
            overridden[base.__name__] |= {name for name in methods_of(cls) if hasattr(base, name)}
    expected = {base: set(names.split()) for base, names in OVERRIDDEN.items()}
    assert {base: names for base, names in overridden.items() if names} == expected


def test_the_workers_other_methods_are_those_that_executors_call_by_name():
    public = {name for name in methods_of(HPUWorker) if not name.startswith(("_", "hpu_specdec"))}
    assert {name for name in public if not hasattr(Worker, name)} == set()
