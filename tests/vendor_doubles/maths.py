"""Attention by its formula, for the doubles. It uses nothing of mm_rl."""

import itertools

import torch


def attend(query, key, value, query_ends, key_ends, scale, hidden):
    """`hidden(queries, keys)` is a segment's mask, or None. Like the kernels, it sums in fp32."""
    outputs, group = [], query.shape[1] // key.shape[1]
    spans = (itertools.starmap(slice, itertools.pairwise([0, *ends])) for ends in (query_ends, key_ends))
    for queries, keys in zip(*spans, strict=True):
        q = query[queries].float().transpose(0, 1)
        k, v = (tensor[keys].float().repeat_interleave(group, 1).transpose(0, 1) for tensor in (key, value))
        scores = scale * q @ k.mT
        if (mask := hidden(q.shape[1], k.shape[1])) is not None:
            assert not mask.all(1).any(), "a row is wholly masked"
            scores = scores.masked_fill(mask, -torch.inf)
        outputs.append((scores.softmax(-1) @ v).transpose(0, 1))
    return torch.cat(outputs).to(query.dtype)


def above_diagonal(queries, keys, bottom_right):
    return torch.arange(keys) > torch.arange(queries)[:, None] + (keys - queries) * bottom_right
