"""One pipeline stage of a critic."""

from typing import Any

from torch import nn

from mm_rl.models.architecture import Architecture
from mm_rl.models.critic_weights import value_head
from mm_rl.models.layers.model import VisionLanguageModel
from mm_rl.models.weight_map import OUTPUT_LAYER


class ValueModel(VisionLanguageModel):
    """A model with a head of width 1 in the place of its output layer. Each TP rank has a copy of that head."""

    def __init__(self, model: Architecture, *arguments: Any) -> None:
        super().__init__(model, *arguments)
        # Else Megatron would sum a tied embedding's gradient with that of the absent output layer.
        self.share_embeddings_and_output_weights = False
        if self.post_process:
            like = next(self.text_decoder.parameters())
            self.text_decoder.output_layer.weight = None
            self.value_head = nn.Linear(model.decoder.hidden, 1, device=like.device, dtype=like.dtype)
            self.weight_of.pop(OUTPUT_LAYER, None)
            self.weight_of |= {weight.name: weight for weight in value_head(model)}
