"""DFlash, DSpark and DFlash 2 in plain PyTorch with no cache, each right part of the time.

A head is described in words of its own, and `save` restates them as its publisher would.
Nothing here imports the product.
"""

import json
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from transformers import Qwen3Config
from transformers.models.qwen3.modeling_qwen3 import Qwen3RotaryEmbedding, rotate_half

from tests.support.checkpoints.cache import train_once
from tests.support.checkpoints.models import HIDDEN, SIZES, VOCAB
from tests.support.checkpoints.reference import Drafts, load_target, run_target

MASK, RANK, GROUP, CANDIDATES = 98, 12, 8, 6
# The names of the three heads stand for their authors' own layouts.
HEADS = {
    "dflash": {"publisher": "z-lab", "windows": (12, None), "own": ("mask_embedding",)},
    "dspark": {
        "publisher": "DeepSpec",
        "block": 4,
        "anchor_first": True,
        "markov": "vanilla",
        "own": ("embed_tokens", "lm_head"),
    },
    "dflash2": {"publisher": "z-lab", "windows": (20, 20), "causal": False, "taps": 2},
    "speculators dspark": {
        "publisher": "speculators",
        "anchor_first": True,
        "windows": (None, 7),
        "markov": "gated",
        "draft_vocab": 90,
        "own": ("lm_head",),
    },
}


@dataclass
class BlockHead(Drafts):
    target: Path
    publisher: str
    block: int = 6
    anchor_first: bool = False
    layer_outputs: tuple = (0, 2)  # of the target, that it reads
    windows: tuple = (None, None)  # for each of its layers
    causal: bool | None = None  # by default, the layers that have a window
    markov: str | None = None
    taps: int = 0  # DFlash 2 has its convolutions and its selector if this is set.
    draft_vocab: int = VOCAB
    own: tuple = ()  # the optional tensors that it has
    bias: bool = False
    rope: tuple = (("rope_type", "default"), ("rope_theta", 5000.0))
    scales: tuple = (1.0, 1.0, None)  # of the embedding and the logits, and the logits' cap
    cache_dtype: torch.dtype = torch.float32  # to which the context's keys and values are rounded
    tensors: dict = field(default_factory=dict, repr=False)

    def __post_init__(self):
        self.rotary = Qwen3RotaryEmbedding(Qwen3Config(**SIZES, rope_parameters=dict(self.rope)))
        self.aux_layer_ids = tuple(layer + 1 for layer in self.layer_outputs)
        self.method = "dspark" if self.markov else "dflash"

    @property
    def token_ids(self):
        return torch.arange(self.draft_vocab) + self.tensors.get("d2t", 0)

    def norm(self, name, x):
        weight = self.tensors[f"{name}.weight"]
        return F.rms_norm(x, weight.shape, weight, SIZES["rms_norm_eps"])

    def linear(self, name, x):
        return F.linear(x, self.tensors[f"{name}.weight"], self.tensors.get(f"{name}.bias"))

    def attention(self, index, context, x):
        name, anchor, window = f"layers.{index}.self_attn", context.shape[1], self.windows[index]
        both = torch.cat([context, x], 1)
        q, k, v = (
            self.linear(f"{name}.{part}_proj", both).unflatten(-1, (-1, SIZES["head_dim"]))
            for part in "qkv"
        )
        keys = torch.arange(both.shape[1])
        cos, sin = (angles[:, :, None] for angles in self.rotary(x, keys[None]))
        q, k = self.norm(f"{name}.q_norm", q), self.norm(f"{name}.k_norm", k)
        q, k = (heads * cos + rotate_half(heads) * sin for heads in (q, k))
        is_cached = (keys < anchor)[:, None, None]
        k, v = (torch.where(is_cached, each.to(self.cache_dtype).float(), each) for each in (k, v))

        queries, seen = keys[anchor:, None], torch.ones(self.block, len(keys), dtype=torch.bool)
        if window is not None if self.causal is None else self.causal:
            seen &= keys <= queries
        if window and self.publisher == "speculators":
            seen &= keys >= anchor - window
        elif window:
            seen &= (queries - keys).abs() < window
        q, k, v = (heads.transpose(1, 2) for heads in (q[:, anchor:], k, v))
        out = F.scaled_dot_product_attention(q, k, v, seen, enable_gqa=True)
        return self.linear(f"{name}.o_proj", out.transpose(1, 2).flatten(2))

    def mlp(self, index, x):
        gate, up = (self.linear(f"layers.{index}.mlp.{part}_proj", x) for part in ("gate", "up"))
        return self.linear(f"layers.{index}.mlp.down_proj", F.silu(gate) * up)

    def convolved(self, name, sublayer, x):
        if not self.taps:
            return sublayer(x)
        terms = self.linear(f"{name}.kernel_projection", x).unflatten(-1, (2, self.taps, -1))
        kernel = self.tensors[f"{name}.base_kernel"] + terms.repeat_interleave(GROUP, -1)

        def convolve(side, y):
            shifts = [torch.eye(self.block + tap)[: self.block, tap:] for tap in range(self.taps)]
            return sum(kernel[:, :, side, tap] * (shift @ y) for tap, shift in enumerate(shifts))

        return convolve(1, sublayer(convolve(0, x)))

    def forward(self, aux_hidden_states, anchors):
        """Each draft's hidden state and logits, from the context [batch, length, F] before."""
        target = load_target(str(self.target))
        table = self.tensors.get("embed_tokens.weight", target.model.embed_tokens.weight).clone()
        table[MASK] = self.tensors.get("mask_embedding", table[MASK])
        tokens = F.pad(anchors[:, None], (0, self.block - 1), value=MASK)
        hidden = table[tokens] * self.scales[0]
        context = self.norm("hidden_norm", self.linear("fc", aux_hidden_states))
        for index in range(len(self.windows)):
            for norm, conv, sublayer in [
                ("input_layernorm", "attention_conv", partial(self.attention, index, context)),
                ("post_attention_layernorm", "mlp_conv", partial(self.mlp, index)),
            ]:
                x = self.norm(f"layers.{index}.{norm}", hidden)
                hidden = hidden + self.convolved(f"layers.{index}.{conv}", sublayer, x)
        hidden = self.norm("norm", hidden)[:, 0 if self.anchor_first else 1 :]
        logits = hidden @ self.tensors.get("lm_head.weight", target.lm_head.weight).T
        _, multiplier, cap = self.scales
        return hidden, cap * torch.tanh(logits * multiplier / cap) if cap else logits * multiplier

    def after(self, previous, hidden, logits):
        """The logits once the token before each draft is known, before any is ruled out."""
        if self.markov:
            embeds = self.tensors["markov_head.markov_w1.weight"][previous]
            if self.markov == "gated":
                gate = self.linear("markov_head.gate_proj", torch.cat([hidden, embeds], -1))
                embeds = embeds * gate.sigmoid()
            return logits + self.linear("markov_head.markov_w2", embeds)
        if self.taps:
            name = "candidate_selector"
            query = self.tensors[f"{name}.predecessor_codebook"][previous]
            query = query * self.linear(f"{name}.hidden_projection", hidden)
            return logits + query @ self.tensors[f"{name}.successor_codebook"].T
        return logits

    def _next_logits(self, aux_hidden_states, anchor):
        [hidden], [logits] = self.forward(aux_hidden_states, torch.tensor([anchor]))

        def next_logits(path):
            own = self.after([anchor, *path][-1], hidden[len(path)], logits[len(path)])
            if self.taps:
                worst = logits[len(path)].topk(CANDIDATES).values[-1]
                own = own.masked_fill(logits[len(path)] < worst, -torch.inf)
            return torch.full((VOCAB,), -torch.inf).index_copy(0, self.token_ids, own)

        return next_logits

    def next_logits(self, tokens, known):
        """A function from the drafts after `known` of `tokens` to the next one's logits [V]."""
        context = torch.tensor([tokens[: known - 1]])
        states = run_target(self.target, context, self.aux_layer_ids)[0]
        return self._next_logits(states, tokens[known - 1])

    def drafter(self, tokens, noise=lambda position: 0):
        """A function from (n, k) to the k drafts that follow the first n of `tokens`."""
        states = run_target(self.target, torch.tensor([tokens]), self.aux_layer_ids)[0]

        def drafts(known, count):
            next_logits, path = self._next_logits(states[:, : known - 1], tokens[known - 1]), []
            for position in range(known - 1, known - 1 + count):
                path.append(int((next_logits(path) + noise(position)).argmax()))
            return path

        return drafts

    def config(self):
        """Its `config.json`, as its publisher writes it."""
        window, rope = max(size or 0 for size in self.windows) or None, dict(self.rope)
        layer = SIZES | {
            "model_type": "qwen3",
            "num_hidden_layers": len(self.windows),
            "attention_bias": self.bias,
            "layer_types": [f"{'sliding' if size else 'full'}_attention" for size in self.windows],
            "sliding_window": window,
            "use_sliding_window": bool(window),
        }
        own = {"block_size": self.block, "mask_token_id": MASK}
        if self.taps:
            own |= {"conv_kernel_size": self.taps, "conv_group_size": GROUP}
            own |= {"selector_rank": RANK, "selector_top_k": CANDIDATES}
        if self.markov:
            own |= {"markov_rank": RANK, "markov_head_type": self.markov}
            own |= {"enable_confidence_head": True, "confidence_head_with_markov": True}
        if self.publisher == "speculators":
            return self._speculators(layer | {"rope_parameters": rope}, own)

        layer["num_target_layers"] = load_target(str(self.target)).config.num_hidden_layers
        own["target_layer_ids"] = list(self.layer_outputs)
        if self.publisher == "DeepSpec":
            defaults = {"markov_rank": 0, "enable_confidence_head": False, "num_anchors": 512}
            name = {"architectures": ["Qwen3DSparkModel"], "rope_parameters": rope}
            return name | layer | defaults | own
        if self.scales != (1, 1, None):
            keys = "input_embedding_scale", "output_multiplier", "final_logit_softcapping"
            own |= dict(zip(keys, self.scales, strict=True))
        if self.taps:
            layer |= {"architectures": ["DFlash2DraftModel"], "rope_parameters": rope}
        else:  # The first heads predate `rope_parameters`, and have their block at the top level.
            layer |= {"architectures": ["DFlashDraftModel"], "block_size": own.pop("block_size")}
            layer["rope_theta"] = rope.pop("rope_theta")
            layer["rope_scaling"] = None if rope == {"rope_type": "default"} else rope
        return (
            layer
            | {"dflash_config": own}
            | ({} if self.causal is None else {"is_causal": self.causal})
        )

    def _speculators(self, layer, own):
        kind = "dflash2" if self.taps else self.method
        proposal = {"proposal_type": "greedy", "speculative_tokens": 3}
        return own | {
            "speculators_model_type": kind,
            "architectures": ["DSparkDraftModel" if self.markov else "DFlashDraftModel"],
            "transformer_layer_config": layer,
            "aux_hidden_state_layer_ids": list(self.aux_layer_ids),
            "draft_vocab_size": self.draft_vocab,
            "sample_from_anchor": self.anchor_first,
            "sliding_window_non_causal": self.causal is False,
            "speculators_config": {
                "algorithm": kind,
                "proposal_methods": [proposal],
                "default_proposal_method": "greedy",
                "verifier": {"name_or_path": str(self.target), "architectures": []},
            },
        }

    def save(self, folder):
        folder.mkdir(exist_ok=True)
        tensors = dict(self.tensors)
        if (mask := tensors.pop("mask_embedding", None)) is not None:
            torch.save({"mask_token_id": MASK, "embedding": mask}, folder / "mask_embedding.pt")
        if "d2t" in tensors:
            tensors["t2d"] = torch.isin(torch.arange(VOCAB), self.token_ids)
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        (folder / "config.json").write_text(json.dumps(self.config()))
        return folder


def _shapes(head):
    size, mlp, per_head = HIDDEN, SIZES["intermediate_size"], SIZES["head_dim"]
    q, kv = (SIZES[f"num_{kind}_heads"] * per_head for kind in ("attention", "key_value"))
    attention = {
        "q_proj": (q, size),
        "k_proj": (kv, size),
        "v_proj": (kv, size),
        "o_proj": (size, q),
    }
    layer = {f"self_attn.{name}.weight": shape for name, shape in attention.items()}
    if head.bias:
        layer |= {f"self_attn.{name}.bias": shape[:1] for name, shape in attention.items()}
    layer |= {f"self_attn.{part}_norm.weight": (per_head,) for part in "qk"}
    layer |= {f"{name}_layernorm.weight": (size,) for name in ("input", "post_attention")}
    layer |= {f"mlp.{part}_proj.weight": (mlp, size) for part in ("gate", "up")}
    layer["mlp.down_proj.weight"] = (size, mlp)
    shapes = {"fc.weight": (size, len(head.aux_layer_ids) * size)}
    shapes |= {"hidden_norm.weight": (size,), "norm.weight": (size,)}
    if head.taps:
        for conv in ("attention_conv", "mlp_conv"):
            layer[f"{conv}.base_kernel"] = (2, head.taps, size)
            layer[f"{conv}.kernel_projection.weight"] = (2 * head.taps * size // GROUP, size)
        shapes["candidate_selector.hidden_projection.weight"] = (RANK, size)
        for side in ("predecessor", "successor"):
            shapes[f"candidate_selector.{side}_codebook"] = (VOCAB, RANK)
    if head.markov:
        shapes["markov_head.markov_w1.weight"] = (VOCAB, RANK)
        shapes["markov_head.markov_w2.weight"] = (head.draft_vocab, RANK)
        shapes |= {
            "confidence_head.proj.weight": (1, size + RANK),
            "confidence_head.proj.bias": (1,),
        }
    if head.markov == "gated":
        shapes["markov_head.gate_proj.weight"] = (RANK, size + RANK)
        shapes["markov_head.gate_proj.bias"] = (RANK,)
    optional = {
        "embed_tokens.weight": (VOCAB, size),
        "lm_head.weight": (head.draft_vocab, size),
        "mask_embedding": (size,),
    }
    shapes |= {name: shape for name, shape in optional.items() if name.split(".")[0] in head.own}
    for index in range(len(head.windows)):
        shapes |= {f"layers.{index}.{name}": shape for name, shape in layer.items()}
    return shapes


def make_block_head(target, name=None, steps=None, **options):
    """Train one of `HEADS`, or any other, on the target's own answers."""
    torch.manual_seed(1)
    head = BlockHead(target, **HEADS.get(name, {}) | options)
    for key, shape in _shapes(head).items():
        tensor = torch.randn(shape) / shape[-1] ** 0.5
        if key.endswith("norm.weight"):
            # Attention is sharp, so that any wrong row in the cache can change a draft.
            tensor = (tensor + 1) * (2 if "q_norm" in key else 1)
        elif key.endswith("base_kernel"):
            tensor[:, 0] += 1
        head.tensors[key] = tensor
    trained = [t for key, t in head.tensors.items() if ".q_" not in key and ".k_" not in key]
    if head.draft_vocab < VOCAB:
        kept = torch.randperm(VOCAB)[: head.draft_vocab].sort().values
        head.tensors["d2t"] = kept - torch.arange(head.draft_vocab)
    if steps is None:  # A head that knows the draft before soon learns to be always right.
        steps = 30 if head.markov or head.taps else 100
    if steps:
        source = Path(__file__).read_text()
        train_once(
            partial(_train, head, trained, steps), trained, target, name, options, steps, source
        )
    return head


@cache
def _answers(target, aux_layer_ids):
    starts = torch.randint(VOCAB, (96, 6), generator=torch.Generator().manual_seed(0))
    text = load_target(str(target)).generate(starts, max_new_tokens=18, eos_token_id=None)
    return text, run_target(target, text, aux_layer_ids)[0]


def _train(head, trained, steps):
    text, aux_hidden_states = _answers(head.target, head.aux_layer_ids)
    labels = torch.full((VOCAB,), -100).index_copy(
        0, head.token_ids, torch.arange(head.draft_vocab)
    )
    optimiser = torch.optim.Adam([tensor.requires_grad_() for tensor in trained], 1e-2)
    for step in range(steps):
        rows, anchor = torch.randint(len(text), (32,)), 5 + step % 12
        hidden, logits = head.forward(aux_hidden_states[rows, :anchor], text[rows, anchor])
        block = text[rows, anchor : anchor + 1 + hidden.shape[1]]
        guesses = torch.cat([logits, head.after(block[:, :-1], hidden, logits)])
        optimiser.zero_grad()
        F.cross_entropy(guesses.mT, labels[block[:, 1:]].repeat(2, 1)).backward()
        optimiser.step()
    for tensor in trained:
        tensor.requires_grad_(False)
