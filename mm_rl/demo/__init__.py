"""A tiny model and tasks that need no download. Internal."""
