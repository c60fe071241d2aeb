"""What each trainer of EAGLE heads means by its config, restated in the keys that vLLM reads.

docs/heads.md has the conventions, and where each is in its trainer's source.
"""

from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor
from vllm.model_executor.layers.rotary_embedding.common import yarn_get_mscale

from hpu_specdec.drafters.eagle.config import (
    AUX_LAYER_IDS,
    FINAL_NORM,
    VERSION,
    EagleConfig,
    RopeConfig,
    flattened,
    is_signed,
)
from hpu_specdec.drafters.heads.config import without_nulls
from hpu_specdec.drafters.heads.keys import check_keys

_SPECULATORS_LAYER = "transformer_layer_config"
_HARMLESS_KEYS = (
    # The tensors show these. All but the first two are ModelOpt's.
    "bias|num_aux_hidden_states|has_lm_head|use_input_layernorm_in_first_layer|next_layer_regular",
    "parallel_draft_step|parallel_draft_heads_num_layers",
    "parallel_drafting|pard_token",  # Such a head can also make its drafts one at a time.
)


class Translation:
    """The changes to a head's config after which vLLM's reading of it is its trainer's."""

    def __init__(
        self,
        published: dict[str, Any],  # config.json as it is on disk
        loaded: dict[str, Any],  # the same, as `transformers` and vLLM have normalised it
        tensors: Mapping[str, Tensor],  # as they were named; none if they have not been read
        target: dict[str, Any],  # the target's config
    ) -> None:
        self._published, self._loaded, self._tensors = published, flattened(loaded), tensors
        self._layer = without_nulls(published.get(_SPECULATORS_LAYER) or published)
        self._changes: dict[str, Any] = {}
        self.notes: list[str] = []  # for the log: each choice between two meanings

        ours = is_signed(published)
        # EAGLE and SpecForge build one layer of this name, whatever num_hidden_layers says.
        modules = {name.partition(".")[0] for name in tensors}
        midlayer = "midlayer" in modules and "layers" not in modules
        if midlayer:
            self._changes["num_hidden_layers"] = 1
        self._number_layers(target["num_hidden_layers"])
        self._choose_window(midlayer)
        self._choose_rope(ours)
        if not ours:
            self._default_as_llama()
            check_keys(
                published,
                [*EagleConfig.known_keys(), *RopeConfig.known_keys(), *_HARMLESS_KEYS],
                target,
            )
        if midlayer and not ours:
            self._read_as_specforge()
        if _SPECULATORS_LAYER in published and published.get("norm_before_residual") is None:
            self.notes.append(
                "takes the absent norm_before_residual to be true, as vLLM does and as speculators "
                "trains by default; add the key if the head was trained otherwise"
            )

    @property
    def config(self) -> dict[str, Any]:
        """The translated config, which `read_config` takes."""
        return self._loaded | self._changes | {"eagle_config": None}

    def explicit(self, aux_layer_ids: Collection[int]) -> dict[str, Any]:
        """Return a `config.json` in the published format that needs no translation."""
        config: dict[str, Any] = self._published | {VERSION: 1}
        changes = {k: v for k, v in self._changes.items() if v != self._loaded.get(k)}
        changes.pop(AUX_LAYER_IDS, None)
        layer = dict(config.get(_SPECULATORS_LAYER) or config)
        if "rope_parameters" in changes:  # The older spellings would outrank it.
            layer = {k: v for k, v in layer.items() if k not in ("rope_theta", "rope_scaling")}
        # A window that `transformers` drops is still in the file.
        layer |= changes | {key: self._changes[key] for key in ("sliding_window", "layer_types")}
        config = config | {_SPECULATORS_LAYER: layer} if _SPECULATORS_LAYER in config else layer
        if aux_layer_ids:
            config[AUX_LAYER_IDS] = list(aux_layer_ids)
            config["num_aux_hidden_states"] = len(aux_layer_ids)
        if nested := config.get("eagle_config"):
            config["eagle_config"] = {k: v for k, v in nested.items() if k != AUX_LAYER_IDS}
        return config

    def _number_layers(self, depth: int) -> None:
        """To vLLM, id i is the input of layer i. To SpecForge it is that layer's output."""
        ids = self._loaded.get(AUX_LAYER_IDS)
        if not (ids and isinstance(ids, list) and all(type(layer) is int for layer in ids)):
            return  # `read_config` has the default, and refuses what is malformed.
        if self._published.get(AUX_LAYER_IDS) is not None:
            meaning = "inputs, as vLLM does"
        elif min(ids) == 2 or max(ids) >= depth:
            # Some heads have vLLM's numbers under `eagle_config`. They start at 2 where
            # SpecForge's start at 1, or they name a layer after the last.
            meaning = "inputs, since SpecForge's would not start at 2 or pass the last layer"
        else:
            meaning = "outputs, as SpecForge does under eagle_config"
            self._changes[AUX_LAYER_IDS] = [layer + 1 if layer >= 0 else layer for layer in ids]
        self.notes.append(f"takes the head's {AUX_LAYER_IDS} {ids} to name layers' {meaning}")

    def _choose_window(self, midlayer: bool) -> None:
        """Only `layer_types` turns a window on: SpecForge copies the target's but never uses it."""
        kinds, window = self._layer.get("layer_types"), self._layer.get("sliding_window")
        if isinstance(kinds, list):
            kinds = kinds[:1] if midlayer else kinds
            kinds = None if all(kind == "full_attention" for kind in kinds) else kinds
        # Of the classes that a head can have, only Qwen's have this switch.
        qwen = str(self._layer.get("model_type")).startswith("qwen")
        if not (kinds and window) or (qwen and self._layer.get("use_sliding_window") is False):
            kinds = window = None
        self._changes |= {"layer_types": kinds, "sliding_window": window}

    def _choose_rope(self, ours: bool) -> None:
        rope = dict(self._loaded.get("rope_parameters") or {})
        # speculators applies the RoPE settings of its sliding layers to all layers.
        rope = without_nulls(rope.get("sliding_attention", rope))
        given = RopeConfig.parse(rope)
        rope.pop("mrope_section", None)  # M-RoPE is plain RoPE on text.
        if not ours:
            # `transformers` fills in the default of `model_type`, but the layer is always Llama's.
            if "rope_theta" not in str(self._layer):
                rope["rope_theta"] = RopeConfig().rope_theta
            rope |= yarn_as_transformers(given)
        self._changes["rope_parameters"] = rope or None

    def _default_as_llama(self) -> None:
        defaults = {
            "rms_norm_eps": 1e-6,
            "num_key_value_heads": self._loaded.get("num_attention_heads"),
        }
        self._changes |= {key: value for key, value in defaults.items() if key not in self._layer}

    def _read_as_specforge(self) -> None:
        # Like EAGLE, it gives `midlayer` no biases, even if it copied the target's keys for them.
        if not any(name.endswith("_proj.bias") for name in self._tensors):
            biases = "attention_bias", "qkv_bias", "mlp_bias"
            self._changes |= {key: False for key in biases if self._loaded.get(key) is True}
        # Until September 2026, SpecForge meant the norm before `lm_head` by `norm_output`.
        norm_output = self._loaded.get("norm_output")
        if norm_output is False and is_untrained(self._tensors.get("norm.weight")):
            self._changes[FINAL_NORM] = False
            self.notes.append("applies no final norm, since the head was trained without one")
        elif norm_output is True:  # The norm was trained under either meaning.
            self.notes.append(
                "takes norm_output to mean that each draft reads the normalised state of the one "
                "before; delete the key if SpecForge trained this head before September 2026"
            )
        theta = (self._changes["rope_parameters"] or {}).get("rope_theta")
        by_specforge = "LlamaForCausalLMEagle3" in str(self._published.get("architectures"))
        if theta not in (None, RopeConfig().rope_theta) and not by_specforge:
            self.notes.append(
                f"uses the head's rope_theta of {theta}; delete the key if EAGLE's own script "
                "trained this head, since that ignores it"
            )


def is_untrained(norm_weight: Tensor | None) -> bool:  # [H]
    return norm_weight is not None and bool((norm_weight == 1).all())


def yarn_as_transformers(rope: RopeConfig) -> dict[str, float]:
    """Return the key with which `build_rotary` scales YaRN's table as `transformers` does."""
    scale = rope.rope_type == "yarn" and _yarn_scale(rope)
    return {"attn_factor": scale / yarn_get_mscale(rope.factor)} if scale else {}


def _yarn_scale(rope: RopeConfig) -> float | None:
    """What `transformers` and SpecForge multiply YaRN's table by, where the config sets it."""
    if rope.attention_factor or not (rope.mscale and rope.mscale_all_dim):
        return rope.attention_factor
    growth = yarn_get_mscale(rope.factor) - 1
    return (1 + growth * rope.mscale) / (1 + growth * rope.mscale_all_dim)


def check_method(published: dict[str, Any], tensors: Collection[str], eagle3: bool) -> None:
    """Refuse a head under another method than its own. Its tensors may not have been read yet."""
    if (kind := published.get("speculators_model_type", "eagle3")) != "eagle3":
        raise ValueError(f"hpu-specdec does not support a speculators head of the type {kind}.")
    joins = any("hidden_norm" in name for name in tensors)
    named = "eagle3" in f"{published.get('architectures')}".lower()
    if not eagle3 and (named or (joins and "norm.weight" in tensors)):
        raise ValueError('This is an EAGLE-3 head, so set "method": "eagle3".')
    if eagle3 and "fc.weight" in tensors and not (named or joins or "norm.weight" in tensors):
        raise ValueError('This is an EAGLE head and not an EAGLE-3 one, so set "method": "eagle".')
