"""`hpu-specdec train`, from prompts to a head that speeds the target up."""

import shutil

import pytest
import torch
from safetensors.torch import load_file
from vllm import EngineArgs
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader import get_model

from hpu_specdec.cli import main
from hpu_specdec.prompts import read_prompts
from hpu_specdec.training import generation, trainer
from hpu_specdec.training.files import read_samples, read_tensors, write_tensors
from hpu_specdec.training.head import head_config, new_head
from hpu_specdec.training.objective import unroll
from tests.support.engine import Answer, Engine, assert_drafts, prompt, speculation
from tests.support.reference import Head, assert_greedy, run_target

OPTIONS = ["--tokens", "5000", "--max-answer-tokens", "32", "--draft-vocab-size", "90"]
OPTIONS += ["--epochs", "12", "--learning-rate", "0.03"]


@pytest.fixture(autouse=True, scope="module")
def small_batches():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(generation, "_CONCURRENCY", 12)
        patch.setattr(generation, "MAX_PROMPT_TOKENS", 96)
        patch.setattr(trainer, "_BATCH_TOKENS", 256)
        yield


def train(target, folder, *options):
    return main(["train", str(target), "--output", str(folder), *OPTIONS, *options])


@pytest.fixture(scope="module")
def trained(target, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    assert train(target, folder) == 0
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


def test_samples_are_the_targets_own_answers_and_states(target, trained):
    samples = read_samples(trained / "work")
    assert sum(sample.answer_length for sample in samples) >= 5000
    assert len({tuple(sample.tokens.tolist()) for sample in samples}) > 0.9 * len(samples)
    for sample in samples[::20]:
        tokens, split = sample.tokens.tolist(), sample.prompt_length
        assert tokens[0] == 2 and tokens[split - 2 : split] == [1, 3], "the chat template"
        assert_greedy(target, [Answer("", tokens[:split], tokens[split:])])
        for found, taps in [(sample.features, (2, 4, 5, 8)), (sample.final, ())]:
            expected, _ = run_target(target, sample.tokens[None, :-1], taps)
            torch.testing.assert_close(found.float(), expected[0], atol=1e-4, rtol=2**-8)


def test_the_head_is_accepted_on_new_prompts(target, trained):
    engine = Engine(target, speculation(trained), enforce_eager=True)
    answers = engine.run([prompt(n) for n in (5, 20, 30, 50)], 32)
    assert_drafts(Head.load(target, trained), answers)
    bursts = [burst for answer in answers for burst in answer.bursts[1:-1]]
    assert sum(bursts) / len(bursts) > 1.4


def test_training_sees_what_serving_will(target, trained):
    """Each unrolled step equals the reference's draft from the same row."""
    reference = Head.load(target, trained)
    sample = max(read_samples(trained / "work"), key=lambda sample: sample.answer_length)
    weights, facts = read_tensors(trained / "work" / "target.safetensors")
    head = new_head(head_config(facts["config"], 90), facts["config"], weights, [sample])
    head.load_state_dict(reference.tensors, strict=False)
    finals = unroll(head.requires_grad_(False), sample, steps=3)

    row = len(sample.tokens) - 5
    hidden = reference.fuse(sample.features.float())[None, : row + 1]
    for step, final in enumerate(finals):
        logits, out = reference.forward(sample.tokens[None, 1 : row + step + 2], hidden)
        torch.testing.assert_close(
            head.lm_head(final[row + 1 - sample.prompt_length]), logits[0, -1], atol=1e-3, rtol=1e-3
        )
        hidden = torch.cat([hidden, out[:, -1:]], 1)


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
    features = run_target(target, tokens[None, :-1], reference.taps)[0]
    with torch.no_grad():
        final, _ = stock(tokens[1:], torch.arange(11), stock.combine_hidden_states(features[0]))
        logits = stock.compute_logits(final)[:, reference.token_ids]
    expected, _ = reference.forward(tokens[None, 1:], reference.fuse(features))
    torch.testing.assert_close(logits, expected[0], atol=1e-3, rtol=1e-3)


def test_an_interrupted_run_ends_as_an_unbroken_one(target, tmp_path, monkeypatch, capsys):
    prompts = tmp_path / "prompts.txt"
    prompts.write_text("\n".join(f"w{n} w{n + 1}" for n in range(4, 34)))
    options = ["--prompts", str(prompts), "--epochs", "3"]
    broken, whole = tmp_path / "broken", tmp_path / "whole"
    monkeypatch.setattr(generation, "_SHARD", 10)
    monkeypatch.setattr(trainer, "_SAVE_SECONDS", -1)

    with monkeypatch.context() as patch:
        interrupt_after(patch, generation, "write_samples", 1)
        assert train(target, broken, *options) == 130
    assert "Run the same command to go on" in capsys.readouterr().err
    assert len(read_samples(broken / "work")) == 10

    with monkeypatch.context() as patch:
        submitted = interrupt_after(patch, generation.Generator, "_submit", None)
        interrupt_after(patch, trainer.Trainer, "train_step", 4)
        assert train(target, broken, *options) == 130
    assert len(submitted) == 20
    assert [sample.number for sample in read_samples(broken / "work")] == list(range(30))

    shutil.copytree(broken, whole, ignore=shutil.ignore_patterns("trainer.*"))
    steps = interrupt_after(monkeypatch, trainer.Trainer, "train_step", None)
    assert train(target, whole, *options) == 0
    total = len(steps)
    assert train(target, broken, *options) == 0
    assert len(steps) == 2 * total - 4
    first, second = (load_file(folder / "model.safetensors") for folder in (broken, whole))
    torch.testing.assert_close(first, second, atol=0, rtol=0)


def test_a_folder_is_not_mixed_or_overwritten(target, trained, head_folder, capsys):
    assert train(target, trained, "--seed", "5") == 1
    assert "started with another --seed (0, not 5)" in capsys.readouterr().err
    assert train(target, head_folder) == 1
    assert "holds files but no training run" in capsys.readouterr().err


def test_a_later_format_is_refused(tmp_path):
    write_tensors(tmp_path / "samples-0.safetensors", {}, version=2)
    with pytest.raises(ValueError, match="format version 2"):
        read_samples(tmp_path)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.txt", "Caf\xe9?\n{braces}\n".encode()),
        ("a.txt", "\r\nCaf\xe9? \r\n\r\n{braces}".encode("utf-8-sig")),
        ("a.txt", "Caf\xe9?\r{braces}\r".encode("utf-16")),
        ("a.txt", b'{"prompt": "Caf\\u00e9?"}\n"{braces}"'),
        (
            "a.JSONL",
            b'{"turns": ["Caf\\u00e9?", "And?"]}\n{"messages": [{"role": "user", "content": '
            b'"{braces}"}, {"role": "Assistant", "content": "Yes."}]}\n',
        ),
    ],
)
def test_prompt_files(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    expected = [[{"role": "user", "content": text}] for text in ("Caf\xe9?", "{braces}")]
    assert read_prompts(tmp_path / name) == expected


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"\n \n", "holds no prompts"),
        (b'"fine"\n\n{"prompt": ', "line 3: not one whole JSON value"),
        (b'{"question": "Why?"}', 'line 1: expected a string, or an object with text in "prompt"'),
        (b'{"messages": ["Why?"]}', "line 1: each message needs"),
        (b'"fine"\n"caf\xe9"', "line 2: not Unicode text"),
    ],
)
def test_bad_prompt_files(target, tmp_path, capsys, data, message):
    (tmp_path / "a.jsonl").write_bytes(data)
    assert train(target, tmp_path / "out", "--prompts", str(tmp_path / "a.jsonl")) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_a_prompt_that_the_template_refuses_fails_first_and_can_be_mended(target, tmp_path, capsys):
    strict = shutil.copytree(target, tmp_path / "target")
    (strict / "chat_template.jinja").write_text(
        "{{ raise_exception('no w9') if 'w9' in messages[0].content else messages[0].content }}"
    )
    prompts = tmp_path / "prompts.txt"
    for text, status in [("w4\nw9", 1), ("w4\nw8", 0)]:
        prompts.write_text(text)
        assert train(strict, tmp_path / "out", "--prompts", str(prompts), "--epochs", "1") == status
    assert "prompt 2: the chat template says: no w9" in capsys.readouterr().err
