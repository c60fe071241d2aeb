"""MTP heads and a draft model in plain PyTorch with no cache, each right part of the time.

Nothing here imports the product.
"""

import shutil
from copy import deepcopy

import torch
import torch.nn.functional as F
from torch import nn

from tests.support.checkpoints.cache import train_once
from tests.support.checkpoints.models import HIDDEN, lessons, save_target
from tests.support.checkpoints.reference import Drafts, load_target, run_target


def _fit(drafter, parameters, loss, steps):
    def train():
        optimiser = torch.optim.Adam(parameters, 1e-2)
        for _ in range(steps):
            optimiser.zero_grad()
            loss().backward()
            optimiser.step()

    train_once(
        train, parameters, drafter.target, type(drafter), [p.shape for p in parameters], steps
    )


class NextN(nn.Module, Drafts):
    """`transformers` has no such head, but it has the layer."""

    def __init__(self, target):
        super().__init__()
        torch.manual_seed(1)
        self.target, body = target, load_target(str(target)).model
        self.fc = nn.Linear(2 * HIDDEN, HIDDEN, bias=False)
        self.layers = nn.ModuleList([deepcopy(body.layers[-1])])
        self.layers[0].self_attn.o_proj.weight *= 8  # So that a wrong row in its cache shows.
        for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
            norm = type(body.norm)(HIDDEN, body.config.rms_norm_eps)
            norm.weight.data += 0.2 * torch.randn(HIDDEN)
            setattr(self, name, norm)

        def loss():
            tokens, finals, logits = lessons(target, ())
            rows = torch.randint(len(tokens), (4,))
            guess, _ = self(tokens[rows, 1:], finals[rows, :-1])
            return F.cross_entropy(guess.flatten(0, 1), logits[rows, 1:].flatten(0, 1).softmax(1))

        _fit(self, [self.fc.weight, self.norm.weight], loss, 80)
        self.requires_grad_(False)

    def stored_tensors(self):
        return {f"mtp.{name}": tensor for name, tensor in self.state_dict().items()}

    def forward(self, tokens, hidden):
        model = load_target(str(self.target))
        shape = (1, -1) if model.config.model_type == "qwen3_next" else (3, 1, -1)
        final = self.norm(self.run_layer(model.model.embed_tokens(tokens), hidden, shape))
        return model.lm_head(final), final

    def run_layer(self, embeds, hidden, position_shape):
        normed = self.pre_fc_norm_embedding(embeds), self.pre_fc_norm_hidden(hidden)
        hidden, length = self.fc(torch.cat(normed, -1)), embeds.shape[1]
        rotary = load_target(str(self.target)).model.rotary_emb
        angles = rotary(hidden, torch.arange(length).expand(position_shape))
        causal = torch.full((1, 1, length, length), -torch.inf).triu(1)
        return self.layers[0](hidden, position_embeddings=angles, attention_mask=causal)

    def drafter(self, tokens):
        finals = run_target(self.target, torch.tensor([tokens]), ())[0]

        def drafts(known, count):
            inputs, hidden = tokens[1:known], finals[:, : known - 1]
            for _ in range(count):
                logits, final = self(torch.tensor([inputs]), hidden)
                inputs = [*inputs, int(logits[0, -1].argmax())]
                hidden = torch.cat([hidden, final[:, -1:]], 1)
            return inputs[known - 1 :]

        return drafts

    def next_logits(self, tokens, known):
        finals = run_target(self.target, torch.tensor([tokens[: known - 1]]), ())[0]

        def logits(path):
            hidden = finals
            for depth in range(len(path) + 1):
                found, final = self(torch.tensor([tokens[1:known] + path[:depth]]), hidden)
                hidden = torch.cat([hidden, final[:, -1:]], 1)
            return found[0, -1]

        return logits


class MTP(NextN):
    """The head of DeepSeek-V3 or of a GLM, as vLLM runs it."""

    def stored_tensors(self):
        model = load_target(str(self.target))
        modules = {
            "": self.layers[0],
            "enorm.": self.pre_fc_norm_embedding,
            "hnorm.": self.pre_fc_norm_hidden,
            "eh_proj.": self.fc,
            "embed_tokens.": model.model.embed_tokens,
            "shared_head.norm.": self.norm,
            "shared_head.head.": model.lm_head,
        }
        return {
            f"model.layers.{model.config.num_hidden_layers}.{stem}{name}": tensor
            for stem, module in modules.items()
            for name, tensor in module.state_dict().items()
        }

    def forward(self, tokens, hidden):
        model = load_target(str(self.target))
        embeds = F.pad(model.model.embed_tokens(tokens[:, 1:]), (0, 0, 1, 0))
        final = self.norm(hidden := self.run_layer(embeds, hidden, (1, -1)))
        return model.lm_head(final), hidden if "glm4" in model.config.model_type else final


class Smaller(Drafts):
    """The target's first layers, with a spoilt `lm_head`."""

    def __init__(self, target, folder, layers):
        self.folder = shutil.copytree(target, folder)
        self.model = deepcopy(load_target(str(target)))
        del self.model.model.layers[layers:]
        self.model.config.num_hidden_layers = layers
        head = self.model.lm_head.weight
        head += 0.5 * head.std() * torch.randn(head.shape, generator=torch.manual_seed(1))
        self.model.save_pretrained(folder)

    def drafter(self, tokens):
        def drafts(known, count):
            text = tokens[:known]
            for _ in range(count):
                logits = self.model(torch.tensor([text]), use_cache=False).logits
                text = [*text, int(logits[0, -1].argmax())]
            return text[known:]

        return drafts


class Distilled(Smaller):
    """A Llama of one layer that has learnt a little of any target."""

    def __init__(self, target, folder):
        self.target, self.folder = target, save_target(folder, num_hidden_layers=1)
        self.model = deepcopy(load_target(str(folder)))

        def loss():
            tokens, _, logits = lessons(target, ())
            rows = torch.randint(len(tokens), (4,))
            guess = self.model(tokens[rows], use_cache=False).logits
            return F.cross_entropy(guess.flatten(0, 1), logits[rows].flatten(0, 1).softmax(1))

        _fit(self, [self.model.lm_head.weight.requires_grad_()], loss, 60)
        self.model.requires_grad_(False).save_pretrained(folder)
