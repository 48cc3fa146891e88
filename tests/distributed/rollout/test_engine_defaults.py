"""Graphs, sleep at level 2, async scheduling and engine_kwargs, on vLLM's CPU engine with CUDA's defaults."""

import contextlib
from unittest import mock

import pytest
import torch
from support.material import recipe
from support.runs import assert_engine_agrees, column, exported

from mm_rl.errors import InputError, SelfCheckError
from mm_rl.platform.detect import as_platform


def like_cuda(worker, fault=None):
    """The next engine has CUDA's defaults, a sleep that spoils what it drops, and maybe a fault."""
    from mm_rl.rollout import engine as module

    build, platform, patches = module.LLMEngine.from_engine_args, worker.platform, contextlib.ExitStack()

    def build_like_cuda(arguments):
        graphs, seen = not arguments.enforce_eager, {"levels": []}
        compilation = arguments.compilation_config
        worker.seen = seen | {"graphs": (int(compilation.mode), compilation.cudagraph_mode.name) if graphs else None}
        if graphs and fault == "capture":
            raise RuntimeError("operation not permitted when stream is capturing")
        arguments.enforce_eager = True
        vllm = build(arguments)
        model = vllm.model_executor.driver_worker.worker.model_runner.get_model()

        @torch.no_grad()
        def sleep(level, mode):
            seen["levels"].append(level)
            vllm.reset_prefix_cache(reset_running_requests=mode == "keep")
            for tensor in model.parameters() if level == 2 else ():
                tensor.fill_(torch.nan)
            if level == 2 and fault == "lost state":
                model.register_forward_hook(lambda _, __, hidden: hidden * 0)

        def replay_stale_inputs(_, __, hidden):
            return hidden.roll(1, 0) * 2 if len(hidden) <= 8 else hidden

        if graphs and fault == "replay":
            model.register_forward_hook(replay_stale_inputs)
        vllm.sleep, vllm.wake_up = sleep, lambda tags: None
        return vllm

    patches.enter_context(mock.patch.object(module.LLMEngine, "from_engine_args", build_like_cuda))
    patches.enter_context(mock.patch.multiple(platform, engine_sleeps=True, sleep_level=2))
    worker.undo = patches.close


@pytest.fixture
def train_like_cuda(train, workers, qwen):
    """The driver chooses CUDA's defaults, and the workers stay on the CPU."""

    def run(fault=None, **values):
        group = workers.of(recipe(load=qwen()))
        group.run_on([0], like_cuda, fault)
        try:
            with as_platform("cuda"):
                run = train(**values).folder
            return run, group.run_on([0], lambda worker: worker.seen)[0]
        finally:
            group.run_on([0], lambda worker: worker.undo())

    return run


def test_decoding_graphs_and_level_2_are_the_defaults_and_change_no_weight(train_like_cuda, train, tmp_path, capsys):
    run, seen = train_like_cuda()
    assert seen["graphs"] == (0, "FULL_DECODE_ONLY") and set(seen["levels"]) == {2}
    assert "Starting again" not in str(capsys.readouterr())
    assert_engine_agrees(run)
    torch.testing.assert_close(exported(run), exported(train(save=tmp_path / "plain").folder), atol=0, rtol=0)


@pytest.mark.parametrize("ordered", [True, False])
def test_colocated_partial_rollout_carries_responses_over_a_sleep(train_like_cuda, before_update, ordered):
    groups = []
    before_update(lambda iteration, own: groups.extend((iteration - 1, group) for group in own))
    # Few at once, so that a batch ends while responses of the next are half done.
    keys = {"partial_rollout": True, "guarantee_order": ordered, "max_num_seqs": 6, "max_tokens": 40, "lr": 0}
    keys |= {"global_batch_size": 2, "train_iters": 4, "filter_groups_enable": False, "skip_zero_advantage": False}
    run, _ = train_like_cuda(**keys)
    assert [group.number for _, group in groups] == list(range(8))
    assert {version - group.weight_version for version, group in groups} == {0, 1}
    assert max(column(run, "rollout/staleness/max")) == 1
    # The weights stay, so a log-prob that was lost or shifted at the sleep would show.
    assert max(column(run, "rollout/stale_logprob_gap_mean")) < 1e-4
    syncs = sum(seconds > 0 for seconds in column(run, "timing/resharding_to_infer"))
    assert len(gaps := column(run, "rollout/sync_logprob_gap")) == syncs - 1 and max(gaps) < 1e-4


def test_the_engines_stay_asleep_for_a_batch_that_was_carried_over_whole(train_like_cuda):
    # With equal lengths, each rollout finishes two batches at once.
    keys = {"partial_rollout": True, "ignore_eos": True, "max_tokens": 4, "max_num_seqs": 32, "init_kl_coef": 0.1}
    keys |= {"global_batch_size": 2, "train_iters": 4, "filter_groups_enable": False, "skip_zero_advantage": False}
    run, _ = train_like_cuda(**keys)
    assert [seconds > 0 for seconds in column(run, "timing/resharding_to_infer")] == [True, False, True, False]
    assert column(run, "rollout/staleness/max") == [0, 1, 0, 1]
    assert column(run, "train/prompts_drawn") == [2, 4, 6, 8]
    # The third batch has the weights of both updates before it.
    assert max(column(run, "rollout/logprob_gap_mean")) < 1e-4 < min(column(run, "rollout/stale_logprob_gap_mean"))


@pytest.mark.parametrize(
    ("fault", "cure"),
    [("capture", "enforce_eager=true"), ("replay", "enforce_eager=true"), ("lost state", "sleep_level=1")],
)
def test_a_default_that_fails_on_the_device_is_dropped_with_a_warning(train_like_cuda, capsys, fault, cure):
    run, seen = train_like_cuda(fault, train_iters=1)
    assert f"Starting again with generate_config.{cure}" in " ".join("".join(capsys.readouterr()).split())
    assert (seen["graphs"] is None, set(seen["levels"])) == ((False, {1}) if "sleep" in cure else (True, {2}))
    assert_engine_agrees(run)


def test_what_the_recipe_asked_for_is_not_dropped(train_like_cuda):
    with pytest.raises(SelfCheckError, match=r"after waking. Set generate_config.sleep_level to 1"):
        train_like_cuda("lost state", sleep_level=2)


def test_engine_kwargs_reach_vllm(train, workers):
    train(train_iters=1, engine_kwargs={"block-size": 64, "compilation_config.custom_ops": ["none"]})
    (config,) = workers.last.run_on([0], lambda worker: worker.engine._vllm.vllm_config.cache_config.block_size)
    assert config == 64
    with pytest.raises(InputError, match=r"no argument blok_size. Did you mean block_size"):
        train(train_iters=2, engine_kwargs={"blok_size": 64})


def schedule_asynchronously(worker):
    """vLLM turns that off on a CPU, where it gains nothing, and leaves out the streams that it needs."""
    from vllm.platforms.cpu import CpuPlatform
    from vllm.v1.worker.gpu_model_runner import GPUModelRunner

    check, patches = CpuPlatform.check_and_update_config, contextlib.ExitStack()

    def keep_the_choice(_, config):
        wanted = config.scheduler_config.async_scheduling
        check(config)
        config.scheduler_config.async_scheduling = wanted

    patches.enter_context(mock.patch.object(CpuPlatform, "check_and_update_config", classmethod(keep_the_choice)))
    streams = dict.fromkeys(("current_stream", "default_stream", "stream"), mock.MagicMock())
    patches.enter_context(mock.patch.multiple(torch.cuda, **streams))
    stream = mock.patch.object(GPUModelRunner, "_get_or_create_async_output_copy_stream", mock.MagicMock())
    patches.enter_context(stream)
    patches.enter_context(mock.patch.object(torch, "Event", mock.MagicMock()))
    worker.undo = patches.close


def test_async_scheduling_samples_the_same_tokens(train, workers, qwen, tmp_path):
    keys = {"max_num_batched_tokens": 48, "train_iters": 2, "max_tokens": 40}
    plain = train(**keys, save=tmp_path / "plain").folder
    workers.last.run_on([0], schedule_asynchronously)
    try:
        run = train(**keys, async_scheduling=True).folder
        assert workers.last.run_on([0], lambda worker: type(worker.engine._scheduler).__name__) == ["AsyncScheduler"]
    finally:
        workers.last.run_on([0], lambda worker: worker.undo())
    assert_engine_agrees(run)
    torch.testing.assert_close(exported(run), exported(plain), atol=0, rtol=0)
