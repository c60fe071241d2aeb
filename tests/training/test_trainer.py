"""The trainer of a run with decode, on whichever device the tests have."""

import os
import shutil
from itertools import count
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import LlamaConfig

from hpu_specdec.cli import main
from hpu_specdec.devices import device_class
from hpu_specdec.online.spool import Spool, waiting
from hpu_specdec.training.config import TrainConfig, read_train_config
from hpu_specdec.training.data.samples import Sample, micro_batches, read_sample
from hpu_specdec.training.folder import resume
from hpu_specdec.training.recipes.attention import Chains
from hpu_specdec.training.recipes.base import layer_config
from hpu_specdec.training.trainer import Trainer, evaluate
from tests.support.checkpoints.models import SIZES, make_head, save_head
from tests.support.checkpoints.reference import Head
from tests.support.devices import on_sim
from tests.support.engine import Answer, prompt
from tests.training.runs import (
    fill,
    follow,
    greedy_text,
    interrupt_after,
    lines,
    no_plots,  # noqa: F401
    on_cpu,
    sample_of,
    start,
)


def trainable(target, head, folder):
    draft = str(save_head(head, folder / "draft"))
    model = start(target, folder / "out", draft=draft, method=head.method)
    model.load(head.tensors)  # Not rounded, as they were for the output folder.
    return model


@pytest.mark.parametrize(("method", "layers"), [("eagle3", 2), ("eagle", 2)])
def test_training_sees_what_serving_will(target, tmp_path, method, layers):
    """With padding on both sides, and after some chains have been let go."""
    head = make_head(target, method, steps=0, num_hidden_layers=layers)
    model, device = trainable(target, head, tmp_path), device_class()()
    tokens = torch.tensor(prompt(40))
    sample = sample_of(target, tokens, 10, head.aux_layer_ids)
    [inputs] = micro_batches([sample], device)
    chains = Chains(model.to(device.torch_device).head, inputs)

    hidden, place = head.fuse(sample.aux_hidden_states)[None, :30], 20
    for step in range(3):
        final, _, _ = chains.draft()
        logits, out = head.forward(tokens[None, 1 : 31 + step], hidden)
        found = model.head.lm_head(final)[place].cpu()
        torch.testing.assert_close(found, logits[0, -1], atol=1e-3, rtol=1e-3)
        hidden = torch.cat([hidden, out[:, -1:]], 1)
        chains.keep(device.upload(torch.tensor([0, place])))
        place = 1


def test_the_measure_on_held_back_samples_is_what_serving_gets(target, head, tmp_path):
    [tokens] = greedy_text(target, 1, answer=60)
    bursts = head.bursts(Answer("", tokens[:8].tolist(), tokens[8:].tolist()), 3)[1:]
    device, sample = device_class()(), sample_of(target, tokens, 8, head.aux_layer_ids)
    model = trainable(target, head, tmp_path).to(device.torch_device)
    assert evaluate(model, [sample], 3, device)[0] == pytest.approx(
        59 / len(bursts), abs=1.01 / len(bursts)
    )


def test_long_answers_are_cut_and_no_row_is_lost():
    states = torch.arange(1500.0).unsqueeze(1)
    device = SimpleNamespace(limits=SimpleNamespace(min_prefill_tokens=128), upload=lambda t: t)
    pieces = list(micro_batches([Sample(900, torch.arange(1501), states, states)], device))
    assert [(len(p.tokens), len(p.labels)) for p in pieces] == [(1024, 256)] * 2 + [(896, 128)]
    labels = torch.cat([p.labels[p.mask[-len(p.labels) :] > 0] for p in pieces])
    assert labels.tolist() == list(range(901, 1501))


@on_sim
@pytest.mark.parametrize(
    ("method", "rate"), [("eagle3", None), pytest.param("dspark", 0.03, marks=pytest.mark.wide)]
)
def test_after_the_first_steps_nothing_compiles_or_falls_back(
    target, tmp_path, monkeypatch, method, rate
):
    from hpu_specdec.devices.sim.card import CARD

    def step(*args, step=Trainer.train_step):
        counts.append((len(CARD.recipes), CARD.fallbacks))
        return step(*args)

    counts, texts = [], greedy_text(target, 14)
    monkeypatch.setattr(Trainer, "train_step", step)
    fill(tmp_path / "spool", target, [text[: 18 + n] for n, text in enumerate(texts)])
    settings = {"method": method, "learning_rate": rate, "batch_tokens": 30, "sync_steps": 2}
    assert follow(target, tmp_path, 150, **settings) == 0
    assert len(counts) > 6 and len(set(counts[3:])) == 1 and counts[0][1] == counts[-1][1]
    losses = [line["loss"] for line in lines(tmp_path, "loss")]
    assert losses[-1] < 0.8 * losses[0]


@on_cpu
@pytest.mark.parametrize("method", ["eagle3", pytest.param("eagle", marks=pytest.mark.wide)])
def test_a_scratch_head_learns_from_a_followed_spool(target, tmp_path, capsys, method):
    aux_layer_ids = (2, 4, 5, 8) if method == "eagle3" else ()
    spool = fill(tmp_path / "spool", target, greedy_text(target, 70), aux_layer_ids)
    waiting(spool)[3].write_bytes(b"cut short")
    save_file({"not ours": torch.ones(1)}, waiting(spool)[4])
    assert follow(target, tmp_path, 1200, "--method", method, learning_rate=0.03, epochs=3) == 0
    assert "vllm serve" in capsys.readouterr().out and len(list(spool.glob("*.bad"))) == 2
    syncs = lines(tmp_path, "published")
    assert syncs[0]["served_acceptance_length"] == 1.5
    first, *_, last = (line["incumbent_acceptance_length"] for line in syncs)
    assert first < 1.1 and last > 1.3

    # What it published does as well in the reference, which also shows that its names are right.
    head = Head.load(target, tmp_path / "out", method)
    answers = [Answer("", t[:8].tolist(), t[8:].tolist()) for t in greedy_text(target, 75)[70:]]
    bursts = [burst for answer in answers for burst in head.bursts(answer, 3)[1:]]
    assert sum(bursts) / len(bursts) > 1.25


@on_cpu
def test_a_worse_head_is_not_published(target, head, head_folder, tmp_path):
    """It starts from the followed server's head, which a huge learning rate then ruins."""
    source = {"target": str(target), "method": "eagle3", "draft": str(head_folder)}
    fill(tmp_path / "spool", target, greedy_text(target, 30), head.aux_layer_ids, source)
    assert follow(target, tmp_path, 400, learning_rate=1) == 0
    assert [line["published"] for line in lines(tmp_path, "published")] == [False, False]
    served = load_file(tmp_path / "out" / "model.safetensors")
    assert served["fc.weight"].equal(head.tensors["fc.weight"].bfloat16())
    assert served["d2t"].equal(head.tensors["d2t"])


@on_cpu
@pytest.mark.parametrize("method", ["eagle3", pytest.param("dspark", marks=pytest.mark.wide)])
def test_an_interrupted_run_ends_as_an_unbroken_one(target, tmp_path, monkeypatch, method):
    def step(*args, step=Trainer.train_step):
        if next(calls) == 8:
            raise KeyboardInterrupt
        return step(*args)

    whole, broken, calls = tmp_path / "whole", tmp_path / "broken", count(1)
    fill(whole / "spool", target, greedy_text(target, 12))
    shutil.copytree(whole, broken)
    assert follow(target, whole, 200, method=method, batch_tokens=40) == 0
    monkeypatch.setattr(Trainer, "train_step", step)
    assert [follow(target, broken, 200, method=method, batch_tokens=40) for _ in range(2)] == [
        130,
        0,
    ]
    first, second = (load_file(folder / "out" / "model.safetensors") for folder in (whole, broken))
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    steps = [[(line["step"], line["loss"]) for line in lines(f, "loss")] for f in (whole, broken)]
    assert steps[0] == steps[1]


@on_cpu
def test_a_small_pool_and_one_epoch_use_every_sample(target, tmp_path, monkeypatch):
    """The counts that choose the vocabulary also forget the samples that were deleted."""
    monkeypatch.setattr("hpu_specdec.training.trainer._BACKLOG", 1)
    steps = interrupt_after(monkeypatch, Trainer, "train_step", None)
    fill(tmp_path / "spool", target, greedy_text(target, 16, answer=200))
    assert follow(target, tmp_path, 2400, epochs=1, pool_mb=1, sync_steps=99) == 0
    assert lines(tmp_path, "published")[-1]["answer_tokens"] >= 2400
    pool, folder = steps[0][0].pool, tmp_path / "out" / "decode" / "pool"
    assert len(waiting(folder)) < 9
    tokens = torch.cat([read_sample(folder / name).tokens.unique() for name in pool.state.uses])
    assert pool.counts.equal(tokens.bincount(minlength=len(pool.counts)))


@on_cpu
def test_what_does_not_fit_a_run_is_refused_and_kept(target, head_folder, tmp_path, capsys):
    spool = fill(tmp_path / "spool", target, greedy_text(target, 1), aux_layer_ids=(1, 2))
    os.truncate((cut := shutil.copytree(head_folder, tmp_path / "cut")) / "model.safetensors", 5000)
    for options, settings, message in [
        ([], {"epoch": 2}, "run.json: 2 for epoch: extra inputs are not permitted"),
        ([], {"concurrency": 0}, "0 for concurrency: input should be greater than or equal to 1"),
        (["--epochs", "many"], {}, "train: 'many' for epochs: input should be a valid integer"),
        ([], {"engine": {"tensor_parallel": 2}}, "engine.tensor_parallel is not an argument"),
        ([], {"engine": {"additional_config": "{}"}}, "additional_config must be a mapping"),
        (["--speculative-config", "{}"], {}, "speculative_config is set by the run itself"),
        ([], {"engine": {"additional_config": {"hpu_specdec": {"watch": "a"}}}}, "watch in add"),
        (["--draft", cut], {}, f"The weights of the head {cut} cannot be read"),
        ([], {"head": {"num_attention_heads": 3}}, "must be a multiple of its 2 key heads"),
        ([], {"engine": {"enable_prompt_embeds": True}}, "not support prompt embeddings"),
        ([], {}, "holds 128 features of the layers [1, 2], but the head reads 256"),
        (["--draft", head_folder], {}, f"with another --draft (None, not {head_folder})"),
    ]:
        assert follow(target, tmp_path, 100, *options, **settings) == 1
        assert message in capsys.readouterr().err
    assert len(waiting(spool)) == 1
    Spool(spool, 1, {"draft": str(head_folder)})  # A server that started after the trainer.
    assert follow(target, tmp_path, 100) == 1
    assert "but this run began with a scratch head" in capsys.readouterr().err
    assert main(["train", str(target), "--output", str(tmp_path), "--spool", str(spool)]) == 1
    assert "spool needs --with-decode" in capsys.readouterr().err


@on_cpu
def test_a_scratch_head_can_be_reshaped_until_it_is_trained(target, tmp_path, capsys):
    out, spool = tmp_path / "out", fill(tmp_path / "spool", target, greedy_text(target, 1), (1, 2))
    assert follow(target, tmp_path, 100) == 1
    waiting(spool)[0].unlink()
    fill(spool, target, greedy_text(target, 8))
    leftovers = [out / "decode" / ".tmpAbC123", out / ".model.safetensors.1.partial"]
    for path in leftovers:
        path.touch()
    assert follow(target, tmp_path, 100, head={"intermediate_size": 24}) == 0
    assert len(load_file(out / "model.safetensors")["midlayer.mlp.up_proj.weight"]) == 24
    assert not any(path.exists() for path in leftovers)
    assert follow(target, tmp_path, 100, draft_vocab_size=80) == 1
    assert "was trained with 90 for draft_vocab_size" in capsys.readouterr().err


@on_cpu
def test_damaged_json_of_a_run_is_named(target, head, tmp_path, capsys):
    trainable(target, head, tmp_path)
    for path in (tmp_path / "out" / "decode" / "run.json", tmp_path / "out" / "config.json"):
        whole = path.read_text()
        for text in (whole[:20], "[]"):
            path.write_text(text)
            assert follow(target, tmp_path, 100) == 1
            assert f"{path}: it is damaged" in capsys.readouterr().err
        path.write_text(whole)


@on_cpu
def test_a_server_that_is_offline_and_has_the_head_of_a_deleted_run(tmp_path):
    cached = "/cache/models--some-org--a-model/snapshots/0a1b"
    Spool(tmp_path / "spool", 1, {"target": cached, "draft": str(tmp_path / "out")})
    folders = {"output": tmp_path / "out", "spool": tmp_path / "spool"}
    config = TrainConfig(target="some-org/a-model", with_decode=True, **folders)
    assert resume(config, None).draft is None
    with pytest.raises(ValueError, match="not some-org/another"):
        resume(config.model_copy(update={"target": "some-org/another"}), None)


@on_cpu
def test_models_in_a_config_may_be_folders_beside_it(tmp_path):
    (tmp_path / "head").mkdir()
    (tmp_path / "run.yaml").write_text("target: some-org/a-model\ndraft: ./head")
    config = read_train_config(tmp_path / "run.yaml", {"output": "out", "with_decode": True})
    assert (config.target, config.draft) == ("some-org/a-model", str(tmp_path / "head"))


@on_cpu
def test_a_target_whose_heads_do_not_divide_its_size_gets_a_valid_head():
    sizes = {"hidden_size": 5120, "num_attention_heads": 24, "num_key_value_heads": 4}
    config = layer_config(SIZES | sizes, {})
    assert LlamaConfig.from_dict(config).num_attention_heads == 20
