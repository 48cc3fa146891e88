"""Replicas that step at their own pace."""

from collections import defaultdict
from concurrent.futures import Future

from support.material import recipe

from mm_rl.config.roles import RolloutConfig
from mm_rl.driver.stepping import Independent
from mm_rl.rollout.messages import GroupRequest, StepInput, StepOutput


class Replicas:
    """Three replicas, whose calls return when the test says so."""

    config = RolloutConfig.of(recipe(load="unused", num_npus=3, global_batch_size=3))

    def __init__(self):
        self.calls = defaultdict(list)

    def step_replica(self, replica, work, steps):
        self.calls[replica].append((work, call := Future()))
        return call

    def returning(self, calls):
        return [call for call in calls if call.done()]

    def answer(self, replica, idle=False):
        next(call for _, call in self.calls[replica] if not call.done()).set_result([StepOutput(idle=idle)])


def request(number):
    return GroupRequest(number, 0, 1, 0)


def test_a_stalled_replica_holds_up_no_other_and_gets_its_work_in_one_call():
    stepper = Independent(replicas := Replicas())
    stepper.advance(StepInput([request(0), request(1)]), True)
    for work in (StepInput([request(3), request(6)]), StepInput([request(9)], [request(0), request(3)]), StepInput()):
        replicas.answer(1)
        assert len(stepper.advance(work, True)) == 1
    assert {replica: len(calls) for replica, calls in replicas.calls.items()} == {0: 2, 1: 4}

    replicas.answer(0)
    for _ in range(2):
        stepper.advance(StepInput(), True)
    merged = replicas.calls[0][2][0]
    assert (merged.submit, merged.abort) == ([request(6), request(9)], [request(0), request(3)])


def test_a_replica_without_work_gets_no_more_calls():
    stepper = Independent(replicas := Replicas())
    stepper.advance(StepInput([request(2)]), True)
    for _ in range(2):
        assert not stepper.idle
        replicas.answer(2, idle=True)
        stepper.advance(StepInput(), True)
    assert stepper.advance(StepInput(), True) == []
    assert (stepper.idle, len(replicas.calls[2])) == (True, 2)
