"""What the product must equal: `transformers`, and EAGLE in plain PyTorch with no cache.

Nothing here imports the product.
"""

import json
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding, apply_rotary_pos_emb


@lru_cache(8)  # A real model is half a gigabyte.
def load_target(name):
    kind = transformers.PreTrainedConfig.get_config_dict(name)[0]["model_type"]
    # By name, since vLLM puts its own config classes for these in the automatic table.
    loader = {"qwen3_5": "Qwen3_5ForCausalLM", "qwen3_5_moe": "Qwen3_5MoeForCausalLM"}
    model = getattr(transformers, loader.get(kind, "AutoModelForCausalLM"))
    return model.from_pretrained(name, dtype=torch.float32).requires_grad_(False)


def greedy_choices(target, tokens):
    """The target's best token after each prefix of `tokens`."""
    return load_target(str(target))(torch.tensor([tokens])).logits[0].argmax(-1).tolist()


def assert_greedy(target, answers, share=1):
    """By induction, an answer is the greedy one if each token is the best after those before."""
    for answer in answers:
        best = greedy_choices(target, answer.prompt + answer.tokens[:-1])
        best = best[len(answer.prompt) - 1 :]
        if share < 1:  # In bfloat16, near ties may go the other way.
            assert sum(a == b for a, b in zip(answer.tokens, best, strict=True)) > share * len(best)
        else:
            assert answer.tokens == best, f"prompt of {len(answer.prompt)}"


def run_target(target, tokens, aux_layer_ids):
    """The inputs of these layers [batch, length, F], or else the final state; and the logits."""
    model, seen = load_target(str(target)), []
    entries = [*model.model.layers, model.model.norm]
    hooks = [
        entries[t].register_forward_pre_hook(lambda _, a: seen.append(a[0])) for t in aux_layer_ids
    ]
    final = model.model(tokens).last_hidden_state
    for hook in hooks:
        hook.remove()
    return torch.cat(seen or [final], -1), model.lm_head(final)


class Drafts:
    """A reference drafter. Its `drafter(tokens)` maps (n, k) to the k drafts after n of those."""

    def bursts(self, answer, k):
        """How many tokens each step should bring, when every step may make k drafts."""
        tokens = answer.prompt + answer.tokens
        drafts, bursts = self.drafter(tokens), [1]
        while (known := len(answer.prompt) + sum(bursts)) < len(tokens):
            pairs = zip(drafts(known, k), tokens[known:-1], strict=False)
            bursts.append(1 + [*(draft == token for draft, token in pairs), False].index(False))
        return bursts


@dataclass
class Head(Drafts):
    """A head's config and tensors, under the names of a published checkpoint."""

    method: str
    target: Path
    config: dict
    tensors: dict

    def __post_init__(self):
        self.llama = LlamaConfig(**self.config)
        self.rope = LlamaRotaryEmbedding(self.llama)

    @classmethod
    def load(cls, target, folder, method="eagle3"):
        """Read a head that `hpu-specdec train` wrote."""
        tensors = {
            name.replace("midlayer.", "layers.0."): t.float() if t.is_floating_point() else t
            for name, t in load_file(folder / "model.safetensors").items()
        }
        return cls(method, target, json.loads((folder / "config.json").read_text()), tensors)

    @property
    def aux_layer_ids(self):
        if self.method == "eagle":
            return ()
        depth = load_target(str(self.target)).config.num_hidden_layers
        return self.config.get("eagle_aux_hidden_state_layer_ids", (2, depth // 2, depth - 3))

    @property
    def token_ids(self):
        offsets = self.tensors.get("d2t", torch.zeros(self.llama.vocab_size, dtype=torch.long))
        return torch.arange(len(offsets)) + offsets

    def norm(self, name, x):
        weight = self.tensors[f"{name}.weight"]
        return F.rms_norm(x, weight.shape, weight, self.llama.rms_norm_eps)

    def linear(self, name, x):
        return F.linear(x, self.tensors[f"{name}.weight"], self.tensors.get(f"{name}.bias"))

    def fuse(self, aux_hidden_states):
        if self.method == "eagle":
            return aux_hidden_states
        if self.config.get("norm_before_fc"):
            aux_hidden_states = self.norm("input_norm", aux_hidden_states)
        if self.config.get("fc_norm"):
            parts = aux_hidden_states.chunk(len(self.aux_layer_ids), -1)
            aux_hidden_states = torch.cat(
                [self.norm(f"fc_norm.{i}", x) for i, x in enumerate(parts)], -1
            )
        return self.linear("fc", aux_hidden_states)

    def attention(self, name, x, sliding):
        q, k, v = (
            self.linear(f"{name}.{part}_proj", x).unflatten(-1, (-1, self.llama.head_dim))
            for part in "qkv"
        )
        if f"{name}.q_norm.weight" in self.tensors:
            q, k = self.norm(f"{name}.q_norm", q), self.norm(f"{name}.k_norm", k)
        q, k, v = (heads.transpose(1, 2) for heads in (q, k, v))
        q, k = apply_rotary_pos_emb(q, k, *self.rope(x, torch.arange(x.shape[1])[None]))
        seen = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).tril()
        if sliding:
            seen = seen.triu(1 - self.config["sliding_window"])
        out = F.scaled_dot_product_attention(q, k, v, seen, enable_gqa=True)
        return self.linear(f"{name}.o_proj", out.transpose(1, 2).flatten(2))

    def forward(self, tokens, hidden):
        """Logits and next hidden states for whole sequences [batch, length]."""
        target = load_target(str(self.target))
        embedding = self.tensors.get("embed_tokens.weight", target.model.embed_tokens.weight)
        embeds = F.embedding(tokens, embedding)
        if self.method == "eagle":
            hidden = self.linear("fc", torch.cat([embeds, hidden], -1))
        for index in range(self.llama.num_hidden_layers):
            layer = f"layers.{index}"
            if index > 0:
                x = self.norm(f"{layer}.input_layernorm", hidden)
            elif self.method == "eagle":
                x = hidden
            else:
                normed = self.norm(f"{layer}.hidden_norm", hidden)
                x = torch.cat([self.norm(f"{layer}.input_layernorm", embeds), normed], -1)
                hidden = normed if self.config.get("norm_before_residual") else hidden
            kinds = self.config.get("layer_types")
            sliding = kinds and kinds[index] == "sliding_attention"
            hidden = hidden + self.attention(f"{layer}.self_attn", x, sliding)
            x = self.norm(f"{layer}.post_attention_layernorm", hidden)
            gate, up = (self.linear(f"{layer}.mlp.{part}_proj", x) for part in ("gate", "up"))
            hidden = hidden + self.linear(f"{layer}.mlp.down_proj", F.silu(gate) * up)
        final = hidden if self.method == "eagle" else self.norm("norm", hidden)
        logits = F.linear(final, self.tensors.get("lm_head.weight", target.lm_head.weight))
        return logits, final if self.config.get("norm_output") else hidden

    def drafter(self, tokens, noise=lambda position: 0):
        """A function from (n, k) to the k drafts that follow the first n of `tokens`."""
        fused = self.fuse(run_target(self.target, torch.tensor([tokens]), self.aux_layer_ids)[0])

        def drafts(known, count):
            inputs, hidden = tokens[1:known], fused[:, : known - 1]
            for _ in range(count):
                logits, out = self.forward(torch.tensor([inputs]), hidden)
                inputs = [
                    *inputs,
                    int(self.token_ids[(logits[0, -1] + noise(len(inputs))).argmax()]),
                ]
                hidden = torch.cat([hidden, out[:, -1:]], 1)
            return inputs[known - 1 :]

        return drafts

    def next_logits(self, tokens, known):
        """A function from a path of drafts after the first `known` tokens to the next logits."""
        aux = run_target(self.target, torch.tensor([tokens[: known - 1]]), self.aux_layer_ids)[0]
        after = {}  # the hidden states that a path hands to its children

        def logits(path):
            hidden = after[tuple(path[:-1])] if path else self.fuse(aux)
            found, out = self.forward(torch.tensor([tokens[1:known] + path]), hidden)
            after[tuple(path)] = torch.cat([hidden, out[:, -1:]], 1)
            return torch.full((self.llama.vocab_size,), -torch.inf).index_copy(
                0, self.token_ids, found[0, -1]
            )

        return logits
