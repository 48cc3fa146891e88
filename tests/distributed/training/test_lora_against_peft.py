"""LoRA on the Megatron layers is PEFT's LoRA on the Hugging Face model."""

import json
import shutil
from dataclasses import replace

import peft
import pytest
import ray
import torch
import torch.distributed as dist
from support import oracle, rl_oracle
from support.families import TEXT_ONLY
from support.material import recipe, write_mixed_rows
from support.peft_models import trained_tensors, with_adapters
from support.runs import assert_engine_agrees, assert_same_run, column, exported
from support.updates import _REWARDS, Update, assert_same_update, fixed_rollout, weights_of

from mm_rl import InputError
from mm_rl.algorithms.advantages import BatchRewards, group_advantages
from mm_rl.batching.mini_batches import plan_update
from mm_rl.checkpoint.convert import hf_tensors
from mm_rl.checkpoint.formats import open_weights
from mm_rl.config.roles import ActorConfig
from mm_rl.data.group import GroupShape
from mm_rl.models.families import read_architecture
from mm_rl.workers.actor import ActorWorker

LORA = {"lora_rank": 4, "lora_alpha": 8}
TP2 = {"num_npus": 2, "tensor_model_parallel_size": 2}
TP2_PP2 = TP2 | {"num_npus": 4, "pipeline_model_parallel_size": 2, "sequence_parallel": True}


def start_from(worker, tensors):
    """Also records each step's gradients, and the adapters after it."""
    from megatron.core import parallel_state

    actor, step = worker.actor, worker.actor.optimizer.step
    group = parallel_state.get_tensor_model_parallel_group()
    tp = group.size()
    trained = {name: weight for name, weight in actor.model.named_parameters() if weight.requires_grad}
    for name, parameter in trained.items():
        weight = actor.model.weight_of[name]
        parameter.data.copy_(weight.shard([tensors[hf] for hf in weight.hf], group.rank(), tp))

    def whole(of):
        found = {}
        for name, parameter in trained.items():
            dist.all_gather(
                shards := [torch.empty_like(parameter) for _ in range(tp)], of(parameter).contiguous(), group
            )
            weight = actor.model.weight_of[name]
            # Each rank gives its own copy of what all hold.
            found |= zip(
                weight.hf, weight.unshard(shards if weight.axis is not None else [shards[group.rank()]]), strict=True
            )
        return found

    worker.update_seen = seen = Update([], [], {})

    def record_and_step():
        seen.gradients.append(whole(lambda parameter: parameter.main_grad))
        seen.norms.append(step())
        seen.weights = whole(lambda parameter: parameter.data)
        return seen.norms[-1]

    actor.optimizer.step = record_and_step


UPDATES = {
    "tp2": ("qwen2_5_vl", "all-linear", TP2),
    "tp2-pp2-sp-recompute": ("qwen2_5_vl", "all-linear", TP2_PP2 | {"recompute_granularity": "full"}),
    "tp2-pp2-sp-recompute-qwen3-vl": ("qwen3_vl", "all-linear", TP2_PP2 | {"recompute_granularity": "full"}),
    "tp2-mistral3": ("mistral3", "all-linear", TP2),
    "tp2-qwen3_5": ("qwen3_5", "all-linear", TP2),
    "tp2-idefics3": ("idefics3", "all-linear", TP2),
    "tp4-two-key-value-heads": ("qwen3", "all-linear", {"num_npus": 4, "tensor_model_parallel_size": 4}),
    "tied-named-targets": ("qwen3", ["q_proj", "v_proj", "mlp.up_proj"], TP2_PP2 | {"recompute_granularity": "full"}),
}


@pytest.mark.parametrize("name", UPDATES)
def test_the_update_is_pefts(workers, tiny, mixed_rows, tmp_path, name):
    """With the KL in loss and reward, whose reference is the model without its adapters."""
    folder, targets, layout = tiny(UPDATES[name][0]), *UPDATES[name][1:]
    case = fixed_rollout(folder, write_mixed_rows(tmp_path, (0,) * 6) if UPDATES[name][0] in TEXT_ONLY else mixed_rows)
    model, adapted = read_architecture(folder), with_adapters(folder, targets)
    start, inner = trained_tensors(adapted, model), adapted.base_model.model
    learning = {"lr": 0.02, "kl": 0.3, "reward_kl": 0.05, "divide_by_std": False, "rename": rl_oracle.published(model)}
    wanted, active = rl_oracle.train(
        inner, rl_oracle.samples_of(case, inner), reference=adapted.disable_adapter, optimize=adapted, **learning
    )
    assert active["clip"]

    # Dropout is for SFT alone. The fixed rollout's log-probs are those of the base.
    keys = {"init_kl_coef": 0.3, "reward_kl_coef": 0.05, "norm_adv_by_std": False, "lora_dropout": 0.5}
    config = recipe(**case.values | LORA | layout | keys, lora_target_modules=targets, logprob_gap_limit=10)
    group, ranks = workers.of(config), range(config.layout.ranks)
    group.build_actor()
    group.run_on(ranks, start_from, start)
    shapes, advantages = [GroupShape.of(one) for one in case.groups], [group_advantages(r, False) for r in _REWARDS]
    (plan,) = plan_update(shapes, advantages, ActorConfig.of(config), model.decoder, iteration=0)
    references = dict(enumerate(map(ray.put, case.groups)))
    rewards = BatchRewards(_REWARDS, [shape.loss_tokens for shape in shapes])
    group.actors.call(ActorWorker.update, replace(plan, rewards=rewards), references, 0).result()

    seen = group.run_on(ranks, lambda worker: worker.update_seen)
    for tp_rank in range(config.layout.tp):
        stages = seen[tp_rank :: config.layout.tp]
        gradients = [{k: v for stage in stages for k, v in stage.gradients[step].items()} for step in range(2)]
        found = Update(gradients, stages[0].norms, {k: v for stage in stages for k, v in stage.weights.items()})
        assert_same_update([found], replace(wanted, weights={name: wanted.weights[name] for name in start}))
    merged = {rl_oracle.published(model)(name): t.detach() for name, t in adapted.merge_and_unload().named_parameters()}
    torch.testing.assert_close(group.run_on(ranks, weights_of)[0], merged, atol=1e-5, rtol=0)


def test_a_run_saves_only_adapters_resumes_and_exports_both_forms(train, qwen, mixed_rows, tmp_path):
    base = shutil.copytree(qwen(), tmp_path / "all/base")
    keys = LORA | TP2 | {"load": base, "lr": 0.02, "init_kl_coef": 0.1, "train_iters": 3}
    run = train(**keys, save=tmp_path / "all/run").folder
    assert_engine_agrees(run)
    assert column(run, "actor/kl_loss")[0] == 0 < column(run, "actor/kl_loss")[-1]
    manifest = json.loads((run / "iter_0000003/manifest.json").read_text())
    assert manifest["format_version"] == 2 and all(".lora_" in entry["name"] for entry in manifest["slices"])

    train(**keys | {"train_iters": 1})
    with pytest.raises(InputError, match="adapts other weights"):
        train(**keys | {"load": qwen(seed=1)})
    assert_same_run(train(**keys).folder, run)

    sample = oracle.Sample(oracle.processed_prompts(base, mixed_rows)[0], [50, 70, 100, 31])
    adapted = peft.PeftModel.from_pretrained(oracle.load_model(base), run / "adapter").base_model.model
    with torch.no_grad():
        before, merged, found = (
            oracle.token_logprobs(model, sample)[0]
            for model in (oracle.load_model(base), oracle.load_model(run / "hf"), adapted)
        )
    torch.testing.assert_close(found, merged, atol=1e-4, rtol=0)
    assert (found - before).abs().max() > 0.05
    assert all(weight.any() for name, weight in adapted.named_parameters() if "lora_B" in name)

    # Base and run may move together, but the base may not change.
    moved, model = (tmp_path / "all").rename(tmp_path / "moved"), read_architecture(qwen())
    found = dict(hf_tensors(open_weights(moved / "run/iter_0000003", model), model))
    torch.testing.assert_close(found, exported(moved / "run"), atol=0, rtol=0)
    shutil.copyfile(qwen(seed=1) / "model.safetensors", moved / "base/model.safetensors")
    with pytest.raises(InputError, match="holds only adapters"):
        open_weights(moved / "run/iter_0000003", model)
