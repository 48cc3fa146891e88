"""What a replica reports of the responses of a scripted engine."""

from types import SimpleNamespace

import numpy as np
import pytest
from support.material import recipe

from mm_rl.config.roles import RolloutConfig
from mm_rl.data.group import Prompt, Response
from mm_rl.data.row import Row
from mm_rl.rewards.catalog import BUILT_IN
from mm_rl.rollout.episode import RolloutClock
from mm_rl.rollout.messages import GroupRequest, StepInput
from mm_rl.rollout.replica import Replica


def ids(text):
    return np.array(list(text.encode()), np.int32)


class Bytes:
    """An encoder with one token for each byte."""

    def encode(self, row):
        return Prompt(ids(row.question))

    def row_warnings(self, row):
        return []

    def decode(self, token_ids, special_tokens):
        return bytes(token_ids.tolist()).decode()


def replica_that_writes(*texts, truncated=False, **keys):
    texts, running = list(texts), []

    def step():
        tokens = ids(texts.pop(0))
        return [(running.pop(), (Response(tokens, np.zeros(len(tokens), np.float32), tokens > 0, truncated),))]

    engine = SimpleNamespace(
        weight_version=0, submit=lambda number, *_: running.append(number), step=step, image_features=lambda _: None
    )
    return Replica(engine, None, Bytes(), RolloutConfig.of(recipe(load="unused", **keys)), lambda group: group)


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


@pytest.mark.parametrize(("prompt", "paid"), [("2 + 2? <think>\n", True), ("2 + 2? <think>\n\n</think>\n", False)])
def test_a_format_counts_the_tag_that_the_template_opened(prompt, paid):
    replica = replica_that_writes("Hm.</think><answer>\\boxed{4}</answer>")
    ((_, sampled),) = replica.advance(StepInput([request_for(prompt)]), 8).finished
    for name in ("geo3k", "base_acc", "format", "strict_format"):
        assert (BUILT_IN[name].judge(sampled.reward_inputs[0]).score == 1) == paid


def test_the_time_between_rollouts_does_not_age_an_episode():
    now = SimpleNamespace(seconds=0)
    clock = RolloutClock(lambda: now.seconds)
    for now.seconds, call in ((3, clock.pause), (50, clock.pause), (100, clock.resume), (102, clock.resume)):
        call()
    assert clock() == 5
