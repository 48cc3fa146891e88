"""The families without images: Llama, Qwen2, Qwen3 and Qwen3-MoE. They differ only in their decoder's layers."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NoReturn, Self

from mm_rl.config.settings.data import DataSettings
from mm_rl.models.architecture import Architecture, Experts, RopeScaling, TransformerSpec, require, rope_settings
from mm_rl.models.weight_map import Weight

if TYPE_CHECKING:
    from mm_rl.data.image_format import ImageFormat, Size


class NoImages:
    def fit(self, sizes: Sequence["Size"], token_budget: int) -> list["Size"]:
        return self._refuse() if sizes else []

    def processor_settings(self) -> dict[str, Any]:
        return {}

    def engine_processor_arguments(self, max_tokens: int) -> dict[str, Any]:
        return {}

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise ValueError("the model reads only text")

    within_limits = placeholder = resize = model_inputs = _refuse


@dataclass(frozen=True)
class TextModel(Architecture):
    @classmethod
    @abstractmethod
    def read_decoder(cls, config: Mapping[str, Any]) -> TransformerSpec: ...

    @classmethod
    def from_hf(cls, config: Mapping[str, Any]) -> Self:
        decoder, rope = cls.read_decoder(config), rope_settings(config, also="llama3")
        return cls(
            decoder=decoder,
            tower=None,
            vocabulary=config["vocab_size"],
            tied=bool(config.get("tie_word_embeddings")),
            rope_theta=rope.get("rope_theta", 10_000.0),
            rope_scaling=RopeScaling.from_hf(rope),
            mrope_section=(decoder.head_dim // 2, 0, 0),
            patch=1,
            merge=1,
            image_token_id=-1,
            banned_ids=(),
        )

    def list_weights(self) -> Iterator[Weight]:
        return self.decoder.decoder_weights("model", self.vocabulary, self.tied)

    def image_format(self, processor: Any, settings: DataSettings) -> "ImageFormat":
        return NoImages()


class Llama(TextModel):
    @classmethod
    def read_decoder(cls, config: Mapping[str, Any]) -> TransformerSpec:
        return TransformerSpec.llama_like(config, qkv_bias=False)


class Qwen2(TextModel):
    @classmethod
    def read_decoder(cls, config: Mapping[str, Any]) -> TransformerSpec:
        return TransformerSpec.llama_like(config, qkv_bias=True)


class Qwen3(TextModel):
    @classmethod
    def read_decoder(cls, config: Mapping[str, Any]) -> TransformerSpec:
        return replace(TransformerSpec.llama_like({"head_dim": 128, **config}, qkv_bias=False), qk_norm=True)


class Qwen3Moe(TextModel):
    @classmethod
    def read_decoder(cls, config: Mapping[str, Any]) -> TransformerSpec:
        require(config, decoder_sparse_step=1, mlp_only_layers=[])
        experts = Experts(
            # transformers 5 saves the count under another name than the published configs have.
            count=config.get("num_local_experts") or config["num_experts"],
            top_k=config["num_experts_per_tok"],
            ffn=config["moe_intermediate_size"],
            renormalized=bool(config.get("norm_topk_prob")),
        )
        if not 0 < experts.top_k <= experts.count:
            raise ValueError(f"num_experts_per_tok is {experts.top_k}, but there are {experts.count} experts")
        if experts.top_k == 1:
            # Its one weight would always be 1, and the router could not learn.
            require(config, norm_topk_prob=False)
        return replace(TransformerSpec.llama_like(config, qkv_bias=False), qk_norm=True, experts=experts)
