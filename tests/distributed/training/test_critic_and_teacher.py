"""Updates with a critic or a teacher of another architecture, against an independent trainer."""

import functools
from dataclasses import replace

import numpy as np
import pytest
import torch
from support import oracle, ppo_oracle, rl_oracle
from support.material import recipe
from support.updates import _REWARDS, Update, assert_same_update, fixed_rollout, record_steps, train_on

from mm_rl.models.critic_weights import critic_weights
from mm_rl.models.families import read_architecture
from mm_rl.planning.layout import stage_layers

TP2_PP2 = {"num_npus": 4, "tensor_model_parallel_size": 2, "pipeline_model_parallel_size": 2, "sequence_parallel": True}
LAYOUTS = {
    "tp2-pp2": TP2_PP2,
    "dp2": {"num_npus": 2},
    "cp2": {"num_npus": 2, "context_parallel_size": 2},
    "tp2-recompute": {"num_npus": 2, "tensor_model_parallel_size": 2, "recompute_granularity": "full"},
}


@pytest.fixture(scope="module")
def larger(qwen):
    """Deeper, wider and with more rows of vocabulary than the actor, and tied."""
    return qwen(seed=1, tied=True, num_hidden_layers=3, hidden_size=192, num_attention_heads=6, vocab_size=333)


@functools.cache
def with_tool_tokens(model_folder, rows_file):
    """The fixed rollout, in whose longer responses a tool wrote two tokens, and its samples for the oracle."""
    case = fixed_rollout(model_folder, rows_file)

    def masked(response):
        places = np.arange(len(response.token_ids))
        return replace(response, loss_mask=~np.isin(places, (2, 3)) | (len(places) < 6))

    groups = [replace(group, responses=tuple(map(masked, group.responses))) for group in case.groups]
    samples = [sample for group in rl_oracle.samples_of(case, oracle.load_model(model_folder)) for sample in group]
    masks = [torch.from_numpy(response.loss_mask) for group in groups for response in group.responses]
    return replace(case, groups=groups), list(zip(samples, masks, strict=True))


def start_recording(worker):
    actor = worker.actor
    worker.steps = [record_steps(actor.model, actor.optimizer, actor._architecture.weights, actor._stage_layers)]
    if critic := actor.critic:
        model = critic.sharded._architecture
        layers = stage_layers(critic.config.layout, model)
        worker.steps.append(record_steps(critic.model, critic.optimizer, critic_weights(model), layers))


def updates_of(worker):
    return [Update(steps.gradients, steps.norms, steps.weights()) for steps in worker.steps]


def run(workers, case, iterations=1, teachers=(), **changes):
    """For the actor and then any critic, each rank's view of the update. Last, the last iteration's metrics."""
    config = recipe(**case.values | changes)
    group, ranks = workers.of(config), range(config.layout.ranks)
    dp_ranks = group.build_actor()
    group.run_on(ranks, start_recording)
    for version in range(iterations):
        groups = [replace(one, weight_version=version) for one in case.groups]
        metrics = train_on(group, dp_ranks, config, groups, version, teachers=teachers)
    return *zip(*group.run_on(ranks, updates_of), strict=True), metrics


@functools.cache
def expected_ppo(model_folder, rows_file, critic_folder):
    samples, rename = with_tool_tokens(model_folder, rows_file)[1], rl_oracle.published(read_architecture(model_folder))
    models = map(oracle.load_model, (model_folder, critic_folder))
    options = {"lr": 0.005, "critic_lr": 0.003, "gamma": 0.9, "lam": 0.8, "value_clip": 0.1, "reward_kl": 0.2}
    return ppo_oracle.ppo(*models, samples, np.ravel(_REWARDS), rename, **options, critic_epochs=2)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize("layout", ["tp2-pp2", "dp2", slow("cp2"), slow("tp2-recompute")])
def test_ppo(workers, qwen, mixed_rows, larger, layout):
    keys = {"adv_estimator": "gae", "lr": 0.005, "gamma": 0.9, "lam": 0.8, "cliprange_value": 0.1}
    keys |= {"critic_config.load": larger, "critic_config.lr": 0.003, "critic_config.epochs": 2}
    # The second iteration trains on the first one's samples again.
    keys |= {"reward_kl_coef": 0.2, "logprob_gap_limit": 10, "micro_batch_size": 2}
    actor, critic, metrics = run(workers, with_tool_tokens(qwen(), mixed_rows)[0], 2, **keys, **LAYOUTS[layout])
    expected_actor, expected_critic = expected_ppo(qwen(), mixed_rows, larger)
    assert_same_update(critic, expected_critic)
    assert_same_update(actor, expected_actor)
    for own in metrics:
        assert {name: own[name] for name in expected_critic.metrics} == pytest.approx(expected_critic.metrics, rel=1e-3)
        assert (own["train/optimizer_steps"], own["critic/optimizer_steps"]) == (4, 8)


@pytest.mark.slow
def test_the_critic_learns_each_tokens_return_while_the_actor_waits(workers, qwen, mixed_rows):
    keys = {"adv_estimator": "gae", "critic_warmup": 100, "critic_config.lr": 1e-3, "critic_config.adam_eps": 1e-8}
    keys |= {"critic_config.freeze_vision_tower": True, "critic_config.freeze_projector": True, "micro_batch_size": 16}
    (actor,), _, (metrics,) = run(workers, with_tool_tokens(qwen(), mixed_rows)[0], 20, **keys)
    assert metrics["critic/vf_explained_var"] > 0.5, metrics
    assert not actor.gradients


MODES = {
    "k3": {"distillation_loss_coef": 0.5},
    "k2": {"use_task_rewards": False},
    "k1": {"use_policy_gradient": True, "use_task_rewards": False, "loss_max_clamp": 1.0},
    "forward_kl_topk": {"topk": 200, "log_prob_min_clamp": -7.0, "distillation_loss_coef": 2.0},
}
# With k1, these groups have a second teacher.
_SECOND = (1, 2, 5)


@functools.cache
def expected_distillation(model_folder, rows_file, teachers, mode, temperature):
    loaded = {folder: oracle.load_model(folder) for folder in set(teachers)}
    rewards, rename = np.array(_REWARDS), rl_oracle.published(read_architecture(model_folder))
    advantages = (rewards - rewards.mean(1, keepdims=True)) / (rewards.std(1, ddof=1, keepdims=True) + 1e-6)
    return ppo_oracle.distil(
        oracle.load_model(model_folder),
        [loaded[folder] for folder in teachers for _ in range(4)],
        with_tool_tokens(model_folder, rows_file)[1],
        advantages.ravel().tolist(),
        rename,
        lr=0.02,
        mode=mode,
        temperature=temperature,
        **MODES[mode],
    )


@pytest.mark.parametrize(
    ("mode", "layout"),
    [
        ("k1", "dp2"),
        ("k1", "tp2-pp2"),
        ("forward_kl_topk", "tp2-pp2"),
        *(slow("forward_kl_topk", layout) for layout in ("dp2", "cp2")),
        *(slow("k3", layout) for layout in ("tp2-pp2", "dp2")),
        slow("k2", "tp2-recompute"),
    ],
)
def test_distillation(workers, qwen, mixed_rows, larger, mode, layout):
    teachers = tuple(str(qwen(seed=2) if mode == "k1" and group in _SECOND else larger) for group in range(6))
    keys = {f"distillation_config.{name}": value for name, value in MODES[mode].items()}
    keys |= {"distillation_config.load": larger, "loss_mode": mode, "teacher_routes": {"second": teachers[1]}}
    # The fixed rollout's log-probs are at temperature 1.
    keys |= {"temperature": 0.8, "logprob_gap_limit": 10, "micro_batch_size": 2}
    actor, _ = run(workers, with_tool_tokens(qwen(), mixed_rows)[0], teachers=teachers, **keys, **LAYOUTS[layout])
    assert_same_update(actor, expected_distillation(qwen(), mixed_rows, teachers, mode, 0.8))
