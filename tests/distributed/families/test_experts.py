"""Qwen3-MoE beyond what all families do: more layouts, stored experts, the engine's experts and the limits."""

import shutil

import pytest
import torch
from support.in_process import output_of, refusal_of
from support.material import recipe
from support.runs import assert_engine_agrees, column
from support.updates import assert_same_update, fixed_rollout, run_update, weights_of
from support.weight_files import hf_state, rank_state
from support.workers import sync_weights

from mm_rl.checkpoint.formats import open_weights
from mm_rl.checkpoint.run_format import read_manifest
from mm_rl.errors import SelfCheckError
from mm_rl.files import write_json
from mm_rl.models.families import read_architecture
from mm_rl.platform.memory_tracker import ACTOR_STATE
from mm_rl.workers.actor import ActorWorker

EP2 = {"num_npus": 2, "expert_model_parallel_size": 2}
TP2 = {"tensor_model_parallel_size": 2, "sequence_parallel": True}
PLAIN = {"use_distributed_optimizer": False}


@pytest.fixture
def moe(tiny, rows_for):
    return {"load": tiny("qwen3_moe"), "data_path": rows_for("qwen3_moe")}


@pytest.mark.parametrize("layout", [EP2, EP2 | TP2 | {"num_npus": 4}], ids=["ep2", "ep2-tp2"])
def test_fewer_groups_than_ranks(workers, moe, layout):
    case = fixed_rollout(*moe.values(), mini_batch_size=1, lr=0.003)
    assert_same_update(run_update(workers, case, **layout), case.expected)


LAYOUTS = {
    "dp2": {"num_npus": 2},
    "ep2-over-the-tp-ranks": EP2 | TP2,
    "ep4-tp2": TP2 | {"num_npus": 4, "expert_model_parallel_size": 4, "recompute_granularity": "selective"},
    "ep2-pp2-plain-optimizer": EP2 | PLAIN | {"num_npus": 4, "pipeline_model_parallel_size": 2},
    "ep2-tp2-plain-optimizer": EP2 | TP2 | PLAIN | {"num_npus": 4},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(workers, moe, layout):
    case = fixed_rollout(*moe.values())
    assert_same_update(run_update(workers, case, **LAYOUTS[layout]), case.expected)


def test_one_expert_a_rank_with_weights_that_do_not_sum_to_one_and_a_reference(workers, tiny, moe):
    model = tiny("qwen3_moe", num_experts=2, num_experts_per_tok=1, norm_topk_prob=False)
    case = fixed_rollout(model, moe["data_path"], init_kl_coef=0.5)
    assert_same_update(run_update(workers, case, **EP2), case.expected)


def stored_state(checkpoint):
    source = open_weights(checkpoint, model := read_architecture(checkpoint))
    kinds = ("weight", "exp_avg", "exp_avg_sq")
    return {
        (one.name, kind): source.read_range(one, kind, 0, 1, slice(None)) for one in model.weights for kind in kinds
    }


def test_a_bf16_run_agrees_and_its_checkpoint_loads_whole_into_other_layouts(train, workers, moe, tmp_path):
    run = moe | {"bf16": True, "train_iters": 1, "max_tokens": 6}
    folder = train(**run, **EP2, sync_bucket_mib=0.05).folder
    assert max(column(folder, "rollout/logprob_gap_mean")) < 0.03
    checkpoint = first = folder / "iter_0000001"
    wanted, manifest = stored_state(first), read_manifest(first)
    for name in ("ep2-tp2-plain-optimizer", "ep4-tp2", "ep2-pp2-plain-optimizer", "dp2"):
        group = workers.of(config := recipe(**run | LAYOUTS[name]))
        group.build_actor(checkpoint, True)
        checkpoint = tmp_path / name
        changes = {
            "tp": config.layout.tp,
            "slices": [entry for own in group.actors.call(ActorWorker.save, checkpoint).result() for entry in own],
        }
        write_json(checkpoint / "manifest.json", manifest.model_copy(update=changes).model_dump())
        shutil.copy(first / "config.json", checkpoint)
        torch.testing.assert_close(stored_state(checkpoint), wanted, atol=0, rtol=0)


def test_a_megatron_folder_has_each_ranks_experts_and_loads_into_another_layout(workers, moe, tmp_path):
    output_of("convert", "hf-to-megatron", moe["load"], tmp_path / "out", "--tp", 2, "--ep", 4)
    published, second_of_both = hf_state(moe["load"]), rank_state(tmp_path / "out", "01_001")
    gate, up, down = (published[f"model.layers.1.mlp.experts.3.{part}_proj.weight"] for part in ("gate", "up", "down"))
    own = "text_decoder.decoder.layers.1.mlp.experts.local_experts"
    assert second_of_both[f"{own}.1.linear_fc1.weight"].equal(torch.cat([gate[32:], up[32:]]))
    assert second_of_both[f"{own}.1.linear_fc2.weight"].equal(down[:, 32:])
    assert f"{own}.2.linear_fc1.weight" not in second_of_both

    group = workers.of(recipe(**moe | EP2 | TP2 | {"load": tmp_path / "out"}))
    group.build_actor()
    torch.testing.assert_close(group.run_on([0, 1], weights_of)[1], published, atol=0, rtol=0)

    shutil.rmtree(tmp_path / "out/release/mp_rank_01_002")
    assert "mp_rank_01_002" in refusal_of("convert", "megatron-to-hf", tmp_path / "out", tmp_path / "back")


@pytest.mark.parametrize("engine_ep", [1, 2])
def test_the_engine_agrees_with_experts_split_or_spread(train, workers, moe, engine_ep):
    layout = EP2 | {"infer_tensor_parallel_size": 2, "infer_expert_parallel_size": engine_ep}
    assert_engine_agrees(train(**moe, **layout, global_batch_size=2, max_tokens=6).folder)

    def experts_shape(worker):
        return worker.engine._runner.get_model().model.layers[0].mlp.experts.w2_weight.shape

    assert workers.last.run_on([0], experts_shape) == [(8, 96, 32) if engine_ep == 1 else (4, 96, 64)]


def engine_of(workers, **keys):
    """Workers with a trainer and an engine, both awake."""
    group = workers.of(recipe(**keys, offload_train_param=False))
    group.build_actor()
    group.build_rollout()
    group.actors.call(ActorWorker.offload, ACTOR_STATE).result()
    group.rollout.wake("weights")
    group.run_on(group.ranks, sync_weights)
    return group


@pytest.fixture
def engine(workers, moe):
    return engine_of(workers, **moe)


def sync_fails(worker):
    try:
        sync_weights(worker)
    except (SelfCheckError, RuntimeError) as error:
        return str(error)


def test_an_expert_that_does_not_arrive_is_noticed(engine):
    def lose_an_expert(worker):
        model = worker.engine._runner.get_model()
        load = model.load_weights
        model.load_weights = lambda pairs: load((name, t * ("experts.5.up" not in name)) for name, t in pairs)
        return sync_fails(worker)

    assert "experts.w13_weight is not what the trainer sent" in engine.run_on([0], lose_an_expert)[0]


def swapping(first, second):
    return lambda name, tensor: (name.replace(first, second) if first in name else name.replace(second, first), tensor)


def swapping_shards(part, axis):
    return lambda name, tensor: (name, tensor.roll(tensor.shape[axis] // 2, axis) if part in name else tensor)


@pytest.mark.parametrize("engine_ep", [1, 2])
def test_weights_in_each_others_places_are_noticed(workers, moe, engine_ep):
    swaps = [
        ("experts.w13_weight", swapping("experts.1.", "experts.2.")),
        ("experts.w13_weight", swapping("experts.1.", "experts.6.")),
        ("experts.w13_weight", swapping(".gate_proj", ".up_proj")),
        ("experts.w2_weight", swapping_shards("down_proj", 1)),
        ("qkv_proj.weight", swapping(".k_proj", ".v_proj")),
        ("qkv_proj.weight", swapping_shards("q_proj", 0)),
        ("o_proj.weight", swapping_shards("o_proj", 1)),
    ]

    def faults(worker):
        model, found = worker.engine._runner.get_model(), []
        load = model.load_weights
        for _, swap in [*swaps, (None, lambda *pair: pair)]:
            model.load_weights = lambda pairs, swap=swap: load(swap(*pair) for pair in pairs)
            found.append(sync_fails(worker))
        return found

    group = engine_of(workers, **moe, num_npus=2, infer_tensor_parallel_size=2, infer_expert_parallel_size=engine_ep)
    (*messages, unswapped), of_second_rank = group.run_on([0, 1], faults)
    assert unswapped is None
    for (parameter, _), message in zip(swaps, messages, strict=True):
        assert f"{parameter} is not what the trainer sent" in message
    # Under EP, experts 1 and 2 are both the first rank's.
    assert of_second_rank == [messages[0] if engine_ep == 1 else None, *messages[1:], None]


def test_the_sync_survives_how_ascend_lays_out_and_wakes_experts(engine):
    def sync_after_waking(worker):
        from mm_rl.platform.ascend import AscendPlatform

        runner, names = worker.engine._runner, ("w13_weight", "w2_weight")
        layers = [layer.mlp.experts for layer in runner.get_model().model.layers]

        def transpose(layer, lay_out=torch.Tensor.contiguous):
            for name in names:
                setattr(layer, name, torch.nn.Parameter(lay_out(getattr(layer, name).mT), requires_grad=False))

        def wake():
            for layer in layers:
                transpose(layer, lay_out=lambda view: view)

        def held():
            return [(getattr(layer, name).data_ptr(), getattr(layer, name).shape) for layer in layers for name in names]

        for layer in layers:
            transpose(layer)
            layer.quant_method.process_weights_after_loading = transpose
        before, tensors = held(), [getattr(layer, name).data for layer in layers for name in names]
        wanted = [tensor.clone() for tensor in tensors]
        for tensor in tensors:
            tensor.zero_()
        with AscendPlatform().waking_engine(runner):
            wake()
        patched = sync_fails(worker), held() == before and all(map(torch.equal, tensors, wanted))
        wake()
        return patched, sync_fails(worker)

    ((patched, unpatched),) = engine.run_on([0], sync_after_waking)
    assert patched == (None, True)
    assert "must match the size" in unpatched
