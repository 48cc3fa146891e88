"""Losses, advantage estimators and the group filter, as functions of tensors and arrays. Internal."""
