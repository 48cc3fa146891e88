"""The loops. Internal."""
