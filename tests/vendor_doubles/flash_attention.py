"""CPU kernels for the two aten operators under torch's `varlen_attn`, which itself runs unchanged."""

import contextlib

import torch

from vendor_doubles.maths import above_diagonal, attend


def _attend(query, key, value, starts_q, starts_k, max_q, max_k, dropout, is_causal, scale, left, right):
    assert query.dtype == key.dtype == value.dtype in (torch.float16, torch.bfloat16), "only fp16 and bf16"
    assert all(tensor.ndim == 3 and tensor.stride(-1) == 1 for tensor in (query, key, value))
    assert query.shape[2] % 8 == 0 and query.shape[2] <= 256 and query.shape[1] % key.shape[1] == 0
    assert len(starts_q) == len(starts_k) and not dropout and (left, right) == (-1, 0 if is_causal else -1)
    for starts, longest, tensor in ((starts_q, max_q, query), (starts_k, max_k, key)):
        assert starts.dtype == torch.int32 and starts.is_contiguous()
        assert starts[0] == 0 and starts[-1] == len(tensor) and longest >= starts.diff().max()

    def hidden(queries, keys):
        return above_diagonal(queries, keys, bottom_right=True) if is_causal else None

    scale = scale or query.shape[2] ** -0.5
    return attend(query, key, value, starts_q[1:].tolist(), starts_k[1:].tolist(), scale, hidden)


@contextlib.contextmanager
def flash_on_cpu():
    """Yields a list that says of each backward pass whether it took the deterministic form."""
    backward_passes = []

    def forward(query, key, value, *arguments, scale=None, window_size_left=None, window_size_right=None):
        output = _attend(query, key, value, *arguments[:6], scale, window_size_left, window_size_right)
        return output, torch.zeros(query.shape[1], len(query)), torch.empty(2), torch.empty(0), torch.empty(0)

    def backward(cotangent, query, key, value, _, __, *arguments, scale=None, window_size_left, window_size_right):
        strict = not torch.is_deterministic_algorithms_warn_only_enabled()
        backward_passes.append(torch.are_deterministic_algorithms_enabled() and strict)
        # Inside an operator, autograd is switched off below `enable_grad`.
        keys = torch._C._dispatch_tls_local_include_set(), torch._C.DispatchKeySet(torch._C.DispatchKey.Undefined)
        with torch._C._ForceDispatchKeyGuard(*keys), torch.enable_grad():
            inputs = [tensor.detach().requires_grad_() for tensor in (query, key, value)]
            output = _attend(*inputs, *arguments[:6], scale, window_size_left, window_size_right)
            return torch.autograd.grad(output, inputs, cotangent)

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        yield backward_passes
