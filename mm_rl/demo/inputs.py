"""The folder in which a demo keeps its model and data."""

from collections.abc import Callable
from pathlib import Path

import torch
from transformers.utils import logging

from mm_rl.checkpoint.run_folder import claim_run_folder
from mm_rl.config.schema import Config
from mm_rl.files import new_folder


def prepare_inputs(config: Config, write: Callable[[Path], None]) -> None:
    """Write the data and the model that the demo's recipe names, unless they are there."""
    with claim_run_folder(Path(config.run.folder).expanduser()) as run:
        if (run.path / "demo").exists():
            return
        print("Making the task's rows, and warming up a tiny random Qwen2.5-VL.", flush=True)
        logging.disable_progress_bar()
        logging.set_verbosity_error()
        with new_folder(run.path / "demo") as folder, torch.random.fork_rng(devices=[]):
            write(folder)
