"""What a replica reports of the responses of a scripted engine."""

from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
from support.material import recipe

from mm_rl.config.roles import RolloutConfig
from mm_rl.data.group import Prompt, Response
from mm_rl.data.row import Row
from mm_rl.envs.environment import EnvironmentRunner, Step
from mm_rl.rewards.catalog import BUILT_IN
from mm_rl.rollout.messages import GroupRequest, StepInput
from mm_rl.rollout.replica import Replica
from mm_rl.tools.calls import ToolResult


def ids(text):
    return np.array(list(text.encode()), np.int32)


class Bytes:
    """An encoder with one token for each byte."""

    def encode(self, row):
        return Prompt(ids(row.question))

    def encode_results(self, results, *_):
        return Prompt(ids("".join(text for text, _ in results)))

    def decode(self, token_ids, special_tokens):
        return bytes(token_ids.tolist()).decode()


def replica_that_writes(*texts, truncated=False, environment=None, **keys):
    texts, running = list(texts), []

    def step():
        tokens = ids(texts.pop(0))
        return [(running.pop(), (Response(tokens, np.zeros(len(tokens), np.float32), tokens > 0, truncated),))]

    engine = SimpleNamespace(
        weight_version=0, submit=lambda number, *_: running.append(number), step=step, image_features=lambda _: None
    )
    return Replica(
        engine, None, Bytes(), RolloutConfig.of(recipe(load="unused", **keys)), lambda group: group, environment
    )


def request_for(prompt):
    return GroupRequest(0, 0, 1, 0, given_row=Row("a row", [{"role": "user", "content": prompt}], "4"))


@pytest.mark.parametrize(
    ("prompt", "text", "truncated", "paid"),
    [
        ("2 + 2? <think>\n", "Maybe\nAnswer: 4", True, False),
        ("2 + 2? <think>\n", "Hm.</think>\nAnswer: 4", True, True),
        ("2 + 2? <think>\n\n</think>\n", "Maybe\nAnswer: 4", True, True),
        ("Use <think> tags. 2 + 2?", "Maybe\nAnswer: 4", True, True),
        ("2 + 2? <think>\n", "Maybe\nAnswer: 4", False, True),
    ],
)
def test_reasoning_that_the_template_opened_and_the_limit_cut_off_is_no_answer(prompt, text, truncated, paid):
    ((_, sampled),) = (
        replica_that_writes(text, truncated=truncated).advance(StepInput([request_for(prompt)]), 8).finished
    )
    (given,) = sampled.reward_inputs
    assert given.response == text and BUILT_IN["acc_for_dapo_strict"].judge(given).correct
    assert [BUILT_IN[name].judge(given).correct for name in ("acc_for_dapo", "first_number")] == [paid] * 2


def test_an_environment_keeps_its_state_pays_rewards_ends_the_episode_and_is_closed():
    events = []

    class Guessing:
        is_final = staticmethod(lambda action: False)

        async def reset(self, row):
            self.wanted, self.guesses = row.answer, 0

        async def step(self, action):
            self.guesses += 1
            right = action == self.wanted
            return Step([ToolResult(f"[{self.guesses}]")], reward=1.0 if right else -0.25, done=right)

        async def close(self):
            events.append("closed")

    replica, request = replica_that_writes("7", "5", "4", environment=Guessing), request_for("Guess.")
    output = replica.advance(StepInput([request]), 8)
    with closing(EnvironmentRunner(Guessing)) as runner:
        while not output.finished:
            (action,) = output.actions
            runner.start((request, action.sample), lambda: request.given_row, action.text, seconds=30, call=0)
            output = replica.advance(StepInput(replies=runner.started_until(0)), 8)
    ((_, sampled),) = output.finished
    (transcript,), (response,) = sampled.transcripts, sampled.group.responses
    assert (transcript.outcome, transcript.reward, events) == ("answered", 0.5, ["closed"])
    assert Bytes().decode(response.token_ids, True) == "7[1]5[2]4"
    assert Bytes().decode(response.token_ids[response.loss_mask], True) == "754"
