"""flash-linear-attention's `chunk_gated_delta_rule`, with the conditions that it states, one token at a time."""

import itertools
import sys
import types

import torch


def chunk_gated_delta_rule(
    q,
    k,
    v,
    g,
    beta,
    scale=None,
    initial_state=None,
    output_final_state=False,
    use_qk_l2norm_in_kernel=False,
    cu_seqlens=None,
    cu_seqlens_cpu=None,
):
    assert len(q) == 1 and q.shape == k.shape and q.dtype == k.dtype == v.dtype
    assert q.shape[:3] == v.shape[:3] == g.shape == beta.shape
    assert cu_seqlens.dtype == torch.int64 and torch.equal(cu_seqlens, cu_seqlens_cpu) and cu_seqlens[-1] == q.shape[1]
    shape, dtype = (len(cu_seqlens) - 1, *k.shape[2:], v.shape[3]), v.dtype
    states = torch.zeros(shape) if initial_state is None else initial_state
    assert states.shape == shape and states.dtype == torch.float32
    q, k, v, g, beta = (tensor[0].float() for tensor in (q, k, v, g, beta))
    if use_qk_l2norm_in_kernel:
        q, k = (heads / (heads.square().sum(-1, keepdim=True) + 1e-6).sqrt() for heads in (q, k))
    tokens = list(zip(q * (scale or q.shape[-1] ** -0.5), k, v, g, beta, strict=True))
    outputs, last = [], []
    for state, (start, end) in zip(states, itertools.pairwise(cu_seqlens.tolist()), strict=True):
        for query, key, value, log_decay, strength in tokens[start:end]:
            state = state * log_decay.exp()[:, None, None]
            error = value - (key[..., None] * state).sum(1)
            state = state + key[..., None] * (strength[:, None] * error)[:, None]
            outputs.append((query[..., None] * state).sum(1))
        last.append(state)
    return torch.stack(outputs)[None].to(dtype), torch.stack(last) if output_final_state else None


def install(monkeypatch, kernel=chunk_gated_delta_rule):
    module = types.ModuleType("fla.ops.gated_delta_rule")
    module.chunk_gated_delta_rule = kernel
    monkeypatch.setitem(sys.modules, module.__name__, module)
