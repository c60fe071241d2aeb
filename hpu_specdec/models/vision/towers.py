"""Taking the vision towers of vLLM's models apart, into the pieces that all of them have."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn
from vllm.config import ModelConfig

from hpu_specdec.config.images import tile_tokens, unknown_encoder
from hpu_specdec.devices.layers import linear_of
from hpu_specdec.models.vision.patches import Grid, Tiles


class Block(nn.Module):
    """The modules of one layer. `ImageEncoder` runs them."""

    def __init__(self, modules: Sequence[nn.Module], head_size: int, is_windowed: bool) -> None:
        super().__init__()
        self.norm1, self.qkv, self.proj, self.norm2, self.mlp = modules
        self.head_size, self.is_windowed = head_size, is_windowed


class Tower(NamedTuple):
    cutter: Tiles | Grid
    convolution: Any  # whose kernel is one patch
    position_table: Tensor | None  # [positions, E]
    blocks: list[Block]
    # Each takes the output of the block that has its number, [N, E], and gives the tokens, [n, H].
    # The first gives their embeddings, and Qwen3-VL's others what is added after the first layers.
    mergers: list[tuple[int, nn.Module]]


class _Merger(nn.Module):
    """It joins the patches of each token, or else takes their mean, before its projection."""

    def __init__(self, norm: nn.Module, num_tokens: int, pools: bool, *projection: nn.Module):
        super().__init__()
        self.norm, self.projection = norm, nn.Sequential(*projection)
        self.num_tokens, self.pools = num_tokens, pools

    def forward(self, hidden: Tensor) -> Tensor:  # [N, E] -> [n, H]
        by_token = self.norm(hidden).unflatten(0, (self.num_tokens, -1))
        return self.projection(by_token.mean(1) if self.pools else by_token.flatten(1))


def _qwen(whole: Any, model: ModelConfig) -> Tower:
    tower, blocks = whole.visual, []
    for index, each in enumerate(tower.blocks):
        modules = each.norm1, each.attn.qkv, each.attn.proj, each.norm2, each.mlp
        is_windowed = index not in getattr(tower, "fullatt_block_indexes", [index])
        blocks.append(Block(modules, each.attn.hidden_size_per_attention_head, is_windowed))
    taps, table = getattr(tower, "deepstack_visual_indexes", []), getattr(tower, "pos_embed", None)
    mergers = [(len(blocks) - 1, tower.merger)]
    mergers += zip(taps, getattr(tower, "deepstack_merger_list", []), strict=True)
    cutter = Grid(tower, tower.dtype)
    return Tower(cutter, tower.patch_embed.proj, table and table.weight.data, blocks, mergers)


def _gemma3(whole: Any, model: ModelConfig) -> Tower:
    projector = whole.multi_modal_projector
    matrix = linear_of(projector.mm_input_projection_weight.data.T.contiguous())
    return _siglip(whole.vision_tower.vision_model, model, True, projector.mm_soft_emb_norm, matrix)


def _idefics3(whole: Any, model: ModelConfig) -> Tower:
    return _siglip(
        whole.model.vision_model, model, False, whole.model.connector.modality_projection
    )


def _siglip(tower: Any, model: ModelConfig, pools: bool, *projection: nn.Module) -> Tower:
    blocks, num_tokens = [], tile_tokens(model.hf_config) or 0
    for each in tower.encoder.layers:
        attention = each.self_attn
        linears = attention.qkv_proj, attention.out_proj
        modules = each.layer_norm1, *linears, each.layer_norm2, each.mlp
        blocks.append(Block(modules, attention.head_dim, is_windowed=False))
    table = tower.embeddings.position_embedding.weight.data
    merger = _Merger(tower.post_layernorm, num_tokens, pools, *projection)
    cutter = Tiles(model.hf_config.vision_config, num_tokens, table.dtype)
    convolution = tower.embeddings.patch_embedding
    return Tower(cutter, convolution, table, blocks, [(len(blocks) - 1, merger)])


# For each, these are the paths of the modules that it reads, with the classes that they may have.
_TOWERS: dict[Callable[[Any, ModelConfig], Tower], dict[str, tuple[str, ...]]] = {
    _qwen: {"visual": ("Qwen2_5_VisionTransformer", "Qwen3_VisionTransformer")},
    _gemma3: {
        "vision_tower": ("SiglipVisionModel",),
        "multi_modal_projector": ("Gemma3MultiModalProjector",),
    },
    _idefics3: {
        "model.vision_model": ("Idefics2VisionTransformer",),
        "model.connector": ("Idefics3Connector",),
    },
}


def tower_reader(
    whole: nn.Module, language_model: nn.Module, model: ModelConfig
) -> Callable[[], Tower]:
    """Return what takes the tower apart once it is loaded. No weight beside it may go unused."""
    modules = dict(whole.named_modules())
    for reader, parts in _TOWERS.items():
        if all(type(modules.get(path)).__name__ in names for path, names in parts.items()):
            used = nn.ModuleList([language_model, *(modules[path] for path in parts)])
            if set(whole.parameters()) <= set(used.parameters()):
                return partial(reader, whole, model)
    raise ValueError(f"hpu-specdec does not support {unknown_encoder(model)}.")
