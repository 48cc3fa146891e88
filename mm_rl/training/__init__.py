"""The Megatron side: the actor, its sharded models, the optimizer and offload. Internal."""
