"""The steps of `vllm serve`'s start-up that need no card and no weights, with all their checks."""

import asyncio
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from vllm import AsyncEngineArgs
from vllm.config import ParallelConfig, VllmConfig, set_current_vllm_config
from vllm.distributed import (
    destroy_distributed_environment,
    destroy_model_parallel,
    ensure_model_parallel_initialized,
    get_tp_group,
    init_distributed_environment,
)
from vllm.entrypoints.common.cli_args import make_arg_parser, validate_parsed_serve_args
from vllm.entrypoints.launchers.app import build_app
from vllm.entrypoints.launchers.launcher import setup_server
from vllm.entrypoints.launchers.render.app_state import init_render_app_state
from vllm.entrypoints.openai.models.protocol import LoRAModulePath
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser

from hpu_specdec.models.loading.loader import LoadedModel, build_without_weights


def start_without_weights(words: list[str]) -> tuple[VllmConfig, nn.Module]:
    """Raise what `vllm serve` would. Return its config, and the first rank's empty model."""
    args = _parse(words)
    with tempfile.TemporaryDirectory() as folder:
        args.uds = f"{folder}/socket"  # A server that is still running may have the port.
        setup_server(args, reuse_port=False)[1].close()
        engine_args = AsyncEngineArgs.from_cli_args(args)
        config = engine_args.create_engine_config(UsageContext.OPENAI_API_SERVER)
        with _process_group(config, f"file://{folder}/store"):
            ranks = range(config.parallel_config.tensor_parallel_size)
            first, *_ = (_build_as_rank(config, rank) for rank in ranks)
            if config.lora_config is not None:
                _read_adapters(args.lora_modules or [], first, config)
    # vLLM has this form of its server for rendering prompts, which needs no engine.
    app = build_app(args, ("generate",), config.model_config)
    asyncio.run(init_render_app_state(config, app.state, args))
    return config, first.whole


def _parse(words: list[str]) -> Namespace:
    parser = make_arg_parser(FlexibleArgumentParser(prog="hpu-specdec doctor", usage="see --help"))
    args = parser.parse_args(words)
    if not (args.model_tag or any(word.startswith(("--model", "--config")) for word in words)):
        raise ValueError("Give the MODEL that these flags are for.")
    args.model = args.model_tag or args.model
    validate_parsed_serve_args(args)
    return args


@contextmanager
def _process_group(config: VllmConfig, address: str) -> Iterator[None]:
    """vLLM's layers ask their process group for its size, so this process forms one alone."""
    parallel, config.parallel_config = config.parallel_config, ParallelConfig()
    with set_current_vllm_config(config):
        try:
            init_distributed_environment(1, 0, address, 0, "gloo")
            ensure_model_parallel_initialized(1, 1)
            config.parallel_config = parallel
            yield
        finally:
            destroy_model_parallel()
            destroy_distributed_environment()


def _build_as_rank(config: VllmConfig, rank: int) -> LoadedModel:
    """Ranks send nothing as they build their layers, so the group need only claim to have them."""
    group = get_tp_group()
    group.world_size, group.rank_in_group = config.parallel_config.tensor_parallel_size, rank
    config.compilation_config.static_forward_context.clear()  # It has the last rank's layers.
    with _IndicesWithData():
        return build_without_weights(config)


class _IndicesWithData(TorchFunctionMode):
    """Under expert parallelism, vLLM reads its map of a rank's experts as it builds a layer."""

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (torch.full, torch.arange) and kwargs.get("dtype") == torch.int32:
            kwargs["device"] = "cpu"
        return func(*args, **kwargs)


def _read_adapters(modules: list[LoRAModulePath], model: LoadedModel, config: VllmConfig) -> None:
    # vLLM's LoRA package is slow to import.
    from vllm.lora.request import LoRARequest

    from hpu_specdec.models.lora.checkpoint import read_adapter
    from hpu_specdec.models.lora.targets import find_targets

    targets = find_targets(model, config)
    for number, each in enumerate(modules, 1):
        request = LoRARequest(each.name, number, each.path)
        read_adapter(request, targets, model.mapper, config)
