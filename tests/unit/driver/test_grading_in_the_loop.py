"""How the driver gives groups to the verifiers, and what it does with their rewards."""

import itertools
from concurrent.futures import Future
from types import SimpleNamespace

import numpy as np
import pytest
from support.material import recipe

from mm_rl.algorithms.advantages import BatchRewards, Estimator
from mm_rl.config.roles import RolloutConfig
from mm_rl.config.settings.learning import LossSettings
from mm_rl.driver.dynamic_sampling import Batch
from mm_rl.driver.scheduler import RewardWaits, RolloutScheduler
from mm_rl.envs.runner import EnvironmentRunner
from mm_rl.rewards.verifier import Reward, RewardInput
from mm_rl.rollout.messages import GroupRequest, Sampled, StepInput, StepOutput


def estimate_advantages(rewards):
    return Estimator(LossSettings())(BatchRewards([rewards], [[1] * len(rewards)]))[0]


def test_each_request_goes_once_to_the_ranks_of_its_replica():
    asked = []

    class Counted(GroupRequest):
        def replica(self, layout):
            asked.append(self.number)
            return super().replica(layout)

    requests = [Counted(number, 0, 1, None) for number in range(8)]
    work = StepInput(requests[:6], [requests[6]], {(requests[7], 0): None}, frozenset(["images"]))
    parts = work.by_rank(
        RolloutConfig.of(recipe(load="unused", num_npus=6, infer_tensor_parallel_size=2, global_batch_size=6)).layout
    )
    assert [[request.number for request in part.submit] for part in parts] == [[0, 3]] * 2 + [[1, 4]] * 2 + [[2, 5]] * 2
    assert [(len(part.abort), len(part.replies)) for part in parts] == [(1, 0)] * 2 + [(0, 1)] * 2 + [(0, 0)] * 2
    assert ({part.needs for part in parts}, asked) == ({work.needs}, list(range(8)))


class Rollout:
    """Finishes each group in the call that submits it."""

    config = RolloutConfig.of(recipe(load="unused", num_npus=1))

    def step_replica(self, replica, work, steps):
        return self.step(work, steps)

    def returning(self, calls):
        return list(calls)

    def step(self, work, steps):
        shape, inputs = (
            SimpleNamespace(response_lengths=[1] * 3, loss_tokens=[1] * 3),
            [RewardInput("", "", token_ids=[1])] * 3,
        )
        output = StepOutput([(request, Sampled(request, shape, inputs, [], None)) for request in work.submit])
        (call := Future()).set_result([output])
        return call

    def end_batch(self, upcoming, abort):
        return {}


def scheduler_with(futures, **keys):
    context, submitted = SimpleNamespace(config=recipe(load="unused", num_npus=1, **keys)), []
    rewards = SimpleNamespace(
        needs=frozenset(["token_ids"]), submit=lambda group: submitted.append(group) or futures.pop(0)
    )
    return RolloutScheduler(context, Rollout(), (rewards, EnvironmentRunner(None)), print, lambda: 5), submitted


def arrived(*scores):
    future = Future()
    future.set_result([Reward(score or 0, False, {"f": score}) for score in scores])
    return future


def test_without_order_a_slow_reward_holds_back_no_other_and_is_dropped_at_the_end():
    slow = Future()
    scheduler, submitted = scheduler_with([slow, arrived(1, 0, 0)], guarantee_order=False)
    ((request, scored),) = scheduler.advance([GroupRequest(number, 0, 3, 0) for number in range(2)])
    scheduler.end_batch()
    assert (request.number, slow.cancelled()) == (1, True)
    assert (submitted[0][0].step, submitted[0][0].token_ids, scored.sampled.reward_inputs[0].token_ids) == (5, [1], [])


def test_a_response_without_any_score_has_no_advantage():
    scheduler, _ = scheduler_with([arrived(3, None, 1), arrived(None, None, None)])
    (_, some), (_, none) = scheduler.advance([GroupRequest(number, 0, 3, 0) for number in range(2)])
    assert some.rewards == [3, 2, 1]
    assert estimate_advantages(some.scored_rewards) == pytest.approx([0.5**0.5, 0, -(0.5**0.5)], abs=1e-5)
    assert estimate_advantages(none.scored_rewards).tolist() == [0, 0, 0]
    # The trainer subtracts each response's KL from the batch's rewards.
    with_kl = np.subtract(Batch(kept=[some]).rewards.totals[0], [0.0, 5.0, 1.0])
    assert estimate_advantages(with_kl) == pytest.approx([0.5**0.5, 0, -(0.5**0.5)], abs=1e-5)


@pytest.mark.parametrize(("generating", "count"), [(0, 1), (1000, 0)])
def test_a_long_wait_for_rewards_is_warned_of_once(generating, count):
    class Late(Future):
        """Not done when first asked."""

        asked = itertools.count()

        def done(self):
            return next(self.asked) % 2

    warnings, times, late = [], itertools.chain([0], itertools.count(generating, 10)), Late()
    late.set_result([])
    waits = RewardWaits(recipe(load="unused"), warnings.append, times.__next__)
    for _ in range(3):
        waits.wait_for_any([late])
    assert (waits.seconds, len(warnings)) == (30, count)
    assert all("guarantee_order: false" in warning for warning in warnings)
