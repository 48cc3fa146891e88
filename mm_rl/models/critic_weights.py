"""The weight map of a critic."""

from mm_rl.models.architecture import Architecture
from mm_rl.models.weight_map import OUTPUT_LAYER, Weight


def value_head(model: Architecture) -> tuple[Weight, ...]:
    shapes = {"weight": (1, model.decoder.hidden), "bias": (1,)}
    return tuple(Weight(f"value_head.{kind}", {f"score.{kind}": shape}, stage="last") for kind, shape in shapes.items())


def critic_weights(model: Architecture) -> tuple[Weight, ...]:
    """A critic is its model with a head of width 1 in the place of the output layer."""
    return (*(weight for weight in model.weights if weight.name != OUTPUT_LAYER), *value_head(model))
