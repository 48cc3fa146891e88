"""avg@n, pass@k and maj@k against values worked by hand."""

import itertools
from statistics import fmean

import pytest
from support.material import recipe

from mm_rl import InputError
from mm_rl.algorithms.sampled_accuracy import majority_at, pass_at, sampled_accuracy
from mm_rl.rewards.catalog import BUILT_IN
from mm_rl.rewards.forms.base import read_score
from mm_rl.rewards.verifier import Reward, RewardInput
from mm_rl.rewards.votes import vote_of


def test_one_right_answer_of_four():
    found = sampled_accuracy([True, False, False, False], "ABBC", [2, 4])
    assert found == {"avg@4": 0.25, "pass@2": 0.5, "pass@4": 1, "maj@2": 0.25, "maj@4": 0}


def test_pass_at_k_is_the_mean_over_all_subsets():
    correct = [True, False, True, False, False, False, False]
    for k in range(1, 8):
        assert pass_at(k, correct) == pytest.approx(fmean(map(any, itertools.combinations(correct, k))))


@pytest.mark.parametrize(("votes", "score"), [("BAAC", 1), ("AABB", 0.5), ("A---", 1), ("----", 0), ("ABCD", 0.25)])
def test_majorities_ties_and_responses_without_an_answer(votes, score):
    assert majority_at(4, [vote == "A" for vote in votes], [None if vote == "-" else vote for vote in votes]) == score


def vote(response, result):
    return vote_of(RewardInput(response, "7"), Reward(0, False, {}, pred=result.pred))


@pytest.mark.parametrize(
    ("verifier", "same", "other", "silent"),
    [
        ("acc_for_dapo", ["Answer: 1/2", r"So \boxed{\frac{1}{2}}", "answer: **0.5**."], "Answer: 5", "It is 0.5"),
        ("geo3k", [r"\boxed{X + 1}", r"<think>\boxed{2}</think>\boxed{x+1}"], r"\boxed{x}", "Answer: x+1"),
        ("gsm8k", ["#### 1,000", "So:\n#### 1000"], "#### 100", "1000"),
        ("first_number", [" 4.", "There are four, not 5"], "5 or 4", "Many"),
        ("chart_relaxed_accuracy", ["Red", "<answer>red.</answer>", "Answer: RED"], "Blue", "<think>Red"),
    ],
)
def test_answers_that_are_spelt_differently_vote_together(verifier, same, other, silent):
    votes = {text: vote(text, BUILT_IN[verifier].judge(RewardInput(text, "7"))) for text in (*same, other, silent)}
    assert len({votes[text] for text in same}) == 1
    assert len({votes[same[0]], votes[other], None}) == 3 and votes[silent] is None


def test_a_users_pred_is_the_vote():
    assert vote("Answer: 1", read_score({"score": 0, "pred": 2})) == vote("Answer: 2", read_score(0))
    assert vote("Answer: 1", read_score({"score": 0, "pred": None})) is None


def test_the_keys():
    def validation(**keys):
        return recipe(load="unused", **{f"generate_config.val_sampling_config.{k}": v for k, v in keys.items()})

    assert [validation(n=n).validation.ks for n in (1, 4, 12)] == [[1], [2, 4], [2, 4, 8, 12]]
    assert validation(n=12, k=[10, 1]).validation.ks == [1, 10, 12]
    with pytest.raises(InputError, match=r"k must not exceed its n \(4\)"):
        validation(n=4, k=[8])
