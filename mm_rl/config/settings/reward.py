"""Settings of rewards and verifiers."""

from typing import Any

from pydantic import PositiveFloat, PositiveInt

from mm_rl.config.settings.declaration import RL, Settings, key

NO_VERIFIER = "none"
"""The verifier of distillation alone, where the recipe names none. It reads no answer."""
JUDGE = "llm_judge"
ENVIRONMENT = "environment"
"""Among the verifiers, the sum of the rewards of an episode's steps."""


class RewardSettings(Settings):
    """Rewards"""

    verifiers: tuple[str, ...] = key(
        RL + "verifier_function", ("acc_for_dapo",), "Verifier names or `file.py:function`; the first gives accuracy",
        min_length=1,
    )  # fmt: skip
    weights: tuple[float, ...] | None = key(RL + "verifier_weight", None, "One weight per verifier; default: all 1")
    routes: dict[str, str] = key(
        RL + "verifier_routes", {}, "For the verifier `by_data_source`: a map of `data_source` pattern to verifier"
    )
    function_kwargs: dict[str, Any] = key(RL + "reward_kwargs", {}, "Keyword arguments for your own reward functions")
    timeout: PositiveFloat = key(RL + "verifier_timeout", 10.0, "Seconds that one verifier may take for one response")
    max_failure_share: float = key(
        RL + "max_verifier_failure_share",
        0.5,
        "Fraction of an iteration's rewards that may fail or time out",
        ge=0,
        le=1,
    )
    cores: PositiveFloat = key(RL + "num_cpus_for_local_task", 1.0, "Reward processes, rounded up")
    concurrency: PositiveInt = key(
        RL + "verifier_concurrency", 64, "Responses that `llm_judge` and `async` functions score at once", le=4096
    )
    overlong_enabled: bool = key(RL + "overlong_buffer_enable", False, "Penalise responses near the length limit")
    overlong_limit: PositiveInt | None = key(
        RL + "rollout_max_tokens", None, "The penalty's length limit; must equal `max_tokens`"
    )
    overlong_buffer: PositiveInt = key(RL + "overlong_buffer", 512, "Tokens before the limit where the penalty starts")
    overlong_factor: float = key(RL + "overlong_buffer_penalty_factor", 1.0, "The penalty at the limit", ge=0)
    length_coefficient: float = key(
        RL + "length_penalty_coef", 0.1, "For `length_penalty`: the loss per 1,024 characters beyond the first", ge=0
    )
    step_coefficient: float = key(RL + "step_penalty_coef", 0.05, "For `step_penalty`: the loss per line break", ge=0)
    judge_url: str | None = key(
        RL + "judge_base_url", None, "For `llm_judge`: an OpenAI-compatible endpoint, as `http://host:8000/v1`"
    )
    judge_model: str | None = key(RL + "judge_model", None, "The judge's model at that endpoint")
    judge_key_variable: str = key(
        RL + "judge_api_key_env", "LLM_API_KEY", "The environment variable that holds the endpoint's key, if it has one"
    )
    judge_timeout: PositiveFloat = key(RL + "judge_timeout", 60.0, "Seconds to judge one response, retries included")
    judge_instructions: str | None = key(
        RL + "judge_instructions", None, "What the judge is to score; default: agreement with the row's answer"
    )
