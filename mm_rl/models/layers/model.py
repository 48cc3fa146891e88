"""One pipeline stage of a model: Megatron's GPTModel, behind the family's image encoder if it has one."""

import math
import pkgutil
from collections.abc import Sequence
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.enums import ModelType
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer import MegatronModule, TransformerConfig
from torch import Tensor, nn

from mm_rl.config.placement import TrainLayout
from mm_rl.config.settings.model import ModelSettings
from mm_rl.errors import SelfCheckError
from mm_rl.models.architecture import Architecture
from mm_rl.models.layers.blocks import AttentionMetadata, block_spec, own_tokens, rotation_by, transformer_config
from mm_rl.models.layers.deepstack import add_levels
from mm_rl.models.layers.experts import Routing, expert_options
from mm_rl.models.layers.hybrid import with_layer_kinds
from mm_rl.models.weight_map import stacked, stage_weights
from mm_rl.platform.attention import Segments
from mm_rl.platform.detect import current_platform
from mm_rl.platform.kernels import Kernels


class ImageEncoder(nn.Module):
    """`encoder` maps images' `model_inputs` to [image tokens, features]; `projector` to the decoder's width."""

    def __init__(self, encoder: nn.Module, projector: nn.Module) -> None:
        super().__init__()
        self.encoder, self.projector = encoder, projector


class _Decoder(GPTModel):
    def _postprocess(self, hidden_states: Tensor, **_: Any) -> Tensor:
        # Logits are left to the caller, which needs them at few positions and in chunks.
        return hidden_states


class _Angles:
    """The decoder's rotary angles. Megatron's own class would cut them for its kind of context parallelism."""

    def __init__(self, model: Architecture, device: torch.device) -> None:
        half = sum(model.mrope_section)
        frequencies = 1 / model.rope_theta ** (torch.arange(half) / half)
        if scaling := model.rope_scaling:
            rotations = scaling.trained_length * frequencies / (2 * math.pi)
            kept = ((rotations - scaling.low_rotations) / (scaling.high_rotations - scaling.low_rotations)).clamp(0, 1)
            frequencies = torch.lerp(frequencies / scaling.factor, frequencies, kept)
        self._frequencies = frequencies.repeat(2).to(device)
        self._axes = torch.tensor(model.rotary_axes).repeat(2).to(device)

    def __call__(self, position_ids: Tensor) -> Tensor:
        """[3, T] -> fp32 [T, 1, 1, a head's entries that turn]"""
        return (position_ids.T.float().index_select(1, self._axes) * self._frequencies)[:, None, None]


def _decoder_config(
    model: Architecture,
    settings: ModelSettings,
    layout: TrainLayout,
    stage_layers: Sequence[int],
    dtype: torch.dtype,
    kernels: Kernels,
) -> TransformerConfig:
    options: dict[str, Any] = {"recompute_granularity": settings.recompute}
    if settings.recompute == "full":
        options |= {"recompute_method": settings.recompute_method, "recompute_num_layers": settings.recompute_layers}
    if layout.pp > 1:
        stages = [["decoder"] * count for count in stage_layers]
        options["pipeline_model_parallel_layout"] = [["embedding", *stages[0]], *stages[1:-1], [*stages[-1], "loss"]]
    if model.decoder.experts:
        options |= expert_options(model.decoder.experts, layout.ep)
    # The context-parallel size is left at 1: our attention does that work, and Megatron's layers must not.
    return transformer_config(
        model.decoder,
        dtype,
        kernels,
        tensor_model_parallel_size=layout.tp,
        pipeline_model_parallel_size=layout.pp,
        sequence_parallel=layout.sequence_parallel and layout.tp > 1,
        variable_seq_lengths=True,
        # Megatron rejects variable lengths with its default dispatcher, even for a dense model.
        moe_token_dispatcher_type="alltoall",
        **options,
    )


class VisionLanguageModel(MegatronModule):
    """One pipeline stage. Its parameter names are those of MindSpeed-MM's checkpoints."""

    model_type = ModelType.encoder_or_decoder

    def __init__(
        self,
        model: Architecture,
        settings: ModelSettings,
        layout: TrainLayout,
        stage_layers: Sequence[int],
        kernels: Kernels,
    ) -> None:
        dtype = torch.bfloat16 if settings.bf16 else torch.float32
        platform = current_platform()
        super().__init__(_decoder_config(model, settings, layout, stage_layers, dtype, kernels))
        stage = parallel_state.get_pipeline_model_parallel_rank()
        self.pre_process, self.post_process = stage == 0, stage == layout.pp - 1
        self.share_embeddings_and_output_weights = model.tied
        self.image_encoder: ImageEncoder | None = None
        if self.pre_process and model.tower:
            recompute = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
            options = recompute if settings.recompute == "full" and not settings.freeze_tower else {}
            tower_config = transformer_config(
                model.tower, dtype, kernels, tensor_model_parallel_size=layout.tp, **options
            )
            self.image_encoder = image_encoder = pkgutil.resolve_name(model.image_encoder)(model, tower_config)
            image_encoder.encoder.requires_grad_(not settings.freeze_tower)
            image_encoder.projector.requires_grad_(not settings.freeze_projector)
        self.text_decoder = _Decoder(
            self.config,
            with_layer_kinds(block_spec(self.config, stage_layers[stage]), model.decoder, sum(stage_layers[:stage])),
            vocab_size=-(-model.vocabulary // layout.tp) * layout.tp,
            max_sequence_length=0,
            pre_process=self.pre_process,
            post_process=self.post_process,
            share_embeddings_and_output_weights=model.tied,
            # The attention layers rotate, with the platform's kernel.
            position_embedding_type="none",
            scatter_embedding_sequence_parallel=False,
        )
        self._angles = _Angles(model, platform.device)
        self._context = parallel_state.get_context_parallel_group()
        self.layer_span = slice(sum(stage_layers[:stage]), sum(stage_layers[: stage + 1]))
        add_levels(self.text_decoder.decoder, max(len(model.deepstack) - self.layer_span.start, 0))
        self._received: Tensor | None = None

        own_experts = model.decoder.own_experts(parallel_state.get_expert_model_parallel_rank(), layout.ep)
        self.weight_of = stacked(stage_weights(model.weights, stage_layers, stage, own_experts))
        shapes = {name: tuple(parameter.shape) for name, parameter in self.named_parameters()}
        mapped = {name: weight.shard_shape(layout.tp) for name, weight in self.weight_of.items()}
        if shapes != mapped:
            raise RuntimeError(f"The weight map and the model differ: {sorted(shapes.items() ^ mapped.items())[:6]}")
        for name, parameter in self.named_parameters():
            if parameter.device != platform.device:
                raise SelfCheckError(f"Megatron put {name} on {parameter.device}, not on {platform.device}.")
            # Megatron sets this only while initialising. Without it the gradient norm counts TP rank 0 alone.
            is_expert = self.weight_of[name].expert is not None
            parameter.tensor_model_parallel = is_expert or self.weight_of[name].axis is not None
            # Also without EP: the TP ranks' copies of an expert see different tokens, and only the experts' own
            # data-parallel group spans those ranks.
            parameter.allreduce = not is_expert

    def set_input_tensor(self, tensor: list[Tensor | None]) -> None:
        (self._received,) = tensor

    def shared_embedding_or_output_weight(self) -> Tensor:
        """On the last stage this is the output head [vocabulary / TP, hidden], tied or not."""
        decoder = self.text_decoder
        return (
            decoder.shared_embedding_or_output_weight()
            if self.share_embeddings_and_output_weights
            else decoder.output_layer.weight
        )

    def forward(
        self,
        token_ids: Tensor,
        position_ids: Tensor,
        segments: Segments,
        image_features: Tensor | None,
        image_places: Tensor,
        routing: Routing | None = None,
    ) -> Tensor:
        """token_ids [T], position_ids [3, T], the projector's output -> [T / CP, hidden], or the next stage's input."""
        own, context = own_tokens(len(token_ids), self._context), self._context if self._context.size() > 1 else None
        inputs = self._embed(token_ids, own, image_features, image_places) if self.pre_process else self._received
        assert inputs is not None
        levels = None
        if inputs.shape[1] > 1:
            inputs, levels = inputs[:, :1].contiguous(), inputs[:, 1:]
        self.text_decoder.set_input_tensor(None if self.pre_process else inputs)
        rotation = rotation_by(self._angles(position_ids[:, own]), self.config.params_dtype)
        metadata = AttentionMetadata(
            segments=segments, rotation=rotation, context=context, routing=routing, first_layer=self.layer_span.start
        )
        hidden = self.text_decoder(
            None,
            None,
            None,
            decoder_input=inputs if self.pre_process else None,
            packed_seq_params=metadata,
            extra_block_kwargs={"context": levels},
        )
        if not self.post_process:
            # DeepStack's levels for the layers of later stages travel beside the hidden states.
            layers = len(self.text_decoder.decoder.layers)
            return hidden if levels is None or levels.shape[1] <= layers else torch.cat([hidden, levels[:, layers:]], 1)
        if self.config.sequence_parallel:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden, tensor_parallel_output_grad=False)
        return hidden.squeeze(1)

    def _embed(self, token_ids: Tensor, own: slice, features: Tensor | None, places: Tensor) -> Tensor:
        """[this rank's tokens, 1 + levels, hidden]: the embeddings, and DeepStack's levels, which are 0 for text"""
        embedded = self.text_decoder.embedding(token_ids[None, own], None)
        if features is not None:
            if self._context.size() > 1:
                here = (places >= own.start) & (places < own.stop)
                places, features = places[here] - own.start, features[here]
            features = features.unflatten(1, (-1, embedded.shape[2]))
            embedded = nn.functional.pad(embedded, (0, 0, 0, features.shape[1] - 1)).index_copy_(0, places, features)
        if self.config.sequence_parallel:
            embedded = tensor_parallel.scatter_to_sequence_parallel_region(embedded)
        return embedded
