"""The routers' balancing and z losses give the oracle's update and metrics, however the tokens are split."""

import pytest
from support.updates import assert_same_update, fixed_rollout, run_update

# Large enough to be much of every gradient.
LOSSES = {"moe_aux_loss_coeff": 2.0, "moe_z_loss_coeff": 0.1, "lr": 0.003}
TWO = {"num_npus": 2}
EP2, CP2, PP2 = (
    TWO | {key: 2} for key in ("expert_model_parallel_size", "context_parallel_size", "pipeline_model_parallel_size")
)
TP2 = TWO | {"tensor_model_parallel_size": 2, "sequence_parallel": True}
FULL, SMALL, WHOLE = {"recompute_granularity": "full"}, {"micro_batch_size": 1}, {"micro_batch_size": 16}
slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        pytest.param("seq_aux_loss", EP2 | FULL, id="samples-ep2-dp2-recompute"),
        pytest.param("seq_aux_loss", CP2 | SMALL, id="samples-cp2"),
        pytest.param("global_aux_loss", PP2 | SMALL, id="mini-batch-pp2"),
        pytest.param("global_aux_loss", TP2 | EP2 | {"num_npus": 4}, id="mini-batch-tp2-ep2-dp2", marks=slow),
        # The oracle has no micro-batches, so here one holds the whole mini-batch.
        pytest.param("aux_loss", TP2 | WHOLE, id="micro-batch-tp2"),
        pytest.param("seq_aux_loss", TP2 | PP2 | FULL | {"num_npus": 4}, id="samples-tp2-pp2", marks=slow),
        pytest.param("global_aux_loss", CP2 | FULL | {"num_npus": 4}, id="mini-batch-cp2-dp2", marks=slow),
        pytest.param("aux_loss", TP2 | CP2 | WHOLE | {"num_npus": 4}, id="micro-batch-tp2-cp2", marks=slow),
        pytest.param("none", TWO, id="z-loss-alone", marks=slow),
    ],
)
def test_the_update_is_the_oracles(workers, tiny, rows_for, kind, layout):
    case = fixed_rollout(tiny("qwen3_moe"), rows_for("qwen3_moe"), moe_router_load_balancing_type=kind, **LOSSES)
    updates = run_update(workers, case, **layout)
    assert_same_update(updates, case.expected)
    for name in ["moe/z_loss"] if kind == "none" else ["moe/z_loss", "moe/aux_loss"]:
        assert updates[0].metrics[name] == pytest.approx(case.expected.metrics[name], rel=1e-4)
