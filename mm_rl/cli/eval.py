import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from mm_rl.cli.arguments import AsJson, Overrides
from mm_rl.platform.stack import check_installed
from mm_rl.reporting.terminal import printable


def command(
    model: Annotated[
        str, typer.Argument(help="A run, one of its checkpoints, a Megatron or HF folder, or a hub name.")
    ],
    overrides: Overrides = None,
    data: Annotated[list[str] | None, typer.Option(help="A file to score; repeatable. Default: the recipe's.")] = None,
    config: Annotated[Path | None, typer.Option(help="A recipe. Default: that of MODEL's run, if it has one.")] = None,
    verifier: Annotated[str | None, typer.Option(help="The verifier. Default: the recipe's.")] = None,
    samples: Annotated[int | None, typer.Option("--samples", "-k", min=1, help="Also give avg@k and pass@k.")] = None,
    as_json: AsJson = False,
) -> None:
    """Score a model: greedy accuracy, avg@k and pass@k, each with a 95% interval."""
    check_installed()
    from mm_rl.checkpoint.run_folder import weights_in
    from mm_rl.config.evaluating import evaluation_config
    from mm_rl.config.files import read_mapping
    from mm_rl.driver.evaluation import evaluate
    from mm_rl.driver.inherited_recipe import inherited_recipe
    from mm_rl.models.assets import find_folder

    weights = weights_in(find_folder(model, "MODEL", weights=True))
    recipe = read_mapping(config, "recipe") if config else inherited_recipe(model, weights)
    settings = evaluation_config(recipe, weights, data or [], verifier, overrides or [])
    result = evaluate(settings, samples, lambda text: print(f"warning: {printable(text)}", file=sys.stderr))
    if as_json:
        print(json.dumps(result, indent=1))
        return
    # A part that is all of the rows would only repeat the first line.
    parts = {name: part for name, part in result["parts"].items() if part["questions"] < result["questions"]}
    for name, part in {"all": result, **parts}.items():
        print(printable(f"{name}: {part['questions']} questions, {_figures(part)}"))
    print(
        f"{result['skipped_rows']} rows skipped, {result['timeouts']} grading time-outs, "
        f"{result['errors']} grading errors"
    )


def _figures(part: dict[str, Any]) -> str:
    estimates = {name: value for name, value in part.items() if name == "accuracy" or "@" in name}
    return ", ".join(f"{name} {e['value']:.1%} ({e['low']:.1%} to {e['high']:.1%})" for name, e in estimates.items())
