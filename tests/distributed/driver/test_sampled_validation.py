"""A run with the manual's own estimator and loss and a sampled validation, and `mm-rl eval` of it."""

import json
import os
import signal
from statistics import fmean

import pytest
from support.manual import algorithm_example
from support.runs import assert_same_run, column, metrics_of
from typer.testing import CliRunner

from mm_rl import RunError
from mm_rl.cli.main import app
from mm_rl.driver.statistics import RewardsFailed

VAL = "generate_config.val_sampling_config."


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_it_resumes_bit_for_bit_and_eval_repeats_its_last_validation(train, tmp_path, mixed_rows, before_update):
    keys = {"val_data_path": mixed_rows, "eval_interval": 1, "val_before_train": False, VAL + "n": 4}
    keys |= {"global_batch_size": 2, "mini_batch_size": 1, "max_tokens": 4}
    keys["adv_estimator"] = algorithm_example(tmp_path, "median_baseline")
    keys["policy_loss"] = algorithm_example(tmp_path, "penalised_ratio")
    unbroken = train(**keys, save=tmp_path / "unbroken").folder
    before_update(lambda iteration, _: iteration == 1 and os.kill(os.getpid(), signal.SIGTERM))
    assert [train(**keys).ending for _ in range(2)] == ["interrupted", "finished"]
    assert_same_run(run := tmp_path / "run", unbroken)
    assert min(column(run, "actor/drift")) > 0
    files = [{path.name: path.read_bytes() for path in (one / "validation").iterdir()} for one in (run, unbroken)]
    assert files[0] == files[1] and len(files[0]) == 2

    (header, *rows), metrics = lines_of(run / "validation/iter_0000002.jsonl"), metrics_of(run)[-1]
    assert header["metrics"] == {name: value for name, value in metrics.items() if name.startswith("val/")}
    assert [len(row["images"]) for row in rows] == [1, 0, 2, 1, 1, 0]
    right = [[sample["correct"] for sample in row["samples"]] for row in rows]
    assert metrics["val/accuracy"] == pytest.approx(fmean(own[0] for own in right))
    assert metrics["val/avg@4"] == pytest.approx(fmean(sum(own[1:]) / 4 for own in right))
    assert metrics["val/avg@4"] < metrics["val/pass@2"] < metrics["val/pass@4"] == fmean(any(own[1:]) for own in right)

    output = CliRunner().invoke(app, ["eval", str(run), "--json", "--out", str(tmp_path / "eval")]).stdout
    assert json.loads(output)["maj@4"]["value"] == pytest.approx(metrics["val/maj@4"])
    assert lines_of(tmp_path / "eval/responses.jsonl")[1:] == rows
    assert (tmp_path / "eval/report.html").read_text().count("<image ") == 5


def test_validation_samples_with_its_own_settings(train, mixed_rows):
    keys = {"val_data_path": mixed_rows, "val_before_train": False, "train_iters": 1, "logged_val_rows": 2}
    run = train(**keys | {VAL + "n": 3, VAL + "top_k": 1}, max_tokens=4).folder
    rows = lines_of(run / "validation/iter_0000001.jsonl")[1:]
    assert [(len(row["samples"]), len({one["response"] for one in row["samples"]})) for row in rows] == [(4, 1)] * 2
    # The filter keeps only groups whose responses differ.
    assert column(run, "filter/kept") == [4]


@pytest.mark.slow
def test_a_run_saves_when_its_estimator_fails(train, tmp_path):
    # The first call is the trial before the run.
    source = "calls = [0, 0]\ndef own(rewards): calls.pop(); return rewards"
    (tmp_path / "mine.py").write_text(source)
    with pytest.raises(RewardsFailed, match=r"adv_estimator: .*own raised IndexError.*\(mine.py, line 2\)"):
        train(adv_estimator=f"{tmp_path}/mine.py:own", train_iters=3)
    assert (tmp_path / "run/iter_0000001").is_dir()


@pytest.mark.slow
def test_gdpo_trains_on_parts_that_a_reward_function_returns(train, tmp_path):
    (tmp_path / "parts.py").write_text("def own(response): return {'score': 0, 'same': 1, 'size': len(response)}")
    keys = {"adv_estimator": "gdpo", "verifier_function": [f"{tmp_path}/parts.py:own"], "train_iters": 1}
    run = train(**keys, gdpo_reward_keys=["same", "size"]).folder
    assert column(run, "filter/kept") == [4] and column(run, "actor/grad_norm")[0] > 0
    with pytest.raises(RewardsFailed, match="names 'sise', which no verifier returned"):
        train(**keys, gdpo_reward_keys=["size", "sise"], save=tmp_path / "typo")


@pytest.mark.slow
def test_workers_need_no_file_and_name_a_loss_that_fails(train, workers, tmp_path):
    # The trial's tokens are at most 10.
    (path := tmp_path / "mine.py").write_text("def own(logprobs): return logprobs[:10]")
    workers.watchers.append(lambda *_: path.unlink(missing_ok=True))
    with pytest.raises(RunError, match=r"policy_loss: .*own returned shape \[10\] as its loss"):
        train(policy_loss=f"{path}:own")
    workers.watchers.clear()


@pytest.mark.slow
def test_masks_that_drop_everything_give_a_warning(train, capfd):
    keys = {"rejection_masks": {"seq_max_k2": 1e-30}, "bf16": True, "try_worst_case_batch": True}
    run = train(
        **keys, adv_estimator="reinforce_plus_plus", algorithm="grpo", n_samples_per_prompt=1, train_iters=1
    ).folder
    assert (column(run, "rollout/rejected_token_share"), column(run, "actor/grad_norm")) == ([1], [0])
    assert "rejection_masks dropped 100% of the tokens" in capfd.readouterr().err
