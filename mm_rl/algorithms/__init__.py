"""Advantages, losses, KL and the group filter, as pure functions. Internal."""
