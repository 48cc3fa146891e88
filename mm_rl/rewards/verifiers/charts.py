"""Relaxed accuracy for questions about charts."""

import re

from mm_rl.rewards.cleaning import MAX_ANSWER_LENGTH, clean, without_lead_in
from mm_rl.rewards.extraction import answer_text, final_answer, reply
from mm_rl.rewards.grade import RewardInput
from mm_rl.rewards.numerals import parse_number
from mm_rl.rewards.references import references
from mm_rl.rewards.units import split_quantity
from mm_rl.rewards.verifier import VerifierResult

_YEAR = re.compile(r"(?:19|20)\d\d")
# A comma inside a number such as 1,234 separates nothing.
_SEPARATOR = re.compile(r"(?<!\d),|,(?!\d{3}(?!\d))")


def relaxed_accuracy(attempt: RewardInput) -> VerifierResult:
    wanted = references(attempt.answer)
    text = reply(answer_text(attempt))
    given = final_answer(text) or text
    return VerifierResult.of(len(given) <= MAX_ANSWER_LENGTH and any(_matches(given, answer) for answer in wanted))


def _matches(given: str, wanted: str) -> bool:
    given, wanted = clean(given), clean(wanted)
    if wanted.startswith("[") and wanted.endswith("]"):
        parts, wanted_parts = (_SEPARATOR.split(text.strip("[]")) for text in (given, wanted))
        return len(parts) == len(wanted_parts) and all(map(_close, parts, wanted_parts))
    return _close(given, wanted)


def _close(given: str, wanted: str) -> bool:
    given, wanted = (text.strip(" \"'") for text in (given, wanted))
    found, quantity = split_quantity(without_lead_in(given)), split_quantity(wanted)
    a, b = parse_number(found.value), parse_number(quantity.value)
    if a is None or b is None:
        return wanted.casefold() in (given.casefold(), without_lead_in(given).casefold())
    if not found.agrees_with(quantity):
        return False
    if _YEAR.fullmatch(wanted) or not quantity.optional:  # 5% of a year is a century, and `21 March` is one day
        return a.value == b.value
    pairs = [(a.value, b.value), (a.value / (100 if a.percent else 1), b.value / (100 if b.percent else 1))]
    return any(20 * abs(value - target) <= abs(target) for value, target in pairs)
