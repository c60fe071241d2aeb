"""Reading an EAGLE or EAGLE-3 checkpoint as its publisher meant it, in the keys that vLLM reads.

docs/heads.md has the conventions, and where each is in its publisher's source.
"""

from collections.abc import Collection
from copy import deepcopy

import torch
from vllm.transformers_utils.config import get_config

from hpu_specdec.drafters.eagle.config import FINAL_NORM, VERSION, EagleConfig, read_config
from hpu_specdec.drafters.eagle.model import EagleHead
from hpu_specdec.drafters.heads.config import AUX_LAYER_IDS, RopeConfig, without_nulls
from hpu_specdec.drafters.heads.formats import (
    SPECULATORS_LAYER,
    Keys,
    check_keys,
    read_rope,
    section,
)
from hpu_specdec.drafters.heads.loader import HeadCheckpoint

_HARMLESS_KEYS = (
    # The tensors show these. All but the first two are ModelOpt's.
    "bias|num_aux_hidden_states|has_lm_head|use_input_layernorm_in_first_layer|next_layer_regular",
    "parallel_draft_step|parallel_draft_heads_num_layers",
    "parallel_drafting|pard_token",  # Such a head can also make its drafts one at a time.
)


class EagleCheckpoint(HeadCheckpoint[EagleConfig, EagleHead]):
    renames = ((r"^model\.", ""), (r"^midlayer\.", "layers.0."))
    # The first is for parallel drafting. Of the layers, only the first has a use for the second.
    unused = (*HeadCheckpoint.unused, "mask_hidden", r"layers\.[1-9]\d*\.hidden_norm\.weight")

    def _empty_head(self, max_len: int) -> EagleHead:
        return EagleHead(self.config, max_len)

    def build(self, max_len: int) -> EagleHead:
        if not self.config.final_norm and self._has_untrained_norm():
            del self.tensors["norm.weight"]
        head = super().build(max_len)
        if "lm_head" in self.shared:  # It scores the target's vocabulary, however that is padded.
            head.d2t = torch.zeros(self.target_vocab, dtype=torch.int32)
        return head

    def explicit_config(self) -> Keys:
        """Return a `config.json` in the published format that needs no translation."""
        config: Keys = self.published | {VERSION: 1}
        changes = {k: v for k, v in self._changes.items() if v != self._loaded.get(k)}
        changes.pop(AUX_LAYER_IDS, None)
        layer = dict(config.get(SPECULATORS_LAYER) or config)
        if "rope_parameters" in changes:  # The older spellings would outrank it.
            layer = {k: v for k, v in layer.items() if k not in ("rope_theta", "rope_scaling")}
        # A window that `transformers` drops is still in the file.
        layer |= changes | {key: self._changes[key] for key in ("sliding_window", "layer_types")}
        config = config | {SPECULATORS_LAYER: layer} if SPECULATORS_LAYER in config else layer
        if aux_layer_ids := self.config.aux_layer_ids:
            config[AUX_LAYER_IDS] = list(aux_layer_ids)
            config["num_aux_hidden_states"] = len(aux_layer_ids)
        if nested := config.get("eagle_config"):
            config["eagle_config"] = {k: v for k, v in nested.items() if k != AUX_LAYER_IDS}
        return config

    def _read_config(self, stored_names: Collection[str]) -> EagleConfig:
        self._check_method(eagle3 := self.speculation.method == "eagle3")
        hf_config = self.speculation.draft_model_config.hf_config
        if self.folder is not None:
            hf_config = get_config(self.folder, trust_remote_code=False, config_format="hf")
        # This is `published` as `transformers` and vLLM have normalised it. Some keys are under
        # `eagle_config`, and one at the top level outranks them.
        loaded = hf_config.to_dict()
        self._loaded = section(loaded, "eagle_config") | without_nulls(loaded)
        if self.is_ours and not self._is_signed():
            self._migrate()
        self._layer = section(self.published, SPECULATORS_LAYER) or without_nulls(self.published)
        self._changes: Keys = {}  # After these, vLLM's reading of the config is its publisher's.

        # EAGLE and SpecForge build one layer of this name, whatever num_hidden_layers says.
        modules = {name.removeprefix("model.").partition(".")[0] for name in stored_names}
        if midlayer := "midlayer" in modules and "layers" not in modules:
            self._changes["num_hidden_layers"] = 1
        self._number_layers(self.target["num_hidden_layers"])
        self._choose_window(midlayer)
        rope = {"rope_parameters": self._loaded.get("rope_parameters")}
        self._changes["rope_parameters"] = read_rope(rope, not self._is_signed()) or None
        if not self._is_signed():
            self._default_as_llama()
            check_keys(self.published, [*EagleConfig.known_keys(), *_HARMLESS_KEYS], self.target)
            if midlayer:
                self._read_as_specforge()
        is_unstated = self.published.get("norm_before_residual") is None
        if SPECULATORS_LAYER in self.published and is_unstated:
            self.notes.append(
                "takes the absent norm_before_residual to be true, as vLLM does and as speculators "
                "trains by default; add the key if the head was trained otherwise"
            )
        return read_config(self._loaded | self._changes, self.target, eagle3, self.tensors)

    def _check_method(self, eagle3: bool) -> None:
        """Refuse a head under another method than its own. Its tensors may not have been read."""
        if (kind := self.published.get("speculators_model_type", "eagle3")) != "eagle3":
            raise ValueError(f"hpu-specdec does not support a speculators head of the type {kind}.")
        named = "eagle3" in f"{self.published.get('architectures')}".lower()
        norms = any("hidden_norm" in name for name in self.tensors), "norm.weight" in self.tensors
        if not eagle3 and (named or all(norms)):
            raise ValueError('This is an EAGLE-3 head, so set "method": "eagle3".')
        if eagle3 and "fc.weight" in self.tensors and not (named or any(norms)):
            raise ValueError(
                'This is an EAGLE head and not an EAGLE-3 one, so set "method": "eagle".'
            )

    def _is_signed(self) -> bool:
        """Whether our trainer wrote this `config.json`, which then means just what it says."""
        return any(key.startswith("hpu_specdec_") for key in self.published)

    def _migrate(self) -> None:
        """Bring to version 1 the config of a head that commit 67ced9d trained from another's.

        That trainer copied the config unchanged, but read it as vLLM's Llama head did.
        """
        # At the top level, ids name the inputs of layers.
        added = {VERSION: 1, AUX_LAYER_IDS: self._loaded.get(AUX_LAYER_IDS)}
        self.published, self._loaded = deepcopy(self.published) | added, deepcopy(self._loaded)
        (self.published.get(SPECULATORS_LAYER) or self.published)["layer_types"] = None  # no window
        rope = self._loaded.get("rope_parameters") or {}
        if rope.get("mrope_section") and rope.get("rope_type") == "yarn":
            rope["original_max_position_embeddings"] *= 4  # as vLLM's M-RoPE does

    def _default_as_llama(self) -> None:
        """`transformers` fills in the defaults of `model_type`, but the layer is always Llama's."""
        num_heads = self._loaded.get("num_attention_heads")
        defaults = {"rms_norm_eps": 1e-6, "num_key_value_heads": num_heads}
        if "rope_theta" not in str(self._layer):
            theta = {"rope_theta": RopeConfig().rope_theta}
            self._changes["rope_parameters"] = (self._changes["rope_parameters"] or {}) | theta
        self._changes |= {key: value for key, value in defaults.items() if key not in self._layer}

    def _number_layers(self, depth: int) -> None:
        """To vLLM, id i is the input of layer i. To SpecForge it is that layer's output."""
        ids = self._loaded.get(AUX_LAYER_IDS)
        if not (ids and isinstance(ids, list) and all(type(layer) is int for layer in ids)):
            return  # `read_config` has the default, and refuses what is malformed.
        if self.published.get(AUX_LAYER_IDS) is not None:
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

    def _read_as_specforge(self) -> None:
        # Like EAGLE, it gives `midlayer` no biases, even if it copied the target's keys for them.
        if not any(name.endswith("_proj.bias") for name in self.tensors):
            biases = "attention_bias", "qkv_bias", "mlp_bias"
            self._changes |= {key: False for key in biases if self._loaded.get(key) is True}
        # Until September 2026, SpecForge meant the norm before `lm_head` by `norm_output`.
        norm_output = self._loaded.get("norm_output")
        if norm_output is False and self._has_untrained_norm():
            self._changes[FINAL_NORM] = False
            self.notes.append("applies no final norm, since the head was trained without one")
        elif norm_output is True:  # The norm was trained under either meaning.
            self.notes.append(
                "takes norm_output to mean that each draft reads the normalised state of the one "
                "before; delete the key if SpecForge trained this head before September 2026"
            )
        theta = (self._changes["rope_parameters"] or {}).get("rope_theta")
        by_specforge = "LlamaForCausalLMEagle3" in str(self.published.get("architectures"))
        if theta not in (None, RopeConfig().rope_theta) and not by_specforge:
            self.notes.append(
                f"uses the head's rope_theta of {theta}; delete the key if EAGLE's own script "
                "trained this head, since that ignores it"
            )

    def _has_untrained_norm(self) -> bool:
        return "norm.weight" in self.tensors and bool((self.tensors["norm.weight"] == 1).all())
