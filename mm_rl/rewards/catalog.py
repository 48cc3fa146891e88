"""The built-in verifiers by name, and the routes that choose one by a row's `data_source`."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from functools import partial

from mm_rl.config.settings.reward import ENVIRONMENT, JUDGE, NO_VERIFIER, RewardSettings
from mm_rl.rewards.verifier import Verifier, VerifierResult
from mm_rl.rewards.verifiers import by_value, formats, grounding, llm_judge, ocr, string_rules

_FIXED = {
    "acc_for_dapo": Verifier(by_value.acc_for_dapo, wrong_score=-1.0, symbolic=True),
    "acc_for_dapo_strict": Verifier(string_rules.dapo_answer_line, wrong_score=-1.0),
    "acc_for_dapo_strict_box": Verifier(string_rules.dapo_exact_box, wrong_score=-1.0),
    NO_VERIFIER: Verifier(lambda _: VerifierResult(0.0, False)),
    "geo3k": Verifier(by_value.geo3k, symbolic=True),
    "math_17k_acc": Verifier(by_value.boxed_correct, symbolic=True),
    "acc_for_ppo": Verifier(by_value.boxed_correct, symbolic=True),
    "base_acc": Verifier(by_value.base_acc, symbolic=True),
    "math_verify_reward": Verifier(by_value.math_verify_reward, symbolic=True),
    "math_agent": Verifier(by_value.math_agent, symbolic=True),
    "format": Verifier(formats.tag_format),
    "strict_format": Verifier(formats.strict_format, wrong_score=-0.5),
    "step": Verifier(formats.step),
    "gsm8k": Verifier(string_rules.gsm8k_strict),
    "gsm8k_flexible": Verifier(string_rules.gsm8k_flexible),
    "accuracy": Verifier(string_rules.accuracy),
    "step_bonus": Verifier(string_rules.step_bonus),
    "first_number": Verifier(by_value.first_number),
    "box_iou": Verifier(grounding.box_iou),
    "box_iou_1000": Verifier(grounding.box_iou_1000),
    "ocr_edit_distance": Verifier(ocr.edit_similarity),
    "chart_relaxed_accuracy": Verifier(by_value.relaxed_accuracy),
}
_WITH_SETTINGS = {
    "length_penalty": string_rules.length_penalty,
    "step_penalty": string_rules.step_penalty,
    JUDGE: llm_judge.llm_judge,
}

ROUTER = "by_data_source"

BUILT_IN_ROUTES = {
    "openai/gsm8k": "gsm8k",
    "hiyouga/geometry3k": "geo3k",
    "math_dapo": "acc_for_dapo",
    "math": "acc_for_dapo",
    "math_dapo_reasoning": "acc_for_dapo",
    "aime*": "acc_for_dapo",
    "lighteval/MATH": "math_17k_acc",
    "DigitalLearningGmbH/MATH-lighteval": "math_17k_acc",
    "HuggingFaceH4/MATH-500": "math_17k_acc",
}


def built_in(settings: RewardSettings) -> dict[str, Verifier]:
    return _FIXED | {name: Verifier(partial(judge, settings=settings)) for name, judge in _WITH_SETTINGS.items()}


BUILT_IN = built_in(RewardSettings())


def resolve(name: str, data_source: str, routes: Mapping[str, str]) -> str | None:
    """The verifier that `name` stands for on a row of this source; None where no route matches."""
    if name != ROUTER:
        return name
    for table in (routes, BUILT_IN_ROUTES):
        if data_source in table:
            return table[data_source]
        for pattern, verifier in table.items():
            if fnmatchcase(data_source, pattern):
                return verifier
    return routes.get("default")


def reachable(names: Iterable[str], routes: Mapping[str, str]) -> list[str]:
    """Every verifier that these names can resolve to, and that a reward process runs."""
    names = [name for name in names if name != ENVIRONMENT]
    targets = [*routes.values(), *BUILT_IN_ROUTES.values()]
    return list(dict.fromkeys(target for name in names for target in (targets if name == ROUTER else [name])))
