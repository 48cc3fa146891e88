"""The sizes of gated delta net layers, and their entries in the weight map."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from mm_rl.models.weight_map import Weight, linear


@dataclass(frozen=True)
class DeltaNet:
    """Takes the place of attention in some layers. It keeps a state of a fixed size, and no keys and values."""

    layers: tuple[int, ...]
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int
    """The tokens that its convolution spans."""

    @property
    def convolved(self) -> tuple[int, int, int]:
        """The channels of the queries, keys and values."""
        keys = self.key_heads * self.key_dim
        return keys, keys, self.value_heads * self.value_dim

    @property
    def projected(self) -> tuple[int, ...]:
        """The input projection's outputs: the convolved ones, the output's gate z, and the inputs of beta and g."""
        return *self.convolved, self.value_heads * self.value_dim, self.value_heads, self.value_heads

    @property
    def state_size(self) -> int:
        return self.value_heads * self.key_dim * self.value_dim

    def weights(self, name: str, hf: str, hidden: int) -> Iterator[Weight]:
        channels, values = sum(self.convolved), self.convolved[2]
        rows = zip(("qkv", "z", "b", "a"), (channels, *self.projected[3:]), strict=True)
        (in_proj,) = linear(f"{name}.in_proj", {f"{hf}.in_proj_{part}": n for part, n in rows}, hidden, 0, bias=False)
        yield replace(in_proj, sections=self.convolved)
        kernel = {f"{hf}.conv1d.weight": (channels, 1, self.taps)}
        yield Weight(f"{name}.conv1d.weight", kernel, axis=0, sections=self.convolved)
        for vector in ("dt_bias", "A_log"):
            yield Weight(f"{name}.{vector}", {f"{hf}.{vector}": (self.value_heads,)}, axis=0)
        yield Weight(f"{name}.norm.weight", {f"{hf}.norm.weight": (self.value_dim,)})
        yield from linear(f"{name}.out_proj", {f"{hf}.out_proj": hidden}, values, 1, bias=False)
