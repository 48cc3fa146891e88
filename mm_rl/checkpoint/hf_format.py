"""Hugging Face folders of safetensors."""

from collections.abc import Iterable
from pathlib import Path

from torch import Tensor

from mm_rl.checkpoint.disk import write_json
from mm_rl.checkpoint.source import WeightSource, check_names, wrong_shape
from mm_rl.checkpoint.tensor_files import open_tensors, write_tensors
from mm_rl.models.architecture import Architecture
from mm_rl.models.families import read_json
from mm_rl.models.weight_map import Weight

INDEX, SINGLE_FILE = "model.safetensors.index.json", "model.safetensors"
_FILE_BYTES = 2**30


class HfWeights(WeightSource):
    def __init__(self, folder: Path, model: Architecture) -> None:
        single = (folder / SINGLE_FILE).exists()
        files = [SINGLE_FILE] if single else sorted(set(read_json(folder / INDEX).get("weight_map", {}).values()))
        expected = {name: shape for weight in model.weights for name, shape in weight.hf.items()}
        self._places: dict[str, tuple[Path, str]] = {}
        for path in (folder / name for name in files):
            with open_tensors(path) as file:
                for stored in file.keys():  # noqa: SIM118 - not a dict
                    name = _published_name(stored, model)
                    if name.endswith("inv_freq") or (model.tied and name == "lm_head.weight"):
                        continue
                    shape = tuple(file.get_slice(stored).get_shape())
                    if shape != expected.get(name, shape):
                        raise wrong_shape(folder, stored, shape, expected[name])
                    self._places[name] = (path, stored)
        check_names(folder, self._places, expected)

    def read(self, weight: Weight) -> list[Tensor]:
        tensors = []
        for path, stored in (self._places[name] for name in weight.hf):
            with open_tensors(path) as file:
                tensors.append(file.get_tensor(stored))
        return tensors


def _published_name(name: str, model: Architecture) -> str:
    for prefix, published in model.hf_renames.items():
        if name.startswith(prefix):
            return published + name.removeprefix(prefix)
    return name


def write_hf_weights(tensors: Iterable[tuple[str, Tensor]], folder: Path, file_bytes: int = _FILE_BYTES) -> None:
    """Holds one output file's tensors at a time."""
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
