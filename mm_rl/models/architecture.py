"""What a family must say about itself. Reading it needs neither torch nor Megatron."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

import numpy as np

from mm_rl.config.settings.data import DataSettings
from mm_rl.data.group import Prompt
from mm_rl.models.weight_map import HF_HEAD, Weight

if TYPE_CHECKING:
    from mm_rl.data.image_format import ImageFormat


@dataclass(frozen=True)
class Experts:
    """The MLPs of one layer, of which a router chooses `top_k` for each token."""

    count: int
    top_k: int
    ffn: int
    renormalized: bool = True
    """The chosen experts' weights are scaled to sum to 1."""

    def of_rank(self, rank: int, ep: int) -> range:
        return range(rank * self.count // ep, (rank + 1) * self.count // ep)


@dataclass(frozen=True)
class TransformerSpec:
    """A run of equal transformer layers."""

    layers: int
    hidden: int
    ffn: int
    heads: int
    kv_heads: int
    head_dim: int
    eps: float
    qkv_bias: bool
    bias: bool
    """On the other linear layers."""
    norm: Literal["rms", "layer"] = "rms"
    activation: Literal["swiglu", "geglu", "gelu_tanh"] = "swiglu"
    qk_norm: bool = False
    """Each head's queries and keys are normalised."""
    experts: Experts | None = None
    """They replace the MLP, whose `ffn` is then unused."""

    @property
    def gated(self) -> bool:
        return self.activation != "gelu_tanh"

    def own_experts(self, rank: int, ep: int) -> range:
        return self.experts.of_rank(rank, ep) if self.experts else range(0)

    @classmethod
    def llama_like(cls, config: Mapping[str, Any], qkv_bias: bool) -> Self:
        require(config, hidden_act="silu", use_sliding_window=False, attention_bias=False, mlp_bias=False)
        heads = config["num_attention_heads"]
        return cls(
            layers=config["num_hidden_layers"],
            hidden=config["hidden_size"],
            ffn=config["intermediate_size"],
            heads=heads,
            kv_heads=config.get("num_key_value_heads") or heads,
            head_dim=config.get("head_dim") or config["hidden_size"] // heads,
            eps=config["rms_norm_eps"],
            qkv_bias=qkv_bias,
            bias=False,
        )


def require(config: Mapping[str, Any], **supported: Any) -> None:
    """Refuse an HF config that asks for something other than what is implemented."""
    for name, value in supported.items():
        if config.get(name) not in (None, value):
            raise ValueError(f"{name} is {config[name]!r}, and only {value!r} is supported")


def rope_settings(config: Mapping[str, Any], also: str | None = None) -> dict[str, Any]:
    """The rotary settings, from the old or the new place in an HF config. `also` is a scaling to accept."""
    rope = {"rope_theta": config["rope_theta"]} if "rope_theta" in config else {}
    rope |= config.get("rope_scaling") or config.get("rope_parameters") or {}
    if (kind := rope.get("rope_type") or rope.get("type")) not in (None, "default", "mrope", also):
        raise ValueError(f"rotary scaling of the type {kind!r} is not supported")
    return rope


@dataclass(frozen=True)
class RopeScaling:
    """Llama 3's rotary scaling: frequencies that turn seldom within the trained length are divided by `factor`."""

    factor: float
    trained_length: int
    low_turns: float
    high_turns: float

    @classmethod
    def from_hf(cls, rope: Mapping[str, Any]) -> Self | None:
        names = ("factor", "original_max_position_embeddings", "low_freq_factor", "high_freq_factor")
        return cls(*(rope[name] for name in names)) if "llama3" in (rope.get("rope_type"), rope.get("type")) else None


@dataclass(frozen=True)
class Architecture(ABC):
    decoder: TransformerSpec
    tower: TransformerSpec | None
    """None for a text model."""
    vocabulary: int
    tied: bool
    rope_theta: float
    mrope_section: tuple[int, ...]
    """How many rotary frequencies follow each of the three position axes."""
    patch: int
    merge: int
    """An image token is a square of this many patches a side."""
    image_token_id: int
    """-1 for a text model."""
    banned_ids: tuple[int, ...]
    """Placeholders, which a response must never hold."""
    rope_stretch: RopeScaling | None = field(default=None, kw_only=True)

    image_encoder: ClassVar[str]
    """`module:class` of the family's `ImageEncoder`; a name, because that module imports Megatron."""
    hf_head: ClassVar[str] = HF_HEAD
    hf_renames: ClassVar[Mapping[str, str]] = {}
    """Prefixes that some transformers versions write, and the published ones for them."""

    @classmethod
    @abstractmethod
    def from_hf(cls, config: Mapping[str, Any]) -> Self: ...

    @abstractmethod
    def list_weights(self) -> Iterator[Weight]: ...

    @abstractmethod
    def image_format(self, processor: Any, settings: DataSettings) -> "ImageFormat": ...

    def positions(self, prompt: Prompt) -> np.ndarray:
        """[3, P]. Plain 1-D positions are three equal axes."""
        return np.tile(np.arange(len(prompt.token_ids)), (3, 1))

    def tower_attention_pairs(self, rows: int, columns: int) -> int:
        """Pairs of query and key in all of the tower's layers, for an image of so many patches."""
        return self.tower.layers * (rows * columns) ** 2 if self.tower else 0

    @cached_property
    def weights(self) -> tuple[Weight, ...]:
        return tuple(self.list_weights())

    @property
    def parameters(self) -> int:
        return sum(weight.size for weight in self.weights)

    @property
    def untied(self) -> bool:
        return not self.tied
