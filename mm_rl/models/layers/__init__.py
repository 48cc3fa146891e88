"""The Megatron modules that all families share. Internal."""
