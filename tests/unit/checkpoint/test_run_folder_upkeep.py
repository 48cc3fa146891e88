import json
import os

import pytest

from mm_rl import files
from mm_rl.checkpoint.run_folder import checkpoints_in, claim_run_folder, weights_in
from mm_rl.errors import InputError


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_a_new_folder_appears_only_when_it_is_whole(tmp_path):
    with files.new_folder(tmp_path / "out") as draft:
        (draft / "first").touch()
        assert not (tmp_path / "out").exists()
    with pytest.raises(KeyboardInterrupt), files.new_folder(tmp_path / "out") as draft:
        (draft / "second").touch()
        raise KeyboardInterrupt
    assert (names(tmp_path), names(tmp_path / "out")) == (["out"], ["first"])

    (tmp_path / "out.partial/left by a killed writer").mkdir(parents=True)
    with files.new_folder(tmp_path / "out") as draft:
        (draft / "third").touch()
    assert (names(tmp_path), names(tmp_path / "out")) == (["out"], ["third"])


def test_a_failed_write_keeps_the_old_text(tmp_path, monkeypatch):
    def fail(_):
        raise OSError("No space left on device")

    files.write_text(tmp_path / "file", "old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="No space"):
        files.write_text(tmp_path / "file", "new")
    assert (tmp_path / "file").read_text() == "old"


def test_two_runs_cannot_share_a_folder_but_one_may_follow_another(tmp_path):
    with claim_run_folder(tmp_path) as first:
        with pytest.raises(InputError, match="Another run is using"), claim_run_folder(tmp_path):
            pass
        # The refused claim must not have released the lock.
        with pytest.raises(InputError, match="Another run is using"), claim_run_folder(tmp_path):
            pass
    with claim_run_folder(tmp_path) as second:
        assert second.run_id == first.run_id


def test_another_programs_checkpoints_are_left_alone(tmp_path):
    (tmp_path / "iter_0000050").mkdir()
    with pytest.raises(InputError, match="is not an mm_rl run"), claim_run_folder(tmp_path):
        pass
    assert names(tmp_path) == ["iter_0000050"]


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "run.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(InputError, match="format version 99"), claim_run_folder(tmp_path):
        pass


def test_unfinished_checkpoints_are_never_chosen_and_the_next_run_removes_them(tmp_path):
    with claim_run_folder(tmp_path) as run:
        with pytest.raises(InputError, match="no checkpoint yet"):
            weights_in(tmp_path)
        for name in ("iter_0000009", "iter_0000010", "iter_0000011.partial", "iter_0000003.old.partial", "hf.partial"):
            (tmp_path / name).mkdir()
        assert run.latest() == weights_in(tmp_path) == tmp_path / "iter_0000010"
    with claim_run_folder(tmp_path):
        assert not list(tmp_path.glob("*.partial"))
        assert list(checkpoints_in(tmp_path)) == [9, 10]


@pytest.mark.parametrize(
    ("keep_last", "best", "left"),
    [(2, None, [30, 40]), (1, 10, [10, 40]), (2, 40, [30, 40]), (0, 10, [10, 20, 30, 40]), (9, None, [10, 20, 30, 40])],
)
def test_pruning_keeps_the_newest_and_the_best(tmp_path, keep_last, best, left):
    with claim_run_folder(tmp_path) as run:
        for iteration in (10, 20, 30, 40):
            (run.checkpoint(iteration) / "content").mkdir(parents=True)
        run.prune(keep_last, best)
    assert sorted(tmp_path.glob("iter_*")) == [run.checkpoint(iteration) for iteration in left]
