"""verl's GSM8K rules, which compare strings."""

import re

from mm_rl.rewards.extraction import answer_text
from mm_rl.rewards.grade import RewardInput
from mm_rl.rewards.numerals import stands_alone
from mm_rl.rewards.references import references
from mm_rl.rewards.verifier import VerifierResult


def strict(attempt: RewardInput) -> VerifierResult:
    return _last_match(r"#### (-?[0-9.,]+)", attempt)


def flexible(attempt: RewardInput) -> VerifierResult:
    return _last_match(r"(-?[0-9.,]*[0-9][0-9.,]*)", attempt)


def _last_match(pattern: str, attempt: RewardInput) -> VerifierResult:
    wanted = [text.rpartition("####")[2].strip().replace(",", "") for text in references(attempt.answer)]
    text = answer_text(attempt)[-300:]
    found = list(re.finditer(pattern, text))
    return VerifierResult.of(
        bool(found) and found[-1][1].replace(",", "") in wanted and stands_alone(text, *found[-1].span(1))
    )
