"""The commands that translate others' formats: `convert` for weights, and `import` for recipes."""

import shlex
import textwrap
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mm_rl.errors import InputError, RunError
from mm_rl.files import new_folder, write_atomically
from mm_rl.platform.detect import current_platform, platform_name
from mm_rl.platform.stack import check_installed
from mm_rl.reporting.terminal import print_warning, printable, progress_bar


class Direction(StrEnum):
    hf_to_megatron = "hf-to-megatron"
    megatron_to_hf = "megatron-to-hf"
    reshard = "reshard"


def convert_command(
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
    from mm_rl.models.assets import Assets, find_folder
    from mm_rl.planning.layout import check_stored_experts, check_tensor_parallel, split_layers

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
        print_warning(f"{companions} has no tokenizer to copy. --hf can name one.")
    sizes = f"TP {tp}, EP {ep}" if model.decoder.experts else f"TP {tp}"
    print(printable(f"Wrote {target}" + ("." if to_hf else f": {sizes}, layers per stage {list(stages)}.")))


def _counts(text: str | None) -> list[int] | None:
    try:
        return None if text is None else [int(part) for part in text.strip("[]").split(",")]
    except ValueError:
        raise InputError(f"--pp-layers is {text!r}. Give one count per stage, such as 12,16.") from None


if TYPE_CHECKING:
    from mm_rl.importers.formats import Imported


def import_command(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A launch script, a config or a .env.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="CONFIG", help="The recipe to write.")],
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE ...]", help="Settings by FILE's own names, or a script's arguments."),
    ] = None,
    ignore: Annotated[
        list[str] | None, typer.Option(metavar="KEY", help="Import as if FILE lacked this key; * is a wildcard.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace CONFIG if it exists.")] = False,
) -> None:
    """Translate a launch of verl, EasyR1, AgentSDK or HelloAgents into a recipe. Nothing in FILE is run."""
    from mm_rl.importers.formats import import_recipe

    imported = import_recipe(file, arguments or (), ignore or (), count_devices=_count_devices)
    try:
        if output.is_dir() or (output.exists() and output.samefile(file)):
            raise InputError(f"{output} is a folder, or the file being imported. Give -o the name of a new file.")
        if (output.exists() or output.is_symlink()) and not force:
            raise InputError(f"{output} exists. Choose another name, or add --force to replace it.")
        output.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(output, imported.recipe.encode())
    except OSError as error:
        raise InputError(f"Cannot write {output}: {error.strerror}. Give -o another place.") from None
    print(printable(_report(imported, output)))


def _count_devices() -> int:
    if platform_name() == "cpu":
        return 1
    check_installed()
    return current_platform().device_count() or 1


def _report(imported: "Imported", output: Path) -> str:
    by_reason: dict[str, list[str]] = {}
    for name, reason in imported.without_effect.items():
        by_reason.setdefault(reason, []).append(name)
    lines = ["Keys without effect"] if by_reason else []
    for reason, names in by_reason.items():
        lines += [f"  {reason}", *(f"    {name}" for name in names)]
    if imported.notes:
        lines += ["", "Notes"]
        lines += [textwrap.fill(note, 110, initial_indent="  - ", subsequent_indent="    ") for note in imported.notes]
    next_step = f"Check its paths, then: mm-rl plan {shlex.quote(str(output))}"
    return "\n".join([*lines, "", f"Wrote {output} from {imported.kind}. {next_step}"]).lstrip("\n")
