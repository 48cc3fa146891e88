"""One fixed rollout, trained by the workers and by the oracle, and the comparison of the two."""

import functools
from dataclasses import dataclass, replace
from types import SimpleNamespace

import numpy as np
import ray
import torch
import torch.distributed as dist

from mm_rl.algorithms.advantages import BatchRewards, Estimator
from mm_rl.batching.mini_batches import plan_update
from mm_rl.config.roles import ActorConfig
from mm_rl.data.dataset import open_dataset
from mm_rl.data.group import Group, GroupShape, Response
from mm_rl.models.assets import find_assets, load_prompt_encoder
from mm_rl.models.lora import adapters
from mm_rl.workers.actor import ActorWorker
from support import oracle
from support.material import recipe

_LENGTHS = ((1, 1, 5, 12), (7, 2, 12, 3), (12, 9, 1, 4), (3, 11, 6, 8), (2, 12, 10, 5), (6, 1, 9, 12))
# The fifth group teaches nothing, and one response of the third is exactly average.
_REWARDS = ((1, -1, -1, 1), (-1, 1, -1, -1), (1, 0, -0.5, -0.5), (1, 1, -1, 0.3), (1, 1, 1, 1), (-1, 1, 1, -1))
# Steps large enough to clip ratios. A large epsilon keeps Adam from blowing up rounding errors.
_LEARNING = {"lr": 0.02, "adam_eps": 0.01}


@dataclass
class Update:
    gradients: list[dict]
    """Per step, by HF name."""
    norms: list[float]
    weights: dict
    metrics: dict | None = None


@dataclass
class Case:
    values: dict
    groups: list[Group]
    expected: Update
    clipped: tuple[int, int]


@functools.cache
def fixed_rollout(model_folder, rows_file, mini_batch_size=3, frozen=(), adapt=None, **learning):
    """Random responses, with Hugging Face's log-probs in the place of the engine's. `adapt` changes its model."""
    learning = _LEARNING | learning
    values = {"load": model_folder, "data_path": rows_file, "global_batch_size": 6, "mini_batch_size": mini_batch_size}
    values |= {"freeze_vision_tower": "tower" in frozen, "freeze_projector": "projector" in frozen} | learning
    config = recipe(**values)
    architecture, encoder = find_assets(config.model).architecture, load_prompt_encoder(config.model, config.data)
    rows, model = open_dataset(config.data, encoder.tokenizer).training, oracle.load_model(model_folder)
    for name, weight in model.named_parameters():
        is_projector = any(word in name for word in ("merger", "connector", "projector"))
        part = "projector" if is_projector else "tower" if ".vis" in name else "decoder"
        weight.requires_grad_(part not in frozen)
    if adapt:
        adapt(model)

    scaling = {"min_pixels": 56 * 56, "max_pixels": config.data.max_pixels}
    prompts = oracle.processed_prompts(model_folder, rows_file, **(scaling if hasattr(model.model, "visual") else {}))
    allowed, chance = (
        np.setdiff1d(np.arange(architecture.vocabulary), architecture.banned_ids),
        np.random.default_rng(0),
    )
    groups, samples = [], []
    for number, (inputs, lengths, rewards) in enumerate(zip(prompts, _LENGTHS, np.array(_REWARDS), strict=True)):
        advantages, responses = (rewards - rewards.mean()) / (rewards.std(ddof=1) + 1e-6), []
        for length, advantage in zip(lengths, advantages.tolist(), strict=True):
            samples.append(oracle.Sample(inputs, chance.choice(allowed, length).tolist(), advantage))
            with torch.no_grad():
                logprobs = oracle.token_logprobs(model, samples[-1], config.sampling.temperature)[0].numpy()
            responses.append(Response(np.array(samples[-1].response, np.int32), logprobs, np.ones(length, bool)))
        groups.append(Group(number, encoder.encode(rows[number]), tuple(responses), weight_version=0))
        assert groups[-1].prompt.token_ids.tolist() == inputs["input_ids"][0].tolist()

    size = 4 * mini_batch_size
    steps = oracle.dapo_steps(model, [samples[n : n + size] for n in range(0, len(samples), size)], **learning)

    def published(tensors):
        def rename(name):
            old = next((old for old in architecture.hf_renames if name.startswith(old)), None)
            return architecture.hf_renames[old] + name.removeprefix(old) if old else name

        return dict(pair for name, tensor in tensors for pair in _by_expert(rename(name), tensor.detach()))

    gradients = [published(step.gradients.items()) for step in steps]
    expected = Update(gradients, [step.norm for step in steps], published(model.named_parameters()))
    if steps[0].router_losses is not None:
        means = torch.cat([step.router_losses for step in steps]).mean(0).tolist()
        expected.metrics = dict(zip(("moe/aux_loss", "moe/z_loss"), means, strict=True))
    clipped = sum(step.clipped_low for step in steps), sum(step.clipped_high for step in steps)
    return Case(values, groups, expected, clipped)


def _by_expert(name, tensor):
    """transformers holds a layer's experts in two tensors, and the published files each matrix apart."""
    layer, is_experts, kind = name.partition(".experts.")
    if not is_experts:
        return [(name, tensor)]
    parts = kind.removesuffix("_proj").split("_")
    return [
        (f"{layer}.experts.{index}.{part}_proj.weight", matrix)
        for index, expert in enumerate(tensor)
        for part, matrix in zip(parts, expert.chunk(len(parts)), strict=True)
    ]


def run_update(workers, case, sabotage=None, weight_version=0, **changes):
    """Each rank's view of the update."""
    config = recipe(**case.values | changes)
    group, ranks = workers.of(config), range(config.layout.ranks)
    dp_ranks = group.build_actor()
    group.run_on(ranks, _record_steps)
    if sabotage:
        group.run_on(ranks, sabotage)
    metrics = train_on(group, dp_ranks, config, case.groups, weight_version)
    return [Update(*recorded, own) for recorded, own in zip(group.run_on(ranks, _recorded), metrics, strict=True)]


def train_on(group, dp_ranks, config, groups, weight_version=0, **planned):
    shapes = [GroupShape.of(one) for one in groups]
    rewards = BatchRewards(_REWARDS, [shape.loss_tokens for shape in shapes])
    plans = plan_update(
        shapes,
        Estimator(config.loss)(rewards),
        ActorConfig.of(config),
        find_assets(config.model).architecture.decoder,
        iteration=weight_version,
    )
    references = dict(enumerate(map(ray.put, groups)))
    arguments = [(replace(plans[rank], rewards=rewards, **planned), references, weight_version) for rank in dp_ranks]
    return group.actors.call_each(ActorWorker.update, arguments).result()


def assert_same_update(updates, expected):
    """Each gradient before clipping within 1e-4 of its largest entry, and so the norm."""
    for update in updates:
        assert len(update.gradients) == len(expected.gradients) >= 2
        for step, (found, wanted) in enumerate(zip(update.gradients, expected.gradients, strict=True)):
            for name, gradient in found.items():
                true = wanted.get(name, torch.zeros_like(gradient))
                # The floor is for gradients that are zero but for rounding, such as a key bias's.
                limit = 1e-4 * float(true.abs().max()) + 1e-8
                assert float((gradient - true).abs().max()) <= limit, f"gradient of {name} in step {step}"
            assert wanted.keys() <= found.keys()
        np.testing.assert_allclose(update.norms, expected.norms, rtol=1e-4)
        torch.testing.assert_close(update.weights, expected.weights, atol=1e-5, rtol=0)


def weights_of(worker):
    return {name: tensor.cpu().clone() for name, tensor in worker.actor.hf_tensors()}


def record_steps(model, optimizer, weights, stage_layers):
    """From now on, the result gathers each step's whole gradients and their norm. Its `weights()` are whole too."""
    from mm_rl.training.state import copies_of
    from mm_rl.training.weight_stream import stream_hf_tensors

    parameters, step = dict(model.named_parameters()), optimizer.step

    def whole(shards):
        tensors = stream_hf_tensors(shards.__getitem__, next(iter(shards.values())), weights, stage_layers, 2**30)
        return {name: tensor.detach().cpu().clone() for name, tensor in tensors}

    def record_and_step():
        shards = {name: torch.zeros_like(parameter, dtype=torch.float32) for name, parameter in parameters.items()}
        for owned in optimizer.owned_state():
            shards[owned.name].view(-1)[owned.span] = parameters[owned.name].main_grad.view(-1)[owned.span]
        for name, shard in shards.items() if optimizer.ddp.ddp_config.use_distributed_optimizer else ():
            dist.all_reduce(shard, group=copies_of(model.weight_of[name]))
        steps.gradients.append(whole(shards))
        steps.norms.append(step())
        return steps.norms[-1]

    steps = SimpleNamespace(gradients=[], norms=[], weights=lambda: whole({n: p.data for n, p in parameters.items()}))
    optimizer.step = record_and_step
    return steps


def _record_steps(worker):
    actor, config = worker.actor, worker.worker(ActorWorker).config
    weights = actor._architecture.weights + adapters(actor._architecture, config.lora, config.model)
    steps = record_steps(actor.model, actor.optimizer, weights, actor._stage_layers)
    worker.gradients, worker.norms = steps.gradients, steps.norms


def _recorded(worker):
    return worker.gradients, worker.norms, weights_of(worker)
