"""An engine that captures its states and takes new weights, as it speculates."""

import json
import logging
import os
import stat
import threading
import time

import pytest
import torch
from safetensors.torch import load_file, save_file

from hpu_specdec.online import sample_writer, swap
from hpu_specdec.online import spool as spool_module
from hpu_specdec.online.spool import waiting
from hpu_specdec.online.tensorfiles import checksum, write_tensors
from tests.support import edges
from tests.support.checkpoints.models import save_head
from tests.support.checkpoints.reference import assert_greedy
from tests.support.devices import DEVICE, wide_on_sim
from tests.support.engine import Engine, assert_drafts, prompt, speculation
from tests.support.learning import (
    assert_captured,
    other_head,
    settings,
    take_samples,
    until,
)
from tests.support.streams import Client

pytestmark = wide_on_sim


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("learning")
    return root / "spool", root / "watched"


@pytest.fixture(scope="module")
def shared_engine(target, head_folder, folders):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(swap, "POLL_SECONDS", 0.05)
        ours = settings(spool=folders[0], watch=folders[1], spool_mb=1)
        engine = Engine(target, speculation(head_folder), warm=True, **edges.TIGHT, **ours)
        yield engine


@pytest.fixture
def engine(shared_engine, folders, head_folder):
    assert load(shared_engine, head_folder)["loaded"]
    shared_engine.run([prompt(1)], 1)  # The scheduler hears of that swap.
    take_samples(shared_engine, folders[0])
    yield shared_engine
    stats = shared_engine.stats
    assert stats["captures_after_warmup"] == stats["compilations_after_warmup"] == 0


@pytest.fixture
def spool(folders, monkeypatch):
    monkeypatch.setattr(spool_module, "_RESCAN_SECONDS", 0)
    return folders[0]


def load(engine, folder):
    return engine.llm.collective_rpc("hpu_specdec_load_draft", args=(str(folder),))[0]


@pytest.mark.parametrize("edge", edges.EDGES if DEVICE != "sim" else edges.EDGES[3:6])
def test_captured_states_equal_a_plain_pass(engine, spool, target, edge):
    answers = edge(engine)
    assert_captured(target, take_samples(engine, spool), answers)
    assert (
        engine.worker.recorder.writer._held_bytes == 0
        and not engine.worker.recorder.writer._recordings
    )


def test_a_sample_counts_its_accepted_and_rejected_drafts(engine, spool):
    [answer] = engine.run([prompt(70)], 50)
    [sample] = take_samples(engine, spool)
    assert set(answer.bursts[1:]) >= {1, 4} and len(sample.final) == 119
    assert sample.verifies == len(answer.bursts) - 1
    assert 0 <= sample.accepted + sample.verifies - 49 < 4, "only the last burst may be cut"


def test_a_cache_hit_leaves_out_the_rows_that_were_not_computed(engine, spool):
    engine.run([prompt(40)], 5)
    assert engine.run([prompt(40)], 5)[0].cached == 32
    assert [len(sample.final) for sample in take_samples(engine, spool)] == [44, 44 - 32]


def test_a_preempted_request_keeps_the_rows_that_it_then_finds_in_the_cache(engine, spool):
    answers = edges.preemption(engine)
    found = sorted(len(sample.final) + 1 for sample in take_samples(engine, spool))
    assert found == sorted(len(answer.prompt + answer.tokens) for answer in answers)


def test_stops_aborts_and_requests_that_opt_out(engine, spool, target):
    [whole] = engine.run([prompt(9)], 30, extra_args={"hpu_specdec_capture": 0})
    inside = next(sum(whole.bursts[:n]) for n, burst in enumerate(whole.bursts) if burst > 2)
    stopped = engine.run([prompt(9)], 30, stop_token_ids=[whole.tokens[inside]])
    answers = [engine.add(prompt(5), 60), engine.add(prompt(120), 5)]
    engine.step(3)
    for answer in answers:
        engine.abort(answer)
    engine.drain()
    assert len(answers[0].tokens) > 1 and not answers[1].tokens
    assert_captured(target, take_samples(engine, spool), stopped + answers)


@pytest.mark.parametrize(
    ("values", "captured"),
    [
        ([0, False, "False", "no", "off", "", [0], None, "0.0", 2, "maybe"], False),
        ([1, True, "1", "True", "yes", "on"], True),
    ],
)
def test_only_a_clear_yes_is_captured(engine, spool, values, captured):
    for key in ("hpu_specdec_capture", "HPU-specdec-capture"):
        for value in values:
            engine.run([prompt(3)], 3, extra_args={key: value})
            assert len(take_samples(engine, spool)) == captured, (key, value)


@pytest.mark.parametrize("wishes", [(0, 1, 1), (1, 0, 1), (1, 1, 0), (1, 1, 1)])
def test_one_piece_of_streamed_input_opts_out_for_all(engine, spool, wishes):
    client = Client(engine)
    for wish in wishes:
        client.send("stream", prompt(5), 4, extra_args={"hpu_specdec_capture": wish})
    client.run()
    client.close()
    assert len(take_samples(engine, spool)) == all(wishes)


def test_the_spool_is_private_and_capped(engine, spool, target):
    dropped = engine.stats["samples_dropped"]
    (filler := spool / "filler").write_bytes(bytes(2**20 - 30_000))
    answers = engine.run([prompt(n) for n in (20, 21, 22)], 20)
    until(lambda: engine.stats["samples_dropped"] == dropped + 2, 20)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (spool, *waiting(spool))] == [
        0o700,
        0o600,
    ]
    assert sum(path.stat().st_size for path in spool.iterdir()) <= 2**20
    filler.unlink()
    assert_greedy(target, answers)


def test_a_full_disk_drops_samples_and_leaves_no_part_of_one(engine, spool, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    dropped = engine.stats["samples_dropped"]
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        engine.run([prompt(9)], 5)
        assert not take_samples(engine, spool)
    assert [path.name for path in spool.iterdir()] == ["source.json"]
    engine.run([prompt(9)], 5)
    assert len(take_samples(engine, spool)) == engine.stats["samples_dropped"] - dropped == 1


@pytest.mark.parametrize("limit", ["MAX_QUEUED_BYTES", "_max_held_bytes"])
def test_steps_go_on_while_the_writer_is_stuck(engine, spool, target, monkeypatch, limit):
    monkeypatch.setattr(
        sample_writer if limit.isupper() else engine.worker.recorder.writer, limit, 30_000
    )
    dropped, stuck = engine.stats["samples_dropped"], threading.Event()
    engine.worker.recorder.writer._jobs.put(stuck.wait)
    answers = [engine.run([prompt(n)], most)[0] for n, most in [(3, 3), (50, 30)]]
    stuck.set()
    assert_captured(target, take_samples(engine, spool), answers[:1])
    assert engine.stats["samples_dropped"] == dropped + 1
    assert engine.worker.recorder.writer._held_bytes == 0


def test_a_new_server_removes_what_a_killed_one_was_writing(tmp_path):
    tmp_path.chmod(0o700)
    for name in (".tmpOlder1", ".tmpFresh1"):
        (tmp_path / name).touch()
    os.utime(tmp_path / ".tmpOlder1", (0, 0))
    spool_module.Spool(tmp_path, 1, {"target": "a model"})
    assert {path.name for path in tmp_path.iterdir()} == {".tmpFresh1", "source.json"}


def test_a_folder_that_others_can_read_is_refused(tmp_path):
    (tmp_path / "other").touch()
    tmp_path.chmod(0o755)
    with pytest.raises(ValueError, match="others can open it"):
        spool_module.Spool(tmp_path, 1, {"target": "a model"})


def test_answers_in_flight_do_not_change_and_later_drafts_do(engine, head, head_folder, tmp_path):
    def ask():
        samplings = [{}, {"temperature": 0.8, "seed": 1}, {"temperature": 1, "seed": 2, "top_k": 9}]
        return [engine.add(prompt(20, n), 40, **own) for n, own in enumerate(samplings)]

    before, new = ask(), other_head(head)
    engine.drain()
    during, heads = ask(), [save_head(new, tmp_path), head_folder]
    for folder in [*heads, *heads, heads[0]]:
        engine.step(2)
        assert engine.busy and load(engine, folder) == {"loaded": True, "error": None}
    engine.drain()
    assert [answer.tokens for answer in during] == [answer.tokens for answer in before]

    # No block that is cached holds what the old weights wrote.
    after = engine.run([prompt(20, 0)], 40)
    assert_drafts(new, after)
    with pytest.raises(AssertionError):
        assert_drafts(head, after)


def test_a_watched_folder(engine, head, folders, tmp_path):
    new, before = other_head(head), engine.stats
    data = (save_head(new, tmp_path) / "model.safetensors").read_bytes()
    folders[1].mkdir()
    (folders[1] / "model.safetensors").write_bytes(data[:-100])
    until(lambda: engine.stats["swaps_refused"] > before["swaps_refused"])
    # A trainer's starting point has passed no test.
    write_tensors(folders[1] / "model.safetensors", new.tensors, untested=True)
    time.sleep(0.5)
    assert_drafts(head, engine.run([prompt(9)]))
    (tmp_path / "model.safetensors").replace(folders[1] / "model.safetensors")
    until(lambda: engine.worker.hot_swap._staged)
    assert_drafts(new, engine.run([prompt(9)]))
    assert engine.stats["swaps"] == before["swaps"] + 1


def test_a_watched_folder_that_is_missing_is_logged(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
    swapper = swap.Swapper(None, str(tmp_path / "mistyped"))
    swapper.start()
    swapper.close()
    until(lambda: "mistyped, but there is no such folder" in caplog.text, 20)


def test_a_watched_folder_of_another_user_is_logged(tmp_path, log, monkeypatch):
    monkeypatch.setattr(swap.os, "access", lambda *_: False)  # Root may open any folder.
    swapper = swap.Swapper(None, str(tmp_path))
    swapper.close()
    swapper._watch(tmp_path)
    assert "Run the trainer as the server's user" in log.text


def flip_a_bit(path):
    tensors = load_file(path)
    write_tensors(path, tensors, sha256=checksum(tensors))
    path.write_bytes((data := path.read_bytes())[:-999] + bytes([data[-999] ^ 1]) + data[-998:])


def pickle_it(path):
    torch.save(load_file(path), path.with_name("pytorch_model.bin"))
    path.unlink()


def with_tensors(**changes):
    def change(path):
        tensors = load_file(path) | {name.replace("__", "."): t for name, t in changes.items()}
        save_file({name: t.clone() for name, t in tensors.items() if t is not None}, path)

    return change


def with_other_taps(path):
    config = json.loads(path.with_name("config.json").read_text())
    config["eagle_aux_hidden_state_layer_ids"] = [1, 2, 3]
    path.with_name("config.json").write_text(json.dumps(config))


def test_bad_checkpoints_are_refused_whole(engine, head, head_folder, tmp_path, monkeypatch):
    for number, (spoil, message) in enumerate(
        [
            (lambda path: path.write_bytes(path.read_bytes()[:5000]), "partial or corrupt"),
            (flip_a_bit, "do not match their checksum"),
            (pickle_it, "no other format is read"),
            (with_tensors(norm__weight=None), "lacks the tensor norm.weight"),
            (with_tensors(norm__weight=torch.full((64,), torch.nan)), "not finite"),
            (with_tensors(norm__weight=torch.ones(65)), "has shape [65]"),
            (with_tensors(d2t=torch.full((90,), 50)), "d2t points outside"),
            (with_other_taps, "has (1, 2, 3) for aux_layer_ids"),
        ]
    ):
        folder = save_head(other_head(head), tmp_path / str(number))
        spoil(folder / "model.safetensors")
        result = load(engine, folder)
        assert not result["loaded"] and message in result["error"]
    assert_drafts(head, engine.run([prompt(9)]))

    monkeypatch.setattr("vllm.envs.VLLM_SERVER_DEV_MODE", True, raising=False)
    assert "anyone can call this over HTTP" in load(engine, head_folder)["error"]
