"""Verifiers, shaping and the reward pool. Internal."""
