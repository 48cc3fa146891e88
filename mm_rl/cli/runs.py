"""The commands that start, score and show runs: `train`, `demo`, `eval`, `report` and `serve`."""

import importlib
import json
import os
import sys
import time
from collections.abc import Callable
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from mm_rl.cli.arguments import AsJson, Overrides, Recipe
from mm_rl.errors import InputError
from mm_rl.platform.stack import check_installed
from mm_rl.reporting.terminal import print_warning, printable

if TYPE_CHECKING:
    from mm_rl.config.schema import Config


def train_command(recipe: Recipe, overrides: Overrides = None) -> None:
    """Train, or resume the run found in actor_config.save."""
    from mm_rl.config.loading import load_config

    run_on_this_node(load_config(recipe, overrides or ()))


def run_on_this_node(config: "Config", prepare: Callable[[], None] = lambda: None) -> None:
    check_installed()
    prepare()
    from mm_rl.cluster.nodes import Launch
    from mm_rl.cluster.ray_cluster import join_cluster

    launch = Launch.from_environment()
    if launch.node_rank:
        print(f"Node {launch.node_rank} is joining {launch.host}:{launch.port}. Node 0 shows the run.", flush=True)
        stopped = join_cluster(launch)
    else:
        from mm_rl.driver.job import train

        stopped = train(config).ending == "interrupted"
    if stopped:
        # Not 0, so that a script does not go on as if the run were complete, and a scheduler starts it again.
        raise typer.Exit(130)


class Scenario(StrEnum):
    counting = "counting"
    tools = "tools"
    game = "game"
    video = "video"
    one_step_off = "one-step-off"


# The counting task, with one rank that trains and another that samples.
_ONE_STEP_OFF = (
    "actor_config.save=runs/demo_one_step_off",
    "actor_config.tensor_model_parallel_size=1",
    "rl_config.actor_resource.num_npus=1",
    "rl_config.use_integrated_worker=false",
    "rl_config.max_staleness=1",
)


def demo_command(
    overrides: Overrides = None, scenario: Annotated[Scenario, typer.Option(help="The task.")] = Scenario.counting
) -> None:
    """Build a tiny Qwen2.5-VL and a task for it, and train it. Needs no download."""
    from mm_rl import demo
    from mm_rl.config.loading import load_config

    task = {Scenario.tools: "closed_box", Scenario.game: "game", Scenario.video: "motion"}.get(scenario, "counting")
    changes = _ONE_STEP_OFF if scenario == Scenario.one_step_off else ()
    config = load_config(Path(demo.__file__).with_name(f"{task}.yaml"), [*changes, *(overrides or ())])

    def prepare() -> None:
        from mm_rl.demo.inputs import prepare_inputs

        prepare_inputs(config, importlib.import_module(f"mm_rl.demo.{task}").write_inputs)

    run_on_this_node(config, prepare)


def eval_command(
    model: Annotated[
        str, typer.Argument(help="A run, one of its checkpoints, a Megatron or HF folder, or a hub name.")
    ],
    overrides: Overrides = None,
    data: Annotated[list[str] | None, typer.Option(help="A file to score; repeatable. Default: the recipe's.")] = None,
    config: Annotated[Path | None, typer.Option(help="A recipe. Default: that of MODEL's run, if it has one.")] = None,
    verifier: Annotated[str | None, typer.Option(help="The verifier. Default: the recipe's.")] = None,
    samples: Annotated[
        int | None,
        typer.Option("--samples", "-k", min=1, help="Sample this many responses too, for avg@n, pass@k and maj@k."),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="A folder for the responses and their report. Default: a new one in runs/eval.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Score a model: greedy accuracy, avg@n, pass@k and maj@k, each with a 95% interval."""
    check_installed()
    from mm_rl.config.evaluating import evaluation_config
    from mm_rl.driver.evaluation import evaluate, weights_and_recipe
    from mm_rl.reporting.history import REPORT_FILE

    weights, recipe = weights_and_recipe(model, "MODEL", config)
    settings = evaluation_config(recipe, weights, data or [], verifier, overrides or [], samples)
    folder = (
        _checked_folder(out.expanduser())
        if out
        else Path("runs/eval", f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}")
    )
    result = evaluate(settings, folder, print_warning)
    if (folder / REPORT_FILE).exists():
        print(printable(f"The responses and their report are in {folder}."), file=sys.stderr)
    if as_json:
        print(json.dumps(result, indent=1))
        return
    # A part that is all of the rows would only repeat the first line.
    parts = {name: part for name, part in result["parts"].items() if part["questions"] < result["questions"]}
    for name, part in {"all": result, **parts}.items():
        print(printable(f"{name}: {part['questions']} questions, {_figures(part)}"))
    print(
        f"{result['skipped_rows']} rows skipped, {result['timeouts']} reward time-outs, "
        f"{result['errors']} reward errors"
    )


def _checked_folder(folder: Path) -> Path:
    from mm_rl.reporting.history import METRICS_FILE

    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"--out: cannot make the folder {folder}: {error.strerror}.") from None
    if not os.access(folder, os.W_OK):
        raise InputError(f"--out: cannot write to {folder}.")
    if (folder / METRICS_FILE).exists():
        raise InputError(f"--out: {folder} holds a run, which has its own report. Give another folder.")
    return folder


def _figures(part: dict[str, Any]) -> str:
    estimates = {name: value for name, value in part.items() if name == "accuracy" or "@" in name}
    return ", ".join(f"{name} {e['value']:.1%} ({e['low']:.1%} to {e['high']:.1%})" for name, e in estimates.items())


def report_command(
    folder: Annotated[
        Path, typer.Argument(metavar="RUN_FOLDER", help="A run's folder, finished or not, or an evaluation's.")
    ],
) -> None:
    """Write a run's report.html and print its path."""
    try:
        from mm_rl.reporting.report import write_report

        path = write_report(folder)
    except ModuleNotFoundError as error:
        raise InputError(f"The report needs {error.name}, which is not installed. Run `mm-rl setup`.") from error
    except OSError as error:
        cure = "Check its permissions and free space"
        raise InputError(f"Cannot write the report in {folder}: {error.strerror}. {cure}.") from error
    print(printable(str(path)))


def serve_command(
    host: Annotated[str, typer.Option(help="Any but a loopback address needs a token in MM_RL_TOKEN.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8642,
    folder: Annotated[Path, typer.Option(help="Where the service keeps its runs.")] = Path("runs/service"),
    max_runs: Annotated[int, typer.Option(min=1, help="Runs that may be active at once.")] = 1,
) -> None:
    """Serve an HTTP API that starts, pauses, resumes, cancels and inspects runs, and invokes an agent."""
    check_installed()
    from mm_rl.service.agent import AgentHost
    from mm_rl.service.api import serve
    from mm_rl.service.runs import Runs

    serve(host, port, Runs(folder.expanduser(), max_runs), AgentHost())
