"""Start-up checks of decoding graphs and of sleep at level 2, on random weights and the engine's own device."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from mm_rl.config.roles import RolloutConfig
from mm_rl.config.settings.rollout import EngineSettings
from mm_rl.data.group import Prompt, Response
from mm_rl.errors import DefaultFailed, InputError, SelfCheckError
from mm_rl.models.architecture import Architecture

if TYPE_CHECKING:
    from mm_rl.rollout.engine import Engine

_PROMPTS, _TOKENS = 8, 4


@contextlib.contextmanager
def falling_back(settings: EngineSettings, field: str, safe_value: object, feature: str) -> Iterator[None]:
    """A failure in here asks the driver for new workers with the safe value, unless the recipe chose the feature."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        cause = f"{feature} failed on this device: {str(error).strip().rstrip('.') or repr(error)}."
        if getattr(settings, field) is None:
            raise DefaultFailed(cause, settings.key_of(field), safe_value) from error
        raise SelfCheckError(f"{cause} Set {settings.key_of(field)} to {str(safe_value).lower()}.") from error


def check_engine(engine: "Engine", config: RolloutConfig, model: Architecture, device: torch.device) -> None:
    """Leaves the engine awake, and without weights."""
    discards_weights = engine.sleep_level == 2 and config.colocated
    if config.eager and not discards_weights:
        return
    limit = config.mismatch_limit
    length = min(16, max(config.longest_sample - _TOKENS, 1))
    tokens = min(_TOKENS, config.longest_sample - length)
    allowed = np.setdiff1d(np.arange(model.vocabulary), model.banned_ids)
    prompts = list(np.random.default_rng(0).choice(allowed, (_PROMPTS, length)).astype(np.int32))

    def require_close(found: Sequence[float], wanted: Sequence[float], what: str) -> None:
        if not (gap := float(np.abs(np.subtract(found, wanted)).mean())) <= limit:
            raise SelfCheckError(f"log-probs differ by {gap:.3g} {what}")

    engine.load_weights(_random_weights(model, device), version=0)
    if config.eager:
        decoded = _greedy(engine, prompts, tokens)
    else:
        with falling_back(config.engine, "eager", True, "Decoding with graphs"):
            decoded = _greedy(engine, prompts, tokens)
            # Without the cache, the last token comes from a prefill, which replays no decoding graph.
            engine.reset_caches()
            contexts = [np.r_[prompt, one.token_ids[:-1]] for prompt, one in zip(prompts, decoded, strict=True)]
            prefilled = [one.logprobs[0] for one in _greedy(engine, contexts, 1)]
            require_close([one.logprobs[-1] for one in decoded], prefilled, "from those of a prefill")
    if discards_weights:
        with falling_back(config.engine, "sleep_level", 1, "Sleep at level 2"):
            engine.sleep()
            engine.wake("weights")
            engine.load_weights(_random_weights(model, device), version=0)
            engine.wake("kv_cache")
            woken = _greedy(engine, prompts, tokens)
            require_close([one.logprobs[-1] for one in woken], [one.logprobs[-1] for one in decoded], "after waking")
    engine.weight_version = None


def _random_weights(model: Architecture, device: torch.device) -> Iterator[tuple[str, Tensor]]:
    """The same on every rank, and scaled so that the logits depend on the context."""
    generator = torch.Generator(device).manual_seed(0)
    for weight in model.weights:
        for name, shape in weight.hf.items():
            if len(shape) == 1:
                yield name, torch.full(shape, float(not name.endswith("bias")), device=device)
            else:
                matrix = torch.empty(shape, dtype=torch.bfloat16, device=device)
                yield name, matrix.normal_(std=math.prod(shape[1:]) ** -0.5, generator=generator)


def _greedy(engine: "Engine", prompts: Sequence[np.ndarray], tokens: int) -> list[Response]:
    numbers = [engine.spare_request_number() for _ in prompts]
    for number, prompt in zip(numbers, prompts, strict=True):
        engine.submit(number, Prompt(prompt), 1, None, tokens)
    finished: dict[int, tuple[Response, ...]] = {}
    while len(finished) < len(prompts):
        finished.update(engine.step())
    return [finished[number][0] for number in numbers]
