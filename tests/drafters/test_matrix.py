"""Every target with every drafter, as the table in docs/serving.md has them."""

import pytest

from tests.support.devices import wide
from tests.support.drafters import Distilled
from tests.support.engine import Engine, assert_drafts, prompt
from tests.support.models import make_head, save_head, save_target
from tests.support.pairs import PAIRS, Pair
from tests.support.reference import assert_greedy

pytestmark = wide

SMALL = {"enforce_eager": True, "max_num_seqs": 2}

# A head takes long to train, so these two targets get only the tests at the end.
WITH_MTP_LAYERS = ("deepseek_v3+mtp", "glm4_moe+mtp")
TARGETS = [*(name for name in PAIRS if name not in WITH_MTP_LAYERS), "mistral", "qwen2", "qwen3"]


@pytest.fixture(scope="module", params=TARGETS)
def model(request, pairs, tmp_path_factory):
    if request.param in PAIRS:
        return pairs(request.param).target
    return save_target(tmp_path_factory.mktemp(request.param), request.param, num_hidden_layers=3)


def check(pair, **options):
    engine = pair.engine(**SMALL, **options)
    answers = engine.run([prompt(20), prompt(3)], 30)
    assert_greedy(pair.target, answers)
    # A greedy answer may loop, and then no draft would ever be rejected.
    answers += engine.run([prompt(9)], 30, temperature=1, seed=0)
    assert_drafts(pair.reference, answers, every=4)
    assert_some_accepted(answers)


def assert_some_accepted(answers):
    """Only after an accepted draft must a step go on from another row than its first."""
    assert {1, 2} <= {min(burst, 2) for answer in answers for burst in answer.bursts[1:-1]}


@pytest.mark.parametrize("method", ["eagle3", "eagle"])
def test_eagle(model, tmp_path, method):
    aux_layer_ids = {"eagle_aux_hidden_state_layer_ids": [0, 1, 3]} if method == "eagle3" else {}
    head = make_head(model, method, steps=80, **aux_layer_ids)
    check(Pair(model, save_head(head, tmp_path), method, head))


def test_a_draft_model(model, tmp_path):
    draft = Distilled(model, tmp_path)
    check(Pair(model, draft.folder, "draft_model", draft))


def test_lookup(model):
    lookup = {"method": "ngram_gpu", "num_speculative_tokens": 3, "prompt_lookup_max": 2}
    engine = Engine(model, lookup, language_model_only=True, **SMALL)
    [free] = engine.run([prompt(20)], 20)
    answers = engine.run([free.prompt + free.tokens + free.prompt[-8:]], 20)
    assert_greedy(model, [free, *answers])
    assert_some_accepted([free, *answers])


def test_eagle3_on_latent_attention(pairs, tmp_path):
    model = pairs("deepseek_v3+mtp").target
    head = make_head(model, "eagle3", steps=80, eagle_aux_hidden_state_layer_ids=[1, 2, 3])
    check(Pair(model, save_head(head, tmp_path), "eagle3", head))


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
