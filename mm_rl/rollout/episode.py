"""One sample's turns. Sampled ids are kept as they are, and observations are added outside the loss."""

import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from mm_rl.config.roles import RolloutConfig
from mm_rl.data.group import Prompt, Response
from mm_rl.data.prompts import PromptEncoder
from mm_rl.envs.environment import Failure, Observation, Step
from mm_rl.envs.tool_calling import find_calls
from mm_rl.rewards import verifier
from mm_rl.rollout.messages import EpisodeOutcome, Transcript
from mm_rl.tools.calls import ToolResult

# These may be the machine's fault, so nothing is learned from them.
_UNTRAINED = ("tool_timeout", "episode_timeout", "environment_error", "environment_timeout")
_CORRECT_ABOVE = 0.5
"""As for a reward function."""


class RolloutClock:
    """Seconds without the pauses between rollouts, so that an update does not time out the episodes that carry over."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._left_out = clock, 0.0
        self._paused_at: float | None = None

    def __call__(self) -> float:
        return (self._clock() if self._paused_at is None else self._paused_at) - self._left_out

    def pause(self) -> None:
        self._paused_at = self() + self._left_out

    def resume(self) -> None:
        if self._paused_at is not None:
            self._left_out, self._paused_at = self._left_out + self._clock() - self._paused_at, None


class Episode:
    def __init__(
        self, prompt: Prompt, encoder: PromptEncoder, config: RolloutConfig, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._prompt, self._encoder, self._settings, self._stop = prompt, encoder, config.agent, config.sampling.stop
        self._limit, self._clock, self._began = config.sampling.max_tokens, clock, clock()
        self._turns: list[str | ToolResult | Observation] = []
        self._turn_lengths: list[int] = []
        self._rewards: list[float] = []
        self._info: dict[str, float] = {}
        self._failure: Failure | None = None
        self._end_token: int | None = None
        """The token with which the model ended its last turn. None if a limit or a stop string did."""
        self.response = Response(np.empty(0, np.int32), np.empty(0, np.float32), np.empty(0, bool))
        self.last_turn = self.response.token_ids
        self.turn_count = 0
        self.outcome: EpisodeOutcome | None = None

    @property
    def context(self) -> Prompt:
        return self.response.after(self._prompt)

    @property
    def turn_tokens(self) -> int:
        """The most that the next turn may have."""
        return min(self._settings.turn_tokens or self._room, self._room)

    @property
    def age(self) -> float:
        return self._clock() - self._began

    @property
    def transcript(self) -> Transcript:
        assert self.outcome is not None
        return Transcript(self.outcome, self._turns, tuple(self._rewards), tuple(self._turn_lengths))

    @property
    def result(self) -> verifier.Result | None:
        """What the verifier `environment` gives. None with tools."""
        if self._failure:
            return verifier.Failure(self._failure.kind, self._failure.detail)
        if not self._settings.environment:
            return None
        total, extras = sum(self._rewards), dict(self._info)
        return verifier.VerifierResult(total, extras.pop("correct", total) > _CORRECT_ABOVE, extras)

    def take_turn(self, turn: Response) -> str | None:
        """The action for the environment, or None if the episode is over."""
        self._append(turn)
        self.last_turn, self.turn_count = turn.token_ids, self.turn_count + 1
        self._turn_lengths.append(len(turn.token_ids))
        # With special tokens, since some tokenizers count the tags of a call among them.
        self._turns.append(text := self._encoder.decode(turn.token_ids, special_tokens=True))
        last = int(turn.token_ids[-1])
        stopped = any(stop in text for stop in self._stop) and last != self._encoder.tokenizer.eos_token_id
        self._end_token = None if turn.truncated or stopped else last
        if self._settings.environment:
            # Every turn is a step, or the model could escape a penalty by running into a limit.
            return text if self._end_token is None else self._encoder.decode(turn.token_ids[:-1], special_tokens=True)
        if turn.truncated:
            self._end("turn_too_long" if self._room else "context_limit")
        elif not find_calls(text):
            self._end("answered")
        elif self.turn_count == self._settings.max_turns:
            self._end("turn_limit")
        return None if self.outcome else text

    def take_step(self, step: Step | None) -> None:
        """Adds the environment's step to the episode. `step` is None if the episode's time ran out."""
        if step is None:
            if self._settings.environment:
                self._failure = Failure("timeout", f"the episode outlasted {self._settings.key_of('episode_timeout')}")
            self._end("episode_timeout")
        elif isinstance(step.observation, Observation):
            self._take_observation(step, step.observation)
        else:
            self._turns += step.observation
            if step.done:
                self._end("tool_timeout")
            else:
                contents = [(part.text, part.images) for part in step.observation]
                self._show(self._encoder.encode_results(contents, *self._framing))

    def _take_observation(self, step: Step, observation: Observation) -> None:
        if failure := step.failure:
            self._failure = failure
            self._turns.append(Observation((f"Error: {failure.detail}",), observation.seconds))
            self._end("environment_error" if failure.kind == "error" else "environment_timeout")
            return
        self._turns.append(observation)
        self._rewards.append(step.reward)
        self._info |= step.info
        if step.done:
            self._end("done")
        elif self.turn_count == self._settings.max_turns:
            self._end("turn_limit")
        else:
            self._show(self._encoder.encode_observation(observation.parts, *self._framing))

    @property
    def _framing(self) -> tuple[int | None, int, int]:
        # One token stays free for the model.
        return self._end_token, self._settings.result_tokens, self._room - 1

    def _show(self, said: Prompt | None) -> None:
        if said is None:
            self._end("context_limit")
            return
        logprobs, mask = np.zeros(len(said.token_ids), np.float32), np.zeros(len(said.token_ids), bool)
        self._append(Response(said.token_ids, logprobs, mask, images=said.images, image_spans=said.image_spans))

    @property
    def _room(self) -> int:
        return self._limit - len(self.response.token_ids)

    def _append(self, part: Response) -> None:
        before = self.response
        spans = tuple((len(before.token_ids) + start, length) for start, length in part.image_spans)
        self.response = replace(
            part,
            token_ids=np.concatenate([before.token_ids, part.token_ids]),
            logprobs=np.concatenate([before.logprobs, part.logprobs]),
            loss_mask=np.concatenate([before.loss_mask, part.loss_mask]),
            images=before.images + part.images,
            image_spans=before.image_spans + spans,
        )

    def _end(self, outcome: EpisodeOutcome) -> None:
        self.outcome = outcome
        mask = self.response.loss_mask & (outcome not in _UNTRAINED)
        self.response = replace(self.response, loss_mask=mask, truncated=outcome in ("turn_too_long", "context_limit"))
