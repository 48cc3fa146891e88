"""`mm-rl report`"""

from pathlib import Path
from typing import Annotated

import typer

from mm_rl.errors import InputError
from mm_rl.reporting.terminal import printable


def command(
    folder: Annotated[Path, typer.Argument(metavar="RUN_FOLDER", help="A run's folder, finished or not.")],
) -> None:
    """Write a run's report.html and print its path."""
    try:
        from mm_rl.reporting.report import write_report
    except ModuleNotFoundError as error:
        raise InputError(f"The report needs {error.name}, which is not installed. Run `mm-rl setup`.") from error

    try:
        path = write_report(folder)
    except OSError as error:
        raise InputError(
            f"Cannot write the report in {folder}: {error.strerror}. Check its permissions and free space."
        ) from error
    print(printable(str(path)))
