"""Relaxed accuracy for questions about charts."""

import re

from mm_rl.rewards.cleaning import MAX_ANSWER_LENGTH, bare_value, clean
from mm_rl.rewards.extraction import final_answer, reply
from mm_rl.rewards.grade import Attempt
from mm_rl.rewards.numerals import parse_number
from mm_rl.rewards.references import references
from mm_rl.rewards.verifier import Verdict

_YEAR = re.compile(r"(?:19|20)\d\d")
# A comma inside a number such as 1,234 separates nothing.
_SEPARATOR = re.compile(r"(?<!\d),|,(?!\d{3}(?!\d))")


def relaxed_accuracy(attempt: Attempt) -> Verdict:
    wanted = references(attempt.answer)
    text = reply(attempt.response)
    given = final_answer(text) or text
    return Verdict.of(len(given) <= MAX_ANSWER_LENGTH and any(_matches(given, answer) for answer in wanted))


def _matches(given: str, wanted: str) -> bool:
    given, wanted = clean(given), clean(wanted)
    if wanted.startswith("[") and wanted.endswith("]"):
        parts, wanted_parts = (_SEPARATOR.split(text.strip("[]")) for text in (given, wanted))
        return len(parts) == len(wanted_parts) and all(map(_close, parts, wanted_parts))
    return _close(given, wanted)


def _close(given: str, wanted: str) -> bool:
    given, wanted = (text.strip(" \"'") for text in (given, wanted))
    a, b = parse_number(bare_value(given)), parse_number(bare_value(wanted))
    if a is None or b is None:
        return wanted.casefold() in (given.casefold(), bare_value(given).casefold())
    if _YEAR.fullmatch(wanted):  # 5% of a year is a century
        return a.value == b.value
    pairs = [(a.value, b.value), (a.value / (100 if a.percent else 1), b.value / (100 if b.percent else 1))]
    return any(20 * abs(value - target) <= abs(target) for value, target in pairs)
