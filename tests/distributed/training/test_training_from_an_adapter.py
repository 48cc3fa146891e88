"""A run that starts from a PEFT adapter."""

import pytest
import torch
from support import oracle
from support.peft_models import saved_adapter
from support.runs import assert_engine_agrees, column


def test_training_starts_from_pefts_model_and_follows_a_short_schedule(train, qwen, tmp_path):
    wanted = saved_adapter(qwen(), tmp_path / "start", use_rslora=True).merge_and_unload().state_dict()
    # The rate is too small to move a weight by the tolerance, so the export must be the start.
    schedule = {"lr": 8e-9, "min_lr": 2e-9, "lr_decay_style": "linear", "lr_decay_iters": 2, "mini_batch_size": None}
    layout = {"num_npus": 2, "tensor_model_parallel_size": 2}
    run = train(lora_adapter_path=tmp_path / "start", init_kl_coef=0.1, train_iters=4, **schedule, **layout).folder

    assert column(run, "actor/lr") == pytest.approx([8e-9, 5e-9, 2e-9, 2e-9], rel=1e-6, abs=0)
    assert_engine_agrees(run)
    assert column(run, "actor/kl_loss")[0] > 1e-5, "the reference is the base without the adapter"
    torch.testing.assert_close(oracle.load_model(run / "hf").state_dict(), wanted, atol=1e-6, rtol=0)
