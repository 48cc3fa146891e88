"""The bytes that a pass holds besides weights, gradients and optimizer state, counted tensor by tensor.

The tensors are those of the portable kernels. A fused kernel keeps the same or fewer.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from mm_rl.config.schema import Config
from mm_rl.models.architecture import Architecture, TransformerSpec
from mm_rl.planning.delta_net import DeltaNetBytes, rule_calls
from mm_rl.planning.fullest import Fullest
from mm_rl.planning.layout import stage_layers

FP32 = 4


@dataclass(frozen=True)
class Tokens:
    """The sizes of attention's inputs in one micro-batch."""

    inputs: float
    keys: float
    """After the gather, which repeats the prompt's keys for each response."""
    queries: float
    """Includes the dummy queries that align a causal mask."""
    mask_entries: float = 0
    rule_calls: tuple[list[int], ...] = ()

    @classmethod
    def plain(cls, count: float) -> "Tokens":
        return cls(count, count, count)

    @classmethod
    def packed(cls, batch: Fullest) -> "Tokens":
        inputs = keys = queries = mask_entries = 0
        for group in batch.groups:
            for number, length in enumerate(group.response_lengths):
                own, seen = length - 1 + (0 if number else group.prompt_length), group.prompt_length + length - 1
                if own:
                    square = 2 * own > seen
                    inputs, keys, queries = inputs + own, keys + seen, queries + (seen if square else own)
                    mask_entries += 0 if square else own * seen
        return cls(inputs, keys, queries, mask_entries, rule_calls(batch))


class Layer:
    """One transformer layer on one rank. With `adapted`, its own weights are frozen."""

    def __init__(
        self,
        spec: TransformerSpec,
        tokens: Tokens,
        width: int,
        tp: int,
        sequence_parallel: bool = False,
        cp: int = 1,
        adapted: bool = False,
        ep: int = 1,
    ) -> None:
        self._tokens, self._gated, self._adapted = tokens, spec.gated, adapted
        own_tokens = tokens.inputs / cp / (tp if sequence_parallel else 1)
        entries = own_tokens * spec.hidden
        self.residual = entries * width
        # RMSNorm works in fp32, and keeps its input and the normalised one. LayerNorm keeps its input.
        self._norm_inside = 2 * FP32 * entries if spec.norm == "rms" else self.residual
        # The normalised one serves only the gradient of the norm's weight.
        kept = 1 if adapted else 2
        self.norm = (kept * FP32 * entries if spec.norm == "rms" else self.residual) + self.residual
        # Under CP a rank attends with some heads to all tokens, and ranks that share a key/value head copy it.
        self._query = width * spec.heads * spec.head_dim / (tp * cp)
        self._key = width * spec.head_dim * max(spec.kv_heads / (tp * cp), 1)
        normed = tokens.inputs * (spec.heads + max(spec.kv_heads, tp)) * spec.head_dim / (tp * cp)
        self._head_norms = kept * FP32 * normed if spec.qk_norm else 0
        # The gate's sigmoid, and its product with attention's output.
        self._gate = 2 * tokens.inputs * self._query if spec.gated_attention else 0
        self._mlp_unit = width * tokens.inputs / cp * spec.ffn / tp
        self._matrix = 0 if adapted else width * spec.hidden * spec.ffn / tp
        self._routed = self._router = self._shared_expert = 0.0
        if experts := spec.experts:
            # With the experts in balance, a rank gets as many rows as it sends.
            self._routed = experts.top_k * self.residual
            self._mlp_unit = width * own_tokens * experts.top_k * experts.ffn
            self._router = FP32 * (entries + own_tokens * experts.count)
            self._matrix = width * spec.hidden * experts.ffn * experts.count / ep
            if experts.shared_ffn:
                self._shared_expert = 4 * width * tokens.inputs / cp * experts.shared_ffn / tp + self.residual

    @property
    def _attention(self) -> float:
        """The kernel's queries and output, its keys and values, and the input of the projection."""
        return (2 * self._tokens.queries + self._tokens.inputs) * self._query + 2 * self._tokens.keys * self._key

    @property
    def _qkv(self) -> float:
        return self._tokens.inputs * (self._query + 2 * self._key)

    @property
    def _mlp(self) -> float:
        """Gate, up, the gate's activation and the product; or the input and output of a GELU.

        Experts also keep their rows, and the product times the router's weight.
        """
        if self._routed:
            routed = 4 * self._mlp_unit if self._adapted else self._routed + 5 * self._mlp_unit
            return self._router + routed + self._shared_expert
        return (4 if self._gated else 2) * self._mlp_unit

    def saved(self, recompute_attention: bool = False) -> float:
        """The bytes kept for the backward pass."""
        attention = self._qkv + self._tokens.inputs * self._query if recompute_attention else self._attention
        return 2 * self.norm + self._head_norms + attention + self._gate + self._mlp

    def backward(self) -> float:
        """The most that the backward pass adds to `saved`: in the MLP, with a weight's gradient in flight."""
        if self._routed:
            # The portable grouped product holds the rows twice over in tiles, with a matrix or a gradient for each.
            tiles = 3 * self._routed + self._mlp_unit + 4 * self._matrix
            by_tile_and_summed = 0 if self._adapted else self._routed - 3 * self._mlp_unit + 6 * self._matrix
            return 2 * self.residual + max(tiles, by_tile_and_summed)
        first_matrix = (2 if self._gated else 1) * self._matrix
        return 2 * self.residual + max(2 * self._mlp_unit, self._mlp_unit + self._matrix, first_matrix - self._mlp / 2)

    def forward(self) -> float:
        """The most in use at once without gradients: the layer's input and residual, and its largest step."""
        return 2 * self.residual + max(
            self._norm_inside + 2 * self.residual,
            # The experts' rows, and the tiles, matrices and outputs of the portable grouped product.
            self.residual + (3 * self._routed + 4 * (self._mlp_unit + self._matrix) if self._routed else self._mlp),
            self.residual + self._qkv + self._tokens.inputs * (2 * self._query + self._key) + self._attention,
        )


class HybridLayer(Layer):
    """The mean of a stage's layers, of which the fraction `share` has a delta net in the place of attention."""

    def __init__(self, layer: Layer, net: DeltaNetBytes, share: float) -> None:
        vars(self).update(vars(layer))
        self._net, self._share = net, share

    def saved(self, recompute_attention: bool = False) -> float:
        with_net = 2 * self.norm + self._net.saved + self._mlp
        return self._share * with_net + (1 - self._share) * super().saved(recompute_attention)

    def backward(self) -> float:
        # By the time that the delta net is computed again, the layer's MLP has freed its tensors.
        return max(super().backward(), 2 * self.residual + self._net.recomputed - self._mlp - self.norm)

    def forward(self) -> float:
        return max(super().forward(), 3 * self.residual + self._net.forward)


def tower_sizes(model: Architecture) -> tuple[int, int]:
    """Per image token: the tower's patches, and the values of its input."""
    patches = model.merge**2 if model.tower else 0
    return patches, patches * 3 * model.patch**2 * getattr(model, "frames", 1)


def tower_forward(model: Architecture, image_tokens: float, width: int, tp: int) -> float:
    """The tower's peak without gradients: the pixels in fp32, the embedded patches, DeepStack's levels, one layer."""
    if model.tower is None:
        return 0
    patches, pixels = tower_sizes(model)
    layer = Layer(model.tower, Tokens.plain(image_tokens * patches), width, tp)
    # The images are joined, in bf16 after each is narrowed.
    joining = image_tokens * pixels * width * (2 if width < FP32 else 1)
    return image_tokens * pixels * FP32 + (1 + len(model.deepstack)) * layer.residual + max(layer.forward(), joining)


class StagePass:
    """One pipeline stage on a run of equal micro-batches. A moment is a pair: activations and logits, in bytes."""

    def __init__(self, config: Config, model: Architecture, stage: int, layers: int, batch: Fullest) -> None:
        layout, self._settings, self._model, self._layers = config.layout, config.model, model, layers
        self._width, self._tp = 2 if config.model.bf16 else FP32, layout.tp
        self._first, self._last = stage == 0, stage == layout.pp - 1
        self._adapted = bool(config.lora.rank)
        self._entropy_is_trained = bool(config.loss.entropy_weight)
        # Each stage runs ahead of its first backward pass by one micro-batch per later stage.
        self._waiting = min(layout.pp - stage, batch.count) - 1
        tokens, split = Tokens.packed(batch), layout.sequence_parallel and layout.tp > 1
        self._layer = Layer(model.decoder, tokens, self._width, layout.tp, split, layout.cp, self._adapted, layout.ep)
        start = sum(stage_layers(layout, model)[:stage])
        if (net := model.decoder.delta_net) and (own := set(net.layers) & set(range(start, start + layers))):
            sizes = DeltaNetBytes(net, tokens.rule_calls, self._width, layout.tp * layout.cp)
            self._layer = HybridLayer(self._layer, sizes, len(own) / layers)
        self._hidden = tokens.inputs / layout.cp * model.decoder.hidden * self._width
        # Megatron gathers a split sequence into a buffer that it keeps.
        self._gather_buffer = self._hidden if split else 0
        self._shared_by_layers = (
            2 * tokens.inputs / layout.cp * 2 * sum(model.mrope_section) + tokens.mask_entries
        ) * self._width
        has_images = self._first and config.data.multimodal and model.tower is not None
        self._image_tokens = sum(group.prompt_length for group in batch.groups) if has_images else 0
        self._levels = len(model.deepstack) if has_images else 0
        # DeepStack's levels are in one tensor with the embeddings, which the layers get a copy of.
        self._with_levels = (1 + self._levels) * self._layer.residual if self._levels else 0
        self._predicted = sum(sum(group.response_lengths) for group in batch.groups)
        # The last CP rank's tokens may all be responses.
        self._predicted = min(self._predicted, math.ceil(tokens.inputs / layout.cp))
        self._rows = -(-model.vocabulary // layout.tp)
        # The gradient of the embedding or the output head.
        self._table = 0 if self._adapted else self._rows * model.decoder.hidden * self._width
        self._chunk = min(self._predicted, max(config.chunk_logits // self._rows, 1)) * self._rows
        self._predictors = self._predicted * model.decoder.hidden * self._width

    def inference(self) -> Iterator[tuple[float, float]]:
        held = self._gather_buffer + self._features
        yield self._gather_buffer + tower_forward(self._model, self._image_tokens, self._width, self._tp), 0
        if self._levels:
            # The embeddings, and their copy with the levels, before sequence parallelism splits it.
            yield held + (2 + self._levels) * self._hidden, 0
        # The stage's input lives as long as its layers run.
        yield held + self._shared_by_layers + self._with_levels + self._layer.residual + self._layer.forward(), 0
        if self._last:
            yield self._gather_buffer + self._hidden + self._predictors, self._forward_logits

    def training(self) -> Iterator[tuple[float, float]]:
        layer, tower, (decoder, recomputed) = self._layer, self._tower_saved(), self._decoder_saved()
        own = tower + decoder + self._shared_by_layers + layer.residual
        own += self._with_levels if self._settings.recompute == "full" else 0
        others = self._gather_buffer + self._waiting * own
        # A tied head's gradient waits for the embedding's, and the two are added.
        tied = self._table if self._model.tied and self._first and self._last else 0
        yield others + own + recomputed + layer.backward() + (self._hidden if self._last else 0), tied
        if self._last:
            yield others + own + layer.norm + 2 * self._predictors, max(self._forward_logits, self._backward_logits)
        if self._first:
            yield others + tower_forward(self._model, self._image_tokens, self._width, self._tp), 0
            yield others + tower + self._tower_backward() + 2 * self._hidden, tied
            yield others + (0 if self._settings.freeze_tower else tower) + 2 * self._hidden + self._table, 2 * tied

    @property
    def _features(self) -> float:
        tower, patches = self._model.tower, self._image_tokens * tower_sizes(self._model)[0]
        return patches * (1 + self._levels) * tower.hidden * self._width if tower else 0

    @property
    def _forward_logits(self) -> float:
        """A chunk in fp32 and its exponential; the next is made, and widened, before those two are dropped."""
        fresh = FP32 + (self._width if self._width < FP32 else 0)
        rest = min(self._chunk, self._predicted * self._rows - self._chunk)
        return 2 * FP32 * self._chunk + fresh * rest

    @property
    def _backward_logits(self) -> float:
        """The head's gradient in fp32, a chunk's log-probs and their gradient, and the chunk's part of the former."""
        narrow = self._width if self._width < FP32 else 0
        chunk = (FP32 + narrow + (2 * FP32 if self._entropy_is_trained else 0)) * self._chunk
        following = (FP32 + narrow) * min(self._chunk, self._predicted * self._rows - self._chunk)
        return self._table * FP32 / self._width + chunk + max(self._table, following)

    def _decoder_saved(self) -> tuple[float, float]:
        """What a micro-batch keeps until its backward pass, and what recomputing then adds."""
        settings, layer, layers = self._settings, self._layer, self._layers
        if settings.recompute != "full":
            return layers * layer.saved(settings.recompute == "selective"), 0
        if settings.recompute_method == "uniform":
            return layers / settings.recompute_layers * layer.residual, settings.recompute_layers * layer.saved()
        recomputed = min(settings.recompute_layers, layers)
        # The plain layers come last, and have freed theirs by the time that the first is recomputed.
        plain = (layers - recomputed) * layer.saved()
        return recomputed * layer.residual + plain, 0 if plain else layer.saved()

    def _tower_layer(self, tower: TransformerSpec) -> Layer:
        patches = self._image_tokens * tower_sizes(self._model)[0]
        return Layer(tower, Tokens.plain(patches), self._width, self._tp, adapted=self._adapted)

    def _tower_saved(self) -> float:
        settings, tower = self._settings, self._model.tower
        if tower is None or (settings.freeze_tower and settings.freeze_projector):
            return 0
        layer = self._tower_layer(tower)
        projector = (1 + self._levels) * layer.norm + 2 * self._features / self._tp
        if settings.freeze_tower:
            return projector
        per_layer = layer.residual if settings.recompute == "full" else layer.saved()
        pixels = self._image_tokens * tower_sizes(self._model)[1] * self._width
        return projector + pixels + tower.layers * per_layer

    def _tower_backward(self) -> float:
        if self._model.tower is None or self._settings.freeze_tower or not self._image_tokens:
            return 0
        layer = self._tower_layer(self._model.tower)
        return layer.backward() + (layer.saved() if self._settings.recompute == "full" else 0)


class CriticPass(StagePass):
    """A critic has no logits. Its head takes the predictors in fp32, and so their gradient."""

    def __init__(self, config: Config, model: Architecture, stage: int, layers: int, batch: Fullest) -> None:
        super().__init__(config, replace(model, tied=False), stage, layers, batch)

    @property
    def _forward_logits(self) -> float:
        return self._predictors * FP32 / self._width if self._width < FP32 else 0

    @property
    def _backward_logits(self) -> float:
        return 2 * self._forward_logits
