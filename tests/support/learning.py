"""Looking at what an engine has captured, and giving it new heads."""

import threading
import time
from dataclasses import replace

import torch

from hpu_specdec.online.spool import read_recorded, waiting
from tests.support.checkpoints.reference import run_target


def settings(**ours):
    ours = {name: value if isinstance(value, int) else str(value) for name, value in ours.items()}
    return {"additional_config": {"hpu_specdec": ours}}


def until(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it did not happen"
        time.sleep(0.05)
    return found


def catch_up(worker):
    """Wait for the thread that writes the spool."""
    if worker.recorder is not None:
        worker.recorder.writer._jobs.put((done := threading.Event()).set)
        assert done.wait(60)


def take_samples(engine, spool):
    engine.llm.collective_rpc(catch_up)
    samples = [read_recorded(path) for path in waiting(spool)]
    for path in waiting(spool):
        path.unlink()
    return samples


def assert_captured(target, samples, answers, aux_layer_ids=(2, 4, 5)):
    """One sample for each answer that the target read any of, with a plain pass's states."""
    answers = [answer for answer in answers if len(answer.tokens) > 1]
    texts = [sample.tokens.tolist() for sample in samples]
    assert answers and sorted(texts) == sorted(a.prompt + a.tokens for a in answers)
    for sample, text in zip(samples, texts, strict=True):
        rows, read = len(sample.final), sample.tokens[None, :-1].long()
        own = [len(a.prompt) for a in answers if a.prompt + a.tokens == text]
        assert sample.loss_mask.tolist() == [p >= own[0] for p in range(len(text) - 1)][-rows:]
        assert rows >= len(text) - own[0], "the whole completion, and the row before it"
        for found, layers in [(sample.aux_hidden_states, aux_layer_ids), (sample.final, ())]:
            expected = run_target(target, read, layers)[0][0, -rows:]
            torch.testing.assert_close(found.float(), expected, atol=1e-4, rtol=2**-8)


def other_head(head):
    """Of the same shapes, with another vocabulary, and right about as often."""
    order = torch.arange(len(head.token_ids)).roll(7)
    tensors = dict(head.tensors)
    tensors["d2t"] = head.token_ids[order] - torch.arange(len(order))
    tensors["lm_head.weight"] = tensors["lm_head.weight"][order]
    for name in ("fc.weight", "layers.0.self_attn.k_proj.weight", "layers.0.mlp.down_proj.weight"):
        noise = torch.randn(tensors[name].shape, generator=torch.manual_seed(2))
        tensors[name] = tensors[name] + 0.3 * tensors[name].std() * noise
    # As a trainer stores it, which the CPU then holds in another form than the first head.
    tensors = {n: t.bfloat16().float() if t.is_floating_point() else t for n, t in tensors.items()}
    return replace(head, tensors=tensors)
