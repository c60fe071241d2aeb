"""`hpu-specdec train`, from prompts to a head that speeds the target up."""

import shutil
import time
from contextlib import contextmanager

import pytest
import torch
from safetensors.torch import load_file
from vllm import EngineArgs
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader import get_model

from hpu_specdec.cli import main
from hpu_specdec.online import sample_writer
from hpu_specdec.online.spool import Spool, waiting
from hpu_specdec.online.tensorfiles import write_tensors
from hpu_specdec.training import run, trainer
from hpu_specdec.training.data import answers as answering
from hpu_specdec.training.data.samples import micro_batches
from tests.support.checkpoints.reference import Head, assert_greedy, run_target
from tests.support.devices import wide
from tests.support.engine import Answer, Engine, assert_drafts, prompt, speculation
from tests.training.runs import (
    interrupt_after,
    no_plots,  # noqa: F401
    pool_of,
    run_engines_in_process,
    sample_of,
)

SETTINGS = """
{tokens: 1200, max_answer_tokens: 32, draft_vocab_size: 90, concurrency: 12, epochs: 3,
 learning_rate: 0.03, batch_tokens: 192, engine: {num_gpu_blocks_override: 512}}
"""


@pytest.fixture(autouse=True, scope="module")
def _no_processes():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(answering, "_INVENTED_TOKENS", 16)
        run_engines_in_process(patch)
        yield


def train(target, folder, *options):
    (settings := folder.parent / "run.yaml").write_text(SETTINGS)
    words = ["--config", settings, "--output", folder, "--max-model-len", 128, "--enforce-eager"]
    return main(["train", *map(str, [*words, *options, target])])


@pytest.fixture(scope="module")
def trained(target, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    assert train(target, folder, "--max-num-seqs", "96") == 0
    return folder


def test_samples_are_the_targets_own_answers_and_states(target, trained):
    samples = list(pool_of(trained).values())
    assert sum(sample.answer_length for sample in samples) >= 1200
    assert len({tuple(sample.tokens.tolist()) for sample in samples}) > 0.9 * len(samples)
    for sample in samples[::15]:
        tokens, split = sample.tokens.tolist(), sample.prompt_length
        assert tokens[0] == 2 and tokens[split - 2 : split] == [1, 3], "the chat template"
        assert_greedy(target, [Answer("", tokens[:split], tokens[split:])])
        for found, aux_layer_ids in [
            (sample.aux_hidden_states, (2, 4, 5, 8)),
            (sample.hidden_states, ()),
        ]:
            expected, _ = run_target(target, sample.tokens[None, :-1].long(), aux_layer_ids)
            torch.testing.assert_close(found.float(), expected[0], atol=1e-4, rtol=2**-8)


def test_the_head_is_accepted_on_new_prompts(target, trained):
    engine = Engine(target, speculation(trained), enforce_eager=True)
    answers = engine.run([prompt(n) for n in (5, 20, 30, 50)], 32)
    assert_drafts(Head.load(target, trained), answers)
    bursts = [burst for answer in answers for burst in answer.bursts[1:-1]]
    assert sum(bursts) / len(bursts) > 1.4


@wide
def test_the_same_answers_make_a_dspark_head(target, trained, tmp_path, monkeypatch, capfd):
    """What the engine drafts is what the trainer would."""
    whole = shutil.copytree(trained, tmp_path / "head")
    options = ["--method", "dspark", "--epochs", "2"]
    interrupt_after(monkeypatch, answering, "submit", 0)  # No prompt is answered again.
    with monkeypatch.context() as patch:
        steps = interrupt_after(patch, trainer.Trainer, "train_step", None)
        assert train(target, whole, *options) == 0
    printed = capfd.readouterr().out
    assert "training starts anew" in printed and "drafts 1 to 7 have the accuracy" in printed

    engine = Engine(target, speculation(whole, 7, "dspark"), enforce_eager=True)
    answers = engine.run([prompt(n) for n in (5, 20, 50)], 32)
    assert_greedy(target, answers)
    bursts = [burst for answer in answers for burst in answer.bursts[1:-1]]
    assert sum(bursts) / len(bursts) > 2.4  # An untrained head gets about 1.5.
    model, device = steps[0][0].model, steps[0][0].device
    model.load(load_file(whole / "model.safetensors"))  # It is rounded there.
    for answer in answers:
        tokens, start = torch.tensor(answer.prompt + answer.tokens), len(answer.prompt)
        [inputs] = micro_batches([sample_of(target, tokens, start, (2, 4, 5, 8))], device)
        hits, row = model.hits(inputs, 7).T.tolist(), 0
        for burst in answer.bursts[1:-1]:
            assert burst == 1 + [*hits[row], 0].index(0)
            row += burst


def test_stock_vllm_loads_the_head(engines, target, trained):
    engines(0)  # vLLM's layers need the process groups that an engine sets up.
    arguments = EngineArgs(str(target), dtype="float32", speculative_config=speculation(trained))
    config = arguments.create_engine_config()
    with set_current_vllm_config(config):
        stock = get_model(
            vllm_config=config, model_config=config.speculative_config.draft_model_config
        )
    assert type(stock).__module__ == "vllm.model_executor.models.llama_eagle3"

    reference, layer = Head.load(target, trained), stock.model.layers[0].self_attn
    stock.model.embed_tokens.weight.data[:100] = load_file(target / "model.safetensors")[
        "model.embed_tokens.weight"
    ]

    def causal(*projections):  # Stock attention needs a GPU runner.
        q, k, v = (p.unflatten(1, (-1, 16)).transpose(0, 1) for p in projections)
        out = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, is_causal=True, enable_gqa=True
        )
        return out.transpose(0, 1).flatten(1)

    layer.attn.forward = causal
    tokens = torch.tensor(prompt(12))
    aux_hidden_states = run_target(target, tokens[None, :-1], reference.aux_layer_ids)[0]
    with torch.no_grad():
        final, _ = stock(
            tokens[1:], torch.arange(11), stock.combine_hidden_states(aux_hidden_states[0])
        )
        logits = stock.compute_logits(final)[:, reference.token_ids]
    expected, _ = reference.forward(tokens[None, 1:], reference.fuse(aux_hidden_states))
    torch.testing.assert_close(logits, expected[0], atol=1e-3, rtol=1e-3)


def test_an_interrupted_run_ends_as_an_unbroken_one(target, tmp_path, monkeypatch, capfd):
    prompts = tmp_path / "prompts.txt"
    prompts.write_text("\n".join(f"w{n} w{n + 1}" for n in range(4, 24)))
    options = ["--prompts", prompts, "--epochs", 4, "--max-answer-tokens", 12, "--max-num-seqs", 6]
    broken, whole = tmp_path / "broken", tmp_path / "whole"
    monkeypatch.setattr(trainer, "_SAVE_SECONDS", -1)

    with monkeypatch.context() as patch:
        interrupt_after(patch, answering, "submit", 15)
        assert train(target, broken, *options) == 130
    assert "Run the same command to go on" in capfd.readouterr().err
    assert 4 < (kept := len(waiting(broken / "work" / "spool"))) < 15

    with monkeypatch.context() as patch:
        submitted = interrupt_after(patch, answering, "submit", None)
        interrupt_after(patch, trainer.Trainer, "train_step", 2)
        assert train(target, broken, *options) == 130
    assert len(submitted) == 20 - kept and list(pool_of(broken)) == list(range(20))

    shutil.copytree(broken, whole, ignore=shutil.ignore_patterns("checkpoint.*"))
    steps = interrupt_after(monkeypatch, trainer.Trainer, "train_step", None)
    assert train(target, whole, *options) == 0
    total = len(steps)
    assert train(target, broken, *options) == 0
    assert len(steps) == 2 * total - 2 > total
    first, second = (load_file(folder / "model.safetensors") for folder in (broken, whole))
    torch.testing.assert_close(first, second, atol=0, rtol=0)


def test_the_old_head_stays_until_a_new_one_is_trained(target, trained, tmp_path, monkeypatch):
    folder = shutil.copytree(trained, tmp_path / "head")
    interrupt_after(monkeypatch, trainer.Trainer, "train_step", 1)
    assert train(target, folder, "--method", "dspark") == 130
    for name in ("config.json", "model.safetensors"):
        assert (folder / name).read_bytes() == (trained / name).read_bytes()


@wide
def test_no_answer_and_no_row_of_a_prompt_is_lost(target, tmp_path, monkeypatch, capfd):
    """The prompts share whole blocks, the writer is always behind, and the disk is full once."""

    def slow_write(*args, write=Spool.write):
        time.sleep(0.01)
        write(*args)

    prompts = tmp_path / "prompts.txt"
    prompts.write_text("\n".join("w5 w6 " * 35 + f"w{n}" for n in range(4, 20)))
    options = ["--prompts", str(prompts), "--epochs", "1", "--max-answer-tokens", "4"]
    with monkeypatch.context() as patch:
        patch.setattr(Spool, "_held", lambda _: 2**70)
        with pytest.raises(SystemExit, match="free the disk"):
            train(target, tmp_path / "out", *options)

    monkeypatch.setattr(sample_writer, "MAX_QUEUED_BYTES", -1)
    monkeypatch.setattr(Spool, "write", slow_write)
    assert train(target, tmp_path / "out", *options) == 0
    lengths = [sample.prompt_length for sample in pool_of(tmp_path / "out").values()]
    assert len(lengths) == 16 and len(set(lengths)) == 1 and lengths[0] > 71


def test_the_engine_has_its_cards_and_ends_before_training(target, tmp_path, monkeypatch):
    @contextmanager
    def running_engine(config, engine_args, workload):
        events.append(engine_args["tensor_parallel_size"])
        yield lambda: True
        events.append("ended")

    events, device_class = [], run.device_class
    monkeypatch.setattr(answering, "running_engine", running_engine)
    monkeypatch.setattr(run, "device_class", lambda: events.append("device") or device_class())
    assert train(target, tmp_path / "out", "--tensor-parallel-size", 2) == 1  # It had no answers.
    assert events == [2, "ended", "device"] and not (tmp_path / "out" / "config.json").exists()


def test_what_the_engine_cannot_be_given_is_refused(target, tmp_path, capfd):
    for options, message in [
        (["--enable-prefix-caching"], "would leave a prompt's states unrecorded"),
        (["--model", "other"], "model is set by the run itself"),
        (["--additional-config.hpu_specdec.spool_mb", "1"], "spool_mb in additional_config is set"),
        (["--enable-prompt-embeds"], "does not support prompt embeddings"),
        (["--sync-steps", 5], "sync_steps needs --with-decode"),
    ]:
        assert train(target, tmp_path / "out", *options) == 1
        assert message in capfd.readouterr().err
    with pytest.raises(SystemExit):
        train(target, tmp_path / "out", "--no-such-option")
    assert "unrecognized arguments: --no-such-option" in capfd.readouterr().err


def test_a_folder_is_not_mixed_or_overwritten(target, trained, head_folder, capfd):
    assert train(target, trained, "--seed", "5") == 1
    assert "started with another --seed (0, not 5)" in capfd.readouterr().err
    assert train(target, trained, "--max-model-len", "64") == 1
    assert "started with another --max-model-len (128, not 64)" in capfd.readouterr().err
    assert train(target, head_folder) == 1
    assert "holds files but no training run" in capfd.readouterr().err


def test_a_later_format_is_refused(target, trained, tmp_path, capfd):
    folder = shutil.copytree(trained, tmp_path / "head")
    write_tensors(folder / "work" / "checkpoint.safetensors", {}, version=3)
    assert train(target, folder) == 1
    assert "checkpoint.safetensors has format version 3" in capfd.readouterr().err
    (folder / "work" / "run.json").write_text('{"version": 3}')
    assert train(target, folder) == 1
    assert "run.json has format version 3" in capfd.readouterr().err


def test_a_bad_prompt_file_stops_the_run_first(target, tmp_path, capfd):
    (tmp_path / "a.jsonl").write_text('"fine"\n{"prompt": ')
    assert train(target, tmp_path / "out", "--prompts", str(tmp_path / "a.jsonl")) == 1
    assert "line 2" in capfd.readouterr().err
    assert not (tmp_path / "out").exists()


def test_a_prompt_that_the_template_refuses_fails_first_and_can_be_mended(target, tmp_path, capfd):
    strict = shutil.copytree(target, tmp_path / "target")
    (strict / "chat_template.jinja").write_text(
        "{{ raise_exception('no w9') if 'w9' in messages[0].content else messages[0].content }}"
    )
    prompts = tmp_path / "prompts.txt"
    for text, status in [("w4\nw9", 1), ("w4\nw8", 0)]:
        prompts.write_text(text)
        options = ["--prompts", str(prompts), "--max-answer-tokens", "4"]
        assert train(strict, tmp_path / "out", *options) == status
    assert "prompt 2: the chat template says: no w9" in capfd.readouterr().err
