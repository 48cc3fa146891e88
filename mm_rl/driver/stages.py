"""A whole recipe: one run, or its stages in turn."""

from dataclasses import replace
from pathlib import Path

from mm_rl.checkpoint.run_folder import checkpoints_in
from mm_rl.cluster.ray_cluster import ray_cluster
from mm_rl.config.schema import Config
from mm_rl.driver.job import RunResult, check_stage, run_stage
from mm_rl.driver.stop_signals import StopSignals
from mm_rl.errors import InputError
from mm_rl.platform.stack import check_installed


def train(config: Config) -> RunResult:
    """Train, or resume the run found in the recipe's `save` folder. Raises `InputError` or `RunError`."""
    check_installed()
    return _train_chain(config) if config.stages else run_stage(config, StopSignals())


def _train_chain(config: Config) -> RunResult:
    """The result is the last training stage's, unless one is cut short."""
    for name, stage in config.stages.items():
        try:
            check_stage(stage, lambda _: None)
        except InputError as error:
            raise InputError(f"In the stage {name}: {error}") from None
    result, trained = None, [stage for stage in config.stages.values() if stage.run.stage != "eval"]
    begun = [number for number, stage in enumerate(trained) if checkpoints_in(Path(stage.run.folder).expanduser())]
    signals = StopSignals()
    with ray_cluster():
        for number, (name, stage) in enumerate(config.stages.items(), start=1):
            print(f"Stage {number} of {len(config.stages)}: {name}", flush=True)
            if stage in trained[: max(begun, default=0)] and Path(stage.run.folder, "hf").expanduser().is_dir():
                print("It is left as it is, since a later stage has begun from its weights.")
                continue
            own = run_stage(stage, signals)
            # A signal in a stage's last iteration lets that stage finish.
            if own.ending == "interrupted" or (signals() and number < len(config.stages)):
                return replace(own, ending="interrupted")
            result = result if result and stage.run.stage == "eval" else own
    assert result is not None
    return result
