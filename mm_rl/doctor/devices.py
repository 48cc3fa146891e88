"""Starts workers as a run does, and checks their devices."""

import functools
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from mm_rl.cluster.process import WorkerProcess
from mm_rl.cluster.ray_cluster import ray_cluster
from mm_rl.config.files import read_mapping
from mm_rl.config.loading import build_config
from mm_rl.config.schema import Config
from mm_rl.config.settings.layout import DisaggregationSettings, LayoutSettings
from mm_rl.config.settings.learning import BatchSettings
from mm_rl.config.settings.run import RunSettings
from mm_rl.doctor import probes
from mm_rl.doctor.cycle import Cycle, write_inputs
from mm_rl.doctor.installation import Finding, check_device_mask
from mm_rl.driver.preflight import RunContext, check_inputs
from mm_rl.driver.startup import Processes, launch
from mm_rl.errors import InputError, RunError, SelfCheckError
from mm_rl.platform.accelerator import Accelerator
from mm_rl.platform.detect import current_platform


def doctor_recipe(folder: Path, ranks: int, overrides: Sequence[str] = ()) -> Config:
    """The doctor's recipe. Writes its model and data into `folder`."""
    recipe = read_mapping(str(Path(__file__).with_name("recipe.yaml")), "recipe")
    changes = {
        RunSettings.key_of("folder"): str(folder),
        LayoutSettings.key_of("ranks"): ranks,
        DisaggregationSettings.key_of("colocated"): True,
        # A prompt for every engine.
        BatchSettings.key_of("prompts_per_round"): max(ranks, 4),
    }
    config = build_config(recipe, overrides, changes=changes)
    paths = [config.model.weights, *(file.path for file in config.data.files)]
    if paths != [f"{folder}/model", f"{folder}/images.parquet"]:
        raise InputError("The doctor brings its own model and data. Leave out the keys that name files.")
    write_inputs(config)
    return config


def check_devices(overrides: Sequence[str]) -> Iterator[Finding]:
    # This node alone, also from a shell that is set up for a cluster.
    for name in ("NNODES", "NODE_RANK", "RAY_ADDRESS"):
        os.environ.pop(name, None)
    platform, ranks = current_platform(), 2
    if isinstance(platform, Accelerator):
        ranks = platform.device_count()
        yield (mask := check_device_mask(platform.device_mask, os.environ, ranks))
        if mask.status == "FAIL":
            return
    folder, keep_logs = Path(tempfile.mkdtemp(prefix="mm_rl_doctor_")), False
    try:
        config = doctor_recipe(folder, ranks, overrides)
        warnings: list[str] = []
        context = check_inputs(config, warnings.append)
        yield from (Finding("note", "recipe", warning) for warning in warnings)
        try:
            with ray_cluster(), launch(context, folder / "logs") as (processes, _):
                yield Finding("ok", "workers", f"{config.layout.ranks} started")
                for finding in check_workers(processes, context):
                    keep_logs |= finding.status == "FAIL"
                    yield finding
        except (InputError, RunError) as error:
            keep_logs = True
            yield Finding("FAIL", "workers", str(error))
        if keep_logs:
            yield Finding("note", "logs", f"are kept in {folder / 'logs'}")
    finally:
        if not keep_logs:
            shutil.rmtree(folder)


def check_workers(processes: Processes, context: RunContext) -> Iterator[Finding]:
    def everywhere(probe: Callable[[WorkerProcess], str | None]) -> str | None:
        return processes.call(probe).result(starting=True)[0]

    cycle = Cycle(processes, context)
    # Subject, check, whether the ranks talk in it, and why it may have nothing to check.
    checks: list[tuple[str, Callable[[], str | None], bool, str]] = [
        ("attention", functools.partial(everywhere, probes.attention), False, ""),
        ("fused kernels", functools.partial(everywhere, probes.fused_kernels), False, "this platform has none"),
        ("offload", functools.partial(everywhere, probes.offload), False, ""),
        ("collectives", functools.partial(everywhere, probes.collectives), True, "there is one rank"),
        ("build", cycle.build, True, ""),
        ("sleep and wake", cycle.sleep_and_wake, True, ""),
        ("train and sync", cycle.train_and_sync, True, ""),
    ]
    blocked_by = None
    for subject, check, collective, nothing in checks:
        if blocked_by:
            yield Finding("skip", subject, f"needs {blocked_by}")
            continue
        try:
            text = check()
        except (InputError, RunError) as error:
            # Other ranks may be left waiting, or dead.
            blocked_by = subject if collective or not isinstance(error, SelfCheckError) else None
            yield Finding("FAIL", subject, str(error))
        else:
            yield Finding("ok", subject, text) if text else Finding("skip", subject, nothing)
    yield from (Finding("note", "fallback", warning) for warning in cycle.warnings)
