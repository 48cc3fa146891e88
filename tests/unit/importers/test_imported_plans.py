"""The published recipes, imported unchanged and planned on their models' real configs."""

from support.importing import imported
from support.material import reference

from mm_rl.planning.summary import summarize


def planned(recipe, model, folder):
    overrides = [f"actor_config.load={reference(f'data/model-configs/{model}')}"]
    return summarize(imported(reference(f"recipes/{recipe}"), folder, overrides=overrides)[1], 64)


def test_the_verl_script(tmp_path):
    plan = planned("verl_magistral_grpo_lora.sh", "Mistral-Small-3.1-24B-Instruct-2503", tmp_path)
    assert (plan["samples_per_iteration"], plan["optimizer_steps_per_iteration"]) == (16, 2)
    assert (plan["layout"]["ranks"], plan["rollout_replicas"], plan["epochs"]) == (8, 1, 10)
    assert plan["fit"]["fits"] and max(plan["memory"].values()) < 64e9
    assert plan["no_effect"] == {}


def test_the_agent_sdk_config(tmp_path):
    plan = planned("agentsdk_one_step_off.yaml", "Qwen3-30B-A3B", tmp_path)
    assert (plan["samples_per_iteration"], plan["optimizer_steps_per_iteration"]) == (128, 4)
    assert (plan["layout"]["ranks"], plan["layout"]["rollout_ranks"], plan["rollout_replicas"]) == (16, 16, 2)
    assert plan["fit"]["fits"] and max(plan["memory"].values()) < 64e9


def test_the_env(tmp_path):
    plan = planned("helloagents.env", "Qwen3-0.6B", tmp_path)
    assert [stage["samples_per_iteration"] for stage in plan["stages"].values()] == [16, 0, 16, 0]
    assert plan["fit"]["fits"] and plan["no_effect"] == {}
