"""Ray placement, and the worker that holds the trainer and the engine. Internal."""
