"""A run's folder: its lock, its checkpoints and its export."""

import contextlib
import fcntl
import re
import shutil
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mm_rl.checkpoint.adapters import write_peft_adapter
from mm_rl.checkpoint.convert import EXPORT_RECORD, copy_companions, write_hf
from mm_rl.checkpoint.run_format import FORMAT_VERSION, MANIFEST, RunCheckpoint, check_version, read_manifest
from mm_rl.config.loading import as_literal
from mm_rl.errors import InputError
from mm_rl.files import UNFINISHED, new_folder, remove_folder, write_json
from mm_rl.models.assets import Assets
from mm_rl.models.families import read_architecture, read_json

RUN_RECORD, ASSETS = "run.json", "assets"
_OWN_NAMES = (
    "iter_*",
    "hf",
    "adapter",
    ASSETS,
    "metrics.jsonl",
    "config.yaml",
    "rollouts",
    "validation/iter_*",
    "report.html",
)


def checkpoints_in(folder: Path) -> dict[int, Path]:
    """A run's checkpoints by iteration, oldest first. A checkpoint gets its name only when it is whole."""
    found = (path for path in folder.glob("iter_*") if re.fullmatch(r"iter_\d{7,}", path.name))
    return dict(sorted((int(path.name.removeprefix("iter_")), path) for path in found))


def weights_in(folder: Path) -> Path:
    """The folder that holds the weights: for a run folder, its newest checkpoint."""
    if not (folder / RUN_RECORD).exists():
        inner = sorted(str(path.parent) for path in folder.glob(f"*/{RUN_RECORD}"))
        if inner and not any(folder.glob("*.json")):
            raise InputError(f"{folder} holds several runs or stages. Give one of them: {', '.join(inner[:5])}.")
        return folder
    if not (checkpoints := checkpoints_in(folder)):
        raise InputError(f"The run in {folder} has no checkpoint yet.")
    return checkpoints[max(checkpoints)]


def recipe_of(weights: Path) -> dict[str, Any]:
    """The recipe that trained a checkpoint or a run's export; empty for other weights."""
    if (weights / MANIFEST).exists():
        return dict(as_literal(read_manifest(weights).recipe))
    if (weights / EXPORT_RECORD).exists():
        return dict(as_literal(read_json(weights / EXPORT_RECORD)["recipe"]))
    return {}


@dataclass(frozen=True)
class RunFolder:
    path: Path
    run_id: str

    def checkpoint(self, iteration: int) -> Path:
        return self.path / f"iter_{iteration:07d}"

    def latest(self) -> Path | None:
        return next(reversed(checkpoints_in(self.path).values()), None)

    def keep_assets(self, assets: Assets) -> None:
        """Copy config, tokenizer and processor, since another run may prune the checkpoint that they came from."""
        with new_folder(self.path / ASSETS) as draft:
            copy_companions(assets, draft)

    def remove_unfinished(self) -> None:
        """Removes what killed writers left."""
        for pattern in ("iter_*", "hf*", "adapter*"):
            for unfinished in self.path.glob(pattern + UNFINISHED):
                shutil.rmtree(unfinished, ignore_errors=True)

    def prune(self, keep_last: int, also: int | None) -> None:
        for iteration, path in list(checkpoints_in(self.path).items())[: -keep_last or 0]:
            if iteration != also:
                remove_folder(path)

    def export(self, iteration: int) -> Path:
        """Write a checkpoint as `hf/`, and its adapters as `adapter/`, unless they are there already."""
        target, checkpoint = self.path / "hf", self.checkpoint(iteration)
        manifest = read_manifest(checkpoint)
        record = {"format_version": FORMAT_VERSION, "iteration": iteration, "recipe": manifest.recipe}
        if not (target / EXPORT_RECORD).exists() or read_json(target / EXPORT_RECORD) != record:
            if manifest.adapters:
                # A folder of its own: transformers would load an adapter found in hf/ on top of the merged weights.
                with new_folder(self.path / "adapter") as draft:
                    model = read_architecture(checkpoint)
                    write_peft_adapter(RunCheckpoint(checkpoint, model), model, draft)
            with new_folder(target) as draft:
                write_hf(checkpoint, Assets(checkpoint, checkpoint), draft)
                write_json(draft / EXPORT_RECORD, record)
        return target


@contextlib.contextmanager
def claim_run_folder(path: Path) -> Iterator[RunFolder]:
    """Lock the folder. The system releases the lock when this process ends, however it ends."""
    if not (path / RUN_RECORD).exists() and (foreign := [found for name in _OWN_NAMES for found in path.glob(name)]):
        raise InputError(
            f"{path} holds {foreign[0].name} but is not an mm_rl run, so it is left alone. Set actor_config.save to "
            "another folder; to start from weights in this one, name them in actor_config.load."
        )
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock = (path / ".lock").open("a")
    except OSError as error:
        raise InputError(f"Cannot write to {path}: {error.strerror}. Correct actor_config.save.") from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(
                f"Another run is using {path}. Stop it, or set actor_config.save to another folder."
            ) from None
        if not (path / RUN_RECORD).exists():
            write_json(path / RUN_RECORD, {"format_version": FORMAT_VERSION, "run_id": uuid.uuid4().hex})
        record = read_json(path / RUN_RECORD)
        check_version(path / RUN_RECORD, record)
        folder = RunFolder(path, record["run_id"])
        folder.remove_unfinished()
        yield folder
