"""An update's transfers between host and device do not grow with the layers, experts or logits chunks."""

import collections
import contextlib
import dataclasses
from unittest import mock

import pytest
import torch
from support.operators import Operators
from support.updates import fixed_rollout, run_update
from torch.utils._python_dispatch import TorchDispatchMode

# On a device these read values to the host, or (`lift_fresh`) make a tensor from the host's.
_OPERATORS = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2", "bincount", "lift_fresh"}
# On a CPU these reach no operator. `torch.tensor` hides its reading of other tensors from the operators' count.
_METHODS = ("tolist", "numpy", "cpu", "to", "__float__", "__int__", "__index__")
DEEP = {"num_hidden_layers": 3}


class Transfers(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = collections.Counter()

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        name = operator.overloadpacket.__name__
        masked = name in ("index", "index_put_") and any(getattr(i, "dtype", 0) == torch.bool for i in arguments[1])
        if name in _OPERATORS or masked:
            self.counts[name] += 1
        return operator(*arguments, **options or {})

    @contextlib.contextmanager
    def counting(self):
        def counted(name, method):
            def call(tensor, *arguments, **options):
                places = (isinstance(given, torch.device | str) for given in (*arguments, *options.values()))
                self.counts[name] += name != "to" or any(places)
                return method(tensor, *arguments, **options)

            return call

        methods = {name: counted(name, getattr(torch.Tensor, name)) for name in _METHODS}
        with mock.patch.multiple(torch.Tensor, **methods), self:
            yield


def transfers(workers, case, chunk_logits, also=lambda actor: None, **keys):
    def count(worker):
        actor, update, worker.transfers = worker.actor, worker.actor.update, Transfers()
        # The recording of gradients is no part of an update.
        del actor.optimizer.step
        actor.head.distribution = dataclasses.replace(actor.head.distribution, chunk_logits=chunk_logits)
        also(actor)

        def counted(*arguments):
            with worker.transfers.counting():
                return update(*arguments)

        actor.update = counted

    layout = {"num_npus": 2, "tensor_model_parallel_size": 2, "sequence_parallel": True}
    run_update(workers, case, count, **layout, recompute_granularity="full", micro_batch_size=16, **keys)
    return workers.last.run_on([0], lambda worker: worker.transfers.counts)[0]


def test_more_layers_and_chunks_make_no_more_transfers(workers, qwen, mixed_rows):
    def read_in_every_layer(actor):
        for layer in actor.model.text_decoder.decoder.layers:
            layer.input_layernorm.weight.register_hook(lambda gradient: gradient * bool(gradient.to("cpu").numel()))

    def with_megatrons_norm(actor):
        actor.optimizer._squared_norm = lambda part: part.get_grad_norm() ** 2

    shallow = fixed_rollout(qwen(tied=True), mixed_rows)
    deep = fixed_rollout(qwen(tied=True, num_hidden_layers=5), mixed_rows)
    least = transfers(workers, shallow, chunk_logits=2**24)
    assert transfers(workers, deep, chunk_logits=1000) == least
    # The count sees the backward pass too.
    assert transfers(workers, shallow, 2**24, read_in_every_layer)["to"] > least["to"] > 0
    # It also sees Megatron's gradient norm read each parameter's.
    assert transfers(workers, shallow, 2**24, with_megatrons_norm).total() > least.total() + 20


@pytest.mark.slow
def test_more_delta_net_layers_make_no_more_transfers(workers, tiny, mixed_rows):
    kinds = ("linear_attention",) * 4 + ("full_attention",)
    deep = fixed_rollout(tiny("qwen3_5", num_hidden_layers=5, layer_types=kinds), mixed_rows)
    # The first update also makes the masks that the kernel keeps.
    shallow = [transfers(workers, fixed_rollout(tiny("qwen3_5"), mixed_rows), 2**24) for _ in range(2)]
    assert transfers(workers, deep, 2**24) == shallow[1]


def test_experts_make_no_transfer_but_for_the_sizes_of_the_all_to_all(workers, tiny, rows_for):
    shallow, deep = (fixed_rollout(tiny("qwen3_moe", **sizes), rows_for("qwen3_moe")) for sizes in ({}, DEEP))
    keys = {"moe_aux_loss_coeff": 0.01, "moe_z_loss_coeff": 0.01}
    least = transfers(workers, shallow, 2**24, **keys)
    assert transfers(workers, deep, 2**24, **keys) == least
    # Two steps with recompute and one pass for the old log-probs, in each of three layers.
    spread = transfers(workers, deep, 2**24, **keys, expert_model_parallel_size=2)
    assert spread - least == {"tolist": 5 * 3}


def test_more_experts_make_no_more_operators(workers, tiny, rows_for):
    def count(worker):
        policy, backward, worker.operators = worker.actor.policy, worker.actor.policy.backward, Operators()

        def counted(*arguments):
            with worker.operators:
                backward(*arguments)

        policy.backward = counted

    def operators(**sizes):
        case = fixed_rollout(tiny("qwen3_moe", **DEEP | sizes), rows_for("qwen3_moe"))
        run_update(workers, case, count, num_npus=2, expert_model_parallel_size=2)
        return workers.last.run_on([0], lambda worker: worker.operators.counts)[0]

    few = operators()
    assert few["bmm"] > 0 and operators(num_experts=64) == few
