"""Rows, prompts, images, groups, the sampler and packing. Internal."""
