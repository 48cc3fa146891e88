"""logprobs_before_truncation: vLLM reports log-probs before the temperature or after top-k, top-p and min-p.

The trainer's are in between: after the ban and the temperature, over the whole vocabulary.
"""

from typing import Any

from torch import Tensor


def logprobs_before_truncation(sampler: Any) -> None:
    sample = sampler.sample

    def sample_and_report(logits: Tensor, metadata: Any, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
        if metadata.all_greedy:
            return sample(logits, metadata, *args, **kwargs)
        # First, because sampling changes the logits in place.
        logprobs = sampler.apply_temperature(logits.clone(), metadata.temperature, metadata.all_random).log_softmax(-1)
        return sample(logits, metadata, *args, **kwargs)[0], logprobs

    sampler.sample = sample_and_report
