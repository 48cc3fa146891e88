"""The shipped batch script, under a real Slurm."""

import pytest
from support.commands import write_recipe
from support.material import ROOT
from support.runs import assert_same_run
from support.slurm import running_slurm

from mm_rl.checkpoint.run_folder import checkpoints_in

SLOW_COIN = """
import time, zlib
from pathlib import Path

def reward(response):
    time.sleep(Path(__file__).with_name("slow").exists())
    return float(zlib.crc32(response.encode()) % 4 == 0)
"""


@pytest.mark.slow
@pytest.mark.timeout(2400)
def test_a_job_at_its_time_limit_is_requeued_and_ends_on_the_unbroken_weights(train, qwen, mixed_rows, tmp_path):
    (tmp_path / "coin.py").write_text(SLOW_COIN)
    keys = {"load": qwen(), "data_path": mixed_rows, "verifier_function": [f"{tmp_path}/coin.py:reward"]}
    keys |= {"global_batch_size": 2, "n_samples_per_prompt": 8, "lr": 1e-3, "train_iters": 44}
    recipe, run = write_recipe(tmp_path / "recipe.yaml", **keys, save=tmp_path / "run"), tmp_path / "run"
    with running_slurm(tmp_path / "slurm") as slurm:
        unbroken = train(**keys, save=tmp_path / "unbroken").folder
        listening = {one.laddr.ip for d in slurm.daemons for one in d.net_connections("tcp") if one.status == "LISTEN"}
        assert listening == {"127.0.0.1"}
        (tmp_path / "slow").touch()

        def submit():
            return slurm("sbatch", "--parsable", "--time=5", ROOT / "examples/slurm/train.sbatch", recipe, cwd=tmp_path)

        def output():
            return "".join(path.read_text() for path in tmp_path.glob(f"slurm-{job}.out"))

        def wait_for(condition):
            ended = ("FAILED", "CANCELLED", "TIMEOUT", "COMPLETED")
            slurm.until(lambda: condition() or slurm.job(job)["JobState"] in ended)
            assert condition(), output()

        job = submit()
        wait_for(lambda: slurm.job(job)["Restarts"] == "1")
        assert output().count("Stopped and saved") == 1
        assert "TIME LIMIT" not in output(), "the budget stops the run before Slurm does"
        (first,) = checkpoints_in(run)

        # With a limit that the budget does not know of, Slurm signals every process of the job.
        wait_for(lambda: f"iteration {first + 1}/" in output())
        slurm("scontrol", "update", f"job={job}", "TimeLimit=0:01")
        wait_for(lambda: slurm.job(job)["Restarts"] == "2" and slurm.job(job)["JobState"] == "PENDING")
        assert "DUE TO TIME LIMIT" in output()
        assert output().count("Stopped and saved") == 2, output()
        assert first < max(checkpoints_in(run)) < 44

        (tmp_path / "slow").unlink()
        slurm("scontrol", "update", f"job={job}", "TimeLimit=15")
        wait_for(lambda: slurm.job(job)["JobState"] == "COMPLETED")
        print(output())
        assert "Traceback" not in output()
        assert_same_run(run, unbroken)

        job = submit()
        wait_for(lambda: f"{job}.0" in slurm("squeue", "--steps", "--format=%i"))
        slurm("scancel", job)
        wait_for(lambda: slurm.job(job)["JobState"] == "CANCELLED")
        assert slurm.job(job)["Restarts"] == "0"
