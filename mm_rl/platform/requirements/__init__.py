"""The pinned lists, and what to take from them. Internal."""
