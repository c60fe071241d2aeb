"""A spool loses no sample, and a damaged file of a spool or a trainer is refused by its name."""

import errno
import os
import shutil
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

from hpu_specdec.online.spool import RecordedRequest, Spool, read_recorded, read_source, waiting
from hpu_specdec.online.tensorfiles import remove_leftovers, write_tensors
from hpu_specdec.training.config import TrainConfig, read_train_config
from hpu_specdec.training.data.answers import read_progress
from hpu_specdec.training.data.pool import Pool, PoolState
from hpu_specdec.training.metrics import Metrics

SOURCE = {"target": "a", "method": "eagle", "draft": "b"}
STATES = torch.ones(3, 2, dtype=torch.bfloat16)
SAMPLE = RecordedRequest(torch.arange(4), torch.arange(3) > 0, STATES, STATES, [], 1, 1)
MODEL = SimpleNamespace(
    head=SimpleNamespace(config=SimpleNamespace(aux_layer_ids=[], aux_hidden_size=2)),
    target_vocab=4,
)
DEEP = "[" * 5000 + "]" * 5000


def fill(folder, samples):
    spool = Spool(folder, 2**20, SOURCE)
    for _ in range(samples):
        spool.write(SAMPLE)
    return spool


def open_pool(folder):
    return Pool(folder, 2**30, MODEL, PoolState())


@pytest.mark.parametrize("made_by_hand", [False, True])
def test_a_deleted_spool_is_made_again(tmp_path, made_by_hand):
    spool = fill(folder := tmp_path / "spool", 1)
    shutil.rmtree(folder)
    if made_by_hand:
        folder.mkdir()
        folder.chmod(0o755)
    spool.write(SAMPLE)
    assert folder.stat().st_mode & 0o777 == 0o700 and read_source(folder) == SOURCE
    assert [read_recorded(path).tokens.tolist() for path in waiting(folder)] == [[0, 1, 2, 3]]


def test_a_public_folder_in_the_place_of_a_spool_gets_no_sample(tmp_path):
    spool = fill(folder := tmp_path / "spool", 0)
    (folder / "source.json").rename(folder / "notes")
    folder.chmod(0o755)
    with pytest.raises(OSError, match="others can open it"):
        spool.write(SAMPLE)
    assert not waiting(folder)


@pytest.mark.parametrize("other_disk", [False, True])
def test_a_kill_at_any_point_of_the_intake_loses_no_sample(tmp_path, other_disk):
    """The trainer is stopped after its first operation on a file, then its second, and so on."""

    def stopping(operation):
        def run(*args, **options):
            crosses = operation is rename and Path(args[0]).parent != Path(args[1]).parent
            if other_disk and crosses:
                raise OSError(errno.EXDEV, "Invalid cross-device link")
            operation(*args, **options)
            if next(operations) == last:
                raise KeyboardInterrupt

        return run

    rename = os.rename
    for last in count():
        spool, pool, operations = tmp_path / f"spool{last}", tmp_path / f"pool{last}", count()
        fill(spool, 3)
        with pytest.MonkeyPatch.context() as patch:
            for name in ("rename", "replace", "unlink", "fsync"):
                patch.setattr(os, name, stopping(getattr(os, name)))
            try:
                open_pool(pool).collect(spool, 100)
                break
            except KeyboardInterrupt:
                remove_leftovers(pool)
        (restarted := open_pool(pool)).collect(spool, 100)
        assert restarted.state.samples == len(waiting(pool)) == 3 and not waiting(spool)
        assert restarted.counts.tolist() == [len(restarted.state.uses)] * 4
        assert {path.stat().st_mode & 0o777 for path in waiting(pool)} == {0o600}
    assert last >= 3


def test_the_trainer_outlives_a_spool_that_is_deleted_as_it_reads(tmp_path, monkeypatch):
    fill(spool := tmp_path / "spool", 2)
    pool, listed = open_pool(tmp_path / "pool"), waiting(spool)
    listed[0].unlink()
    monkeypatch.setattr("hpu_specdec.training.data.pool.waiting", lambda _: listed)
    pool.collect(spool, 100)
    assert pool.state.samples == 1


@pytest.mark.parametrize("text", ["", "[]", DEEP, '{"version": 1, "target": 5}'], ids=len)
def test_damaged_json_is_named(tmp_path, text):
    config = TrainConfig(target="a", output=tmp_path)
    config.work.mkdir()
    for path, read in [
        (tmp_path / "source.json", lambda: read_source(tmp_path)),
        (config.work / "engine.json", lambda: read_progress(config)),
        (tmp_path / "metrics.jsonl", lambda: Metrics(tmp_path, 0)),
    ][: 3 if text else 2]:  # A run that has taken no step has no metrics.
        path.write_text(text)
        with pytest.raises(ValueError, match=str(path)):
            read()
        assert path.read_text() == text


def test_a_damaged_sample_is_named(tmp_path):
    save_file({"final": STATES}, tmp_path / "deep", {"hpu_specdec": DEEP})
    write_tensors(tmp_path / "other", {"weight": STATES})
    for path in (tmp_path / "deep", tmp_path / "other"):
        with pytest.raises(ValueError, match=str(path)):
            read_recorded(path)


def aliases(level):
    lines = (f"  k{n + 1}: &k{n + 1} {level % ', '.join([f'*k{n}'] * 9)}" for n in range(5))
    return "\n".join(["engine:", "  k0: &k0 {a: 1}", *lines])


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (f"seed: {'[' * 900}{']' * 900}", "nested too deeply"),
        (aliases("[%s]") + "\nseed: *k5", "limit is 12 aliases"),
        (aliases("{<<: [%s]}"), "limit is 12 aliases"),
        ("seed: &itself {a: *itself}", "for seed"),
        (f"seed: {'x' * 5000}", "'xxx.* for seed"),
        ("prompts: ~no-such-user/x", "prompts is '~no-such-user/x'"),
        (f"draft: {'x' * 5000}", "draft is .* too long"),
        ("seed: !!bool x", "does not fit its type"),
        # A library of vLLM's, once imported, makes PyYAML read every date as text.
        ("seed: !!timestamp x", "(does not fit its type|'x' for seed)"),
        ("seed: 2024-13-45", "(does not fit its type|'2024-13-45' for seed)"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_settings_file_is_named_in_a_short_error(tmp_path, text, complaint):
    (path := tmp_path / "run.yaml").write_text(text)
    with pytest.raises(ValueError, match=f"{path}.*{complaint}") as caught:
        read_train_config(path, {"target": "a", "output": "out"})
    assert len(str(caught.value)) < 400
