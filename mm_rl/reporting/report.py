"""`report.html`: a run on one page that needs no network and runs no script."""

import functools
from datetime import datetime
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from mm_rl.errors import InputError
from mm_rl.files import write_atomically
from mm_rl.reporting import figures, gallery, plot, units
from mm_rl.reporting.history import METRICS_FILE, REPORT_FILE, read_metrics
from mm_rl.reporting.terminal import printable

_MAX_RECIPE_BYTES = 200_000


def write_report(folder: Path) -> Path:
    """Write the folder's `report.html` from its metrics, rollouts and recipe, and return its path."""
    if not (folder / METRICS_FILE).is_file():
        problem = f"has no {METRICS_FILE}" if folder.is_dir() else "is not a folder"
        inner = ", ".join(sorted(str(path.parent) for path in folder.glob(f"*/{METRICS_FILE}"))[:5])
        cure = f"Give one of the runs in it: {inner}" if inner else "Give a run folder: the recipe's actor_config.save"
        raise InputError(f"{folder} {problem}. {cure}.")
    lines = read_metrics(folder)
    series = figures.by_name(lines)
    page = _template().render(
        name=folder.resolve().name,
        written=datetime.now().astimezone().strftime("%Y-%m-%d %H:%M %Z"),
        latest=lines[-1] if lines else {},
        headlines=figures.headlines(series),
        failures=figures.grading_failures(series),
        sections=figures.sections(series),
        phases=figures.time_by_phase(series),
        sources=figures.sources(series),
        stages=gallery.stages(folder),
        recipe=_recipe(folder / "config.yaml"),
    )
    path = folder / REPORT_FILE
    write_atomically(path, page.encode())
    return path


def _recipe(path: Path) -> str:
    if not path.is_file():
        return ""
    with path.open("rb") as file:
        return file.read(_MAX_RECIPE_BYTES).decode(errors="replace")


def _visible(value: Any) -> Any:
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("mm_rl.reporting"),
        autoescape=True,
        finalize=_visible,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        number=units.number, percent=units.percent, duration=units.duration, shorten=gallery.shorten
    )
    environment.tests.update(finite=units.is_finite)
    environment.globals.update(frame=plot, MAX_SOURCES=figures.MAX_SOURCES, RECENT=figures.RECENT)
    return environment.get_template("report.html.jinja")
