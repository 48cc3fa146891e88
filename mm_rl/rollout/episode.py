"""One sample's turns. Sampled ids are kept as they are, and observations are added outside the loss."""

import time
from dataclasses import replace

import numpy as np

from mm_rl.config.roles import RolloutConfig
from mm_rl.data.group import Prompt, Response
from mm_rl.data.prompts import PromptEncoder
from mm_rl.envs.environment import Environment, Step
from mm_rl.rollout.messages import EpisodeOutcome, Transcript
from mm_rl.tools.calls import ToolResult


class Episode:
    def __init__(self, prompt: Prompt, encoder: PromptEncoder, config: RolloutConfig, kind: type[Environment]) -> None:
        self._is_final, self._reward = kind.is_final, 0.0
        self._prompt, self._encoder, self._settings = prompt, encoder, config.agent
        self._limit, self._began = config.sampling.max_tokens, time.monotonic()
        self._turns: list[str | ToolResult] = []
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
        return time.monotonic() - self._began

    @property
    def transcript(self) -> Transcript:
        assert self.outcome is not None
        return Transcript(self.outcome, self._turns, self._reward)

    def take_turn(self, turn: Response) -> str | None:
        """The action for the environment, or None if the episode is over."""
        self._append(turn)
        self.last_turn, self.turn_count = turn.token_ids, self.turn_count + 1
        # With special tokens, since some tokenizers count the tags of a call among them.
        self._turns.append(text := self._encoder.decode(turn.token_ids, special_tokens=True))
        if turn.truncated:
            self._end("turn_too_long" if self._room else "context_limit")
        elif self._is_final(text):
            self._end("answered")
        elif self.turn_count == self._settings.max_turns:
            self._end("turn_limit")
        return None if self.outcome else text

    def take_step(self, step: Step | None) -> None:
        """Adds the environment's step to the episode. `step` is None if the episode's time ran out."""
        if step is None:
            self._end("episode_timeout")
            return
        self._turns += step.observation
        self._reward += step.reward
        if step.done:
            self._end("tool_timeout" if any(part.failure == "timeout" for part in step.observation) else "answered")
            return
        contents, last = [(part.text, part.images) for part in step.observation], int(self.last_turn[-1])
        # One token stays free for the model.
        said = self._encoder.encode_results(contents, last, self._settings.result_tokens, self._room - 1)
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
        # A time-out may be the machine's fault, so nothing is learned from it.
        mask = self.response.loss_mask & (outcome not in ("tool_timeout", "episode_timeout"))
        self.response = replace(self.response, loss_mask=mask, truncated=outcome in ("turn_too_long", "context_limit"))
