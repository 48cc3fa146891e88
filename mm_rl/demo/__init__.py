"""A tiny model and a picture task that need no download. Internal."""
