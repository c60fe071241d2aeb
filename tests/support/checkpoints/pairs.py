"""Each family of target with a drafter, and the cache-free reference for that drafter."""

from functools import cache
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.support.checkpoints.drafters import MTP, NextN, Smaller
from tests.support.checkpoints.families import (
    add_nextn,
    save_qwen3_5,
    save_qwen3_next,
    save_routed_in_groups,
    save_sparse,
)
from tests.support.checkpoints.models import make_head, save_head, save_target
from tests.support.devices import not_on_sim, wide
from tests.support.engine import Engine, speculation

PAIRS = [
    "qwen3_5+mtp",
    "qwen3_5_moe+mtp",
    "deepseek_v3+mtp",
    "glm4_moe+mtp",
    "qwen3_moe+eagle3",
    "mixtral+eagle3",
    "llama+draft_model",
]


def for_this_device(default, on_sim):
    """All the pairs as a test's cases. Those beyond `default` run under `--wide`."""
    return [
        pytest.param(
            name, marks=[wide] * (name not in default) + [not_on_sim] * (name not in on_sim)
        )
        for name in PAIRS
    ]


class Pair(NamedTuple):
    target: Path
    drafter: Path | None
    method: str
    reference: object

    def speculation(self, k=3, **options):
        model = self.drafter and str(self.drafter)
        return speculation(model, k, self.method, **options) | {"model": model}

    def engine(self, k=3, speculative=None, **options):
        config = self.speculation(k, **speculative or {}) if k else None
        return Engine(self.target, config, language_model_only=True, **options)


@cache
def make_pair(name, root):
    family, method = name.split("+")
    target, drafter = root / family, root / f"{family}-drafter"
    if method == "mtp":
        if family == "qwen3_next":
            reference = NextN(save_qwen3_next(target))
        elif family.startswith("qwen"):
            reference = NextN(save_qwen3_5(target, sparse="moe" in family))
        else:
            reference = MTP(save_routed_in_groups(target, family))
        add_nextn(target, reference)
        return Pair(target, None, method, reference)
    if method == "eagle3":
        layers = {"eagle_aux_hidden_state_layer_ids": [0, 1, 3]}
        reference = make_head(save_sparse(target, family), steps=200, **layers)
        return Pair(target, save_head(reference, drafter), method, reference)
    # An MLP that no other target has, or Dynamo would reuse their traces and count none.
    save_target(target, num_hidden_layers=3, intermediate_size=112)
    return Pair(target, drafter, method, Smaller(target, drafter, layers=2))
