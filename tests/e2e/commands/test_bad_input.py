"""Bad input ends with status 2 and one message, before any process starts."""

import shutil
import sys

import psutil
import pytest
from support.commands import RUN_DAPO, Command, write_recipe

from mm_rl.cli.main import main

MISTAKES = {
    "rl_config.clip_ratio_hihg=0.3": "Did you mean rl_config.clip_ratio_high?",
    "actor_config.tensor_model_parallel_size=3": "must be a multiple of tensor_model_parallel_size",
    "actor_config.tensor_model_parallel_size=3 rl_config.actor_resource.num_npus=3": "2 key/value heads",
    "actor_config.load=/no/such/model": "actor_config.load: /no/such/model is not a folder",
    "megatron_training.data_path=/no/such/rows.parquet": "/no/such/rows.parquet",
    "rl_config.verifier_function=[acc_for_dapoo]": "acc_for_dapo",
    "rl_config.max_prompt_length=5": "max_prompt_length",
}


@pytest.fixture
def recipe(qwen, mixed_rows, tmp_path):
    rows = shutil.copytree(mixed_rows.parent, tmp_path / "rows") / mixed_rows.name
    return write_recipe(tmp_path / "recipe.yaml", load=qwen(), data_path=rows, save=tmp_path / "run")


@pytest.mark.parametrize("overrides", MISTAKES)
def test_mistakes(recipe, overrides, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["mm-rl", "train", str(recipe), *overrides.split()])
    before = set(psutil.Process().children())
    with pytest.raises(SystemExit, match="2"):
        main()
    message = capsys.readouterr().err
    assert MISTAKES[overrides] in message[message.index("error: ") :]
    assert set(psutil.Process().children()) <= before
    assert not recipe.with_name("run").exists()


def test_an_unreadable_image_through_the_launch_script(recipe):
    (recipe.parent / "rows/1.png").write_bytes(b"\x89PNG and then nothing")
    with Command(*RUN_DAPO, recipe) as command:
        assert command.finish() == 2
        assert command.output.startswith("error: ")
        assert all(part in command.output for part in ("rows.jsonl", "3", "1.png"))
        assert "Traceback" not in command.output
