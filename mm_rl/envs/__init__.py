"""What a model acts on in an episode of several turns. Internal."""
