"""Rewards as they are written for TRL, EasyR1 and verl. Each runs here unchanged:

mm-rl score examples/rewards/responses.jsonl --verifier examples/rewards/other_trainers.py:verl_score \
    --reward-kwargs length_weight=0.2
"""

import re
from typing import Any


def trl_brevity_rank(prompts: list[Any], completions: list[list[dict[str, str]]], **kwargs: Any) -> list[float]:
    """Compares a group: the fraction of its responses that are longer than this one."""
    lengths = [len(completion[0]["content"]) for completion in completions]
    return [sum(other > own for other in lengths) / len(lengths) for own in lengths]


def easyr1_batch(reward_inputs: list[dict[str, Any]], length_weight: float = 0.0) -> list[dict[str, float]]:
    """Accuracy, less a cost per hundred tokens."""
    scores = []
    for one in reward_inputs:
        accuracy = float(_last_number(one["response"]) == one["ground_truth"])
        scores.append({"overall": accuracy - length_weight * one["response_length"] / 100, "accuracy": accuracy})
    return scores


def verl_score(
    data_source: str, solution_str: str, ground_truth: str, extra_info: dict | None = None, length_weight: float = 0.0
) -> dict[str, float]:
    """Accuracy, less a cost per hundred characters."""
    right = _last_number(solution_str) == ground_truth
    return {"score": right - length_weight * len(solution_str) / 100, "acc": right}


def _last_number(text: str) -> str:
    return ["", *re.findall(r"\d+", text)][-1]
