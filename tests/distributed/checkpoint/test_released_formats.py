"""Run folders as released versions wrote them. Never change one; a new format version adds a folder."""

import shutil
from pathlib import Path

import pytest
import torch
from support.runs import column, exported

import mm_rl
from mm_rl.checkpoint.convert import hf_tensors
from mm_rl.checkpoint.formats import open_weights
from mm_rl.models.families import read_architecture

RELEASED = Path(__file__).parents[2] / "checkpoint/released"


@pytest.mark.parametrize("version", [path.name for path in sorted(RELEASED.iterdir())])
def test_it_opens_whole_and_resumes(version, on_shared_workers, tmp_path, monkeypatch):
    on_shared_workers()
    # v2, which has adapters, and v3, which has a critic, start from v1's export.
    monkeypatch.chdir(home := shutil.copytree(RELEASED, tmp_path / "released") / version)
    run, model = home / "run", read_architecture(home / "run/hf")
    before = dict(hf_tensors(open_weights(run / "iter_0000001", model), model))
    torch.testing.assert_close(before, exported(run), atol=0, rtol=0)
    rewards = column(run, "reward/mean")

    paths = {
        "actor_config.load": home.parent / "v1/run/hf",
        "actor_config.save": run,
        "megatron_training.data_path": home / "rows.jsonl",
    }
    overrides = ["megatron_training.train_iters=2", *(f"{key}={path}" for key, path in paths.items())]
    mm_rl.train(mm_rl.load_config(run / "config.yaml", overrides))
    assert column(run, "reward/mean")[:1] == rewards
    assert column(run, "train/optimizer_steps") == [1, 2]
    assert column(run, "critic/optimizer_steps") == ([1, 2] if version == "v3" else [])
    name = "model.layers.0.mlp.down_proj.weight"
    assert not torch.equal(exported(run)[name], before[name])
