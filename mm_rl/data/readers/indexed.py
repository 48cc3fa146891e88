"""MindSpeed's tokenised prompts and labels, in Megatron's indexed `.bin` and `.idx` files."""

import re
import struct
from pathlib import Path
from typing import Any

import numpy as np

from mm_rl.config.settings.data import DataSettings
from mm_rl.data.row import MAX_ROW_BYTES, ROW_TOO_LARGE, Row
from mm_rl.errors import InputError, RowError

_HEADER = struct.Struct("<9sQBQQ")
_MAGIC = b"MMIDIDX\0\0"
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_FILE_END = re.compile(r"_packed_(?:input_ids|labels|attention_mask)_document(?:\.bin|\.idx)?$")
_ADVICE = "Run the preprocessing again."


def indexed_prefix(path: str) -> str | None:
    """The prefix, given it or any one of its files."""
    prefix = _FILE_END.sub("", path)
    ends = (f"{key}_document.{suffix}" for key in ("input_ids", "labels") for suffix in ("idx", "bin"))
    return prefix if any(Path(f"{prefix}_packed_{end}").exists() for end in ends) else None


class IndexedRows:
    def __init__(self, prefix: str, settings: DataSettings, tokenizer: Any) -> None:
        if tokenizer is None:
            raise InputError(f"{prefix} holds token ids. Give the model whose tokenizer wrote them (--model DIR).")
        for field in ("columns", "prompt_template", *(() if settings.decode_ids else ("system_prompt",))):
            if getattr(settings, field):
                raise InputError(
                    f"{prefix} holds finished prompts, so {DataSettings.key_of(field)} cannot apply. "
                    "Remove that key, or train on the file that they were made from."
                )
        self._prefix, self._tokenizer, self._vocabulary = prefix, tokenizer, len(tokenizer)
        self._settings = settings
        self._prompts, self._labels = _Sequences(prefix, "input_ids"), _Sequences(prefix, "labels")
        if len(self._prompts) != len(self._labels):
            raise InputError(f"{prefix} has {len(self._prompts)} prompts but {len(self._labels)} labels. {_ADVICE}")

    def __len__(self) -> int:
        return len(self._prompts)

    def __getitem__(self, index: int) -> Row:
        index = range(len(self))[index]
        origin = f"{self._prefix}, row {index + 1}"
        prompt, label = self._prompts.read(index, origin), self._labels.read(index, origin)
        if stray := [token for token in prompt + label if not 0 <= token < self._vocabulary]:
            raise RowError(
                f"{origin}: the id {stray[0]} is not among the tokenizer's {self._vocabulary} tokens. "
                "Preprocess the data for RL, with this model's tokenizer."
            )
        answer = self._tokenizer.decode(label, skip_special_tokens=True, clean_up_tokenization_spaces=False).strip()
        if not prompt or not answer:
            raise RowError(f"{origin}: the {'answer' if prompt else 'prompt'} is empty. Remove the row at its source.")
        as_text, system = self._settings.decode_ids, self._settings.system_prompt
        text = self._tokenizer.decode(prompt, skip_special_tokens=as_text, clean_up_tokenization_spaces=False)
        messages = [*([{"role": "system", "content": system}] if system else []), {"role": "user", "content": text}]
        ids = None if as_text else prompt
        return Row(origin, messages, answer, data_source=Path(self._prefix).name, prompt_ids=ids, response=answer)


class _Sequences:
    def __init__(self, prefix: str, key: str) -> None:
        index, self._tokens = (Path(f"{prefix}_packed_{key}_document.{suffix}") for suffix in ("idx", "bin"))
        try:
            with index.open("rb") as file:
                magic, version, code, count, _ = _HEADER.unpack(file.read(_HEADER.size))
            if magic != _MAGIC or version != 1 or code not in _DTYPES or not count:
                raise ValueError("unknown header, or no rows")
            self._dtype = np.dtype(_DTYPES[code])
            self._lengths = np.memmap(index, "<i4", "r", _HEADER.size, (count,))
            self._offsets = np.memmap(index, "<i8", "r", _HEADER.size + 4 * count, (count,))
            self._size = self._tokens.stat().st_size
        except OSError as error:
            fix = "with labels in dataset_additional_keys" if key == "labels" else "or copy the file here"
            raise InputError(f"{error.filename}: {error.strerror}. Run the preprocessing again, {fix}.") from None
        except (struct.error, ValueError, OverflowError) as error:
            raise InputError(f"{index} is not a whole Megatron index of tokens ({error}). {_ADVICE}") from None
        if int(self._offsets[-1]) + int(self._lengths[-1]) * self._dtype.itemsize > self._size:
            raise InputError(f"{self._tokens} is shorter than its index says. {_ADVICE}")

    def __len__(self) -> int:
        return len(self._lengths)

    def read(self, index: int, origin: str) -> list[int]:
        start, length = int(self._offsets[index]), int(self._lengths[index])
        size = length * self._dtype.itemsize
        if min(start, size) < 0 or start + size > self._size:
            raise RowError(f"{origin}: its index entry points outside {self._tokens}. {_ADVICE}")
        if size > MAX_ROW_BYTES:
            raise RowError(f"{origin}: {ROW_TOO_LARGE}")
        return np.fromfile(self._tokens, self._dtype, length, offset=start).tolist()
