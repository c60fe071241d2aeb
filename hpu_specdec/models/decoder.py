"""A language model that runs on a device: the target, or a smaller one that drafts for it."""

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbeddingBase

from hpu_specdec.config.validation import FP8_CACHES
from hpu_specdec.devices import Device
from hpu_specdec.devices.layers import swap_modules
from hpu_specdec.models.attention.backend import unsupported_in_attention, window_of
from hpu_specdec.models.attention.latent import absorb_weights
from hpu_specdec.models.attention.paged import (
    AttentionOptions,
    PagedAttention,
    paged_attention,
)
from hpu_specdec.models.attention.places import BlockPlaces
from hpu_specdec.models.attention.target import CurrentPass, SharedAttention, TargetAttention
from hpu_specdec.models.compared import warn_unless_compared
from hpu_specdec.models.forward import ModelForward
from hpu_specdec.models.loading.loader import load_model
from hpu_specdec.models.portable import make_portable
from hpu_specdec.models.quantization.scales import CacheScales
from hpu_specdec.models.recurrent.layers import RECURRENT_LAYERS
from hpu_specdec.models.recurrent.states import Recurrence
from hpu_specdec.models.regions import cut_into_regions
from hpu_specdec.models.vision.encoder import ImageEncoder
from hpu_specdec.models.vision.mrope import MRope, spare_rotary_rows
from hpu_specdec.models.vocabulary import LMHead
from hpu_specdec.ops.attention.metadata import (
    AttentionMetadata,
    Window,
    blocks_in_window,
    build_attention_metadata,
    sliced_metadata,
)
from hpu_specdec.ops.input_batch import BlockList, InputBatch
from hpu_specdec.ops.layout import TokenLayout, arange
from hpu_specdec.ops.pruning import Pruning, gather_kept, scatter_kept

if TYPE_CHECKING:
    from hpu_specdec.models.lora.layers import LoRA


class ModelOutput(NamedTuple):
    hidden_states: Tensor  # [T, H] after the final norm
    aux_hidden_states: Tensor  # [T, F] of `aux_layer_ids` side by side, or else `hidden_states`
    head_inputs: Any = None  # [T, X] for `Decoder.lm_head`: `hidden_states`, and any mask of LoRA's


class _Reading(NamedTuple):
    """How a pass's attention reads the list of blocks. `Decoder.forward` explains the fields."""

    num_blocks: int | None
    num_reqs: int | None
    is_ordered: bool
    is_sliced: bool


class _Adapters(NamedTuple):
    """`CurrentPass` explains the fields."""

    lora_mask: Tensor | None = None
    adapts_experts: bool = False


class Decoder:
    """vLLM builds the model and its `forward` runs it. We replace only modules at the leaves."""

    def __init__(
        self, config: VllmConfig, device: Device, family: str = "target", is_shifted: bool = False
    ) -> None:
        """A `family` other than the target's names a drafter's graphs, and prefixes its layers.

        If it `is_shifted`, each token is cached one place after its position, and place 0 is empty.
        """
        self._is_shifted = is_shifted
        self._config, self._device, self._current = config, device, CurrentPass()
        self._block_size = config.cache_config.block_size
        self._dtype = cast(torch.dtype, config.model_config.dtype)
        self.attention: dict[str, PagedAttention] = {}
        self._windows: list[Window | None] = []  # those of its layers, each once
        self._shared: list[tuple[SharedAttention, str]] = []  # each with the layer that it reads

        is_long = config.model_config.max_model_len > device.limits.max_masked_context
        # A shifted cache hides its first key, so its first slice would need a mask.
        self._slices_context = is_long and not is_shifted and device.gives_softmax_sums()

        self._cache_scales = CacheScales()
        prefix = "" if family == "target" else family
        loaded = load_model(config, prefix, self._cache_scales, self._load_to_device)
        if family == "target":
            warn_unless_compared(config.model_config)
        self.model: Any = loaded.language_model
        self.whole: Any = loaded.whole  # with any multimodal model around it
        self._layers = loaded.layers
        for layer, owner in self._shared:  # Layers are loaded in the checkpoint's order.
            layer.cache = self.attention[owner]
        is_hybrid = config.model_config.is_hybrid
        self.recurrence = Recurrence(self.model, config, device) if is_hybrid else None
        self.lm_head: nn.Module = LMHead(self.model)
        self.encoder: ImageEncoder | None = None
        if loaded.tower is not None:
            self.encoder = ImageEncoder(loaded.tower(), config, device, self._load_to_device)
        self.mrope = MRope(self.model, config, device) if spare_rotary_rows(config) else None
        self.lora: LoRA | None = None
        if config.lora_config is not None:
            from hpu_specdec.models.lora import layers  # vLLM's LoRA package is slow to import too.

            self.lora = layers.LoRA(loaded, config, device, self._current)
            self.lm_head = layers.LoRAHead(self.lm_head, self.lora.mask_width, self._current)

        self.places: BlockPlaces | None = None
        caches = list(self.attention.values())
        are_alike = len({each.spec.num_kv_heads for each in caches}) == 1
        # A layer with a window gathers the few blocks that it needs.
        can_read_in_place = device.kernels.reads_in_place and are_alike and None in self._windows
        if family == "target" and can_read_in_place:
            self.places = BlockPlaces(caches, device)

        self.set_aux_layer_ids(())
        self._gather_kept = device.graphs.wrap("inputs", _gather_kept_inputs)
        self._first_region = device.graphs.wrap(family, self._run_first_region)
        self._inner_region = device.graphs.wrap(family, self._run_region)
        self._last_region = device.graphs.wrap(family, _run_last_region)
        self._all_regions = device.graphs.join(family, self._run_regions)

    def set_aux_layer_ids(self, aux_layer_ids: Sequence[int]) -> None:
        """From now on, return the residual stream as it enters each of these layers."""
        self.aux_layer_ids = tuple(aux_layer_ids)
        forward = ModelForward(
            self.model, aux_layer_ids, self.encoder.pool if self.encoder else None
        )
        self.regions = cut_into_regions(
            forward, self._layers, self._device.limits.max_region_layers
        )

    def forward(
        self,
        input_ids: Tensor,  # [B, W], or [1, T] in a prefill
        layout: TokenLayout,
        blocks: BlockList | None,
        input_batch: InputBatch | None = None,  # Recurrent layers and LoRA need it.
        num_reqs: int | None = None,  # Without it or `input_batch`, a window saves no reads.
        pruning: Pruning | None = None,  # The tokens that it leaves out must be padding.
        num_blocks: int | None = None,  # The blocks after so many must be padding too.
        is_ordered: bool = False,  # whether to take `blocks.in_cache_order`, and read some in place
        positions: Tensor | None = None,  # [T] for RoPE, if they are not those of `layout`
    ) -> ModelOutput:
        # What no layer needs is left out, so that the graphs do not vary with it.
        num_reqs = num_reqs if input_batch is None else input_batch.num_reqs
        reading = _Reading(
            num_blocks if blocks is not None and self._device.limits.min_trimmed_context else None,
            num_reqs if any(self._windows) else None,
            is_ordered,
            blocks is not None and num_reqs == 1 and self._is_long_chunk(layout, num_blocks or 0),
        )
        adapters = _Adapters()
        if self.lora and input_batch:
            mask = self.lora.mask(input_batch, layout.req_indices, pruning)
            adapters = _Adapters(mask, self.lora.adapts_experts)
        recurrent = input_batch if self.recurrence else None
        outputs, with_mask = self._all_regions(
            input_ids, positions, layout, blocks, reading, recurrent, pruning, adapters
        )
        return ModelOutput(outputs[0], outputs[-1], outputs[0] if with_mask is None else with_mask)

    def commit_state(
        self, input_batch: InputBatch, num_committed: Tensor, query_len: int
    ) -> None:  # [B]
        """Tell recurrent layers what was accepted. This runs in a graph that has `tables`."""
        if self.recurrence is not None:
            self.recurrence.commit_state(input_batch, num_committed, query_len)

    @property
    def tables(self) -> list[nn.Module]:
        return [] if self.recurrence is None else [self.recurrence]

    def written_tensors(self) -> Iterator[Tensor]:
        """Yield what a pass may write, beside the attention caches."""
        if self.recurrence is not None:
            yield from self.recurrence.written_tensors()
        if self.lora is not None:
            yield self.lora.lora_slots
        if self.encoder is not None:
            yield from self.encoder.pool.buffers()

    def release(self) -> None:
        """Free the weights, although vLLM keeps references to the model."""
        for module in nn.ModuleList(filter(None, [self.whole, self.encoder])).modules():
            if not isinstance(module, RotaryEmbeddingBase):  # vLLM lends those to later models.
                own = *module.named_parameters(recurse=False), *module.named_buffers(recurse=False)
                for name, _ in own:
                    delattr(module, name)

    def _is_long_chunk(self, layout: TokenLayout, num_blocks: int) -> bool:
        """Whether a lone request's tokens are what `sliced_attention` takes."""
        if not self._slices_context or layout.ancestors is not None:
            return False
        limits = self._device.limits
        is_chunk = limits.min_prefill_tokens <= len(layout.positions) <= limits.context_slice
        return is_chunk and num_blocks * self._block_size > limits.max_masked_context

    def _load_to_device(self, part: nn.Module) -> None:
        """Make a loaded part of the model ours, and move it. What is ours already is left alone."""
        for layer in absorb_weights(part, self._dtype):
            layer.attn = self._attention_for(layer, layer.cache_options, None)
        swap_modules(part, self._target_attention)
        make_portable(part, self._config)
        self._device.load_module(part)

    def _target_attention(self, layer: Any) -> nn.Module | None:
        if (recurrent := RECURRENT_LAYERS.get(type(layer).__name__)) is not None:
            return recurrent(layer, self._current)
        if not isinstance(layer, AttentionLayerBase):
            return None
        layer, model = cast(Any, layer), self._config.model_config
        for option in unsupported_in_attention(layer, model):
            raise ValueError(f"hpu-specdec does not support {option}.")
        impl, window = layer.impl, window_of(layer, model)
        if (owner := layer.kv_sharing_target_layer_name) is not None:
            self._shared.append((SharedAttention(self._index_of(window), self._current), owner))
            return self._shared[-1][0]
        options = layer.num_kv_heads, layer.head_size, impl.scale, impl.soft_cap, impl.sinks
        return self._attention_for(layer, AttentionOptions(*options), window)

    def _attention_for(
        self, layer: Any, options: AttentionOptions, window: Window | None
    ) -> TargetAttention:
        stored = self._cache_scales.pop(layer.layer_name, options.is_latent)
        options = options._replace(kv_scales=stored or _kv_scales(layer.layer_name, self._config))
        cache = paged_attention(options, self._config, self._device)
        self.attention[layer.layer_name] = cache
        return TargetAttention(cache, self._index_of(window), self._current)

    def _index_of(self, window: Window | None) -> int:
        if window is not None:
            window = window._replace(key_offset=int(self._is_shifted))
        if window not in self._windows:
            self._windows.append(window)
        return self._windows.index(window)

    def _run_regions(
        self,
        input_ids: Tensor,
        positions: Tensor | None,
        layout: TokenLayout,
        blocks: BlockList | None,
        reading: _Reading,
        input_batch: InputBatch | None,
        pruning: Pruning | None,
        adapters: _Adapters,
    ) -> tuple[tuple[Tensor, ...], Tensor | None]:  # as in `forward` and `_run_last_region`
        given = input_ids, layout.positions if positions is None else positions
        kept = given if pruning is None else self._gather_kept(*given, pruning)
        values, attn_metadata = dict(zip(("input_ids", "positions"), kept, strict=True)), None
        *with_layers, last = self.regions
        for function, modules, input_names, output_names in with_layers:
            states = (
                self.recurrence.gather_states(modules, input_batch, layout)
                if self.recurrence
                else ()
            )
            inputs = tuple(values[name] for name in input_names)
            call = function, modules, inputs, input_batch, states, pruning, adapters
            if attn_metadata is None:
                outputs, attn_metadata = self._first_region(
                    input_ids, layout, blocks, reading, *call
                )
            else:
                outputs = self._inner_region(attn_metadata, *call)
            values.update(zip(output_names, outputs, strict=True))
        inputs = tuple(values[name] for name in last.inputs)
        return self._last_region(last.function, last.modules, pruning, adapters.lora_mask, *inputs)

    # What follows runs inside graphs.

    def _run_first_region(
        self,
        input_ids: Tensor,
        layout: TokenLayout,
        blocks: BlockList | None,
        reading: _Reading,
        *call: Any,
    ) -> tuple[tuple[Tensor, ...], tuple[AttentionMetadata, ...]]:  # shapes as in `forward`
        """Build what all the regions share, and go on as `_run_region` does with `call`."""
        if blocks is not None and reading.num_blocks is not None:
            # With a slice, Dynamo would trace anew for a list that it leaves whole.
            blocks = BlockList(blocks.data.index_select(1, arange(reading.num_blocks, input_ids)))

        def build(window: Window | None) -> AttentionMetadata:
            listed, size = blocks, self._block_size
            is_ordered = reading.is_ordered and window is None
            if blocks is not None and is_ordered:
                listed = blocks.in_cache_order
            elif blocks is not None and window is not None and reading.num_reqs is not None:
                listed = blocks_in_window(layout, blocks, reading.num_reqs, size, window)
            if blocks is not None and window is None and reading.is_sliced:
                slice_blocks = max(self._device.limits.context_slice // size, 1)
                built = sliced_metadata(layout, blocks, size, self._dtype, slice_blocks)
            else:
                options = self._dtype, window, self._is_shifted
                built = build_attention_metadata(layout, listed, input_ids.shape[0], size, *options)
            return built if self.places is None else self.places.locate(built, is_ordered)

        attn_metadata = tuple(build(window) for window in self._windows)
        return self._run_region(attn_metadata, *call), attn_metadata

    def _run_region(
        self,
        attn_metadata: tuple[AttentionMetadata, ...],
        function: Callable[..., tuple[Tensor, ...]],
        modules: nn.ModuleList,
        inputs: tuple[Tensor, ...],
        input_batch: InputBatch | None,
        states: tuple[tuple[Tensor, ...], ...],
        pruning: Pruning | None,
        adapters: _Adapters,
    ) -> tuple[Tensor, ...]:
        current = self._current
        current.attn_metadata, current.pruning = attn_metadata, pruning
        current.input_batch, current.states = input_batch, states
        current.lora_mask, current.adapts_experts = adapters
        outputs = function(modules, *inputs)
        current.attn_metadata, current.pruning = (), None
        current.input_batch, current.states = None, ()
        current.lora_mask, current.adapts_experts = None, False
        return outputs


def _kv_scales(layer_name: str, config: VllmConfig) -> tuple[float, float]:
    """The scales of a layer for which the checkpoint has none."""
    quant_config: Any = config.quant_config
    if quant_config is None or config.cache_config.cache_dtype not in FP8_CACHES:
        return 1.0, 1.0
    scales = quant_config.kv_scales(layer_name)
    if scales is None and config.load_config.load_format != "dummy":
        raise ValueError(f"The checkpoint has a kv_cache_scheme, but lacks {layer_name}.k_scale.")
    return scales or (1.0, 1.0)


def _gather_kept_inputs(
    input_ids: Tensor, positions: Tensor, pruning: Pruning
) -> tuple[Tensor, Tensor]:  # [B, W], [B * W] -> [1, T], [T]
    return gather_kept(input_ids.flatten(), pruning).unsqueeze(0), gather_kept(positions, pruning)


def _run_last_region(
    function: Callable,
    modules: nn.ModuleList,
    pruning: Pruning | None,
    lora_mask: Tensor | None,  # [T, L * R]
    *inputs: Tensor,
) -> tuple[tuple[Tensor, ...], Tensor | None]:  # as in `ModelForward`, and as `LoRAHead` takes them
    # While `forward` was recorded, whatever a layer returned seemed to be a tensor.
    if any(value is None for value in inputs):
        raise ValueError("hpu-specdec does not support layers that return None for a residual.")
    outputs = function(modules, *inputs)
    with_mask = None
    if lora_mask is not None:
        columns = torch.where(lora_mask, 1.0, 0.0).to(outputs[0].dtype)
        with_mask = scatter_kept(torch.cat([outputs[0], columns], 1), pruning)
    return tuple(scatter_kept(each, pruning) for each in outputs), with_mask
