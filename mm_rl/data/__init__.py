"""Rows, prompts, images, groups and the sampler. Internal."""
