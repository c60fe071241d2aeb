"""The decoder runs a model's own `forward`, and refuses by feature what it would get wrong."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from hpu_specdec.devices import device_class
from hpu_specdec.devices.signatures import kind_of
from tests.support.checkpoints.architectures import save_tiny
from tests.support.checkpoints.reference import assert_greedy
from tests.support.engine import Engine, assert_drafts, prompt, speculation


def test_alibi_is_refused_by_name(tmp_path):
    save_tiny("BloomForCausalLM", tmp_path)
    with pytest.raises(ValueError, match="does not support attention with alibi_slopes"):
        Engine(tmp_path)


def test_a_window_that_vllm_would_give_to_other_layers_is_refused(tmp_path):
    save_tiny("Qwen2MoeForCausalLM", tmp_path, use_sliding_window=True)
    with pytest.raises(ValueError, match="window in 2 layers, since vLLM gives it to 0"):
        Engine(tmp_path)


def test_an_option_that_no_config_shows_is_refused(target, monkeypatch):
    from vllm.model_executor.models import llama

    attention = llama.Attention
    monkeypatch.setattr(llama, "Attention", partial(attention, some_new_option=1))
    with pytest.raises(ValueError, match="attention with some_new_option"):
        Engine(target)


@pytest.mark.parametrize("given", [{"activation": "swiglustep"}, {"swiglu_limit": 2.5}], ids=str)
def test_an_option_of_experts_is_refused_by_name(pairs, monkeypatch, given):
    from vllm.model_executor.models import mixtral

    experts = mixtral.FusedMoEFactory
    monkeypatch.setattr(mixtral, "FusedMoEFactory", lambda **own: experts(**own | given))
    with pytest.raises(ValueError, match=f"experts with the (option )?{next(iter(given))}"):
        Engine(pairs("mixtral+eagle3").target)


class Numbered(torch.nn.Module):
    def __init__(self, layer_idx):
        super().__init__()
        self.layer_idx = layer_idx

    @property
    def scales(self):
        return [self.layer_idx for _ in range(2)]


@pytest.mark.parametrize(
    "make",
    [torch.tensor, lambda n: partial(pow, n), lambda n: lambda: n, lambda n: {n}, Numbered],
    ids=["tensor", "partial", "closure", "set", "number"],
)
def test_any_difference_makes_another_kind(make):
    layers = [torch.nn.Linear(2, 2) for _ in range(4)]
    layers[2].option, layers[3].option = make(1), make(2)
    assert len({kind_of(layer) for layer in layers}) == 3


def test_layers_that_differ_in_more_than_their_weights_share_no_trace(tmp_path):
    """This GPT-2 divides each layer's scores by the layer's number, as vLLM's is made to here."""
    from vllm.model_executor.models import gpt2

    def attention(heads, head_size, scale, prefix, build=gpt2.Attention, **options):
        number = 1 + int(prefix.split(".")[2])
        return build(heads, head_size, scale / number, prefix=prefix, **options)

    model = save_tiny("GPT2LMHeadModel", tmp_path, n_layer=3)
    for number, layer in enumerate(model.transformer.h, 1):
        layer.attn.scaling /= number
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gpt2, "Attention", attention)
        engine = Engine(tmp_path)
    assert len({kind_of(layer) for layer in engine.runner.target.model.transformer.h}) == 3
    [answer] = engine.run([prompt(30)], 1, prompt_logprobs=0)
    expected = model(torch.tensor([answer.prompt])).logits[0].log_softmax(1).detach()
    for scores, token, found in zip(expected, answer.prompt[1:], answer.output.prompt_logprobs[1:]):  # noqa: B905
        assert found[token].logprob == pytest.approx(float(scores[token]), abs=1e-3)


def test_regions_of_several_layers(target, head, head_folder, monkeypatch):
    monkeypatch.setattr(
        device_class(), "limits", replace(device_class().limits, max_region_layers=4)
    )
    engine = Engine(target, speculation(head_folder))
    _, *inner, _ = engine.runner.target.regions
    assert 1 < len(inner) < 7 and len({region.function for region in inner}) == 1
    answers = engine.run([prompt(20), prompt(3)])
    assert_greedy(target, answers)
    assert_drafts(head, answers)
