"""How the driver hands groups to the verifiers, and what it does with their grades."""

import itertools
from concurrent.futures import Future
from types import SimpleNamespace

import pytest
from support.material import recipe

from mm_rl.config.settings.layout import LayoutSettings
from mm_rl.driver.scheduler import GradeWaits, RolloutScheduler
from mm_rl.driver.tool_calls import ToolCalls
from mm_rl.rewards.verifier import Reward, RewardInput
from mm_rl.rollout.messages import GroupRequest, Sampled, StepInput, StepOutput, ToolReply


def test_each_draw_is_dealt_once_to_the_ranks_of_its_replica():
    asked = []

    class Counted(GroupRequest):
        def replica(self, layout):
            asked.append(self.number)
            return super().replica(layout)

    draws = [Counted(number, 0, 1, None) for number in range(8)]
    orders = StepInput(draws[:6], [draws[6]], [ToolReply(draws[7], 0, None)], frozenset(["images"]))
    shares = orders.by_rank(LayoutSettings(ranks=6, engine_tp=2))
    assert [[draw.number for draw in share.submit] for share in shares] == [[0, 3]] * 2 + [[1, 4]] * 2 + [[2, 5]] * 2
    assert [(len(share.abort), len(share.replies)) for share in shares] == [(1, 0)] * 2 + [(0, 1)] * 2 + [(0, 0)] * 2
    assert ({share.needs for share in shares}, asked) == ({orders.needs}, list(range(8)))


class Workers:
    """Finish each draw in the tick that admits it."""

    def send_each(self, _, arguments):
        shape, attempts = SimpleNamespace(response_lengths=[1] * 3), [RewardInput("", "", token_ids=[1])] * 3
        return [StepOutput([(draw, Sampled(draw, shape, attempts, [], None)) for draw in arguments(0)[0].submit])]

    def wait(self, ticks):
        return ticks


def sampling_with(futures, **keys):
    config, submitted = recipe(load="unused", num_npus=1, **keys), []
    grader = SimpleNamespace(needs=frozenset(), submit=lambda group: submitted.append(group) or futures.pop(0))
    tools = ToolCalls(None, None, config.agent)
    return RolloutScheduler(Workers(), grader, tools, config, GradeWaits(config, print), lambda: 5), submitted


def arrived(*scores):
    future = Future()
    future.set_result([Reward(score or 0, False, {"f": score}) for score in scores])
    return future


def test_without_order_a_slow_grade_holds_back_no_other_and_is_dropped_at_the_end():
    slow = Future()
    sampling, submitted = sampling_with([slow, arrived(1, 0, 0)], guarantee_order=False)
    ((draw, graded),) = sampling.advance([GroupRequest(number, 0, 3, 0) for number in range(2)])
    sampling.finish()
    assert (draw.number, slow.cancelled()) == (1, True)
    assert (submitted[0][0].step, submitted[0][0].token_ids, graded.sampled.attempts[0].token_ids) == (5, [1], [])


def test_a_response_without_any_score_has_no_advantage():
    sampling, _ = sampling_with([arrived(3, None, 1), arrived(None, None, None)])
    (_, some), (_, none) = sampling.advance([GroupRequest(number, 0, 3, 0) for number in range(2)])
    assert some.rewards == [3, 2, 1]
    assert some.advantages(divide_by_std=True) == pytest.approx([0.5**0.5, 0, -(0.5**0.5)], abs=1e-5)
    assert none.advantages(divide_by_std=True).tolist() == [0, 0, 0]


@pytest.mark.parametrize(("generating", "count"), [(0, 1), (1000, 0)])
def test_a_long_wait_for_grades_is_warned_of_once(generating, count):
    class Late(Future):
        """Not done when first asked."""

        asked = itertools.count()

        def done(self):
            return next(self.asked) % 2

    warnings, times, late = [], itertools.chain([0], itertools.count(generating, 10)), Late()
    late.set_result([])
    waits = GradeWaits(recipe(load="unused"), warnings.append, times.__next__)
    for _ in range(3):
        waits.wait_for_any([late])
    assert (waits.seconds, len(warnings)) == (30, count)
    assert all("guarantee_order: false" in warning for warning in warnings)
