"""Verifiers that grade a mathematical answer by its value."""

from typing import Any

from mm_rl.rewards.equality import same_value
from mm_rl.rewards.extraction import answer_text, boxed_answer, final_answer
from mm_rl.rewards.grade import RewardInput
from mm_rl.rewards.references import references
from mm_rl.rewards.verifier import VerifierResult
from mm_rl.rewards.verifiers.formats import thinks_then_answers_in_box, thinks_then_boxes


def acc_for_dapo(attempt: RewardInput) -> VerifierResult:
    return VerifierResult.of(_accepted(final_answer(answer_text(attempt)), attempt.answer), wrong_score=-1.0)


def boxed_correct(attempt: RewardInput) -> VerifierResult:
    return VerifierResult.of(_accepted(_boxed(attempt), attempt.answer, lowest_terms=True))


def geo3k(attempt: RewardInput) -> VerifierResult:
    correct = boxed_correct(attempt).correct
    return VerifierResult(0.9 * correct + 0.1 * thinks_then_boxes(attempt.response), correct)


def base_acc(attempt: RewardInput) -> VerifierResult:
    return VerifierResult.of(thinks_then_answers_in_box(attempt.response) and boxed_correct(attempt).correct)


def math_verify_reward(attempt: RewardInput) -> VerifierResult:
    return VerifierResult.of(
        thinks_then_answers_in_box(attempt.response) and _accepted(_boxed(attempt), attempt.answer)
    )


def math_agent(attempt: RewardInput) -> VerifierResult:
    return VerifierResult.of(_accepted(_boxed(attempt), attempt.answer))


def _boxed(attempt: RewardInput) -> str | None:
    box = boxed_answer(answer_text(attempt))
    return box.text if box else None


def _accepted(given: str | None, answer: Any, lowest_terms: bool = False) -> bool:
    # Some data sets give a worked solution in place of the answer.
    wanted = [final_answer(text) or text.rpartition("####")[2] for text in references(answer)]
    return given is not None and any(same_value(given, text, lowest_terms=lowest_terms) for text in wanted)
