"""Verifiers of a response's form. They search in order, as chains of `.*` take polynomial time on repeated tags."""

import re

from mm_rl.rewards.verifier import RewardInput, VerifierResult

_STRICT_PARTS = ("<think>", "</think>", "<answer>", "\\boxed{", "</answer>")
_STEP = re.compile(r"Step \d+:|\A\d+\.|\n[-*]|First,|Second,|Next,|Finally,")


def thinks_then_boxes(text: str) -> bool:
    return text.startswith("<think>") and _in_order(text, "</think>", "\\boxed{", "}")


def thinks_then_answers_in_box(text: str) -> bool:
    framed = text.startswith("<think>") and text.endswith("</answer>")
    return framed and _in_order(text, "</think>", "<answer>", "\\boxed{", "}", "</answer>")


def tag_format(sample: RewardInput) -> VerifierResult:
    text = sample.whole_turn
    boundary = re.search(r"</think>\s*<answer>", text) if text.startswith("<think>") else None
    return VerifierResult.of(boundary is not None and "</answer>\n" in text[boundary.end() :] + "\n")


def strict_format(sample: RewardInput) -> VerifierResult:
    text = sample.whole_turn
    once = all(text.count(part) == 1 for part in _STRICT_PARTS)
    return VerifierResult.of(once and thinks_then_answers_in_box(text), wrong_score=-0.5)


def step(sample: RewardInput) -> VerifierResult:
    count = len(_STEP.findall(sample.response))
    return VerifierResult(min(1.0, count / 3), count >= 3)


def _in_order(text: str, *parts: str) -> bool:
    position = 0
    for part in parts:
        position = text.find(part, position)
        if position < 0:
            return False
        position += len(part)
    return True
