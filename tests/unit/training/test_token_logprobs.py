"""Chunked log-probs and the attention kernel, against their definitions."""

import numpy as np
import pytest
import torch

from mm_rl.errors import SelfCheckError
from mm_rl.platform.attention import Segments, _by_definition, check_kernel, portable_attention
from mm_rl.training import logprobs


def test_values_and_gradients_over_several_chunks():
    torch.manual_seed(0)
    hidden, head = torch.randn(11, 8, requires_grad=True), torch.randn(50, 8, requires_grad=True)
    targets, weights, banned = torch.randint(3, 50, (11,)), torch.randn(2, 11), torch.tensor([0, 2])
    whole = (hidden @ head.T / 0.7).index_fill(1, banned, -1e9).log_softmax(-1)
    wanted = whole[range(11), targets], -(whole.exp() * whole).sum(-1)
    found = logprobs.token_logprobs(hidden, head, targets, logprobs.Distribution(0.7, 0, banned, None, 3 * 50))
    torch.testing.assert_close(found, wanted)
    gradients = [torch.autograd.grad((torch.stack(pair) * weights).sum(), (hidden, head)) for pair in (found, wanted)]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("seed", range(12))
def test_attention_on_random_groups(seed):
    chance, queries, keys, start = np.random.default_rng(seed), [], [], 0
    for _ in range(chance.integers(1, 4)):
        prompt = start + np.arange(chance.integers(1, 90))
        queries.append(len(prompt)), keys.append(prompt)
        start += len(prompt)
        for length in chance.integers(1, 2 ** chance.integers(2, 8), chance.integers(0, 5)):
            queries.append(length), keys.append(np.append(prompt, start + np.arange(length)))
            start += length
    segments = Segments(np.array(queries), np.array(list(map(len, keys))), True, np.concatenate(keys))
    torch.manual_seed(seed)
    inputs = [torch.randn(start, heads, 16, requires_grad=True) for heads in (4, 2, 2)]
    cotangent = torch.randn(start, 4, 16)
    results = [kernel(*inputs, segments) for kernel in (portable_attention, _by_definition)]
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(result, inputs, cotangent) for result in results))


def test_a_kernel_that_forgets_the_prompt_is_refused():
    def forgetful(query, key, value, segments):
        lengths = segments.query_lengths
        return portable_attention(query, key, value, Segments(lengths, lengths, segments.causal))

    with pytest.raises(SelfCheckError, match="causal attention kernel is wrong"):
        check_kernel(forgetful, torch.device("cpu"), torch.float32)
