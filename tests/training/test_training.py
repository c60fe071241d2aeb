"""`hpu-specdec train`, from prompts to a head that speeds the target up."""

import multiprocessing
import shutil
import time

import pytest
import torch
from safetensors.torch import load_file
from vllm import EngineArgs
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader import get_model

from hpu_specdec.cli import main
from hpu_specdec.devices import device_class
from hpu_specdec.online import sample_writer
from hpu_specdec.online.spool import Spool, waiting
from hpu_specdec.online.tensorfiles import read_tensors, write_tensors
from hpu_specdec.training import config as cli_config
from hpu_specdec.training import feeder, offline, trainer
from hpu_specdec.training.config import OfflineConfig
from hpu_specdec.training.offline import read_shards
from hpu_specdec.training.samples import micro_batches
from tests.support.engine import Answer, Engine, assert_drafts, prompt, speculation
from tests.support.reference import Head, assert_greedy, run_target
from tests.training.in_process import run_engines_in_process
from tests.training.test_trainer import sample_of

OPTIONS = ["--tokens", "2000", "--max-answer-tokens", "32", "--draft-vocab-size", "90"]
OPTIONS += ["--epochs", "5", "--learning-rate", "0.03"]
OPTIONS += ["--max-num-seqs", "12", "--max-model-len", "128", "--num-gpu-blocks-override", "512"]


@pytest.fixture(autouse=True, scope="module")
def small_batches_and_no_processes():
    class SmallBatches(cli_config.OfflineConfig):
        batch_tokens: int = 256

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cli_config, "OfflineConfig", SmallBatches)
        patch.setenv("VLLM_SKIP_WARMUP", "true")
        patch.setattr(feeder, "_INVENTED_TOKENS", 16)
        run_engines_in_process(patch)
        yield


def train(target, folder, *options):
    return main(["train", str(target), "--output", str(folder), *OPTIONS, *options])


@pytest.fixture(scope="module")
def trained(target, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    assert train(target, folder, "--max-num-seqs", "96", "--enforce-eager") == 0
    return folder


def interrupt_after(monkeypatch, owner, name, calls):
    original, made = getattr(owner, name), []

    def interrupted(*args):
        if len(made) == calls:
            raise KeyboardInterrupt
        made.append(args)
        return original(*args)

    monkeypatch.setattr(owner, name, interrupted)
    return made


def write_and_stop(*args, **metadata):
    write_tensors(*args, **metadata)
    raise KeyboardInterrupt


def test_samples_are_the_targets_own_answers_and_states(target, trained):
    samples = list(read_shards(trained / "work").values())
    assert sum(sample.answer_length for sample in samples) >= 2000
    assert len({tuple(sample.tokens.tolist()) for sample in samples}) > 0.9 * len(samples)
    assert_targets_own(target, samples[::20])


def assert_targets_own(target, samples):
    assert samples
    for sample in samples:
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


def test_the_same_answers_make_a_dspark_head(target, trained, tmp_path, monkeypatch, capfd):
    """Its training is interrupted, and what the engine drafts is what the trainer would."""
    whole, broken = (shutil.copytree(trained, tmp_path / name) for name in ("whole", "broken"))
    options = ["--method", "dspark", "--epochs", "2"]
    interrupt_after(monkeypatch, feeder, "submit", 0)  # No prompt is answered again.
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

    with monkeypatch.context() as patch:
        patch.setattr(trainer, "_SAVE_SECONDS", -1)
        interrupt_after(patch, trainer.Trainer, "train_step", 3)
        assert train(target, broken, *options) == 130
    rest = interrupt_after(monkeypatch, trainer.Trainer, "train_step", None)
    assert train(target, broken, *options) == 0 and len(rest) == len(steps) - 3
    first, second = (load_file(folder / "model.safetensors") for folder in (broken, whole))
    torch.testing.assert_close(first, second, atol=0, rtol=0)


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
    prompts.write_text("\n".join(f"w{n} w{n + 1}" for n in range(4, 34)))
    options = [
        "--prompts",
        str(prompts),
        "--epochs",
        "4",
        "--max-answer-tokens",
        "12",
        "--enforce-eager",
    ]
    broken, whole = tmp_path / "broken", tmp_path / "whole"
    monkeypatch.setattr(offline, "_SHARD", 4)
    monkeypatch.setattr(trainer, "_SAVE_SECONDS", -1)

    with monkeypatch.context() as patch:
        interrupt_after(patch, feeder, "submit", 25)
        assert train(target, broken, *options) == 130
    assert "Run the same command to go on" in capfd.readouterr().err
    assert 4 < (kept := len(waiting(broken / "work" / "spool"))) < 25

    with monkeypatch.context() as patch:  # Between writing a shard and deleting its samples.
        patch.setattr(offline, "write_tensors", write_and_stop)
        assert train(target, broken, *options) == 130

    with monkeypatch.context() as patch:
        submitted = interrupt_after(patch, feeder, "submit", None)
        interrupt_after(patch, trainer.Trainer, "train_step", 4)
        assert train(target, broken, *options) == 130
    assert len(submitted) == 30 - kept
    assert list(read_shards(broken / "work")) == list(range(30))

    shutil.copytree(broken, whole, ignore=shutil.ignore_patterns("trainer.*"))
    steps = interrupt_after(monkeypatch, trainer.Trainer, "train_step", None)
    assert train(target, whole, *options) == 0
    total = len(steps)
    assert train(target, broken, *options) == 0
    assert len(steps) == 2 * total - 4
    first, second = (load_file(folder / "model.safetensors") for folder in (broken, whole))
    torch.testing.assert_close(first, second, atol=0, rtol=0)


def test_no_answer_and_no_row_of_a_prompt_is_lost(target, tmp_path, monkeypatch, capfd):
    """The prompts share whole blocks, the writer is always behind, and the disk is full once."""

    def slow_write(*args, write=Spool.write):
        time.sleep(0.01)
        write(*args)

    prompts = tmp_path / "prompts.txt"
    prompts.write_text("\n".join("w5 w6 " * 35 + f"w{n}" for n in range(4, 20)))
    options = ["--prompts", str(prompts), "--epochs", "1", "--max-answer-tokens", "4"]
    options += ["--enforce-eager"]
    with monkeypatch.context() as patch:
        patch.setattr(Spool, "_held", lambda _: 2**70)
        with pytest.raises(SystemExit, match="free the disk"):
            train(target, tmp_path / "out", *options)

    monkeypatch.setattr(sample_writer, "MAX_QUEUED_BYTES", -1)
    monkeypatch.setattr(Spool, "write", slow_write)
    assert train(target, tmp_path / "out", *options) == 0
    lengths = [sample.prompt_length for sample in read_shards(tmp_path / "out" / "work").values()]
    assert len(lengths) == 16 and len(set(lengths)) == 1 and lengths[0] > 71


@pytest.mark.wide
@pytest.mark.parametrize("ranks", [1, 2])
def test_the_engines_process_ends_before_training(target, tmp_path, monkeypatch, ranks):
    def take_device():
        running.append(multiprocessing.active_children())
        return device_class()

    short = ["--max-num-seqs", "2", "--max-answer-tokens", "6", "--enforce-eager"]
    running, others = [], multiprocessing.active_children()
    monkeypatch.setattr(offline, "feeding", feeder.feeding)
    monkeypatch.setattr(offline, "device_class", take_device)
    monkeypatch.setattr(cli_config, "OfflineConfig", OfflineConfig)  # A process must import it.
    arguments = ["train", "--tensor-parallel-size", ranks, target, "--output", tmp_path, *OPTIONS]
    assert main([*map(str, arguments), "--tokens", "20", "--epochs", "1", *short]) == 0
    assert running == [others]
    assert_targets_own(target, read_shards(tmp_path / "work").values())


def test_what_the_engine_cannot_be_given_is_refused(target, tmp_path, capfd):
    for options, message in [
        (["--enable-prefix-caching"], "would leave a prompt's states unrecorded"),
        (["--model", "other"], "model is set by the run itself"),
        (["--additional-config.hpu_specdec.spool_mb", "1"], "spool_mb in additional_config is set"),
        (["--enable-prompt-embeds"], "does not support prompt embeddings"),
    ]:
        assert train(target, tmp_path, *options) == 1
        assert message in capfd.readouterr().err
    with pytest.raises(SystemExit):
        train(target, tmp_path, "--no-such-option")
    assert "unrecognized arguments: --no-such-option" in capfd.readouterr().err


def test_a_checkpoint_without_feature_scales_is_taken_to_have_ones(target, trained, tmp_path):
    folder = shutil.copytree(trained, tmp_path / "head")
    tensors, facts = read_tensors(trained / "work" / "trainer.safetensors")
    kept = {name: tensor for name, tensor in tensors.items() if "fc_norm" not in name}
    write_tensors(folder / "work" / "trainer.safetensors", kept, **facts)
    assert train(target, folder) == 0
    before, after = (load_file(path / "model.safetensors") for path in (trained, folder))
    assert after["fc_norm.0.weight"].eq(1).all() and after["fc.weight"].equal(before["fc.weight"])


def test_a_folder_is_not_mixed_or_overwritten(target, trained, head_folder, capfd):
    assert train(target, trained, "--seed", "5") == 1
    assert "started with another --seed (0, not 5)" in capfd.readouterr().err
    assert train(target, trained, "--max-model-len", "64") == 1
    assert "started with another --max-model-len (128, not 64)" in capfd.readouterr().err
    assert train(target, head_folder) == 1
    assert "holds files but no training run" in capfd.readouterr().err


def test_a_later_format_is_refused(tmp_path):
    write_tensors(tmp_path / "samples-0.safetensors", {}, version=2)
    with pytest.raises(ValueError, match="format version 2"):
        read_shards(tmp_path)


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
        options = ["--prompts", str(prompts), "--max-answer-tokens", "4", "--enforce-eager"]
        assert train(strict, tmp_path / "out", *options) == status
    assert "prompt 2: the chat template says: no w9" in capfd.readouterr().err
