"""What is particular to training a DSpark head. The other files run it beside EAGLE's."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from hpu_specdec.cli import main
from hpu_specdec.devices import device_class
from hpu_specdec.online.spool import Spool
from hpu_specdec.training.data.samples import micro_batches
from hpu_specdec.training.recipes.attention import draft_blocks
from tests.support.checkpoints.block_heads import make_block_head
from tests.support.checkpoints.reference import assert_greedy
from tests.support.devices import wide
from tests.support.engine import Engine, prompt, speculation
from tests.support.learning import catch_up, settings, until
from tests.training import runs
from tests.training.runs import (
    fill,
    follow,
    greedy_text,
    lines,
    no_plots,  # noqa: F401
    on_cpu,
    sample_of,
)

SPECULATORS = {"publisher": "speculators", "markov": "vanilla", "draft_vocab": 90}
SPECULATORS |= {"own": ("lm_head",), "bias": True}
LAYOUTS = {
    "causal": SPECULATORS | {"anchor_first": True, "windows": (7, 7)},
    "causal fill-in": SPECULATORS | {"windows": (13, 13)},
    "both ways": {"name": "dspark"},
}


def start(target, output, **options):
    return runs.start(target, output, method="dspark", **options)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_blocks_that_are_cut_short_give_a_published_heads_states(target, tmp_path, layout):
    head = make_block_head(target, steps=0, **LAYOUTS[layout])
    model = start(target, tmp_path / "out", draft=str(head.save(tmp_path / "draft")))
    # Loading splits the Markov head's tables in two, and saving must join them again.
    expected = {name: t.bfloat16() if name != "d2t" else t for name, t in head.tensors.items()}
    torch.testing.assert_close(model.tensors(), expected, atol=1e-5, rtol=0)

    model.load(head.tensors)  # Not rounded, as they were for the output folder.
    device, tokens = device_class()(), torch.tensor(prompt(40))
    sample = sample_of(target, tokens, 10, head.aux_layer_ids)
    [inputs], asked = micro_batches([sample], device), [([20, 0], 1), ([3], 2), ([27, 11], 4)]
    blocks = [(row, count) for rows, count in asked for row in rows]
    found = draft_blocks(model.to(device.torch_device).head, inputs, blocks)
    states = [
        head.forward(sample.aux_hidden_states[None, : 10 + row], tokens[None, 10 + row])[0][0, :n]
        for rows, n in asked
        for row in rows
    ]
    torch.testing.assert_close(found.hidden_states.cpu(), torch.cat(states), atol=1e-3, rtol=1e-3)
    assert found.rows.tolist() == [20, 0, 3, 4, 27, 28, 29, 30, 11, 12, 13, 14]
    assert found.real.tolist() == [1] * 6 + [0] * 2 + [1] * 4


@on_cpu
def test_what_does_not_fit_a_dspark_run_is_refused(target, tmp_path, capsys):
    gated = make_block_head(target, "speculators dspark", steps=0).save(tmp_path / "gated")
    dspark = ["--method", "dspark"]
    for options, message in [
        (["--draft-layers", 3], "draft_layers is for the method dspark, but the method is eagle3"),
        ([*dspark, "--draft", gated], "draft_vocab_size shapes a new head, but this run starts"),
        ([*dspark, "--draft-block-size", 2], "num_speculative_tokens above 2 with this head"),
    ]:
        assert follow(target, tmp_path, 100, *options) == 1
        assert message in capsys.readouterr().err
    assert follow(target, tmp_path, 100, "--method", "eagle3") == 1
    assert "was started with another --method (dspark, not eagle3)" in capsys.readouterr().err
    with pytest.raises(ValueError, match="block head with the markov_head_type gated"):
        start(target, tmp_path / "other", draft=str(gated))

    shutil.rmtree(tmp_path / "out")
    Spool(tmp_path / "spool", 1, {"method": "dflash", "draft": str(gated)})
    assert follow(target, tmp_path, 100) == 1
    assert "trains heads for eagle, eagle3, dspark, but not for dflash" in capsys.readouterr().err

    for options, message in [
        (["--method", "eagle"], "--method eagle needs --with-decode"),
        (["--draft-block-size", "4"], "draft_block_size is for the method dspark"),
    ]:
        assert main(["train", str(target), "--output", str(tmp_path / "new"), *options]) == 1
        assert message in capsys.readouterr().err


@on_cpu
def test_the_published_weights_are_those_that_were_trained(target, tmp_path):
    """They are folded from others, and here for another vocabulary than the head began with."""
    model, tokens = start(target, tmp_path, draft_vocab_size=60), torch.tensor(prompt(40))
    sample = sample_of(target, tokens, 10, model.head.config.aux_layer_ids)
    model.calibrate(sample.aux_hidden_states, sample.hidden_states)
    model.choose_vocabulary(torch.arange(model.target_vocab))
    for parameter in model.head.markov_head.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    model.aligned = False  # Only the logits are the same, and not the states behind them.
    [before] = model.losses([sample], device := device_class()(), "seed")
    tensors = model.tensors()
    model.head.markov_head.projection.data.zero_()  # The logits now come from the tables alone.
    model.load(tensors)
    [after] = model.losses([sample], device, "seed")
    assert after.total.item() == pytest.approx(before.total.item(), rel=2e-3)


@on_cpu
def test_a_scratch_head_takes_its_shape_from_the_settings(target, tmp_path, capsys):
    start(target, tmp_path / "out")
    fill(tmp_path / "spool", target, greedy_text(target, 6))
    shape = {"draft_layers": 1, "draft_block_size": 4, "head": {"intermediate_size": 24}}
    for _ in range(2):  # The second run finds the shape that it asks for.
        assert follow(target, tmp_path, 90, **shape) == 0
    tensors = load_file(tmp_path / "out" / "model.safetensors")
    assert [len(t) for name, t in tensors.items() if "mlp.up_proj" in name] == [24]
    assert json.loads((tmp_path / "out" / "config.json").read_text())["block_size"] == 4
    assert not any("confidence" in name for name in tensors)
    assert follow(target, tmp_path, 90, draft_layers=2) == 1
    assert "was trained with 1 for num_hidden_layers" in capsys.readouterr().err


@on_cpu
def test_a_confidence_head_that_a_head_came_with_is_passed_on_untrained(target, tmp_path):
    """A server that runs the head would refuse new weights of another shape."""
    head = make_block_head(target, steps=0, **LAYOUTS["both ways"])
    model = start(target, tmp_path / "out", draft=str(head.save(tmp_path / "draft")))
    assert "confidence_head.proj.weight" in model.tensors()
    assert not any(p.requires_grad for p in model.head.confidence_head.parameters())


@wide
@on_cpu
def test_a_server_swaps_in_what_was_learnt_from_its_traffic(target, tmp_path):
    def acceptance_length(seeds):
        answers = engine.run([prompt(8, seed) for seed in seeds], 24)
        engine.llm.collective_rpc(catch_up)
        assert_greedy(target, answers[:4])
        bursts = [burst for answer in answers for burst in answer.bursts[1:-1]]
        return sum(bursts) / len(bursts)

    out, spool = tmp_path / "out", tmp_path / "spool"
    start(target, out, draft_vocab_size=90)
    ours = settings(spool=spool, watch=out)
    engine = Engine(target, speculation(out, 7, "dspark"), enforce_eager=True, **ours)
    # The tiny target's next token often follows from the last, which even a new head passes on.
    assert acceptance_length(range(70)) < 1.7

    # The trainer takes the method from the server.
    assert follow(target, tmp_path, 1200, learning_rate=0.03, epochs=3) == 0
    assert lines(tmp_path, "published")[-1]["held_back_acceptance_length"] > 2.5
    until(lambda: engine.run([prompt(4)], 2) and engine.stats["swaps"], 60)
    assert acceptance_length(range(100, 108)) > 2.8
    assert engine.stats["swaps_refused"] == 0

    # A further run starts from that head with all that it has learnt.
    (again := tmp_path / "again").mkdir()
    arguments = ["train", target, "--with-decode", "--draft", out, "--tokens", 100, "--epochs", 1]
    fill(again / "spool", target, greedy_text(target, 8))
    arguments += ["--spool", again / "spool", "--output", again / "out", "--method", "dspark"]
    assert main(list(map(str, arguments))) == 0
    [sync] = lines(again, "published")
    assert min(sync["incumbent_acceptance_length"], sync["held_back_acceptance_length"]) > 2.4
