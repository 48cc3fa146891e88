"""Training on a user's environment, and stop strings."""

import json
import re

import numpy as np
import pytest
import yaml
from support.callers import assert_logprobs_as_in_transformers, write_caller
from support.material import COIN, ROOT
from support.runs import assert_engine_agrees, assert_same_run, column, logged
from transformers import AutoTokenizer
from typer.testing import CliRunner

from mm_rl import InputError, RunError
from mm_rl.cli.main import app

FLAKY = f"{ROOT}/tests/support/sample_environments.py:Flaky"


def block(language):
    return re.search(rf"```{language}\n(.*?)```", (ROOT / "docs/environments.md").read_text(), re.S)[1]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_caller(tmp_path_factory.mktemp("player"), ["word"], 1)


@pytest.fixture
def keys(model, tmp_path):
    (rows := tmp_path / "rows.jsonl").write_text(block("json"))
    values = {"load": model, "data_path": rows, "verifier_function": None, "max_tokens": 200, "algorithm": "grpo"}
    return values | {"environment": FLAKY, "environment_kwargs": {"folder": str(tmp_path)}, "max_turns": 3}


def command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0
    return result.stdout


def test_the_manuals_environment_is_trained_on_validated_reported_and_scored(train, keys, tmp_path, before_update):
    assert len(block("python").splitlines()) < 30
    (tmp_path / "maze.py").write_text(block("python"))
    (tmp_path / "val.jsonl").write_text(block("json") * 3)
    keys |= yaml.safe_load(block("yaml"))["agent_config"]
    keys |= {"environment": f"{tmp_path}/{keys['environment']}", "val_data_path": tmp_path / "val.jsonl"}
    # A random model writes no move, so a coin beside the environment makes the rewards differ.
    keys |= {"verifier_function": ["environment", COIN], "verifier_weight": [2, 1], "max_tokens": 300}
    trained = []
    before_update(lambda _, groups: trained.extend(groups))
    layout = {"num_npus": 2, "infer_tensor_parallel_size": 2, "tensor_model_parallel_size": 2, "micro_batch_size": 4}
    run = train(**keys | layout, freeze_vision_tower=False, train_iters=1).folder

    assert_engine_agrees(run)
    assert [len(group.prompt.images) for group in trained] == [1] * len(trained) != []
    assert {len(response.images) for group in trained for response in group.responses} == {5}
    assert_logprobs_as_in_transformers(keys["load"], trained[0].prompt, trained[0].responses[0])
    assert column(run, "episode/turns") == [6] and column(run, "episode/outcome/turn_limit") == [1]
    assert column(run, "environment_rewards/mean") == pytest.approx([-0.6])
    assert column(run, "reward/mean") == pytest.approx([-1.2 + column(run, f"{COIN}_rewards/mean")[0]])
    assert column(run, "val/accuracy")[-1] == 0

    groups = logged(run, 1)
    assert all(group["prompt"].endswith("right.\nThe board:<image>") for group in groups)
    assert len({group["images"][0]["thumbnail"] for group in groups}) > 1
    turns, page = groups[0]["samples"][0]["turns"], (run / "report.html").read_text()
    assert turns[1]["thumbnails"][0] in page and turns[0]["reward"] == -0.1 and "step reward" in page
    scores = json.loads(command("eval", run, "--json", "-k", "2"))
    assert (scores["questions"], scores["errors"], scores["pass@2"]["value"]) == (3, 0, 0)
    shown = json.loads(command("data", "--config", run / "config.yaml", "--json"))
    assert shown["images"] == [[112, 112]] and shown["tokens"] == len(trained[0].prompt.token_ids)


@pytest.mark.slow
def test_with_guaranteed_order_a_resumed_run_is_the_same_whatever_the_environments_delays(train, keys, tmp_path):
    keys |= {"guarantee_order": True, "max_num_seqs": 4, "global_batch_size": 3, "max_parallel_episodes": 9}
    keys |= {"algorithm": "dapo"}
    whole = train(**keys, save=tmp_path / "whole").folder
    train(**keys, train_iters=1)
    assert_same_run(train(**keys).folder, whole)
    events = (tmp_path / "events").read_text()
    assert events.count("reset") == events.count("close") and min(column(whole, "actor/grad_norm")) > 0


@pytest.mark.slow
def test_with_partial_rollout_episodes_outlast_an_update_and_all_are_closed(train, keys, tmp_path):
    run = train(**keys, partial_rollout=True, max_staleness=1, train_iters=3, max_num_seqs=8).folder
    events = (tmp_path / "events").read_text()
    assert events.count("reset") == events.count("close") and max(column(run, "rollout/staleness/max")) == 1
    assert column(run, "episode/outcome/environment_error") == [0] * 3


def test_a_failed_episode_has_no_part_in_its_group_and_too_many_stop_the_run(train, keys, tmp_path, before_update):
    trained = []
    before_update(lambda _, groups: trained.extend(groups))
    keys["environment_kwargs"] |= {"fault": "crash", "one_in": 8}
    run = train(**keys, train_iters=1, n_samples_per_prompt=8).folder
    assert_engine_agrees(run)
    (share,) = column(run, "episode/outcome/environment_error")
    assert 0 < share * 32 == sum(not one.loss_mask.any() for group in trained for one in group.responses)
    for samples in (group["samples"] for group in logged(run, 1)):
        sound = [sample["reward"] for sample in samples if not sample["failure"]]
        assert np.mean([sample["reward"] for sample in samples]) == pytest.approx(np.mean(sound))
    with pytest.raises(RunError, match=r"episodes failed.*signal 9 during step\nFix the environment"):
        train(**keys, n_samples_per_prompt=8, max_verifier_failure_share=0, save=tmp_path / "strict")
    with pytest.raises(InputError, match=r"no usable first observation.*max_prompt_length \(100\)"):
        train(**keys, max_prompt_length=100, save=tmp_path / "short")


def test_each_step_reward_counts_from_the_end_of_its_own_turn(train, keys, before_update):
    """In the first step the policy's loss is minus the advantage, so its mean by sample shows the discounted sums."""
    trained = []
    before_update(lambda _, groups: trained.extend(one for group in groups for one in group.responses))
    keys |= {"verifier_function": [COIN, "environment"], "verifier_weight": [1, 2], "train_iters": 1}
    run = train(**keys, adv_estimator="reinforce_plus_plus", gamma=0.5).folder

    returns = []
    for response, sample in zip(trained, (one for group in logged(run, 1) for one in group["samples"]), strict=True):
        ends = np.flatnonzero(response.loss_mask & ~np.r_[response.loss_mask[1:], False])
        rewards, paid = np.zeros(len(response.token_ids)), [turn["reward"] for turn in sample["turns"][::2]]
        rewards[ends] = 2 * np.array(paid)
        rewards[-1] += sample["reward"] - rewards.sum()
        own = rewards[response.loss_mask]
        returns.append([own[start:] @ 0.5 ** np.arange(len(own) - start) for start in range(len(own))])
    every = np.concatenate(returns)
    wanted = np.mean([(every.mean() - np.mean(own)) / every.std(ddof=1) for own in returns])
    assert column(run, "episode/turns")[0] > 1.5 and column(run, "actor/pg_loss") == pytest.approx([wanted], rel=1e-3)


@pytest.mark.parametrize("episodes", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_stop_string_ends_a_turn_at_the_token_that_completes_it(train, keys, tmp_path, before_update, episodes):
    """The same seeds without `stop` give the tokens that follow, from which two-token stop strings are taken."""
    tokenizer, trained = AutoTokenizer.from_pretrained(keys["load"]), []
    before_update(lambda _, groups: trained.append([one for group in groups for one in group.responses]))
    keys |= {"train_iters": 1, "entropy_coeff": 0.01, "n_samples_per_prompt": 8, "guarantee_order": True}
    if not episodes:
        keys |= {"environment": None, "verifier_function": [COIN], "max_tokens": 12}
        keys["data_path"].write_text('{"prompt": "Find x.", "answer": 1}\n' * 4)

    def first_turn(response):
        return response.token_ids[: np.argmin([*response.loss_mask, False])].tolist()

    train(**keys, save=tmp_path / "free")
    free = list(map(first_turn, trained[0]))
    pairs = (tokenizer.decode(ids[n : n + 2]) for ids in free for n in range(len(ids) - 2))
    stop = [text for text in pairs if len(text) > 1 and text.isascii() and text.isprintable()][:8]
    run = train(**keys, stop=stop).folder

    assert_engine_agrees(run)
    cut = 0
    for ids, response in zip(free, trained[1], strict=True):
        ends = [n for n in range(1, len(ids) + 1) if any(text in tokenizer.decode(ids[:n]) for text in stop)]
        assert first_turn(response) == ids[: min(ends, default=None)]
        if ends and (rest := response.token_ids[ends[0] :]).size:
            assert tokenizer.decode(rest).startswith("<|im_end|>\n<|im_start|>user\nGo on.<|im_end|>")
        cut += bool(ends) and not response.truncated
    assert cut >= 2
