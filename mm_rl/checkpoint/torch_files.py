"""Reading `torch.save` files without running their code or loading them whole.

`torch.load(weights_only=True)` refuses a file that holds Megatron's pickled `args`. Here every name
that a pickle asks for, other than a tensor's own, becomes an inert placeholder: nothing is imported.
"""

import collections
import pickle
import struct
import zipfile
import zlib
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch

from mm_rl.errors import InputError

_DTYPES = {
    "FloatStorage": torch.float32,
    "BFloat16Storage": torch.bfloat16,
    "HalfStorage": torch.float16,
    "DoubleStorage": torch.float64,
}


class StoredTensor(NamedTuple):
    """Where a tensor lies in its file. A tuple, so that a pickle cannot change it afterwards."""

    path: Path
    start: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    checksum: int = 0
    """The archive's CRC-32 where the tensor fills its storage, else 0."""

    @property
    def span(self) -> int:
        """The number of storage entries that the tensor spans. Megatron's parameters are views of one buffer."""
        return 1 + sum((size - 1) * step for size, step in zip(self.shape, self.stride, strict=True))

    def first_rows(self, count: int) -> "StoredTensor":
        return self._replace(shape=(min(count, self.shape[0]), *self.shape[1:]), checksum=0)

    def load(self) -> torch.Tensor:
        flat = torch.empty(self.span, dtype=self.dtype)
        buffer = flat.view(torch.uint8).numpy().data
        try:
            # Not through zipfile, which seeks by reading all that lies before.
            with self.path.open("rb") as file:
                file.seek(self.start)
                complete = file.readinto(buffer) == len(buffer)
        except OSError as error:
            raise InputError(f"Cannot read {self.path}: {error.strerror}. Restore the file.") from None
        if not complete or (self.checksum and zlib.crc32(buffer) != self.checksum):
            raise InputError(f"{self.path} is damaged: a tensor is cut short or fails its checksum. Restore the file.")
        return flat.as_strided(self.shape, self.stride)


class _Placeholder:
    """Takes whatever a pickle does to an object, and keeps none of it."""

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __call__(self, *_: Any, **__: Any) -> "_Placeholder":
        return self

    __setstate__ = __setitem__ = append = extend = add = __call__


class _Reader(pickle.Unpickler):
    def __init__(self, path: Path, file: BinaryIO, archive: zipfile.ZipFile) -> None:
        name = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
        super().__init__(archive.open(name))
        self._path, self._file, self._archive, self._root = path, file, archive, name.removesuffix("data.pkl")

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
        if not isinstance(dtype, torch.dtype) or 0 in shape:
            return None
        member = self._archive.getinfo(f"{self._root}data/{key}")
        if member.compress_type != zipfile.ZIP_STORED:
            raise ValueError("its tensors are compressed")
        # A member's header has 30 bytes, and ends with the lengths of two fields that follow it.
        self._file.seek(member.header_offset + 26)
        start = member.header_offset + 30 + sum(struct.unpack("<HH", self._file.read(4)))
        tensor = StoredTensor(self._path, start + offset * dtype.itemsize, dtype, tuple(shape), tuple(stride))
        if min(offset, *shape, *stride, 0) < 0 or (offset + tensor.span) * dtype.itemsize > member.file_size:
            raise ValueError("a tensor reaches beyond its storage")
        return tensor._replace(checksum=member.CRC) if tensor.span * dtype.itemsize == member.file_size else tensor


def read_torch_file(path: Path) -> Any:
    """The saved object, with a `StoredTensor` for each floating-point tensor."""
    try:
        with path.open("rb") as file, zipfile.ZipFile(path) as archive:
            return _Reader(path, file, archive).load()
    except Exception as error:  # A damaged pickle can raise anything.
        raise InputError(f"{path} is missing or not a torch.save file ({error!r}). Restore the file.") from None
