"""An environment's step rewards, as the estimators get them."""

import numpy as np

from mm_rl.algorithms.advantages import BatchRewards, Estimator, TurnRewards
from mm_rl.config.settings.learning import LossSettings

# The second episode failed in its second step. The first has 1 from a verifier.
BATCH = BatchRewards(
    totals=[[3.5, np.nan, -1.0]],
    lengths=[[6, 0, 2]],
    turns=[[TurnRewards([0.5, 0, 2], [2, 1, 3]), TurnRewards([9], [1, 1]), TurnRewards([-1], [2])]],
)


def test_a_step_reward_is_on_its_turns_last_token_and_the_rest_on_the_episodes():
    assert [BATCH.by_token(0, sample).tolist() for sample in range(3)] == [[0, 0.5, 0, 0, 0, 3], [], [0, -1]]
    assert BatchRewards([[2.0]], [[3]]).by_token(0, 0).tolist() == [0, 0, 2]


def test_a_users_estimator_gets_the_step_rewards_of_the_scored_episodes(tmp_path):
    (file := tmp_path / "own.py").write_text(
        "def first(turn_rewards):\n    return [[steps[0] for steps in group] for group in turn_rewards]\n"
    )
    (advantages,) = Estimator(LossSettings(estimator=f"{file}:first"))(BATCH)
    assert advantages.tolist() == [0.5, 0, -1]
