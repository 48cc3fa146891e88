"""The batched sampler draws from the right distribution, in a number of operators that no batch changes."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support.material import recipe
from torch.utils._python_dispatch import TorchDispatchMode

from mm_rl.platform.patches import vllm_sampler
from mm_rl.platform.patches.vllm_sampler import BatchedSampler, inverse_cdf, uniform_at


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
