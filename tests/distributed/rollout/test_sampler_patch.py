"""The batched sampler draws from the right distribution, in a number of operators that no batch changes."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support.material import recipe
from torch.utils._python_dispatch import TorchDispatchMode

from mm_rl.platform.patches import vllm_sampler
from mm_rl.platform.patches.vllm_sampler import BatchedSampler


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.names.append(str(operator))
        return operator(*args, **kwargs or {})


def sample(logits, seeds, positions, temperature=1.0, patched=True, **limits):
    """One step of vLLM's own sampler class, built without a log-prob mode as vllm-ascend builds it."""
    from vllm.v1.sample.logits_processor import LogitsProcessors
    from vllm.v1.sample.metadata import SamplingMetadata
    from vllm.v1.sample.sampler import Sampler

    runner = SimpleNamespace(
        input_batch=SimpleNamespace(num_tokens_no_spec=np.broadcast_to(positions, len(logits))),
        sampler=Sampler(),
        model_config=SimpleNamespace(logprobs_mode="processed_logprobs"),
        device=torch.device("cpu"),
        _bookkeeping_sync=None,
    )
    on_device = patched and BatchedSampler(runner).on_device
    temperatures = torch.zeros(len(logits)) + torch.tensor(temperature)
    fields = dict.fromkeys(SamplingMetadata.__dataclass_fields__) | {
        "temperature": temperatures,
        "all_random": bool(temperatures.all()),
        "generators": {row: torch.Generator().manual_seed(seed) for row, seed in enumerate(seeds)},
        "max_num_logprobs": 0,
        "no_penalties": True,
        "logitsprocs": LogitsProcessors(),
    }
    metadata = SamplingMetadata(**fields | {name: torch.full((len(logits),), value) for name, value in limits.items()})
    with Operators() as operators:
        output = runner.sampler(logits.clone(), metadata)
    return output.sampled_token_ids[:, 0], output.logprobs_tensors.logprobs[:, 0], operators.names, on_device


@pytest.fixture
def in_worker(workers, qwen):
    # vLLM is never imported beside the driver.
    return lambda function: workers.of(recipe(load=qwen())).run_on([0], lambda _: function())[0]


def test_frequencies_follow_the_probabilities_across_seeds_and_positions(in_worker):
    rows, probabilities = 8000, torch.zeros(300)
    probabilities[[0, 2, 130, 299]] = torch.tensor([0.5, 0.3, 0.15, 0.05])
    logits = probabilities.log().repeat(rows, 1)
    cases = (range(rows), 7), ([7] * rows, np.arange(rows)), ((), 0)
    for tokens in in_worker(lambda: [sample(logits, seeds, positions)[0] for seeds, positions in cases]):
        frequencies = tokens.bincount(minlength=300) / rows
        assert (frequencies - probabilities).abs().max() < 0.03
        assert not frequencies[probabilities == 0].any()


def test_logprobs_are_after_the_temperature_and_before_truncation(in_worker):
    logits = torch.tensor([0.1, 0.2, 0.3, 0.4]).log().repeat(400, 1)
    tokens, logprobs, *_ = in_worker(lambda: sample(logits, range(400), 3, [0.0, 0.5] * 200, top_k=2))
    assert set(tokens[::2].tolist()) == {3} and set(tokens[1::2].tolist()) == {2, 3}
    torch.testing.assert_close(logprobs[::2].exp(), torch.full((200,), 0.4))
    torch.testing.assert_close(logprobs[1::2].exp(), torch.tensor([1, 4, 9, 16])[tokens[1::2]] / 30)


def test_the_top_k_kernel_gets_banned_tokens_as_minus_infinity(in_worker):
    def seen_by_the_kernel():
        from unittest import mock

        with mock.patch(
            "vllm.v1.sample.ops.topk_topp_sampler.apply_top_k_top_p", side_effect=lambda x, *_: x
        ) as kernel:
            sample(torch.tensor([[1.0, -1e30, -50.0]]), [0], 0, 0.5, top_k=2)
        return kernel.call_args.args[0].tolist()

    assert in_worker(seen_by_the_kernel) == [[2.0, -torch.inf, -100.0]]


def test_a_wrong_kernel_leaves_the_choice_to_the_host(in_worker):
    def with_and_without_a_fault():
        logits, right = torch.randn(50, 300), vllm_sampler.inverse_cdf
        healthy = sample(logits, range(50), 1)
        vllm_sampler.inverse_cdf = lambda probabilities, uniform: right(probabilities, uniform) + 1
        try:
            return healthy, sample(logits, range(50), 1)
        finally:
            vllm_sampler.inverse_cdf = right

    healthy, faulty = in_worker(with_and_without_a_fault)
    assert (healthy[3], faulty[3]) == (True, False) and torch.equal(healthy[0], faulty[0])


def test_vllms_own_sampler_still_needs_the_patch(in_worker):
    few, many = in_worker(lambda: [sample(torch.zeros(n, 9), range(n), 0, patched=False)[2] for n in (8, 256)])
    assert len(many) - len(few) >= 248


def sampler_operators(worker, rows):
    """Of the engine's first step in which all rows decode."""
    from mm_rl.data.group import Prompt

    engine, steps = worker.engine, []
    sampler = engine._runner.sampler
    forward = sampler.forward

    def counted(logits, sampling_metadata):
        with Operators() as operators:
            output = forward(logits, sampling_metadata)
        steps.append((len(logits), operators.names))
        return output

    sampler.forward = counted
    engine.submit(rows, Prompt(np.arange(20, 24, dtype=np.int32)), rows, seed=5)
    while not engine.step():
        pass
    sampler.forward = forward
    assert not engine._sampler.logprobs
    return next(names for count, names in steps if count == rows)


def test_a_decoding_step_runs_as_many_operators_for_256_seeded_rows_as_for_8(workers, qwen, mixed_rows):
    config = recipe(load=qwen(), data_path=mixed_rows, max_num_seqs=256, max_tokens=2, ignore_eos=True)
    group = workers.of(config)
    group.build_rollout()
    (few,), (many,) = (group.run_on([0], sampler_operators, rows) for rows in (8, 256))
    print(len(few), "operators")
    assert few == many and not any("_local_scalar" in name for name in few)
