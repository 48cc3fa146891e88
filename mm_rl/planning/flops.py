"""The arithmetic that an iteration needs: matrix products only, with nothing computed twice."""

from collections.abc import Sequence

from mm_rl.config.schema import Config
from mm_rl.config.settings.model import ModelSettings
from mm_rl.data.group import GroupShape
from mm_rl.data.image_format import Size
from mm_rl.models.architecture import Architecture
from mm_rl.models.auxiliary import find_critic, find_teachers


class Flops:
    def __init__(
        self, model: Architecture, settings: ModelSettings, adapted: bool = False, critic: bool = False
    ) -> None:
        """With `adapted`, only LoRA's adapters are trained, whose own small products are left out."""
        self._model, self._settings, self._adapted = model, settings, adapted
        self._outputs = 1 if critic else model.vocabulary
        top_k = model.decoder.experts.top_k if model.decoder.experts else 0

        def per_token(prefix: str) -> int:
            matrices = (w for w in model.weights if w.name.startswith(prefix) and len(w.shard_shape(1)) > 1)
            used = (w for w in matrices if w.expert is None or w.expert < top_k)
            return 2 * sum(weight.size for weight in used if "position_embedding" not in weight.name)

        self._decoder, self._tower = per_token("text_decoder.decoder."), per_token("image_encoder.encoder.")
        self._projector = per_token("image_encoder.projector.")

    def forward(self, shape: GroupShape, images: Sequence[Size]) -> int:
        """One pass over a group, with its prompt once: what generating it needs."""
        return sum(self._text(shape)) + sum(self._images(images))

    def update(self, shape: GroupShape, images: Sequence[Size]) -> int:
        """Forward and backward. What is frozen was already computed for generation."""
        (matrices, attention), (tower, tower_attention, projector) = self._text(shape), self._images(images)
        if not self._settings.freeze_tower:
            matrices, attention = matrices + tower + projector, attention + tower_attention
        elif not self._settings.freeze_projector:
            matrices += projector
        # A fixed matrix passes a gradient on, and gets none.
        return (2 if self._adapted else 3) * matrices + 3 * attention

    def _text(self, shape: GroupShape) -> tuple[int, int]:
        """The decoder's FLOPs in weight matrices, and in attention."""
        decoder, prompt = self._model.decoder, shape.prompt_length
        # A response's last token is no input.
        inputs = [length - 1 for length in shape.response_lengths]
        pairs = prompt * (prompt + 1) // 2 + sum(n * prompt + n * (n + 1) // 2 for n in inputs)
        attention = 4 * decoder.attention_layers * decoder.heads * decoder.head_dim * pairs
        if net := decoder.delta_net:
            # A token reads the state with its key and with its query, and writes to it.
            attention += 6 * len(net.layers) * net.state_size * (prompt + sum(inputs))
        head = 2 * self._outputs * decoder.hidden * sum(shape.response_lengths)
        return self._decoder * (prompt + sum(inputs)) + head, attention

    def _images(self, images: Sequence[Size]) -> tuple[int, int, int]:
        model = self._model
        if model.tower is None:
            return 0, 0, 0
        grids = [(height // model.patch, width // model.patch) for width, height in images]
        patches = sum(rows * columns for rows, columns in grids)
        attention = 4 * model.tower.hidden * sum(model.tower_attention_pairs(*grid) for grid in grids)
        return self._tower * patches, attention, self._projector * patches // model.merge**2


class AuxiliaryFlops:
    """What a group needs of its teacher and of the critic."""

    def __init__(self, config: Config, actor: Architecture) -> None:
        self._distillation, self._epochs = config.distillation, config.critic.epochs or config.batch.epochs
        self._teachers = {one.settings.weights: Flops(one.architecture, one.settings) for one in find_teachers(config)}
        critic = find_critic(config, actor)
        self._critic = Flops(critic.architecture, critic.settings, critic=True) if critic else None

    def __call__(self, shape: GroupShape, images: Sequence[Size], data_source: str) -> int:
        total = 0
        if self._teachers:
            total += self._teachers[self._distillation.teacher_of(data_source)].forward(shape, images)
        if self._critic:
            total += self._critic.forward(shape, images) + self._epochs * self._critic.update(shape, images)
        return total
