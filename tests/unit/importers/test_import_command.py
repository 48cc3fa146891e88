import sys

import pytest

from mm_rl import load_config
from mm_rl.cli.main import main

SCRIPT = """# 训练
python -m verl.trainer.main_ppo algorithm.adv_estimator=grpo actor_rollout_ref.rollout.n=2 \\
    actor_rollout_ref.model.path=/m actor_rollout_ref.actor.strategy=fsdp2
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "run.sh").write_text(SCRIPT)

    def command(*arguments):
        monkeypatch.setattr(sys, "argv", ["mm-rl", "import", *arguments])
        with pytest.raises(SystemExit) as ending:
            main()
        return ending.value.code, "".join(capsys.readouterr())

    return command


def test_it_reports_and_never_replaces_a_file_unasked(run, tmp_path):
    code, report = run("run.sh", "-o", "new/recipe.yaml")
    assert code == 0
    assert "replaced by auto_layout\n    actor_rollout_ref.actor.strategy" in report
    again = ("run.sh", "data.seed=7", "-o", "new/recipe.yaml")
    assert run(*again) == (2, "error: new/recipe.yaml exists. Choose another name, or add --force to replace it.\n")
    assert load_config("new/recipe.yaml").run.seed != 7
    assert run(*again, "--force")[0] == 0
    assert load_config("new/recipe.yaml").run.seed == 7
    assert run("run.sh", "-o", "run.sh", "--force")[0] == 2
    assert (tmp_path / "run.sh").read_text() == SCRIPT


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "gbk"])
def test_a_script_saved_on_windows(run, tmp_path, encoding):
    (tmp_path / "saved.txt").write_text(SCRIPT, encoding, newline="\r\n")
    assert run("run.sh", "-o", "a.yaml")[0] == run("saved.txt", "-o", "b.yaml")[0] == 0
    assert (tmp_path / "a.yaml").read_text() == (tmp_path / "b.yaml").read_text()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "Give one of those"),
        (b"\x89PNG\0\0\1", "not a short text file"),
        (b"actor_config:\n  lr: 1", "native recipe already"),
        (b"torchrun -m verl.trainer.fsdp_sft_trainer a.b=1", "it starts fsdp_sft_trainer"),
        (b"verl_conf: {}", "train_instances must list exactly one service"),
        (b"f() { f; }; f\n" + SCRIPT.encode(), "a function calls itself"),
    ],
)
def test_other_files_get_one_message_and_no_recipe(run, tmp_path, content, message):
    (tmp_path / "other").write_bytes(content)
    code, output = run("other", "-o", "recipe.yaml")
    assert code == 2 and message in output
    assert not (tmp_path / "recipe.yaml").exists()
