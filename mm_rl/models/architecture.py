"""The description of a model family: its sizes, weights and positions. Needs neither torch nor Megatron."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

import numpy as np

from mm_rl.config.settings.data import DataSettings
from mm_rl.data.group import Prompt, VideoTokens
from mm_rl.models import weight_map
from mm_rl.models.delta_net import DeltaNet
from mm_rl.models.weight_map import HF_HEAD, LayerNames, Weight, linear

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
    shared_ffn: int = 0
    """The width of one more MLP, which every token passes, weighted by a gate of its own."""

    def weights(self, name: str, hf: str, hidden: int) -> Iterator[Weight]:
        yield Weight(f"{name}.mlp.router.weight", {f"{hf}.mlp.gate.weight": (self.count, hidden)})
        if self.shared_ffn:
            own, theirs = f"{name}.mlp.shared_experts", f"{hf}.mlp.shared_expert"
            yield Weight(f"{own}.gate_weight", {f"{theirs}_gate.weight": (1, hidden)})
            rows = {f"{theirs}.{part}_proj": self.shared_ffn for part in ("gate", "up")}
            yield from linear(f"{own}.linear_fc1", rows, hidden, 0, bias=False)
            yield from linear(f"{own}.linear_fc2", {f"{theirs}.down_proj": hidden}, self.shared_ffn, 1, bias=False)
        for index in range(self.count):
            own, theirs = f"{name}{weight_map.EXPERTS}{index}", f"{hf}.mlp.experts.{index}"
            gate_and_up = {f"{theirs}.{part}_proj.weight": (self.ffn, hidden) for part in ("gate", "up")}
            yield Weight(f"{own}.linear_fc1.weight", gate_and_up, expert=index)
            yield Weight(f"{own}.linear_fc2.weight", {f"{theirs}.down_proj.weight": (hidden, self.ffn)}, expert=index)


@dataclass(frozen=True)
class TransformerSpec:
    """The sizes of a decoder's or tower's layers, and their entries in the weight map."""

    layers: int
    hidden: int
    ffn: int
    heads: int
    kv_heads: int
    head_dim: int
    eps: float
    qkv_bias: bool
    bias: bool
    """Whether the linear layers other than QKV have a bias."""
    norm: Literal["rms", "layer"] = "rms"
    activation: Literal["swiglu", "geglu", "gelu_tanh"] = "swiglu"
    qk_norm: bool = False
    """Each head's queries and keys are normalised."""
    experts: Experts | None = None
    """Experts replace the MLP, whose `ffn` is then unused."""
    zero_centered: bool = False
    """An RMSNorm multiplies by 1 + its weight."""
    gated_attention: bool = False
    """The query projection also gives a gate for each of attention's outputs."""
    delta_net: DeltaNet | None = None

    @property
    def attention_layers(self) -> int:
        return self.layers - (len(self.delta_net.layers) if self.delta_net else 0)

    @property
    def gated(self) -> bool:
        return self.activation != "gelu_tanh"

    def own_experts(self, rank: int, ep: int) -> range:
        count = self.experts.count if self.experts else 0
        return range(rank * count // ep, (rank + 1) * count // ep)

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

    def norm_weights(self, name: str, hf: str) -> Iterator[Weight]:
        for kind in ("weight",) if self.norm == "rms" else ("weight", "bias"):
            yield Weight(f"{name}.{kind}", {f"{hf}.{kind}": (self.hidden,)})

    def _attention_weights(self, name: str, hf: str, names: LayerNames) -> Iterator[Weight]:
        queries, keys, hidden = self.heads * self.head_dim, self.kv_heads * self.head_dim, self.hidden
        gates = queries if self.gated_attention else 0
        qkv_rows = (queries + gates, keys, keys) if len(names.qkv) == 3 else (queries + 2 * keys,)
        qkv = {f"{hf}.{part}": rows for part, rows in zip(names.qkv, qkv_rows, strict=True)}
        attention_out = {f"{hf}.{names.attention_out}": hidden}
        yield from linear(f"{name}.self_attention.linear_qkv", qkv, hidden, 0, self.qkv_bias, self.kv_heads)
        yield from linear(f"{name}.self_attention.linear_proj", attention_out, queries, 1, self.bias)
        for part in "qk" if self.qk_norm else "":
            shapes = {f"{hf}.self_attn.{part}_norm.weight": (self.head_dim,)}
            yield Weight(f"{name}.self_attention.{part}_layernorm.weight", shapes)

    def layer_weights(self, name: str, hf: str, names: LayerNames, index: int | None = None) -> Iterator[Weight]:
        """`index` is needed where the layers are of several kinds."""
        hidden = self.hidden
        yield from self.norm_weights(f"{name}.input_layernorm", f"{hf}.{names.attention_norm}")
        if self.delta_net and index in self.delta_net.layers:
            yield from self.delta_net.weights(f"{name}.self_attention", f"{hf}.linear_attn", hidden)
        else:
            yield from self._attention_weights(name, hf, names)
        yield from self.norm_weights(f"{name}.pre_mlp_layernorm", f"{hf}.{names.mlp_norm}")
        if self.experts:
            yield from self.experts.weights(name, hf, hidden)
            return
        mlp_in, mlp_out = {f"{hf}.{part}": self.ffn for part in names.mlp_in}, {f"{hf}.{names.mlp_out}": hidden}
        yield from linear(f"{name}.mlp.linear_fc1", mlp_in, hidden, 0, self.bias)
        yield from linear(f"{name}.mlp.linear_fc2", mlp_out, self.ffn, 1, self.bias)

    def decoder_weights(self, hf: str, vocabulary: int, tied: bool, head: str = HF_HEAD) -> Iterator[Weight]:
        yield Weight(weight_map.EMBEDDING, {f"{hf}.embed_tokens.weight": (vocabulary, self.hidden)}, axis=0)
        for index in range(self.layers):
            for weight in self.layer_weights(
                f"{weight_map.DECODER_LAYERS}{index}", f"{hf}.layers.{index}", LayerNames(), index
            ):
                yield replace(weight, stage=index)
        for weight in self.norm_weights("text_decoder.decoder.final_layernorm", f"{hf}.norm"):
            yield replace(weight, stage="last")
        if not tied:
            yield Weight(weight_map.OUTPUT_LAYER, {head: (vocabulary, self.hidden)}, axis=0, stage="last")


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
    """Llama 3's rotary scaling: frequencies with few rotations in the trained length are divided by `factor`."""

    factor: float
    trained_length: int
    low_rotations: float
    high_rotations: float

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
    rope_scaling: RopeScaling | None = field(default=None, kw_only=True)
    video: VideoTokens | None = field(default=None, kw_only=True)
    """None for a model that takes no video."""
    deepstack: tuple[int, ...] = field(default=(), kw_only=True)
    """The tower blocks whose outputs are added after the decoder's first layers, one after each."""

    image_encoder: ClassVar[str]
    """`module:class` of the family's `ImageEncoder`; a name, because that module imports Megatron."""
    hf_head: ClassVar[str] = HF_HEAD
    hf_renames: ClassVar[Mapping[str, str]] = {}
    """Prefixes that some transformers versions write, and the published ones for them."""
    hf_unused: ClassVar[tuple[str, ...]] = ()
    """Prefixes of published tensors that neither transformers nor the engine runs. They are not read or exported."""
    hf_experts: ClassVar[Literal["separate", "fused", "fused_transposed"]] = "separate"
    """How the published files hold a layer's experts, and so an export does. All three layouts are read."""

    @classmethod
    @abstractmethod
    def from_hf(cls, config: Mapping[str, Any]) -> Self: ...

    @abstractmethod
    def list_weights(self) -> Iterator[Weight]: ...

    @abstractmethod
    def image_format(self, processor: Any, settings: DataSettings) -> "ImageFormat": ...

    @property
    def feature_ids(self) -> tuple[int, ...]:
        """The tokens that the tower's features replace."""
        return (self.image_token_id, self.video.pad) if self.video else (self.image_token_id,)

    def positions(self, prompt: Prompt) -> np.ndarray:
        """[3, P]. Plain 1-D positions are three equal axes."""
        return np.tile(np.arange(len(prompt.token_ids)), (3, 1))

    @property
    def rotary_axes(self) -> tuple[int, ...]:
        """The position axis that each rotary frequency follows."""
        return tuple(axis for axis, count in enumerate(self.mrope_section) for _ in range(count))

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
