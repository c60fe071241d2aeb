"""Print which attributes of vLLM's common code some speculative runs change."""

import importlib
import json
import os
import pkgutil
import sys

PACKAGES = ["vllm.v1.core", "vllm.v1.sample", "vllm.v1.spec_decode", "vllm.v1.structured_output"]
MODULES = [
    "vllm.sampling_params",
    "vllm.config.speculative",
    "vllm.v1.engine.core",
    "vllm.model_executor.layers.attention.attention",
    "vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn",
    *(
        f"vllm.model_executor.models.{name}"
        for name in ("llama", "mixtral", "qwen3_moe", "qwen3_5")
    ),
]


def snapshot(modules):
    """Every function, class and method, by identity."""
    found = {}
    for module in modules:
        for name, value in vars(module).items():
            if callable(value):
                found[f"{module.__name__}.{name}"] = value
            if isinstance(value, type) and value.__module__ == module.__name__:
                for member, code in vars(value).items():
                    if callable(code) or isinstance(code, property | classmethod):
                        found[f"{module.__name__}.{name}.{member}"] = code
    return found


def changes(before, after):
    return sorted(name for name in before | after if before.get(name) is not after.get(name))


def main(runs):
    # Importing these modules loads the platform, so the first look is taken with the plugin off.
    del os.environ["VLLM_TARGET_DEVICE"]
    import vllm.platforms

    names = MODULES + [
        module.name
        for package in PACKAGES
        for module in pkgutil.walk_packages(
            importlib.import_module(package).__path__, f"{package}."
        )
    ]
    modules = [importlib.import_module(name) for name in names]
    before = snapshot(modules)
    assert "hpu_specdec.platform" not in sys.modules

    from hpu_specdec.platform import HPUPlatform

    vllm.platforms.current_platform.__class__ = HPUPlatform
    sizes = {"max_model_len": 64, "max_num_seqs": 1, "num_gpu_blocks_override": 8}
    for target, speculation in runs:
        llm = vllm.LLM(target, speculative_config=speculation, language_model_only=True, **sizes)
        llm.generate({"prompt_token_ids": [5, 6]}, vllm.SamplingParams(max_tokens=16))
        assert llm.collective_rpc("hpu_specdec_stats")[0]["steps"] > 0
    report = {"watched": len(before), "changed": changes(before, snapshot(modules))}

    sys.modules["vllm.v1.core.sched.scheduler"].Scheduler.schedule = print
    print(json.dumps(report | {"changed by a patch": changes(before, snapshot(modules))}))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
