from collections.abc import Callable
from typing import TYPE_CHECKING

import typer

from mm_rl.cli.arguments import Overrides, Recipe
from mm_rl.platform.stack import check_installed

if TYPE_CHECKING:
    from mm_rl.config.schema import Config


def command(recipe: Recipe, overrides: Overrides = None) -> None:
    """Train, or resume the run found in actor_config.save."""
    from mm_rl.config.loading import load_config

    run_on_this_node(load_config(recipe, overrides or ()))


def run_on_this_node(config: "Config", prepare: Callable[[], None] = lambda: None) -> None:
    check_installed()
    prepare()
    from mm_rl.cluster.ray_cluster import Launch, join_cluster

    launch = Launch.from_environment()
    if launch.node_rank:
        print(f"Node {launch.node_rank} is joining {launch.host}:{launch.port}. Node 0 shows the run.", flush=True)
        join_cluster(launch)
        return
    from mm_rl.driver.stages import train

    if train(config).ending == "interrupted":
        # Not 0, so that a script does not go on as if the run were complete.
        raise typer.Exit(130)
