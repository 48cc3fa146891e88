import pytest
from support.importing import imported, values_of
from support.material import reference

from mm_rl.errors import InputError

ENGINE = "infer_instances.0.executor_kwargs.engine_kwargs."
TRAINER = "train_instances.0.executor_kwargs."
AGENT = "agent_instances.0.executor_kwargs.agent_engine_kwargs."


@pytest.fixture
def source():
    return reference("recipes/agentsdk_one_step_off.yaml")


def test_the_one_step_off_config(source, tmp_path):
    result, config = imported(source, tmp_path)
    wanted = {
        "load": "/path/to/models/Qwen3-30B-A3B", "tokenizer_name_or_path": None, "save": "./weights/rollout_data_dir/",
        "global_batch_size": 16, "n_samples_per_prompt": 8, "mini_batch_size": 4, "train_iters": 200, "lr": 1e-6,
        "clip_ratio_c": 3, "init_kl_coef": 0, "filter_groups_enable": False, "verifier_function": ["math_agent"],
        "tools": ["python"], "max_turns": 5, "max_turn_tokens": 8192, "tool_timeout": 200, "episode_timeout": 7200,
        "max_prompt_length": 8192, "use_integrated_worker": False, "max_staleness": 1, "partial_rollout": False,
        "use_engine_logprobs": False, "servers": [], "control_servers": [], "keep_last_weights": 2,
        "infer_tensor_parallel_size": 8, "infer_expert_parallel_size": 8, "auto_layout": True, "use_tensorboard": True,
    }  # fmt: skip
    assert values_of(config, wanted) == wanted
    assert (config.loss.ratio_range, config.loss.aggregation) == ((0.8, 1.28), "seq-mean-token-sum")
    assert (config.longest_sample, config.layout.ranks, config.layout.engine_ranks) == (32768, 16, 16)
    assert "0.0.0.0" not in result.recipe
    assert {"hydra.searchpath", "verl_conf.async_training.staleness_threshold"} <= set(result.without_effect)


@pytest.mark.parametrize(
    ("changes", "wanted"),
    [
        (
            ["verl_conf.data.train_batch_size=32", "verl_conf.total_train_steps=9"],
            {"global_batch_size": 32, "train_iters": 9},
        ),
        ([TRAINER + "rollout_config.use_on_policy=true"], {"max_staleness": 0}),
        ([TRAINER + "work_mode=hybrid"], {"use_integrated_worker": True, "gpu_memory_utilization": 0.2}),
        (
            [ENGINE + "chat_server=http://127.0.0.1:1", ENGINE + "prefill_server_list=['http://127.0.0.1:2']"],
            {"servers": ["http://127.0.0.1:1"], "control_servers": ["http://127.0.0.1:2"], "weights_dir": "./weights"},
        ),
    ],
)
def test_translations(source, changes, wanted, tmp_path):
    assert values_of(imported(source, tmp_path, *changes)[1], wanted) == wanted


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (ENGINE + "chat_server=http://127.0.0.1:1", "prefill_server_list still holds the placeholder"),
        (ENGINE + "chat_server=http://u:word@127.0.0.1", "chat_server holds a key or a password"),
        (AGENT + "agent_name=websearch", "only the math agent"),
        (TRAINER + "train_engine=mindspeed_rl", "train_engine cannot be honoured"),
        (TRAINER + "rollout_config.n_samples_per_prompt=4", "Set it to 8"),
        ("verl_conf.async_training.trigger_parameter_sync_step=4", "each update is synced"),
        ("verl_conf.total_train_steps=${verl_conf.steps}", "reference that leads to no value"),
        ("verl_conf.extras.novel=1", "verl_conf.extras.novel is not a key that can be imported"),
    ],
)
def test_refusals(source, change, message, tmp_path):
    with pytest.raises(InputError, match=message):
        imported(source, tmp_path, change)
