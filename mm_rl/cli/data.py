"""`mm-rl data`: rows as training will read them."""

import functools
import json
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from mm_rl.errors import InputError
from mm_rl.reporting.terminal import printable

if TYPE_CHECKING:
    from mm_rl.config.schema import Config
    from mm_rl.config.settings.data import DataSettings
    from mm_rl.data.group import Prompt, SampledVideo
    from mm_rl.data.left_out import RowWarnings
    from mm_rl.data.prompts import PromptEncoder
    from mm_rl.data.row import Row, Rows
    from mm_rl.data.survey import SeenRow, Survey

_SHOWN_CHARACTERS = 2000


def command(
    files: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="FILE...", help="Files, folders, hub names or .bin/.idx prefixes; default: the recipe's"
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print every row as a line of JSON, and no summary")] = False,
    column: Annotated[
        list[str] | None,
        typer.Option(metavar="PART=NAME", help="The column of prompt, answer, images, videos or data_source"),
    ] = None,
    template: Annotated[
        str | None, typer.Option(help="The user message, with {prompt} and {column} fields, or a Jinja file")
    ] = None,
    system: Annotated[str | None, typer.Option(help="System message for rows that have none")] = None,
    model: Annotated[
        str | None, typer.Option(metavar="DIR", help="Count tokens with this model's processor; needs no weights")
    ] = None,
    config: Annotated[
        str | None, typer.Option(metavar="RECIPE", help="Take data settings and the model from this recipe")
    ] = None,
    max_prompt_length: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Drop prompts of more tokens; default: the recipe's")
    ] = None,
    validation: Annotated[bool, typer.Option("--held-out", help="Read the validation or test split")] = False,
    show: Annotated[int, typer.Option(min=0, metavar="N", help="Rows to print of each file")] = 3,
    limit: Annotated[int | None, typer.Option(min=1, metavar="N", help="Read only each file's first N rows")] = None,
    frames: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Save the frames of the first --show rows' videos here")
    ] = None,
) -> None:
    """Check data files and show their rows as training will read them."""
    from mm_rl.config.settings.data import DataSettings
    from mm_rl.data.left_out import RowWarnings
    from mm_rl.data.readers import open_rows
    from mm_rl.data.survey import Survey

    recipe = _recipe(config, model)
    settings = recipe.data if recipe else DataSettings()
    given = {
        "columns": settings.columns | _column_map(column or []),
        "prompt_template": template,
        "system_prompt": system,
        "max_prompt_tokens": max_prompt_length,
    }
    settings = settings.model_copy(update={name: value for name, value in given.items() if value is not None})
    paths = files or (list(settings.validation_sets.values()) if validation else [file.path for file in settings.files])
    if not paths:
        raise InputError("There is no data to read. Give a FILE, or a recipe that names one with --config.")
    encoder = _encoder(recipe.model_copy(update={"data": settings})) if recipe else None
    tokenizer = encoder.tokenizer if encoder else None
    if max_prompt_length and not encoder:
        raise InputError("--max-prompt-length counts tokens, which needs a model. Add --model DIR.")
    opened = [(path, open_rows(path, settings, validation=validation, tokenizer=tokenizer)) for path in paths]

    faults = []
    for file_number, (path, rows) in enumerate(_with_first_observations(opened, recipe, encoder, validation), 1):
        warnings = RowWarnings(_warn)
        measure = functools.partial(_encode, encoder, warnings) if encoder else None
        survey = Survey(settings, warnings, measure)
        for number, seen in enumerate(survey.scan(rows, limit)):
            if as_json:
                print(json.dumps(_json_row(seen, counted=measure is not None)))
            elif number < show:
                print(printable(_row_text(seen)), end="\n\n")
            if frames and number < show:
                _save_frames(seen, frames, f"{file_number}-{number + 1}")
        if not as_json:
            print(printable("\n  ".join(_summary(path, len(rows), survey, settings if measure else None))))
        if survey.bad:
            more = survey.bad - len(survey.first_faults)
            faults += survey.first_faults + ([f"{path} has {more:,} more bad rows."] if more else [])
    if faults:
        raise InputError("\n".join(faults))


def _warn(text: str) -> None:
    print(f"warning: {printable(text)}", file=sys.stderr)


def _with_first_observations(
    opened: list[tuple[str, "Rows"]], recipe: "Config | None", encoder: "PromptEncoder | None", validation: bool
) -> Iterator[tuple[str, "Rows"]]:
    """The files' rows, to which the recipe's environment, if it has one, adds what `reset` shows."""
    if not (recipe and encoder and recipe.agent.environment):
        yield from opened
        return
    from mm_rl.envs.checks import ObservedRows, environment_on_trial

    with environment_on_trial(recipe.agent, _warn) as runner:
        yield from ((path, ObservedRows(rows, runner, encoder, validation)) for path, rows in opened)


def _recipe(path: str | None, model: str | None) -> "Config | None":
    from mm_rl.config.loading import build_config, load_config
    from mm_rl.config.settings.model import ModelSettings

    overrides = [
        f"{ModelSettings.key_of(name)}={json.dumps(model, ensure_ascii=False)}"
        for name in ("weights", "tokenizer")
        if model
    ]
    if path:
        return load_config(path, overrides)
    return build_config({}, overrides) if model else None


def _column_map(entries: list[str]) -> dict[Any, str]:
    from mm_rl.data.schemas import RECOGNISED

    mapped = {}
    for entry in entries:
        part, _, name = entry.partition("=")
        if part not in RECOGNISED or not name:
            raise InputError(f"--column {entry} is not PART=NAME with PART one of {', '.join(RECOGNISED)}.")
        mapped[part] = name
    return mapped


def _encoder(recipe: "Config") -> "PromptEncoder":
    from mm_rl.models.assets import load_prompt_encoder

    return load_prompt_encoder(recipe.model, recipe.data)


def _encode(encoder: "PromptEncoder", warnings: "RowWarnings", row: "Row") -> "Prompt | str":
    """The prompt, or why the row would be dropped."""
    from mm_rl.data.prompts import PromptTooLong

    try:
        return encoder.encode(row, functools.partial(warnings.add, row.origin))
    except PromptTooLong as error:
        return str(error)


def _save_frames(seen: "SeenRow", folder: Path, prefix: str) -> None:
    from mm_rl.data.videos import open_video

    for number, (video, sampled) in enumerate(zip(seen.row.videos, seen.videos, strict=True), 1):
        decoded = open_video(video, seen.row.origin).frames(sampled.indices)
        for place, (frame, time) in enumerate(zip(decoded, sampled.times, strict=True), 1):
            try:
                folder.mkdir(parents=True, exist_ok=True)
                frame.resize(sampled.resized_size).save(folder / f"{prefix}-{number}-{place:03d}-{time:.2f}s.png")
            except OSError as error:
                raise InputError(f"--frames: cannot write to {folder} ({error.strerror}). Give another.") from None


def _video_text(video: "SampledVideo") -> str:
    size, resized = (f"{width} x {height}" for width, height in (video.size, video.resized_size))
    times = [f"{time:.2f}" for time in video.times]
    listed = ", ".join(times if len(times) <= 12 else [*times[:8], "...", times[-1]])
    return f"{size}{f', seen as {resized}' * (size != resized)}, {len(times)} frames at {listed} s"


def _json_row(seen: "SeenRow", counted: bool) -> dict[str, Any]:
    shown = {"messages": seen.row.messages, "answer": seen.row.answer, "images": seen.image_sizes}
    if seen.videos:
        shown["videos"] = [
            {"size": video.size, "resized_size": video.resized_size, "frames": video.indices, "times": video.times}
            for video in seen.videos
        ]
    return shown | ({"tokens": seen.tokens, "dropped": seen.dropped is not None} if counted else {})


def _row_text(seen: "SeenRow") -> str:
    answer = seen.row.answer
    entries = [(message["role"], message["content"]) for message in seen.row.messages]
    entries.append(("answer", answer if isinstance(answer, str) else json.dumps(answer, ensure_ascii=False)))
    if seen.image_sizes:
        entries.append(("images", ", ".join(f"{width} x {height}" for width, height in seen.image_sizes)))
    entries += [("video", _video_text(video)) for video in seen.videos]
    if seen.tokens or seen.dropped:
        entries.append(("tokens", "too many: dropped" if seen.dropped else f"{seen.tokens:,}"))
    lines = [seen.row.origin]
    for label, text in entries:
        rest = len(text) - _SHOWN_CHARACTERS
        shown = text[:_SHOWN_CHARACTERS] + (f" ... ({rest:,} more characters)" if rest > 0 else "")
        lines.append(f"  {label:<10}" + textwrap.indent(shown, " " * 12).removeprefix(" " * 12))
    return "\n".join(lines)


def _summary(path: str, total: int, survey: "Survey", limits: "DataSettings | None") -> list[str]:
    read = survey.good + survey.bad
    lines = [f"{path}: {total:,} rows" + (f", the first {read:,} read" if read < total else "")]
    lines.append(f"bad       {survey.bad:,}")
    if not survey.good:
        return lines
    if survey.warned:
        lines.append(f"warned    {survey.warned:,}")
    lines.append(f"repeats   {survey.repeats:,}")
    sources = ", ".join(f"{name[:60]} ({count:,})" for name, count in survey.sources.most_common(8))
    lines.append(f"sources   {sources}" + (", ..." if len(survey.sources) > 8 else ""))
    answer, count = survey.answers.most_common(1)[0]
    commonest = f"{json.dumps(answer[:40], ensure_ascii=False)} ({count / survey.good:.1%})"
    lines.append(f"answers   {len(survey.answers):,} different; the commonest is {commonest}")
    if sizes := sorted(survey.image_sizes, key=lambda size: size[0] * size[1]):
        smallest, largest = (f"{width} x {height}" for width, height in (sizes[0], sizes[-1]))
        lines.append(f"images    {survey.image_sizes.total():,}, from {smallest} to {largest}")
    if counts := survey.video_frames:
        lines.append(f"videos    {counts.total():,}, with {min(counts)} to {max(counts)} frames taken")
    if lengths := sorted(survey.lengths.elements()):
        median, high = (lengths[(len(lengths) - 1) * percent // 100] for percent in (50, 95))
        lines.append(f"tokens    least {lengths[0]:,}, median {median:,}, 95% {high:,}, most {lengths[-1]:,}")
    if limits:
        fraction = survey.dropped / read
        lines.append(f"dropped   {survey.dropped:,} ({fraction:.1%}) over max_prompt_length {limits.max_prompt_tokens}")
        lines += [" " * 10 + reason for reason in survey.first_drops[:3]]
        if fraction > limits.max_dropped_share:
            lines.append(f"Training would stop: max_dropped_row_share is {limits.max_dropped_share:g}.")
    return lines
