"""Rollout on ranks of its own: the bound on staleness, the weights' way there, and resuming."""

import re

import pytest
import torch
from support.material import COIN, recipe
from support.runs import assert_engine_agrees, column, exported

from mm_rl.data.dataset import open_dataset
from mm_rl.errors import SelfCheckError
from mm_rl.models.assets import load_prompt_encoder
from mm_rl.workers.rollout import RolloutWorker

ROLLOUT = "rl_config.rollout_resource.num_npus"
APART = {"use_integrated_worker": False}


@pytest.fixture
def learned_from(workers, before_update):
    """Each update's groups, as (number, row, updates since it was begun)."""
    updates, rows = [], {}

    def note_rows(method, rank, *arguments):
        if method is RolloutWorker.step:
            rows.update({request.number: request.row for request in arguments[0].submit if not request.validation})

    def note(iteration, groups):
        updates.append([(group.number, rows[group.number], iteration - 1 - group.weight_version) for group in groups])

    workers.watchers.append(note_rows)
    before_update(note)
    return updates


def test_at_bound_0_the_run_is_the_colocated_one(train, mixed_rows, tmp_path):
    keys = {"train_iters": 3, "mini_batch_size": 2, "freeze_vision_tower": False, "val_data_path": mixed_rows}
    keys |= {"num_npus": 2, "pipeline_model_parallel_size": 2, "infer_tensor_parallel_size": 2, "sync_bucket_mib": 0.3}
    together = train(**keys, save=tmp_path / "together").folder
    apart = train(**keys | APART, max_staleness=0).folder
    assert_engine_agrees(apart)
    assert column(apart, "rollout/staleness/max") == [0, 0, 0]
    for name in ("actor/grad_norm", "actor/pg_loss", "train/prompts_drawn", "val/accuracy"):
        assert column(apart, name) == column(together, name)
    torch.testing.assert_close(exported(apart), exported(together), atol=0, rtol=0)


def test_one_step_off(train, learned_from):
    run = train(**APART, **{ROLLOUT: 2}, train_iters=4, lr=0.003, algorithm="grpo").folder
    assert [{lag for *_, lag in update} for update in learned_from] == [{0}, {1}, {1}, {1}]
    assert column(run, "rollout/staleness/max") == [0, 1, 1, 1]
    assert len(column(run, "rollout/logprob_gap_mean")) == 1
    assert min(column(run, "rollout/stale_logprob_gap_mean")) > 0.01
    after_syncs = column(run, "rollout/sync_logprob_gap")
    assert len(after_syncs) == 4 and max(after_syncs) < 0.03


def test_an_engine_that_goes_wrong_after_a_later_sync_is_caught(train, workers, before_update, tmp_path):
    def spoil(worker):
        worker.engine._runner.get_model().language_model.model.norm.variance_epsilon = 10.0

    before_update(lambda iteration, _: iteration == 2 and workers.last.run_on([0], spoil))
    with pytest.raises(SelfCheckError, match="After the sync of version 2, engine and trainer disagree"):
        train(**APART, train_iters=4, algorithm="grpo")
    assert column(tmp_path / "run", "iteration") == [1]


@pytest.mark.slow
def test_stages_with_experts_send_their_own_weights(train, workers, tiny, rows_for):
    def note_layers(worker):
        stream, worker.sent = worker.actor.hf_tensors, set()

        def noted(own_stage):
            for name, tensor in stream(own_stage):
                worker.sent.update(re.findall(r"layers\.(\d)", name))
                yield name, tensor

        worker.actor.hf_tensors = noted

    keys = {"load": tiny("qwen3_moe", tie_word_embeddings=True), "data_path": rows_for("qwen3_moe"), ROLLOUT: 1}
    keys |= {"num_npus": 4, "pipeline_model_parallel_size": 2, "expert_model_parallel_size": 2, "max_staleness": 0}
    assert_engine_agrees(train(note_layers, **APART | keys, sync_bucket_mib=0.05).folder)
    actor = workers.of(recipe(**APART | keys))
    assert actor.run_on(range(4), lambda worker: worker.sent) == [{"0"}, {"0"}, {"1"}, {"1"}]


def slow_updates(worker):
    import time

    update = worker.actor.update
    worker.actor.update = lambda *arguments: (time.sleep(0.7), update(*arguments))[1]


def test_a_slow_trainer_holds_rollout_back_at_the_bound(train, learned_from):
    keys = {ROLLOUT: 2, "max_staleness": 2, "algorithm": "grpo", "global_batch_size": 2, "max_tokens": 3}
    train(slow_updates, **APART | keys, train_iters=5)
    assert max(lag for update in learned_from for *_, lag in update) == 2


@pytest.mark.parametrize("filtered", [pytest.param(False, marks=pytest.mark.slow), True])
def test_partial_rollout_keeps_the_bound_and_resumes_without_losing_a_prompt(
    train, learned_from, mixed_rows, workers, filtered
):
    keys = APART | {ROLLOUT: 2, "infer_tensor_parallel_size": 2, "partial_rollout": True, "no_shuffle": True}
    keys |= {"filter_groups_enable": filtered, "max_tokens": 40, "global_batch_size": 3, "max_num_seqs": 8}
    keys |= {"val_data_path": mixed_rows, "max_val_samples": 1, "eval_interval": 4, "freeze_vision_tower": False}
    # Without the filter, only scores that never tie bring every group to the actor.
    keys |= {"verifier_function": [COIN if filtered else COIN.replace(":coin", ":spread")]}
    train(**keys, train_iters=2)
    run = train(**keys, train_iters=6).folder
    draws = [draw for update in learned_from for draw in update]
    assert max(lag for *_, lag in draws) == 1 and list(map(len, learned_from)) == [3] * 6
    numbers = [number for number, *_ in draws]
    assert numbers == sorted(set(numbers)) and all(row == number % 6 for number, row, _ in draws)
    judged = [sum(column(run, f"filter/{verdict}")) for verdict in ("kept", "all_wrong", "all_right", "all_equal")]
    assert sum(judged) == column(run, "train/prompts_drawn")[-1] == numbers[-1] + 1
    assert filtered or numbers == list(range(18))


def midway_through_new_weights(worker, prompt, other):
    """One response, whose weights change after five tokens."""
    from mm_rl.checkpoint.convert import hf_tensors
    from mm_rl.checkpoint.formats import open_weights

    model, engine = worker.worker(RolloutWorker).assets.architecture, worker.engine
    engine.submit(0, prompt, 1, seed=1)
    for _ in range(5):
        engine.step()
    engine.load_weights(hf_tensors(open_weights(other, model), model), version=1)
    while not (done := engine.step()):
        pass
    return done[0][1][0]


def test_an_interrupted_response_goes_on_under_the_new_weights(workers, qwen, mixed_rows):
    from support import oracle

    group = workers.of(recipe(load=qwen(), data_path=mixed_rows, ignore_eos=True, freeze_vision_tower=False))
    group.build_rollout()
    encoder = load_prompt_encoder(group.config.model, group.config.data)
    encoded = encoder.encode(open_dataset(group.config.data, encoder.tokenizer).training[0])
    (response,) = group.run_on([0], midway_through_new_weights, encoded, qwen(seed=1))
    prompt = oracle.processed_prompts(qwen(), mixed_rows, min_pixels=56 * 56, max_pixels=224 * 224)[0]
    with torch.no_grad():
        old, new = (
            oracle.token_logprobs(oracle.load_model(folder), oracle.Sample(prompt, response.token_ids.tolist()))[0]
            for folder in (qwen(), qwen(seed=1))
        )
    torch.testing.assert_close(torch.tensor(response.logprobs), torch.cat([old[:5], new[5:]]), atol=1e-3, rtol=0)
