"""`sample_by_position` draws from the right distribution. The engine tests cover split prompts and top-p."""

from types import SimpleNamespace

import numpy as np
import torch
from support.material import recipe

from mm_rl.platform.patches.vllm_on_cpu import sample_by_position, uniform_at


def test_the_generator_is_splitmix64():
    # The mix of 0 is 0, so these are the reference generator's first outputs for that seed.
    published = np.array([0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F], np.uint64)
    assert uniform_at(np.zeros(3, np.uint64), np.arange(1, 4)).tolist() == ((published >> 11) / 2**53).tolist()


def test_frequencies_follow_the_probabilities_across_seeds_and_positions(workers, qwen):
    # In a worker, since vLLM is never imported beside the driver.
    workers.of(recipe(load=qwen())).run_on([0], check_frequencies)


def check_frequencies(_):
    rows, probabilities = 8000, torch.tensor([0.5, 0.0, 0.3, 0.15, 0.05, 0.0])
    for seeds, positions in ((range(rows), np.full(rows, 7)), ([7] * rows, np.arange(rows))):
        runner = SimpleNamespace(
            input_batch=SimpleNamespace(num_tokens_no_spec=positions),
            sampler=SimpleNamespace(topk_topp_sampler=SimpleNamespace()),
            _bookkeeping_sync=None,
        )
        sample_by_position(runner)
        generators = {row: torch.Generator().manual_seed(seed) for row, seed in enumerate(seeds)}
        chosen, _ = runner.sampler.topk_topp_sampler.forward(
            probabilities.log().repeat(rows, 1), generators, None, None
        )
        frequencies = chosen.bincount(minlength=6) / rows
        assert (frequencies - probabilities).abs().max() < 0.02
        assert frequencies[1] == frequencies[5] == 0
