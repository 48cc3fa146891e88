import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from mm_rl.errors import InputError, RunError
from mm_rl.platform.stack import check_installed
from mm_rl.reporting.terminal import printable


class Direction(StrEnum):
    hf_to_megatron = "hf-to-megatron"
    megatron_to_hf = "megatron-to-hf"
    reshard = "reshard"


def command(
    direction: Direction,
    source: Annotated[
        str, typer.Argument(metavar="SRC", help="An HF folder or hub name, a Megatron folder, or a run.")
    ],
    target: Annotated[Path, typer.Argument(metavar="DST", help="A new or empty folder.")],
    tp: Annotated[int, typer.Option(min=1, help="Tensor-parallel size of DST.")] = 1,
    pp: Annotated[int | None, typer.Option(min=1, help="Pipeline stages of DST.")] = None,
    pp_layers: Annotated[str | None, typer.Option(help="Decoder layers per stage, such as 12,16.")] = None,
    ep: Annotated[int, typer.Option(min=1, help="Expert-parallel size of DST.")] = 1,
    hf: Annotated[str | None, typer.Option(help="An HF folder with config and tokenizer, where SRC has none.")] = None,
) -> None:
    """Convert weights between Hugging Face and Megatron, or to another layout."""
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"{target} exists and is not an empty folder. Remove it, or choose another DST.")
    to_hf, counts = direction is Direction.megatron_to_hf, _counts(pp_layers)
    if to_hf and (tp > 1 or ep > 1 or pp or counts):
        raise InputError(
            "--ep, --tp, --pp and --pp-layers describe a Megatron DST. "
            "Leave them out: SRC's layout is read from its files."
        )
    check_installed()
    from mm_rl.checkpoint import convert
    from mm_rl.checkpoint.run_folder import weights_in
    from mm_rl.files import new_folder
    from mm_rl.models.assets import Assets, find_folder
    from mm_rl.planning.layout import check_stored_experts, check_tensor_parallel, split_layers
    from mm_rl.reporting.terminal import progress_bar

    weights = weights_in(find_folder(source, "SRC", weights=True))
    companions = find_folder(hf, "--hf", weights=False) if hf else weights
    assets = Assets(weights if (weights / "config.json").exists() else companions, companions)
    if not (assets.config_folder / "config.json").exists():
        raise InputError(f"{companions} has no config.json. Give the model's HF folder with --hf.")
    model = assets.architecture
    check_tensor_parallel(model, tp, "--tp")
    check_stored_experts(model, tp, ep)
    stages = split_layers(model, pp or len(counts or [1]), counts, "--pp-layers")

    try:
        with new_folder(target.resolve()) as draft, progress_bar("Converting", model.parameters) as advance:
            if to_hf:
                convert.write_hf(weights, assets, draft, advance)
            else:
                convert.write_megatron(weights, assets, draft, tp, stages, advance, ep)
    except OSError as error:
        raise RunError(f"Cannot write {target}: {error}") from None
    if not (target / "tokenizer_config.json").exists():
        print(printable(f"warning: {companions} has no tokenizer to copy. --hf can name one."), file=sys.stderr)
    sizes = f"TP {tp}, EP {ep}" if model.decoder.experts else f"TP {tp}"
    print(printable(f"Wrote {target}" + ("." if to_hf else f": {sizes}, layers per stage {list(stages)}.")))


def _counts(text: str | None) -> list[int] | None:
    try:
        return None if text is None else [int(part) for part in text.strip("[]").split(",")]
    except ValueError:
        raise InputError(f"--pp-layers is {text!r}. Give one count per stage, such as 12,16.") from None
