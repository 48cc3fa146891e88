"""The HF folders, one per version, from which the servers read their weights."""

import contextlib
import fcntl
import re
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import IO

import torch
from torch import Tensor

from mm_rl.checkpoint.convert import copy_companions
from mm_rl.checkpoint.hf_format import write_hf_weights
from mm_rl.config.files import user_path
from mm_rl.config.roles import RolloutConfig
from mm_rl.errors import RunError
from mm_rl.files import UNFINISHED, new_folder, remove_folder, write_json
from mm_rl.models.assets import Assets

RECORD = "mm_rl_version.json"
# Ordered by a serial number, because versions start again when a run resumes.
_NAME = r"(\d{6,})_version_\d+"
_LEFTOVER = rf"{_NAME}(\.old)?{re.escape(UNFINISHED)}"


def weights_root(config: RolloutConfig) -> Path:
    given = config.servers.weights_folder
    return (user_path(given) if given else config.run_folder / "weights").absolute()


def write_version(tensors: Iterable[tuple[str, Tensor]], config: RolloutConfig, assets: Assets, version: int) -> Path:
    root, dtype = weights_root(config), getattr(torch, config.dtype)
    try:
        root.mkdir(parents=True, exist_ok=True)
        for path in root.iterdir():
            if re.fullmatch(_LEFTOVER, path.name):
                shutil.rmtree(path, ignore_errors=True)
        earlier = _numbered(root)
        folder = root / f"{earlier[-1][0] + 1 if earlier else 0:06d}_version_{version}"
        with new_folder(folder) as draft:
            write_hf_weights(((name, tensor.to("cpu", dtype)) for name, tensor in tensors), draft)
            copy_companions(assets, draft)
            write_json(draft / RECORD, {"version": version})
        ours = [path for _, path in _numbered(root) if (path / RECORD).is_file()]
        for path in ours[: -config.servers.keep_weights]:
            # Those after a held one stay too: the engine may be about to load one of them.
            if _is_held(path):
                break
            remove_folder(path)
    except OSError as error:
        key = config.servers.key_of("weights_folder")
        raise RunError(f"Cannot write weights to {root}: {error}. Make room there, or set {key}.") from None
    return folder


def hold(folder: Path) -> IO[bytes]:
    """Keeps the folder from being pruned until the result is closed or this process ends."""
    try:
        record = (folder / RECORD).open("rb")
    except OSError as error:
        raise RunError(
            f"Cannot read {folder} on the rollout worker's node: {error.strerror}. "
            "Put generate_config.weights_dir on storage that all nodes and servers share."
        ) from None
    with contextlib.suppress(OSError):  # Some network file systems have no locks.
        fcntl.flock(record, fcntl.LOCK_SH)
    return record


def _is_held(folder: Path) -> bool:
    with (folder / RECORD).open("r+b") as record:
        try:
            fcntl.flock(record, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
    return False


def _numbered(root: Path) -> list[tuple[int, Path]]:
    return sorted((int(match[1]), path) for path in root.iterdir() if (match := re.fullmatch(_NAME, path.name)))
