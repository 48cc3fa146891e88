"""Verifiers that compare an answer with the reference by value."""

import re
import reprlib
from dataclasses import replace
from typing import Any

from mm_rl.rewards import numerals
from mm_rl.rewards.cleaning import MAX_ANSWER_LENGTH, clean, without_lead_in
from mm_rl.rewards.equality import same_value
from mm_rl.rewards.extraction import answer_text, boxed_answer, final_answer, reply
from mm_rl.rewards.numerals import parse_number
from mm_rl.rewards.units import split_quantity
from mm_rl.rewards.verifier import RewardInput, VerifierResult, references
from mm_rl.rewards.verifiers.formats import thinks_then_answers_in_box, thinks_then_boxes

_YEAR = re.compile(r"(?:19|20)\d\d")
# A comma inside a number such as 1,234 separates nothing.
_SEPARATOR = re.compile(r"(?<!\d),|,(?!\d{3}(?!\d))")


def acc_for_dapo(sample: RewardInput) -> VerifierResult:
    given = final_answer(answer_text(sample))
    return VerifierResult.of(_accepted(given, sample.answer), wrong_score=-1.0, pred=given or "")


def boxed_correct(sample: RewardInput) -> VerifierResult:
    given = _boxed(sample)
    return VerifierResult.of(_accepted(given, sample.answer, lowest_terms=True), pred=given or "")


def geo3k(sample: RewardInput) -> VerifierResult:
    result = boxed_correct(sample)
    return replace(result, score=0.9 * result.correct + 0.1 * thinks_then_boxes(sample.whole_turn))


def base_acc(sample: RewardInput) -> VerifierResult:
    return VerifierResult.of(thinks_then_answers_in_box(sample.whole_turn) and boxed_correct(sample).correct)


def math_verify_reward(sample: RewardInput) -> VerifierResult:
    return VerifierResult.of(thinks_then_answers_in_box(sample.whole_turn) and math_agent(sample).correct)


def math_agent(sample: RewardInput) -> VerifierResult:
    given = _boxed(sample)
    return VerifierResult.of(_accepted(given, sample.answer), pred=given or "")


def _boxed(sample: RewardInput) -> str | None:
    box = boxed_answer(answer_text(sample))
    return box.text if box else None


def _accepted(given: str | None, answer: Any, lowest_terms: bool = False) -> bool:
    # Some data sets give a worked solution in place of the answer.
    wanted = [final_answer(text) or text.rpartition("####")[2] for text in references(answer)]
    return given is not None and any(same_value(given, text, lowest_terms=lowest_terms) for text in wanted)


def first_number(sample: RewardInput) -> VerifierResult:
    """Compares the first number, for small models that answer ` 4.` whatever format the prompt asks for."""
    wanted = [numerals.first_number(text) for text in references(sample.answer)]
    if None in wanted:
        raise ValueError(f"the row's answer {reprlib.repr(sample.answer)} holds no number")
    given = numerals.first_number(answer_text(sample))
    return VerifierResult.of(given in wanted, pred="" if given is None else str(given))


def relaxed_accuracy(sample: RewardInput) -> VerifierResult:
    """ChartQA's rule: a number may be off by 5%."""
    wanted = references(sample.answer)
    text = reply(answer_text(sample))
    given = final_answer(text) or text
    return VerifierResult.of(
        len(given) <= MAX_ANSWER_LENGTH and any(_matches_chart(given, answer) for answer in wanted)
    )


def _matches_chart(given: str, wanted: str) -> bool:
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
