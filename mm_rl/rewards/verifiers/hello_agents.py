"""The rewards of HelloAgents' GSM8K pipeline."""

import re
from collections import deque

from mm_rl.config.settings.reward import RewardSettings
from mm_rl.rewards.cleaning import MAX_ANSWER_LENGTH, clean
from mm_rl.rewards.extraction import answer_text
from mm_rl.rewards.grade import RewardInput
from mm_rl.rewards.numerals import stands_alone
from mm_rl.rewards.references import references
from mm_rl.rewards.units import split_quantity
from mm_rl.rewards.verifier import VerifierResult

_MARKS = ("Final Answer:", "####", "答案是?[:\uff1a]?", "Therefore")
_NUMBER = re.compile(r"-?\d+(?:\.\d+)?")
_FREE_CHARACTERS = 1024


def accuracy(attempt: RewardInput) -> VerifierResult:
    given = _extract(answer_text(attempt))
    return VerifierResult.of(any(_same(given, text.rpartition("####")[2]) for text in references(attempt.answer)))


def length_penalty(attempt: RewardInput, settings: RewardSettings) -> VerifierResult:
    excess = max(0, len(attempt.response) - _FREE_CHARACTERS) / _FREE_CHARACTERS
    return _adjusted(attempt, -settings.length_coefficient * excess)


def step_bonus(attempt: RewardInput) -> VerifierResult:
    return _adjusted(attempt, min(0.1 * attempt.response.count("\n"), 0.5))


def step_penalty(attempt: RewardInput, settings: RewardSettings) -> VerifierResult:
    return _adjusted(attempt, -settings.step_coefficient * attempt.response.count("\n"))


def _adjusted(attempt: RewardInput, change: float) -> VerifierResult:
    verdict = accuracy(attempt)
    return VerifierResult(max(0.0, float(verdict.correct) + change), verdict.correct)


def _extract(text: str) -> str:
    for mark in _MARKS:
        if found := re.search(rf"{mark}\s*+([^\n]+)", text, re.IGNORECASE):
            return found[1]
    text = text.replace(",", "")
    for last in deque(_NUMBER.finditer(text), maxlen=1):
        return last.group() if stands_alone(text, *last.span()) else ""
    return ""


def _same(given: str, wanted: str) -> bool:
    given, wanted = (re.sub("[,$%]", "", text).strip() for text in (given, wanted))
    quantity = split_quantity(clean(wanted[:MAX_ANSWER_LENGTH]))
    # The first number of an answer such as `3/4` or `5 east` is not the answer.
    if quantity.optional and _NUMBER.fullmatch(quantity.value) and (found := _NUMBER.search(given)):
        return abs(float(found.group()) - float(quantity.value)) < 1e-4 and stands_alone(given, *found.span())
    return given.lower().rstrip(".") == wanted.lower().rstrip(".")
