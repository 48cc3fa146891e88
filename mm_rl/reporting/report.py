"""`report.html`: a run's charts and sample groups on one page that needs no network and runs no script."""

import functools
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from itertools import zip_longest
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from mm_rl.errors import InputError
from mm_rl.files import write_atomically
from mm_rl.reporting import figures, terminal
from mm_rl.reporting.history import (
    METRICS_FILE,
    REPORT_FILE,
    StoredGroup,
    StoredImage,
    StoredSample,
    read_metrics,
    read_rollouts,
    rollout_files,
    validation_files,
)
from mm_rl.reporting.responses import EVAL_FILE, read_responses
from mm_rl.rewards.verifiers.grounding import find_boxes

MAX_GROUPS = 4
MAX_SAMPLES = 6
MAX_IMAGES = 4
MAX_BOXES = 20
MAX_CHARACTERS = 4000
_BOX_MARKER = re.compile(r"<\|box_start\|>|<box>|bbox")

Rectangle = tuple[float, float, float, float]
"""Left, top, width and height in the image's original pixels."""


@dataclass(frozen=True)
class ShownGroup:
    group: StoredGroup
    answer: str
    images: list[StoredImage]
    answer_boxes: list[Rectangle]
    samples: list[tuple[StoredSample, list[Rectangle]]]


@dataclass(frozen=True)
class Stage:
    name: str
    iteration: int | None
    groups: list[ShownGroup]
    problem: str = ""


def stages(folder: Path) -> list[Stage]:
    """A few groups each from an early, a middle and the latest iteration."""
    files = list(rollout_files(folder).items())
    if not files:
        return []
    # Where there are too few files for three stages, the later entries win.
    names = {len(files) // 2: "Middle", 0: "Early", len(files) - 1: "Latest"}
    return [_stage(name, *files[index], _first_rollouts) for index, name in sorted(names.items())]


def validation_stages(folder: Path) -> list[Stage]:
    """The same few rows in the first and the latest validation."""
    files = list(validation_files(folder).items())
    names = {0: "First", len(files) - 1: "Latest"} if files else {}
    return [_stage(name, *files[index], _illustrated_rows) for index, name in names.items()]


def _first_rollouts(path: Path) -> list[StoredGroup]:
    return read_rollouts(path)[:MAX_GROUPS]


def _illustrated_rows(path: Path) -> list[StoredGroup]:
    return read_responses(path)[1]


def shorten(text: str, limit: int = MAX_CHARACTERS) -> str:
    """The text without its middle, since a response's answer comes at its end."""
    half = limit // 2
    if len(text) <= limit:
        return text
    return f"{text[:half]} [… {len(text) - 2 * half:,} characters left out …] {text[-half:]}"


def _stage(name: str, iteration: int | None, path: Path, read: Callable[[Path], list[StoredGroup]]) -> Stage:
    try:
        groups = read(path)
    except (OSError, ValueError, RecursionError) as error:
        reason = getattr(error, "strerror", None) or str(error).partition("\n")[0]
        return Stage(name, iteration, [], f"{path.name} cannot be read: {reason}")
    return Stage(name, iteration, [_shown(group) for group in groups])


def _shown(group: StoredGroup) -> ShownGroup:
    answer = group.answer if isinstance(group.answer, str) else json.dumps(group.answer, ensure_ascii=False)
    images = [image for image in group.images[:MAX_IMAGES] if image.thumbnail]
    samples = _both_kinds(group.samples)
    if not images:
        return ShownGroup(group, answer, [], [], [(sample, []) for sample in samples])
    # A box names no image, so it goes on the first.
    (width, height), (seen_width, seen_height) = images[0].size, images[0].resized_size
    expected = _rectangles(answer, 1, 1)
    boxed = []
    for sample in samples:
        # Two points in a geometry proof read like a box, so something else must say that boxes are meant.
        text = sample.response if expected or _BOX_MARKER.search(sample.response) else ""
        boxed.append((sample, _rectangles(text, width / seen_width, height / seen_height)))
    return ShownGroup(group, answer, images, expected, boxed)


def _both_kinds(samples: list[StoredSample]) -> list[StoredSample]:
    """Right, wrong and failed responses alternately, so that a rare kind is not cut off."""
    kinds: list[list[StoredSample]] = [[], [], []]
    for sample in samples:
        kinds[2 if sample.failure else 0 if sample.correct else 1].append(sample)
    return [sample for trio in zip_longest(*kinds) for sample in trio if sample][:MAX_SAMPLES]


def _rectangles(text: str, x_scale: float, y_scale: float) -> list[Rectangle]:
    return [
        (min(x1, x2) * x_scale, min(y1, y2) * y_scale, abs(x2 - x1) * x_scale, abs(y2 - y1) * y_scale)
        for x1, y1, x2, y2 in find_boxes(text)[:MAX_BOXES]
    ]


_MAX_RECIPE_BYTES = 200_000


def write_report(folder: Path) -> Path:
    """Write the folder's `report.html` from its metrics, responses and recipe, and return its path."""
    is_run = (folder / METRICS_FILE).is_file()
    if not is_run and not (folder / EVAL_FILE).is_file():
        problem = f"has no {METRICS_FILE}" if folder.is_dir() else "is not a folder"
        inner = ", ".join(sorted(str(path.parent) for path in folder.glob(f"*/{METRICS_FILE}"))[:5])
        cure = f"Give one of the runs in it: {inner}" if inner else "Give a run folder: the recipe's actor_config.save"
        raise InputError(f"{folder} {problem}. {cure}.")
    lines = read_metrics(folder)
    evaluation = [] if is_run else [_stage("Responses", None, folder / EVAL_FILE, _illustrated_rows)]
    scored = [read_responses(folder / EVAL_FILE)[0].metrics] if evaluation and not evaluation[0].problem else lines
    series = figures.by_name(lines)
    page = _template().render(
        name=folder.resolve().name,
        written=datetime.now().astimezone().strftime("%Y-%m-%d %H:%M %Z"),
        latest=lines[-1] if lines else {},
        headlines=figures.headlines(series),
        failures=[round(figures.total(series, f"reward/{kind}")) for kind in ("timeouts", "errors")],
        sections=figures.sections(series),
        phases=figures.time_by_phase(series),
        sources=figures.sources(series),
        stages=stages(folder),
        is_run=is_run,
        scores=figures.validation_scores(scored),
        validations=evaluation or validation_stages(folder),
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
    return terminal.printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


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
        number=terminal.number, percent=terminal.percent, duration=terminal.duration, shorten=shorten
    )
    environment.tests.update(finite=terminal.is_finite)
    environment.globals.update(frame=figures, MAX_SOURCES=figures.MAX_SOURCES, RECENT=figures.RECENT)
    return environment.get_template("report.html.jinja")
