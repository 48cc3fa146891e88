"""Qwen3.5. Internal."""
