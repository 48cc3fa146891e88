"""One sampler for all rows of a decoding step, in place of vLLM's on every platform.

vLLM samples noise for each seeded row in a launch of its own, and on Ascend in seven. It reports log-probs before the
temperature or after top-p, while the trainer's are in between. On a CPU it crashes when a seeded prompt spans two
steps. Here one uniform number chooses each token, and depends only on the request's seed and the token's position.
"""

import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

_BLOCK = 128
_BELOW_ONE = 1 - 2.0**-24
_BANNED_BELOW = -1e20
_GREEDY_BELOW = 1e-5
"""vLLM's threshold on the temperature."""


def uniform_at(seeds: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """A number in [0, 1) for each pair, by the SplitMix64 generator, whose every output can be had directly."""

    def mix(state: np.ndarray) -> np.ndarray:
        state = (state ^ (state >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ (state >> 27)) * np.uint64(0x94D049BB133111EB)
        return state ^ (state >> 31)

    return (mix(mix(seeds) + positions.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)) >> 11) / 2.0**53


def _cdf(mass: Tensor) -> Tensor:
    """Cumulative sums that end at exactly 1, and are 0 where there is no mass: a parallel sum may rise there."""
    cumulative = mass.cumsum(-1).masked_fill_(mass == 0, 0)
    return cumulative.div_(cumulative.amax(-1, keepdim=True))


def inverse_cdf(probabilities: Tensor, uniform: np.ndarray) -> Tensor:
    """The token [B] at which each row of `probabilities` [B, V] sums past its number in `uniform` [B].

    One fp32 sum over the vocabulary would lose the tokens below 6e-8, and Ascend has no fp64. So a block is chosen
    first, and then a token by what remains of the number.
    """
    coarse = np.floor(uniform * 2**24) / 2**24
    # Each part is exact in fp32, so their sum cannot round up to 1.
    fine = np.floor((uniform - coarse) * 2**48) / 2**48
    parts = torch.from_numpy(np.stack([coarse, fine]).astype(np.float32)[..., None])
    high, low = parts.to(probabilities.device, non_blocking=True)
    if padding := -probabilities.shape[1] % _BLOCK:
        probabilities = functional.pad(probabilities, (0, padding))
    blocks = probabilities.unflatten(1, (-1, _BLOCK))
    cdf = _cdf(blocks.sum(-1))
    excess = cdf - high - low
    passed = excess > 0
    block = passed.float().argmax(-1, keepdim=True)
    before = cdf.masked_fill(passed, 0).amax(-1, keepdim=True)
    rest = ((high - before + low) / (cdf.gather(1, block) - before)).clamp_(0, _BELOW_ONE)
    inside = _cdf(blocks.gather(1, block[..., None].expand(-1, 1, _BLOCK)).squeeze(1))
    return (inside > rest).float().argmax(-1) + block.squeeze(1) * _BLOCK


def inverse_cdf_on_host(probabilities: Tensor, uniform: np.ndarray) -> Tensor:
    cumulative = probabilities.cpu().cumsum(-1, dtype=torch.float64)
    targets = torch.from_numpy(uniform)[:, None] * cumulative[:, -1:]
    return torch.searchsorted(cumulative, targets, right=True).squeeze(1).to(probabilities.device)


def sampler_works_on(device: torch.device) -> bool:
    generator = torch.Generator().manual_seed(0)
    probabilities = torch.randn(16, 1000, generator=generator).mul(3).softmax(-1)
    probabilities[:, ::3] = 0
    uniform = uniform_at(np.zeros(16, np.uint64), np.arange(16))
    try:
        found = inverse_cdf(probabilities.to(device), uniform).cpu()
    except RuntimeError:
        return False
    return torch.equal(found, inverse_cdf_on_host(probabilities, uniform))


class BatchedSampler:
    """Replaces the step of vLLM's sampler that turns processed logits into tokens and log-probs."""

    def __init__(self, runner: Any) -> None:
        from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p

        self._runner, sampler = runner, runner.sampler
        # vllm-ascend has a kernel of its own.
        self._top_k_top_p = getattr(sampler.topk_topp_sampler, "apply_top_k_top_p", apply_top_k_top_p)
        self.on_device = sampler_works_on(runner.device)
        self._choose = inverse_cdf if self.on_device else inverse_cdf_on_host
        self._seeded: tuple[Any, np.ndarray] = None, np.empty(0, np.uint64)
        # vllm-ascend builds its sampler without the engine's mode.
        sampler.sample, sampler.logprobs_mode = self.sample, runner.model_config.logprobs_mode
        runner._bookkeeping_sync = _without_rewinding(runner, runner._bookkeeping_sync)

    def sample(self, logits: Tensor, metadata: Any) -> tuple[Tensor, Tensor]:
        """Tokens [B], and log-probs [B, V] after the temperature and before any truncation. Changes fp32 `logits`."""
        if metadata.all_greedy:
            return logits.argmax(-1), logits.log_softmax(-1)
        temperature, greedy = metadata.temperature, None
        if not metadata.all_random:
            greedy = temperature < _GREEDY_BELOW, logits.argmax(-1)
            temperature = temperature.masked_fill(greedy[0], 1)
        logprobs = logits.div_(temperature[:, None]).log_softmax(-1)
        for min_p in metadata.logitsprocs.argmax_invariant:
            logits = min_p.apply(logits)
        if metadata.top_k is not None or metadata.top_p is not None:
            # vLLM's Triton kernel bisects from the least finite logit, and would not converge from a banned token's.
            logits = logits.masked_fill_(logits < _BANNED_BELOW, -torch.inf)
        probabilities = self._top_k_top_p(logits, metadata.top_k, metadata.top_p).softmax(-1)
        positions = self._runner.input_batch.num_tokens_no_spec[: len(logits)]
        tokens = self._choose(probabilities, uniform_at(self._seeds(metadata, len(logits)), positions))
        return (tokens if greedy is None else torch.where(*greedy, tokens)), logprobs

    def _seeds(self, metadata: Any, rows: int) -> np.ndarray:
        # vLLM makes new metadata whenever the batch's rows change.
        if self._seeded[0] is not metadata:
            given = metadata.generators
            seeds = [given[row].initial_seed() if row in given else random.getrandbits(63) for row in range(rows)]
            self._seeded = metadata, np.array(seeds, np.uint64)
        return self._seeded[1]


class RecordingSampler(BatchedSampler):
    """For an engine in this process: also bans tokens and records the log-probs, so that requests ask for neither.

    When asked, vLLM ranks each sampled token in the vocabulary, and builds Python objects for each log-prob.
    """

    def __init__(self, runner: Any, scheduler: Any, banned_ids: Sequence[int]) -> None:
        from vllm.v1.outputs import LogprobsTensors, SamplerOutput

        super().__init__(runner)
        self.logprobs: defaultdict[str, list[float]] = defaultdict(list)
        """By vLLM's id of a response. The caller removes those that have finished."""
        banned = torch.tensor(banned_ids, dtype=torch.long, device=runner.device)
        update = scheduler.update_from_output

        def forward(logits: Tensor, sampling_metadata: Any) -> Any:
            tokens, logprobs = self.sample(logits.float().index_fill_(1, banned, -1e30), sampling_metadata)
            ids = tokens[:, None].int()
            # vLLM copies these to the host with the tokens. Nothing reads the last field, its ranks.
            return SamplerOutput(ids, LogprobsTensors(ids, logprobs.gather(1, tokens[:, None]), ids))

        def record_and_update(scheduled: Any, output: Any) -> Any:
            values = () if output.logprobs is None else output.logprobs.logprobs.tolist()
            for name, value in zip(output.req_ids, values, strict=False):
                if request := scheduler.requests.get(name):
                    # By position, so that the value of a token which vLLM discards is overwritten.
                    self.logprobs[name][request.num_output_tokens :] = value
            return update(scheduled, output)

        runner.sampler.forward, scheduler.update_from_output = forward, record_and_update


def _without_rewinding(runner: Any, bookkeeping: Callable[..., Any]) -> Callable[..., Any]:
    """vLLM rewinds the generator of a prompt that is not finished, which a CPU's generator cannot do."""

    def without_generators(*args: Any, **kwargs: Any) -> Any:
        batch = runner.input_batch
        generators, batch.generators = batch.generators, {}
        try:
            return bookkeeping(*args, **kwargs)
        finally:
            batch.generators = generators

    return without_generators
