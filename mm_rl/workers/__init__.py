"""The actor's and the rollout's workers, and the driver's typed handles on them."""
