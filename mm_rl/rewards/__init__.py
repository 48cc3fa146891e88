"""Verifiers, shaping and the grading pool. Internal."""
