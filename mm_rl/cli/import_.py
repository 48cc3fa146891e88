"""`mm-rl import`"""

import shlex
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mm_rl.errors import InputError
from mm_rl.files import write_atomically
from mm_rl.platform.detect import current_platform, platform_name
from mm_rl.platform.stack import check_installed
from mm_rl.reporting.terminal import printable

if TYPE_CHECKING:
    from mm_rl.importers.formats import Imported


def command(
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
