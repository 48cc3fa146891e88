"""Two rewards to copy. Try them from the repository's root:

mm-rl score examples/rewards/responses.jsonl --verifier examples/rewards/my_rewards.py:close_count
"""

import re


def close_count(response: str, answer: int | str) -> dict[str, float]:
    """Partial credit for a count that is nearly right. Parameters are filled by name."""
    numbers = re.findall(r"\b\d{1,6}\b", response)
    if not numbers:
        return {"score": 0.0, "correct": False, "answered": False}
    miss = abs(int(numbers[-1]) - int(answer))
    return {"score": 1 / (1 + miss), "correct": miss == 0, "answered": True}


def compute_score(data_source: str, solution_str: str, ground_truth: str, extra_info: dict | None = None) -> float:
    """verl's signature and default name, so the file's path alone selects it."""
    return float(solution_str.split()[-1:] == [str(ground_truth)])
