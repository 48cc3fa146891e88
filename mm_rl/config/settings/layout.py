"""Settings of how the work is spread over devices."""

from pydantic import NonNegativeInt, PositiveInt

from mm_rl.config.settings.declaration import ACTOR, GENERATE, MEGATRON, RL, Settings, key


class LayoutSettings(Settings):
    """Layout"""

    ranks: PositiveInt = key(RL + "actor_resource.num_npus", 1, "Ranks over all nodes, one per device")
    tp: PositiveInt = key(ACTOR + "tensor_model_parallel_size", 1, "Tensor-parallel size in training")
    pp: PositiveInt = key(ACTOR + "pipeline_model_parallel_size", 1, "Pipeline stages in training")
    stage_layers: tuple[PositiveInt, ...] | None = key(
        ACTOR + "pipeline_num_layers",
        None,
        "Decoder layers per stage; default: even, with later stages taking the rest",
    )
    sequence_parallel: bool = key(MEGATRON + "sequence_parallel", False, "Split activations over the TP ranks")
    cp: PositiveInt = key(ACTOR + "context_parallel_size", 1, "Ranks that share each packed sequence, by heads")
    ep: PositiveInt = key(ACTOR + "expert_model_parallel_size", 1, "Ranks over which a layer's experts are spread")
    automatic: bool = key(
        ACTOR + "auto_layout", False, "The planner chooses the parallel sizes and recompute that the recipe leaves out"
    )
    rollout_ranks: PositiveInt | None = key(
        RL + "rollout_resource.num_npus",
        None,
        "Without `use_integrated_worker`: the engines' ranks; default: the actor's",
    )
    engine_ep: PositiveInt = key(
        GENERATE + "infer_expert_parallel_size", 1, "Above 1, a replica's ranks each hold whole experts"
    )
    engine_tp: PositiveInt = key(GENERATE + "infer_tensor_parallel_size", 1, "Tensor-parallel size of the engine")

    @property
    def dp(self) -> int:
        return self.ranks // (self.tp * self.pp * self.cp)

    @property
    def engine_ranks(self) -> int:
        return self.rollout_ranks or self.ranks


class DisaggregationSettings(Settings):
    """Disaggregated and partial rollout"""

    colocated: bool = key(
        RL + "use_integrated_worker", True, "The actor and the engine share each device, and run alternately"
    )
    max_staleness: NonNegativeInt = key(
        RL + "max_staleness",
        1,
        "With disaggregated or partial rollout: iterations by which a sample's weights may lag; 0 is on-policy",
    )
    partial_rollout: bool = key(
        RL + "partial_rollout",
        False,
        "Begin later batches while a batch's longest responses finish; unfinished ones continue under new weights",
    )
