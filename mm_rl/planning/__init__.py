"""Batch arithmetic and layouts. Internal."""
