"""Two patches to vllm-ascend."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch


def honour_logprobs_mode(runner: Any) -> None:
    """Its sampler is built without the engine's `logprobs_mode`, so it reports log-probs before ban and temperature."""
    sampler = runner.sampler
    sampler.logprobs_mode = sampler.topk_topp_sampler.logprobs_mode = runner.model_config.logprobs_mode


@contextlib.contextmanager
def keep_events() -> Iterator[None]:
    """Building an engine leaves `torch.cuda.Event` as a stub that waits for nothing, also for Megatron."""
    event = torch.cuda.Event
    try:
        yield
    finally:
        torch.cuda.Event = event  # type: ignore[misc]
