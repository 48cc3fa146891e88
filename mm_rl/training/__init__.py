"""The Megatron side: actor, reference, optimizer and offload. Internal."""
