"""Restating the config of a head that our first release, 67ced9d, trained from another's.

That release copied the other trainer's config unchanged, but read it as vLLM's Llama head did.
"""

from copy import deepcopy
from typing import Any

from hpu_specdec.drafters.eagle.config import AUX_LAYER_IDS, VERSION, flattened, is_signed


def migrate(
    published: dict[str, Any], loaded: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return both of `Translation`'s configs at version 1, for weights that our trainer wrote."""
    if is_signed(published):
        return published, loaded
    published, loaded = deepcopy(published) | {VERSION: 1}, deepcopy(loaded)
    # At the top level, ids name the inputs of layers.
    published[AUX_LAYER_IDS] = flattened(loaded).get(AUX_LAYER_IDS)
    (published.get("transformer_layer_config") or published)["layer_types"] = None  # no window
    rope = loaded.get("rope_parameters") or {}
    if rope.get("mrope_section") and rope.get("rope_type") == "yarn":
        rope["original_max_position_embeddings"] *= 4  # as vLLM's M-RoPE does
    return published, loaded
