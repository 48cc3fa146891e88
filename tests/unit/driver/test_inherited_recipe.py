import json

import pytest

from mm_rl import InputError
from mm_rl.config.evaluating import evaluation_config
from mm_rl.driver.evaluation import inherited_recipe


@pytest.mark.parametrize(
    "entry",
    [
        {"generate_config.trust_remote_code": True},
        {"generate_config": {"trust_remote_code": True}},
        {"agent_config.tools": ["tool.py:run"]},
        {"agent_config.python_allow_unisolated": True},
    ],
)
def test_only_a_local_models_recipe_may_run_code(tmp_path, entry):
    plain = {"rl_config.max_prompt_length": 7, "generate_config.trust_remote_code": False}
    (tmp_path / "mm_rl_export.json").write_text(json.dumps({"recipe": plain}))
    assert inherited_recipe("someone/model", tmp_path) == plain
    (tmp_path / "mm_rl_export.json").write_text(json.dumps({"recipe": plain | entry}))
    assert inherited_recipe(str(tmp_path), tmp_path) == plain | entry
    with pytest.raises(InputError, match="needs your trust"):
        inherited_recipe("someone/model", tmp_path)


def test_a_downloaded_model_is_scored_without_its_authors_estimator_and_loss(tmp_path):
    own = {"adv_estimator": "a.py:f", "policy_loss": "a.py:g", "use_reference_model": True, "n_samples_per_prompt": 1}
    recipe = {f"rl_config.{key}": value for key, value in own.items()}
    (tmp_path / "mm_rl_export.json").write_text(json.dumps({"recipe": recipe}))
    config = evaluation_config(inherited_recipe("someone/model", tmp_path), tmp_path, [], None, [])
    assert (config.loss.estimator, config.loss.policy_loss) == ("grpo", "vanilla")
