"""Grading small models, which answer ` 4.` whatever format the prompt asks for."""

import reprlib

from mm_rl.rewards import numerals
from mm_rl.rewards.extraction import answer_text
from mm_rl.rewards.grade import RewardInput
from mm_rl.rewards.references import references
from mm_rl.rewards.verifier import VerifierResult


def first_number(attempt: RewardInput) -> VerifierResult:
    wanted = [numerals.first_number(text) for text in references(attempt.answer)]
    if None in wanted:
        raise ValueError(f"the row's answer {reprlib.repr(attempt.answer)} holds no number")
    return VerifierResult.of(numerals.first_number(answer_text(attempt)) in wanted)
