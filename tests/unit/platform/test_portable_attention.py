import numpy as np
import torch

from mm_rl.platform.attention import Segments, _by_definition, portable_attention


def test_segments_that_are_computed_in_steps():
    keys = np.concatenate([np.r_[0:430], np.r_[0:30, 430:811], np.r_[0:30, 811:815]])
    segments = Segments(np.array([430, 381, 4]), np.array([430, 411, 34]), causal=True, key_index=keys)
    generator = torch.Generator().manual_seed(0)
    *inputs, cotangent = (torch.randn(815, heads, 8, generator=generator).requires_grad_() for heads in (4, 2, 2, 4))
    found, wanted = (kernel(*inputs, segments) for kernel in (portable_attention, _by_definition))
    assert any(bucket.steps for bucket in segments.plans["portable"].buckets)
    torch.testing.assert_close(found, wanted)
    torch.testing.assert_close(*(torch.autograd.grad(output, inputs, cotangent) for output in (found, wanted)))
