"""HF files that hold a layer's experts in two tensors. The weight map names each expert's matrices apart.

With E experts, hidden size H and an expert's width F, `gate_up_proj` is [E, 2F, H] with the gate first, and
`down_proj` is [E, H, F]. Some families' files have each matrix transposed.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from torch import Tensor

from mm_rl.models.architecture import Architecture
from mm_rl.models.weight_map import Shape

_SEPARATE = re.compile(r"(.+\.experts)\.(\d+)\.(gate|up|down)_proj\.weight")


@dataclass(frozen=True)
class Part:
    """The place of one expert's matrix in a fused tensor."""

    expert: int
    rows: slice
    transposed: bool

    @property
    def index(self) -> tuple[int | slice, ...]:
        return (self.expert, slice(None), self.rows) if self.transposed else (self.expert, self.rows)

    def oriented(self, matrix: Tensor) -> Tensor:
        """Turns the file's orientation into the weight map's, and back."""
        return matrix.T if self.transposed else matrix


@dataclass(frozen=True)
class FusedTensor:
    shape: Shape
    parts: dict[str, Part]
    """By the weight map's names."""


def fused_tensors(model: Architecture, transposed: bool) -> dict[str, FusedTensor]:
    """The tensors that hold the model's experts in a fused file, by name."""
    fused: dict[str, FusedTensor] = {}
    if experts := model.decoder.experts:
        for name, (rows, columns) in _expert_matrices(model):
            layer, expert, kind = name.groups()
            whole, height = ("down_proj", rows) if kind == "down" else ("gate_up_proj", 2 * rows)
            shape = (experts.count, columns, height) if transposed else (experts.count, height, columns)
            first = rows if kind == "up" else 0
            tensor = fused.setdefault(f"{layer}.{whole}", FusedTensor(shape, {}))
            tensor.parts[name[0]] = Part(int(expert), slice(first, first + rows), transposed)
    return fused


def stored_fused_tensors(model: Architecture, shapes: Mapping[str, Shape]) -> dict[str, FusedTensor]:
    """The fused tensors among a file's, in the orientation that more of their shapes fit.

    One of a layer's two tensors may be square, but never both, so together they show the orientation.
    """

    def fitting(layout: dict[str, FusedTensor]) -> int:
        return sum(shapes.get(name) == tensor.shape for name, tensor in layout.items())

    layout = max((fused_tensors(model, transposed) for transposed in (False, True)), key=fitting)
    return {name: tensor for name, tensor in layout.items() if name in shapes}


def with_published_experts(tensors: Iterable[tuple[str, Tensor]], model: Architecture) -> Iterator[tuple[str, Tensor]]:
    """The tensors with the experts as the family's files hold them. A fused tensor follows its last part."""
    layout = {} if model.hf_experts == "separate" else fused_tensors(model, model.hf_experts == "fused_transposed")
    whole_of = {part: whole for whole, fused in layout.items() for part in fused.parts}
    unfinished: dict[str, Tensor] = {}
    for name, tensor in tensors:
        if (whole := whole_of.get(name)) is None:
            yield name, tensor
            continue
        if whole not in unfinished:
            unfinished[whole] = tensor.new_empty(layout[whole].shape)
        part = layout[whole].parts.pop(name)
        unfinished[whole][part.index] = part.oriented(tensor)
        if not layout[whole].parts:
            yield whole, unfinished.pop(whole)


def _expert_matrices(model: Architecture) -> Iterator[tuple[re.Match[str], Shape]]:
    for weight in model.weights:
        yield from ((match, shape) for name, shape in weight.hf.items() if (match := _SEPARATE.fullmatch(name)))
