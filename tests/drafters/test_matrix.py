"""Each target and each drafter at least once. The interface between them keeps the two apart."""

import pytest

from tests.support.checkpoints.block_heads import make_block_head
from tests.support.checkpoints.drafters import Distilled
from tests.support.checkpoints.models import make_head, save_head, save_target
from tests.support.checkpoints.pairs import PAIRS, Pair
from tests.support.checkpoints.reference import assert_greedy
from tests.support.devices import wide
from tests.support.engine import Engine, assert_drafts, prompt

pytestmark = wide

SMALL = {"enforce_eager": True, "max_num_seqs": 2}


@pytest.mark.parametrize(
    ("family", "method"),
    [
        ("llama", "dspark"),
        ("mistral", "eagle"),
        ("qwen2", "draft_model"),
        ("qwen3", "dflash"),
        ("mixtral", "eagle3"),
        ("qwen3_moe", "eagle"),
        ("qwen3_5", "eagle3"),
        ("deepseek_v3", "eagle3"),
        ("glm4_moe", "mtp"),
        ("glm4_moe_lite", "mtp"),
        ("qwen3_next", "mtp"),
    ],
)
def test_a_target_with_a_drafter(pairs, tmp_path, family, method):
    pair = pair_of(pairs, tmp_path, family, method)
    engine = pair.engine(**SMALL)
    answers = engine.run([prompt(20), prompt(3)], 30)
    assert_greedy(pair.target, answers)
    # A greedy answer may loop, and then no draft would ever be rejected.
    answers += engine.run([prompt(9)], 30, temperature=1, seed=0)
    assert_drafts(pair.reference, answers, every=4)
    assert_some_accepted(answers)


def pair_of(pairs, folder, family, method):
    if f"{family}+{method}" in PAIRS or method == "mtp":
        return pairs(f"{family}+{method}")
    if name := next((name for name in PAIRS if name.startswith(f"{family}+")), None):
        target = pairs(name).target
    else:
        target = save_target(folder / "target", family, num_hidden_layers=3)
    if method == "draft_model":
        draft = Distilled(target, folder / "draft")
        return Pair(target, draft.folder, method, draft)
    if method in ("dflash", "dspark"):
        head = make_block_head(target, method)
        return Pair(target, head.save(folder / "draft"), method, head)
    layers = [1, 2, 3] if family == "deepseek_v3" else [0, 1, 3]  # It cannot return the first.
    options = {"eagle_aux_hidden_state_layer_ids": layers} if method == "eagle3" else {}
    head = make_head(target, method, steps=80, **options)
    return Pair(target, save_head(head, folder / "draft"), method, head)


def assert_some_accepted(answers):
    """Only after an accepted draft must a step go on from another row than its first."""
    assert {1, 2} <= {min(burst, 2) for answer in answers for burst in answer.bursts[1:-1]}


def test_a_recurrent_target_with_experts_and_lookup(pairs):
    target = pairs("qwen3_5_moe+mtp").target
    lookup = {"method": "ngram_gpu", "num_speculative_tokens": 3, "prompt_lookup_max": 2}
    engine = Engine(target, lookup, language_model_only=True, **SMALL)
    [free] = engine.run([prompt(20)], 20)
    answers = engine.run([free.prompt + free.tokens + free.prompt[-8:]], 20)
    assert_greedy(target, [free, *answers])
    assert_some_accepted([free, *answers])


@pytest.mark.parametrize(
    ("name", "layers", "message"),
    [
        ("deepseek_v3+mtp", [0, 1], "cannot return layer 0's input"),
        ("glm4_moe+mtp", [1, 2], "returns no hidden states of inner layers"),
    ],
)
def test_layers_that_vllms_class_does_not_return(pairs, tmp_path, name, layers, message):
    model = pairs(name).target
    head = make_head(model, "eagle3", steps=0, eagle_aux_hidden_state_layer_ids=layers)
    with pytest.raises(ValueError, match=message):
        Pair(model, save_head(head, tmp_path), "eagle3", head).engine(**SMALL)
