"""Loading a checkpoint layer by layer, so that the host never holds more than a few layers.

vLLM allocates all the parameters as it builds a model, but memory costs nothing until it is
written. So each layer is written and handed to the device as soon as its last tensor has been read.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.model_loader import DefaultModelLoader
from vllm.model_executor.model_loader.utils import process_weights_after_loading
from vllm.utils.torch_utils import set_default_torch_dtype

from hpu_specdec.models.loading.weights import CheckedLoader, Tensors

_LAYER_NUMBER = re.compile(r"(?:^|\.)(\d+)\.")


def load_by_layer(
    model: Any,
    layers: nn.ModuleList,
    read: Callable[[], Tensors],  # the checkpoint
    load: CheckedLoader,
    config: VllmConfig,
    to_device: Callable[[nn.Module], None],
) -> None:
    """Load all of `model`, and call `to_device` on each of its `layers` once that is complete."""
    model_config, dtype = config.model_config, cast(torch.dtype, config.model_config.dtype)
    prefixes = {module: f"{name}." for name, module in model.named_modules() if module in layers}
    shared = _shared_modules(layers)  # Moving one with each layer would give each a copy.
    waiting, missing = dict(enumerate(layers)), _required_names(model)

    def process(part: nn.Module) -> None:
        with set_default_torch_dtype(dtype):
            process_weights_after_loading(part, model_config, torch.device("cpu"))

    for number, tensors in _tensors_by_layer(model, read, config):
        with set_default_torch_dtype(dtype):
            loaded = load(tensors)
        missing -= missing if loaded is None else loaded
        if number in waiting:
            layer, prefix = layers[number], prefixes[layers[number]]
            if not (load.incomplete(layer) or any(name.startswith(prefix) for name in missing)):
                with _left_out(waiting.pop(number), shared):
                    process(layer)
                    to_device(layer)
    with _left_out(model, {*layers} - {*waiting.values()}):
        # vLLM's own check leaves out every linear layer, and all of a quantised model.
        if load.is_strict and (missing := missing | load.incomplete(model)):
            raise ValueError(
                f"These weights were not initialized from checkpoint: {sorted(missing)}"
            )
        process(model)


def mapped_tensors(model: nn.Module, config: VllmConfig) -> Tensors:
    """The checkpoint. Safetensors files are mapped, so only a tensor that is used is read."""
    quiet = replace(config.load_config, use_tqdm_on_load=False, model_loader_extra_config={})
    quiet.safetensors_load_strategy = "lazy"
    return DefaultModelLoader(quiet).get_all_weights(config.model_config, model)


def _tensors_by_layer(
    model: nn.Module, read: Callable[[], Tensors], config: VllmConfig
) -> Iterator[tuple[int | None, list[tuple[str, Tensor]]]]:
    """Group a checkpoint's tensors by the first number in their names, if they have one."""

    def number_of(name: str) -> int | None:
        return int(found[1]) if (found := _LAYER_NUMBER.search(name)) else None

    sizes = Counter(number_of(name) for name, _ in mapped_tensors(model, config))

    groups = defaultdict(list)
    for name, tensor in read():
        groups[number := number_of(name)].append((name, tensor))
        if len(groups[number]) == sizes[number]:
            yield number, groups.pop(number)
    yield from groups.items()


def _shared_modules(layers: nn.ModuleList) -> set[nn.Module]:
    """Return what several layers hold, such as a rotary table."""
    holders = Counter(module for layer in layers for module in layer.modules())
    return {module for module, count in holders.items() if count > 1}


def _required_names(model: nn.Module) -> set[str]:
    """As in vLLM, what a quantisation method has made is for that method to check."""
    exempt = {
        name
        for prefix, module in model.named_modules()
        if getattr(module, "quant_method", None)
        for name, _ in module.named_parameters(prefix)
        if not name.endswith("correction_bias")  # Models hang this on their router's layer.
    }
    return {name for name, _ in model.named_parameters()} - exempt


@contextmanager
def _left_out(model: nn.Module, modules: Container[nn.Module]) -> Iterator[None]:
    places = [
        (parent, name, child)
        for parent in model.modules()
        for name, child in parent.named_children()
        if child in modules
    ]
    for parent, name, _ in places:
        setattr(parent, name, None)
    yield
    for parent, name, child in places:
        setattr(parent, name, child)
