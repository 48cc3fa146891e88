"""The answer for which a response votes in maj@k."""

from collections.abc import Hashable

from mm_rl.rewards.cleaning import MAX_ANSWER_LENGTH, clean
from mm_rl.rewards.extraction import answer_text, final_answer, reply
from mm_rl.rewards.numerals import parse_number
from mm_rl.rewards.verifier import Reward, RewardInput


def vote_of(sample: RewardInput, reward: Reward) -> Hashable | None:
    """Equal for answers that differ only in their spelling, and None for no answer. The reference has no part in it."""
    answer = reward.pred
    if answer is None:
        text = reply(answer_text(sample))
        answer = final_answer(text) or text.rpartition("####")[2]
    if len(answer) > MAX_ANSWER_LENGTH:
        return answer
    number = parse_number(answer := clean(answer))
    return (number.value, number.percent) if number else "".join(answer.casefold().split()) or None
