"""Making the output folder a checkpoint that a server can start from, and loading it to train."""

import json
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from vllm import EngineArgs
from vllm.config import LoadConfig, ModelConfig, VllmConfig, set_current_vllm_config
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

from hpu_specdec.drafters.eagle_checkpoint import build_head, head_shape, read_weights, shared_names
from hpu_specdec.spool import make_private, read_source
from hpu_specdec.tensorfiles import FORMAT_VERSION
from hpu_specdec.textfiles import write_text
from hpu_specdec.training.asking import MAX_PROMPT_TOKENS
from hpu_specdec.training.decode_plan import DecodePlan
from hpu_specdec.training.head import Student, export
from hpu_specdec.training.lessons import MAX_ROWS
from hpu_specdec.training.scratch import head_config, new_student

_OURS = ("model", "dtype", "speculative_config", "max_num_seqs")


def _name(model: str) -> str:
    return str(Path(model).resolve()) if Path(model).is_dir() else model


def settle(plan: DecodePlan) -> DecodePlan:
    """Fill in the draft and the method: from the run so far, or else from the followed server."""
    source = read_source(plan.spool) if plan.spool else {}
    asked = {"target": _name(plan.target), "method": plan.method}
    asked["draft"] = plan.draft and _name(plan.draft)
    if plan.draft and asked["draft"] == _name(str(plan.output)):
        raise ValueError("--draft is where a run starts from, so --output must be another folder.")

    if (path := plan.work / "run.json").exists() and (plan.output / "config.json").exists():
        origin = json.loads(path.read_text(encoding="utf-8"))
        if (version := origin.pop("version")) != FORMAT_VERSION:
            raise ValueError(f"{path} has format version {version}, not {FORMAT_VERSION}.")
        _refuse_other(origin, asked, f"The run in {plan.output} was started with")
    elif not plan.work.is_dir() and plan.output.exists() and any(plan.output.iterdir()):
        raise ValueError(
            f"{plan.output} holds files but no run with decode. Use another --output, "
            "and --draft to start from a head."
        )
    else:
        origin = (
            {"method": "eagle3", "draft": None} | source | {k: v for k, v in asked.items() if v}
        )
    same = {key: origin[key] for key in ("target", "method")}
    _refuse_other(source, same, f"The server that fills {plan.spool} has")
    return plan.model_copy(update={"method": origin["method"], "draft": origin["draft"]})


def _refuse_other(found: dict[str, Any], asked: dict[str, Any], who: str) -> None:
    for key, value in asked.items():
        if value and found.get(key, value) != value:
            raise ValueError(f"{who} the {key} {found[key] or 'of a scratch head'}, not {value}.")


def engine_options(plan: DecodePlan, draft: str | None) -> dict[str, Any]:
    """For `LLM` or `EngineArgs`."""
    known = {field.name for field in fields(EngineArgs)}
    for name in plan.engine:
        if name not in known or name in _OURS:
            fault = "is set by the run itself" if name in _OURS else "is not an argument of vLLM's"
            raise ValueError(f"engine.{name} {fault}.")
    options = {"model": plan.target, "dtype": plan.dtype, "max_num_seqs": plan.concurrency}
    options |= {"language_model_only": True} | plan.engine
    if draft is not None:
        drafts = {"num_speculative_tokens": plan.num_speculative_tokens}
        options["speculative_config"] = {"method": plan.method, "model": draft, **drafts}
        extra = plan.engine.get("additional_config", {})
        ours = {"spool": str(plan.inbox), "spool_mb": plan.spool_mb, "watch": str(plan.output)}
        options["additional_config"] = extra | {"hpu_specdec": extra.get("hpu_specdec", {}) | ours}
    return options


def max_model_len(plan: DecodePlan, model: ModelConfig) -> int:
    wanted = plan.engine.get("max_model_len") or MAX_PROMPT_TOKENS + plan.max_answer_tokens
    return min(model.max_model_len, wanted)


def open_run(plan: DecodePlan, model: ModelConfig) -> Student:
    """The head as it was last published. vLLM checks the engine's configuration on the way."""
    weights, student = _vocabulary_weights(model), None
    if not (plan.output / "config.json").exists():
        torch.manual_seed(plan.seed)
        student = _load(plan, model, plan.draft, weights) if plan.draft else None
        student = student or _scratch(plan, model, weights)
        make_private(plan.work)
        origin = {"target": _name(plan.target), "method": plan.method, "draft": plan.draft}
        write_text(plan.work / "run.json", json.dumps({"version": FORMAT_VERSION, **origin}))
        export(student, student.tensors(), plan.output)
        write_text(plan.output / "config.json", json.dumps(student.config, indent=2) + "\n")
    return _load(plan, model, str(plan.output), weights)


def _scratch(plan: DecodePlan, model: ModelConfig, weights: dict[str, Tensor]) -> Student:
    target = model.hf_text_config.to_dict()
    config = head_config(target, plan.draft_vocab_size, str(plan.method), **plan.head.as_config())
    heads, kv_heads = config["num_attention_heads"], config.get("num_key_value_heads", 1)
    if heads % kv_heads or config["hidden_size"] % heads:
        raise ValueError(
            f"The head's {heads} attention heads must be a multiple of its {kv_heads} key heads, "
            f"and divide its hidden size of {config['hidden_size']}."
        )
    return new_student(config, target, weights)


def _load(plan: DecodePlan, model: ModelConfig, draft: str, weights: dict[str, Tensor]) -> Student:
    options = engine_options(plan, draft) | {"max_model_len": max_model_len(plan, model)}
    config: VllmConfig = EngineArgs(**options).create_engine_config()
    tensors = read_weights(config)
    shape = head_shape(config, tensors)
    shared = shared_names(shape, tensors)
    with set_current_vllm_config(config):
        head = build_head(shape, tensors, shared, model.get_vocab_size(), MAX_ROWS)
    return Student(head, get_hf_file_to_dict("config.json", draft), weights, shared)


def _vocabulary_weights(model: ModelConfig) -> dict[str, Tensor]:  # [V, H] each
    """From the target's files, since the trainer has no engine."""
    found = {}
    loader = DefaultModelLoader(LoadConfig(use_tqdm_on_load=False))
    for name, tensor in loader.get_all_weights(model, nn.Module()):
        for ending, key in {"embed_tokens.weight": "embedding", "lm_head.weight": "head"}.items():
            if name.endswith(ending) and not name.startswith("mtp."):
                found[key] = tensor[: model.get_vocab_size()].clone()
    if "embedding" not in found:
        raise ValueError(f"{model.model} has no tensor embed_tokens.weight to train a head with.")
    return {"head": found["embedding"]} | found
