"""The delta rule's kernels against transformers' recurrence, and the shared prompt against separate sequences."""

import sys

import numpy as np
import pytest
import torch
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule
from vendor_doubles import linear_attention

from mm_rl.models.layers.shared_state import SharedState
from mm_rl.platform.attention import Segments
from mm_rl.platform.cuda import CUDA_KERNELS
from mm_rl.platform.delta_inputs import rule_inputs
from mm_rl.platform.delta_rule import Sequences, fla_delta_rule, portable_delta_rule
from mm_rl.platform.kernels import KernelSizes, kernel_faults

CPU = torch.device("cpu")
FLA, SIZES = CUDA_KERNELS.only(["delta_rule"]), KernelSizes(delta_net=(1, 2, 16, 8))


def noise(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).requires_grad_() for shape in shapes]


def recurrence(query, key, value, g, beta, state=None):
    query, key = (heads.repeat_interleave(value.shape[1] // heads.shape[1], 1) for heads in (query, key))
    inputs = (tensor[None] for tensor in (query, key, value, g, beta))
    output, last = torch_recurrent_gated_delta_rule(*inputs, state, True, use_qk_l2norm_in_kernel=True)
    return output[0], last


def assert_same_with_gradients(found, wanted, inputs):
    cotangents = [tensor.detach() for tensor in noise(*(output.shape for output in wanted))]
    results = [[*own, *torch.autograd.grad(own, inputs, cotangents, retain_graph=True)] for own in (found, wanted)]
    for own, true in zip(*results, strict=True):
        assert (own - true).abs().max() <= 1e-4 * true.abs().max()


@pytest.mark.parametrize(
    ("rule", "lengths", "decay", "alike"),
    [
        (portable_delta_rule, [3, 130, 64, 1, 65], 0.02, 0),
        (portable_delta_rule, [1, 1], 0.02, 0),
        (portable_delta_rule, [5, 2], 0.02, 0),
        # A chunk's decay underflows.
        (portable_delta_rule, [70], 8.0, 0),
        # With nearly equal keys, a power series for the chunk's inverse would lose all precision.
        (portable_delta_rule, [70], 0.001, 5),
        (fla_delta_rule, [3, 9], 0.02, 0),
    ],
)
def test_outputs_states_and_gradients_are_those_of_the_recurrence(monkeypatch, rule, lengths, decay, alike):
    linear_attention.install(monkeypatch)
    tokens, states = sum(lengths), (len(lengths), 4, 16, 8)
    leaves = query, key, value, a, b, first = noise(*[(tokens, 2, 16)] * 2, (tokens, 4, 8), *[(tokens, 4)] * 2, states)
    inputs = query, key + alike, value, -decay * a.abs(), (b + alike).sigmoid()
    apart = [recurrence(*own) for own in zip(*(part.split(lengths) for part in inputs), first.split(1), strict=True)]
    wanted = [torch.cat(parts) for parts in zip(*apart, strict=True)]
    assert_same_with_gradients(rule(*inputs, first, Sequences(np.array(lengths))), wanted, leaves)


def test_a_response_continues_its_prompts_convolution_and_state():
    # Prompt and responses: a prompt shorter than the convolution, an empty first response, and a lone response.
    groups = [(70, [5, 1, 66]), (2, [0, 4, 2]), (6, [3]), (4, [2, 2])]
    samples, queries, start = [], [], 0
    for prompt, responses in groups:
        ends = start + prompt + np.cumsum(responses)
        samples += [np.r_[start : start + prompt, end - n : end] for n, end in zip(responses, ends, strict=True)]
        queries, start = [*queries, prompt + responses[0], *responses[1:]], ends[-1]
    segments = Segments(np.array(queries), np.array(list(map(len, samples))), True, np.concatenate(samples))
    leaves = mixed, b, a, kernel, dt_bias = noise((start, 96), (start, 4), (start, 4), (96, 1, 4), 4)
    a_log, wanted = torch.linspace(-5, -1, 4), []
    for tokens, count in zip(samples, queries, strict=True):
        convolved = torch.conv1d(mixed[tokens].T, kernel, padding=3, groups=96)[:, :-3].T
        query, key, value = (convolved * convolved.sigmoid()).split(32, 1)
        g = -a_log.exp() * (a[tokens] + dt_bias).exp().log1p()
        heads = query.unflatten(1, (2, 16)), key.unflatten(1, (2, 16)), value.unflatten(1, (4, 8))
        wanted.append(recurrence(*heads, g, b[tokens].sigmoid())[0][-count:])

    shared = SharedState(segments, 4, CPU)
    inputs = rule_inputs(shared.convolve(mixed, kernel), shared.reorder(b), shared.reorder(a), a_log, dt_bias, 16, 8)
    assert_same_with_gradients([shared.recur(portable_delta_rule, inputs)], [torch.cat(wanted)], leaves)


def changing(name, change):
    def kernel(*heads, **named):
        changed = {name: change(named[name])} if named[name] is not None else {}
        return linear_attention.chunk_gated_delta_rule(*heads, **named | changed)

    return kernel


@pytest.mark.parametrize(
    ("kernel", "dtype", "fault"),
    [
        (linear_attention.chunk_gated_delta_rule, torch.float32, None),
        (linear_attention.chunk_gated_delta_rule, torch.bfloat16, None),
        (changing("initial_state", lambda states: 0 * states), torch.bfloat16, "is wrong"),
        (changing("initial_state", lambda states: 0 * states + states.detach()), torch.bfloat16, "is wrong"),
        (changing("initial_state", torch.Tensor.detach), torch.bfloat16, "got no gradient"),
    ],
)
def test_the_start_up_check_of_flash_linear_attention(monkeypatch, kernel, dtype, fault):
    linear_attention.install(monkeypatch, kernel)
    faults = kernel_faults(FLA, CPU, dtype, SIZES)
    assert fault in faults["delta_rule"] if fault else not faults


def test_only_a_model_with_a_delta_net_misses_the_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", None)
    assert "ModuleNotFoundError" in kernel_faults(FLA.needed_for(SIZES), CPU, torch.bfloat16, SIZES)["delta_rule"]
    assert FLA.needed_for(KernelSizes()).fused == []
