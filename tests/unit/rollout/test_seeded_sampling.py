"""The arithmetic of the seeded sampler."""

import numpy as np
import pytest
import torch

from mm_rl.platform.patches.vllm_sampler import inverse_cdf, uniform_at


def test_the_generator_is_splitmix64():
    # The mix of 0 is 0, so these are the reference generator's first outputs for that seed.
    published = np.array([0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F], np.uint64)
    assert uniform_at(np.zeros(3, np.uint64), np.arange(1, 4)).tolist() == ((published >> 11) / 2**53).tolist()


@pytest.mark.parametrize("vocabulary", [5, 128, 1001, 152064])
def test_the_chosen_token_covers_its_number_in_fp64(vocabulary):
    probabilities = torch.randn(64, vocabulary, generator=torch.Generator().manual_seed(0)).mul(4).softmax(-1)
    probabilities[:, :1] = probabilities[:, -1:] = probabilities[:, 130:400] = 0
    uniform = np.r_[0, 1 - 2.0**-53, np.random.default_rng(0).random(62)]
    tokens = inverse_cdf(probabilities, uniform)[:, None]
    exact = probabilities.double() / probabilities.double().sum(1, keepdim=True)
    mass, end = exact.gather(1, tokens)[:, 0].numpy(), exact.cumsum(1).gather(1, tokens)[:, 0].numpy()
    assert (mass > 0).all() and (end - mass - 1e-6 <= uniform).all() and (uniform <= end + 1e-6).all()


def test_tokens_far_below_fp32s_resolution_keep_their_share():
    probabilities = torch.full((256,), 2.0**-27)
    probabilities[:128], probabilities[0] = 0, 1 - 2.0**-20
    middles = 1 - 2.0**-20 + (np.arange(128) + 0.5) * 2.0**-27
    assert inverse_cdf(probabilities.repeat(128, 1), middles).tolist() == list(range(128, 256))
