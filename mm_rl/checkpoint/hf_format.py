"""Hugging Face folders of safetensors."""

from collections.abc import Iterable
from pathlib import Path

from torch import Tensor

from mm_rl.checkpoint.fused_experts import Part, stored_fused_tensors
from mm_rl.checkpoint.source import (
    TIED_ROWS,
    WeightSource,
    check_names,
    check_tied,
    open_tensors,
    write_tensors,
    wrong_shape,
)
from mm_rl.errors import InputError
from mm_rl.files import write_json
from mm_rl.models.architecture import Architecture
from mm_rl.models.families import read_json
from mm_rl.models.weight_map import EMBEDDING, Shape, Weight

INDEX, SINGLE_FILE = "model.safetensors.index.json", "model.safetensors"
_FILE_BYTES = 2**30


class HfWeights(WeightSource):
    def __init__(self, folder: Path, model: Architecture) -> None:
        expected = {name: shape for weight in model.weights for name, shape in weight.hf.items()}
        self._places: dict[str, tuple[Path, str]] = {}
        shapes: dict[str, Shape] = {}
        for path in _weight_files(folder):
            with open_tensors(path) as file:
                for stored in file.keys():  # noqa: SIM118 - not a dict
                    name = _published_name(stored, model)
                    if name.endswith("inv_freq") or name.startswith(model.hf_unused):
                        continue
                    shapes[name], self._places[name] = tuple(file.get_slice(stored).get_shape()), (path, stored)
        fused = stored_fused_tensors(model, shapes)
        self._parts: dict[str, tuple[str, Part]] = {
            name: (whole, part) for whole, tensor in fused.items() for name, part in tensor.parts.items()
        }
        expected = {name: shape for name, shape in expected.items() if name not in self._parts}
        expected |= {name: tensor.shape for name, tensor in fused.items()}
        for name, shape in shapes.items():
            if shape != expected.get(name, shape):
                raise wrong_shape(folder, self._places[name][1], shape, expected[name])
        tied_copy = self._places.pop(model.hf_head, None) if model.tied else None
        check_names(folder, self._places, expected)
        if tied_copy:
            (embedding,) = next(weight.hf for weight in model.weights if weight.name == EMBEDDING)
            check_tied(folder, _first_rows(*self._places[embedding]), _first_rows(*tied_copy))

    def read(self, weight: Weight) -> list[Tensor]:
        return [self._read(name) for name in weight.hf]

    def _read(self, name: str) -> Tensor:
        whole, part = self._parts.get(name, (name, None))
        path, stored = self._places[whole]
        with open_tensors(path) as file:
            if part is None:
                return file.get_tensor(stored)
            return part.oriented(file.get_slice(stored)[part.index]).contiguous()


def _weight_files(folder: Path) -> list[Path]:
    if (folder / SINGLE_FILE).exists():
        return [folder / SINGLE_FILE]
    file_of = read_json(folder / INDEX).get("weight_map")
    if not isinstance(file_of, dict):
        raise InputError(f"{folder / INDEX} has no weight_map. Restore the file.")
    return sorted({folder / str(name) for name in file_of.values()})


def _first_rows(path: Path, name: str) -> Tensor:
    with open_tensors(path) as file:
        return file.get_tensor(name)[:TIED_ROWS]


def _published_name(name: str, model: Architecture) -> str:
    for prefix, published in model.hf_renames.items():
        if name.startswith(prefix):
            return published + name.removeprefix(prefix)
    return name


def write_hf_weights(tensors: Iterable[tuple[str, Tensor]], folder: Path, file_bytes: int = _FILE_BYTES) -> None:
    """Write the tensors as safetensors files, holding one file's tensors in memory at a time."""
    held: dict[str, Tensor] = {}
    written: list[list[str]] = []
    total = 0

    def write_held() -> None:
        write_tensors(held, folder / f"{len(written)}.safetensors")
        written.append(list(held))
        held.clear()

    for name, tensor in tensors:
        if held and sum(other.nbytes for other in held.values()) + tensor.nbytes > file_bytes:
            write_held()
        # A copy, because the parts of a fused weight are views of one storage.
        held[name] = tensor.contiguous().clone()
        total += tensor.nbytes
    write_held()

    if len(written) == 1:
        (folder / "0.safetensors").rename(folder / SINGLE_FILE)
        return
    file_of: dict[str, str] = {}
    for number, names in enumerate(written):
        final = f"model-{number + 1:05d}-of-{len(written):05d}.safetensors"
        (folder / f"{number}.safetensors").rename(folder / final)
        file_of |= dict.fromkeys(names, final)
    write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": file_of})
