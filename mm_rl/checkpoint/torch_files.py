"""Reading `torch.save` files without running their code or loading them whole.

`torch.load(weights_only=True)` refuses a file that holds Megatron's pickled `args`. Here every name
that a pickle asks for, other than a tensor's own, becomes an inert placeholder: nothing is imported.
"""

import collections
import pickle
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from mm_rl.errors import InputError

_DTYPES = {
    "FloatStorage": torch.float32,
    "BFloat16Storage": torch.bfloat16,
    "HalfStorage": torch.float16,
    "DoubleStorage": torch.float64,
}


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    member: str
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]

    def load(self) -> torch.Tensor:
        # Only the span in use: Megatron's parameters are views of one large buffer.
        span = 1 + sum((size - 1) * step for size, step in zip(self.shape, self.stride, strict=True))
        try:
            with zipfile.ZipFile(self.path) as archive, archive.open(self.member) as stream:
                stream.seek(self.offset * self.dtype.itemsize)
                flat = torch.empty(span, dtype=self.dtype)
                buffer = flat.view(torch.uint8).numpy().data
                for start in range(0, len(buffer), 2**24):
                    buffer[start : start + 2**24] = stream.read(min(2**24, len(buffer) - start))
        except (OSError, zipfile.BadZipFile, KeyError, ValueError, EOFError) as error:
            raise InputError(f"{self.path} is damaged ({error}). Restore the file.") from None
        return flat.as_strided(self.shape, self.stride)


class _Placeholder:
    """Takes whatever a pickle does to an object, and keeps none of it."""

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __call__(self, *_: Any, **__: Any) -> "_Placeholder":
        return self

    __setstate__ = __setitem__ = append = extend = add = __call__


class _Reader(pickle.Unpickler):
    def __init__(self, path: Path, archive: zipfile.ZipFile) -> None:
        name = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
        super().__init__(archive.open(name))
        self._path, self._root = path, name.removesuffix("data.pkl")

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return collections.OrderedDict
            case "torch", _ if name in _DTYPES:
                return _DTYPES[name]
            case "torch._utils", "_rebuild_tensor_v2":
                return self._tensor
            case "torch._utils", "_rebuild_parameter" | "_rebuild_parameter_with_state":
                return lambda tensor, *_: tensor
            case "torch._tensor", "_rebuild_from_type_v2":
                return lambda rebuild, _, arguments, __: rebuild(*arguments)
            case "torch_npu.utils.storage", "_rebuild_npu_tensor":
                return self._tensor
        # A class of its own each time, since a pickle may set attributes on it.
        return type("Placeholder", (_Placeholder,), {})

    def persistent_load(self, pid: Any) -> Any:
        return pid

    def _tensor(self, storage: Any, offset: int, shape: Any, stride: Any, *_: Any) -> StoredTensor | None:
        _, dtype, key, *_ = storage
        if not isinstance(dtype, torch.dtype):
            return None
        return StoredTensor(self._path, f"{self._root}data/{key}", dtype, offset, tuple(shape), tuple(stride))


def read_torch_file(path: Path) -> Any:
    """The saved object, with a `StoredTensor` for each floating-point tensor."""
    try:
        with zipfile.ZipFile(path) as archive:
            return _Reader(path, archive).load()
    except Exception as error:  # A damaged pickle can raise anything.
        raise InputError(f"{path} is missing or not a torch.save file ({error!r}). Restore the file.") from None
