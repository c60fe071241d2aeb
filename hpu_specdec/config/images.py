"""What a model's config says of its images. The scheduler and the runner must agree on it."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig
    from vllm.multimodal.inputs import MultiModalFeatureSpec

WRONG_IMAGE_REASON = "An image has been cut into patches that the model's encoder cannot take."
_MAX_GRID_SIDE = 8192  # vLLM's rotary table for patches has so many rows.


def takes_images(model: "ModelConfig") -> bool:
    media = model.multimodal_config
    return media is not None and media.get_limit_per_prompt("image") > 0


def unknown_encoder(model: "ModelConfig") -> str:
    return f"the encoder of {model.architecture}; set --language-model-only"


def has_known_patches(hf_config: Any) -> bool:
    """Whether images come as tiles or as a grid. Only the built model shows its encoder's class."""
    if (vision := getattr(hf_config, "vision_config", None)) is None:
        return False
    return hasattr(vision, "temporal_patch_size") or tile_tokens(hf_config) is not None


def tile_tokens(hf_config: Any) -> int | None:
    """The tokens of a tile, if the processor cuts an image into tiles of one size."""
    vision = hf_config.vision_config
    if hasattr(hf_config, "scale_factor"):
        return (vision.image_size // vision.patch_size // hf_config.scale_factor) ** 2
    return getattr(hf_config, "mm_tokens_per_image", None)


def fit_encoder(images: Iterable["MultiModalFeatureSpec"], num_tokens: int, hf_config: Any) -> bool:
    """A request may change the processor's sizes, or even bring tensors of its own."""
    return all(
        image.modality == "image"
        and 0 <= image.mm_position.offset <= num_tokens - image.mm_position.length
        and _fits(image, hf_config)
        for image in images
    )


def _fits(image: "MultiModalFeatureSpec", hf_config: Any) -> bool:
    data: Any = {key: each.data for key, each in (image.data or {}).items()}
    vision, num_tokens = hf_config.vision_config, image.mm_position.get_num_embeds()
    shape = getattr(data.get("pixel_values"), "shape", None)
    if (per_tile := tile_tokens(hf_config)) is not None:
        tiles = num_tokens / per_tile, vision.num_channels, vision.image_size, vision.image_size
        mask = data.get("pixel_attention_mask")
        return shape == tiles and (mask is None or bool(mask.all()))
    if getattr(grid := data.get("image_grid_thw"), "shape", None) != (3,):
        return False
    (frames, *sides), merge = grid.tolist(), vision.spatial_merge_size
    width = vision.in_channels * vision.temporal_patch_size * vision.patch_size**2
    return (
        frames == 1
        and all(0 < side <= _MAX_GRID_SIDE and side % merge == 0 for side in sides)
        and shape == (sides[0] * sides[1], width) == (num_tokens * merge**2, width)
        and num_tokens == image.mm_position.length
    )


def bidirectional_spans(
    images: Iterable["MultiModalFeatureSpec"], model: "ModelConfig"
) -> list[range]:
    """The positions of each tile whose tokens all attend to one another, as they do in Gemma 3."""
    tiles = (each for image in images for each in image.mm_position.extract_embeds_range())
    return [range(first, last + 1) for first, last in tiles] if model.is_mm_prefix_lm else []


def chunk_end(end: int, spans: Sequence[range]) -> int:
    """A chunk that would end within such a span ends before it."""
    return next((span.start for span in spans if end in span), end)


def check_tiles_fit(config: "VllmConfig", longest_pass: int) -> None:
    """A span that no chunk could hold would wait for ever."""
    model, scheduling = config.model_config, config.scheduler_config
    if takes_images(model) and model.is_mm_prefix_lm:
        for_drafts = getattr(config.speculative_config, "max_num_new_slots_for_drafting", 0)
        limits = [scheduling.max_num_scheduled_tokens, scheduling.long_prefill_token_threshold]
        limits.append(scheduling.max_num_batched_tokens - for_drafts)
        longest, size = min(filter(None, [longest_pass, *limits])), tile_tokens(model.hf_config)
        if longest < min(size or 0, model.max_model_len):
            raise ValueError(
                f"The {size} tokens of an image attend to one another, but a chunk has at most "
                f"{longest}. Raise --max-num-batched-tokens, or set --language-model-only."
            )
