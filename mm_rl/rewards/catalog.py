"""The built-in verifiers by name."""

from functools import partial

from mm_rl.config.settings.reward import JUDGE, RewardSettings
from mm_rl.rewards.verifier import Verifier
from mm_rl.rewards.verifiers import (
    by_value,
    charts,
    counting,
    dapo_strict,
    formats,
    grounding,
    gsm8k,
    hello_agents,
    llm_judge,
    ocr,
)

_FIXED = {
    "acc_for_dapo": Verifier(by_value.acc_for_dapo, wrong_score=-1.0, symbolic=True),
    "acc_for_dapo_strict": Verifier(dapo_strict.answer_line, wrong_score=-1.0),
    "acc_for_dapo_strict_box": Verifier(dapo_strict.exact_box, wrong_score=-1.0),
    "geo3k": Verifier(by_value.geo3k, symbolic=True),
    "math_17k_acc": Verifier(by_value.boxed_correct, symbolic=True),
    "acc_for_ppo": Verifier(by_value.boxed_correct, symbolic=True),
    "base_acc": Verifier(by_value.base_acc, symbolic=True),
    "math_verify_reward": Verifier(by_value.math_verify_reward, symbolic=True),
    "math_agent": Verifier(by_value.math_agent, symbolic=True),
    "format": Verifier(formats.tag_format),
    "strict_format": Verifier(formats.strict_format, wrong_score=-0.5),
    "step": Verifier(formats.step),
    "gsm8k": Verifier(gsm8k.strict),
    "gsm8k_flexible": Verifier(gsm8k.flexible),
    "accuracy": Verifier(hello_agents.accuracy),
    "step_bonus": Verifier(hello_agents.step_bonus),
    "first_number": Verifier(counting.first_number),
    "box_iou": Verifier(grounding.box_iou),
    "box_iou_1000": Verifier(grounding.box_iou_1000),
    "ocr_edit_distance": Verifier(ocr.edit_similarity),
    "chart_relaxed_accuracy": Verifier(charts.relaxed_accuracy),
}
_WITH_SETTINGS = {
    "length_penalty": hello_agents.length_penalty,
    "step_penalty": hello_agents.step_penalty,
    JUDGE: llm_judge.llm_judge,
}


def built_in(settings: RewardSettings) -> dict[str, Verifier]:
    return _FIXED | {name: Verifier(partial(judge, settings=settings)) for name, judge in _WITH_SETTINGS.items()}


BUILT_IN = built_in(RewardSettings())
