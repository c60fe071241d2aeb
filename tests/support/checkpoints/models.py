"""Tiny seeded targets, and heads for them that are right about half the time."""

import json
import re
from functools import cache, partial

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from tests.support.checkpoints.cache import train_once
from tests.support.checkpoints.reference import Head, run_target

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB, HIDDEN, EOS = 100, 64, 1
SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": HIDDEN,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
}
TEMPLATE = (
    "{% for m in messages %}w{{ 2 if m.role == 'user' else 3 }} {{ m.content }} w1 {% endfor %}"
    "{% if add_generation_prompt %}w3{% endif %}"
)


def save_target(folder, model_type="llama", **options):
    torch.manual_seed(0)
    sizes = SIZES | {"num_hidden_layers": 8, "initializer_range": 0.05, "eos_token_id": EOS}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **sizes | options))
    make_interesting(model)
    model.save_pretrained(folder)
    save_words(folder)
    return folder


def make_interesting(model):
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.dim() == 1:  # Norms start at 1 and biases at 0, which would hide faults.
                parameter += 0.1 * torch.randn_like(parameter)
            elif "q_proj" in name or "k_proj" in name:  # Attention must care about position.
                parameter *= 2
            elif "embed_tokens" in name:  # The last token should count most, as in real text.
                parameter *= 10
            elif "experts" in name or ".gate." in name:  # A wrong expert must show.
                parameter *= 3
            elif "lm_head" in name:
                parameter *= 5
        # Random next tokens soon fall into a short loop, so lean towards one long cycle.
        embedding = model.model.embed_tokens.weight
        if model.config.tie_word_embeddings:
            model.model.norm.weight *= torch.randn(HIDDEN).sign()
        else:
            model.lm_head.weight += 0.2 * embedding.roll(7, 0)


def save_words(folder):
    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(VOCAB)}, unk_token="w0"))
    words.pre_tokenizer, words.decoder = pre_tokenizers.WhitespaceSplit(), decoders.WordPiece()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, chat_template=TEMPLATE)
    tokenizer.save_pretrained(folder)


def save_letters(folder, renamed=None):
    """Another tokenizer for the tiny target, with a token for each character. It can spell JSON."""
    names = ["<unk>", "<eos>", "<a>", "<b>", "<c>", *map(chr, range(32, 127))]
    names = [(renamed or {}).get(token, name) for token, name in enumerate(names)]
    letters = Tokenizer(
        models.BPE({name: n for n, name in enumerate(names)}, [], unk_token="<unk>")
    )
    letters.decoder = decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=letters, chat_template=TEMPLATE, eos_token=names[EOS]
    )
    tokenizer.add_special_tokens({"additional_special_tokens": [names[0], *names[2:5]]})
    tokenizer.save_pretrained(folder)
    return folder


def _shapes(method, config, own):
    size, mlp = config["hidden_size"], config["intermediate_size"]
    q, kv = (
        config[f"num_{kind}_heads"] * config["head_dim"] for kind in ("attention", "key_value")
    )
    aux_layer_ids = len(config.get("eagle_aux_hidden_state_layer_ids", range(3)))
    shapes = {"fc": (size, 2 * size if method == "eagle" else aux_layer_ids * HIDDEN)}
    if method == "eagle3":
        shapes |= {"norm": (size,), "layers.0.hidden_norm": (size,)}
    if config.get("norm_before_fc"):
        shapes["input_norm"] = (aux_layer_ids * HIDDEN,)
    if config.get("fc_norm"):
        shapes |= {f"fc_norm.{tap}": (HIDDEN,) for tap in range(aux_layer_ids)}
    for index in range(config["num_hidden_layers"]):
        inputs = 2 * size if (method, index) == ("eagle3", 0) else size
        layer = {
            "self_attn.q_proj": (q, inputs),
            "self_attn.k_proj": (kv, inputs),
            "self_attn.v_proj": (kv, inputs),
            "self_attn.o_proj": (size, q),
            "post_attention_layernorm": (size,),
            "mlp.gate_proj": (mlp, size),
            "mlp.up_proj": (mlp, size),
            "mlp.down_proj": (size, mlp),
        }
        if (method, index) != ("eagle", 0):
            layer["input_layernorm"] = (size,)
        if config["model_type"] == "qwen3":
            layer |= {f"self_attn.{part}_norm": (config["head_dim"],) for part in "qk"}
        shapes |= {f"layers.{index}.{name}": shape for name, shape in layer.items()}
    rows = {"embed_tokens": VOCAB, "lm_head": config.get("draft_vocab_size", VOCAB)}
    shapes |= {name: (rows[name], size) for name in own if name in rows}
    biases = {name: shapes[name.removesuffix(".bias")][:1] for name in own if name not in rows}
    return {f"{name}.weight": shape for name, shape in shapes.items()} | biases


@cache
def lessons(target, aux_layer_ids):
    tokens = torch.randint(VOCAB, (256, 48), generator=torch.Generator().manual_seed(0))
    return tokens, *run_target(target, tokens, aux_layer_ids)


def make_head(target, method="eagle3", own=(), steps=200, **options):
    """Train a head on random text. `own` names the optional tensors that it has."""
    torch.manual_seed(1)
    base = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "num_hidden_layers": 1}
    config = base | SIZES | options
    tensors = {
        name: torch.randn(shape) / shape[1] ** 0.5 if shape[1:] else 1 + 0.1 * torch.randn(shape)
        for name, shape in _shapes(method, config, own).items()
    }
    # Where it attends stays random and sharp, so any wrong row in the cache can change a draft.
    trained = [
        t.requires_grad_() for name, t in tensors.items() if not re.search("[qk]_proj", name)
    ]
    for name in tensors:
        if "q_proj.weight" in name:
            tensors[name] *= 3
    if (count := config.get("draft_vocab_size", VOCAB)) < VOCAB:
        tensors["d2t"] = torch.randperm(VOCAB)[:count].sort().values - torch.arange(count)

    head = Head(method, target, config, tensors)
    if steps:
        train = partial(_train, head, trained, steps)
        train_once(train, trained, target, method, own, steps, options)
    for tensor in trained:
        tensor.requires_grad_(False)
    return head


def _train(head, trained, steps):
    tokens, aux_hidden_states, logits = lessons(head.target, tuple(head.aux_layer_ids))
    optimiser = torch.optim.Adam(trained, 1e-2)
    for _ in range(steps):
        rows = torch.randint(len(tokens), (8,))
        guess, hidden = head.forward(tokens[rows, 1:], head.fuse(aux_hidden_states[rows, :-1]))
        second, _ = head.forward(tokens[rows, 2:], hidden[:, :-1])
        wanted = (2 * logits[rows][..., head.token_ids]).softmax(-1)
        loss = sum(
            F.cross_entropy(x.flatten(0, 1), wanted[:, skip:].flatten(0, 1))
            for skip, x in enumerate([guess, second], 1)
        )
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()


def save_head(head, folder, layout="safetensors"):
    """Write a head in one of the published layouts: safetensors, bin or speculators."""
    folder.mkdir(exist_ok=True)
    config, tensors = dict(head.config), dict(head.tensors)
    if scaling := dict(config.pop("rope_parameters", {})):  # Published heads predate that key.
        config |= {"rope_theta": scaling.pop("rope_theta"), "rope_scaling": scaling}
    if "d2t" in tensors:
        tensors["t2d"] = torch.zeros(VOCAB, dtype=torch.bool)
    if layout == "speculators":
        layer_keys = {*SIZES, "model_type", "num_hidden_layers", "rope_theta", "rope_scaling"}
        config = {
            **{key: value for key, value in config.items() if key not in layer_keys},
            "architectures": ["Eagle3Speculator"],
            "speculators_model_type": "eagle3",
            "transformer_layer_config": {key: config[key] for key in layer_keys & set(config)},
            "speculators_config": {
                "algorithm": "eagle3",
                "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": 3}],
                "verifier": {"name_or_path": str(head.target)},
            },
        }
        # This format's default is the opposite of the others', so leave it to the default.
        assert config.pop("norm_before_residual")
    elif head.method == "eagle3" and config["num_hidden_layers"] == 1:
        tensors = {name.replace("layers.0.", "midlayer."): t for name, t in tensors.items()}
    (folder / "config.json").write_text(json.dumps(config))
    if layout == "bin":
        torch.save(tensors, folder / "pytorch_model.bin")
    else:
        save_file(tensors, folder / "model.safetensors")
    return folder
