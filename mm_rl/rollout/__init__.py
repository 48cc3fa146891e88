"""The vLLM side: the engine and its weight sync. Internal."""
