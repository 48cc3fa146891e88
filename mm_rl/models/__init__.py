"""Shared layers, and a folder per family with its weight map. Internal."""
