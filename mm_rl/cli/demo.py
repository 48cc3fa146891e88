from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from mm_rl.cli.arguments import Overrides
from mm_rl.cli.train import run_on_this_node


class Scenario(StrEnum):
    counting = "counting"


def command(
    overrides: Overrides = None, scenario: Annotated[Scenario, typer.Option(help="The task.")] = Scenario.counting
) -> None:
    """Build a tiny Qwen2.5-VL and a picture task, convert the model and train it. Needs no download."""
    from mm_rl import demo
    from mm_rl.config.loading import load_config

    config = load_config(Path(demo.__file__).with_name(f"{scenario}.yaml"), overrides or ())

    def prepare() -> None:
        from mm_rl.demo.counting import prepare_inputs

        prepare_inputs(config)

    run_on_this_node(config, prepare)
