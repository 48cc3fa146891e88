"""Reading responses with their answers from a file, for `mm-rl score`."""

import functools
import reprlib
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from mm_rl.config.settings.data import DataSettings
from mm_rl.data.image_cells import image_sources
from mm_rl.data.readers.locate import open_records
from mm_rl.data.record import ABSENT, CellError, Record, Records, as_text, is_empty, plain_name, structured
from mm_rl.data.row import IMAGE_MARKER
from mm_rl.data.schemas import RECOGNISED, Schema
from mm_rl.data.text_cells import answer_cell
from mm_rl.errors import InputError
from mm_rl.rewards.verifier import RewardInput

_ANSWER_COLUMNS = ("answer", "ground_truth", "reward_model.ground_truth", "solution")
_PROMPT_COLUMNS = tuple(name for names in RECOGNISED["prompt"] for name in names)
_RESPONSE_COLUMNS = ("response", "raw_response", "image_sizes", "resized_image_sizes")
_OWN_COLUMNS = (*_RESPONSE_COLUMNS, "data_source", "extra_info")


class ResponseRow(NamedTuple):
    origin: str
    """File and row, for messages."""
    sample: RewardInput
    group: str | None
    """Equal for the responses to one prompt. None where the row names neither a prompt nor a group."""


def read_responses(
    path: Path, for_functions: bool, needs: Collection[str], warn: Callable[[str], None]
) -> Iterator[ResponseRow]:
    """`for_functions` reads each row as training does, which built-in rules need only for a worked answer."""
    records, warned = _open(path), set[str]()
    if not len(records):
        raise InputError(f"{path} has no rows. Give a file with at least one.")

    def warn_once(origin: str, text: str) -> None:
        if text not in warned:
            warned.add(text)
            warn(f"{origin}: {text}")

    for index in range(len(records)):
        origin, cells = records.read(index)
        try:
            if not isinstance(cells, dict):
                raise CellError('the row is not an object. Write it as {"response": ..., "answer": ...}.')
            record = Record(cells)
            if record.warning:
                warn_once(origin, record.warning)
            sample, column = _sample(record)
            if for_functions or column == "solution" or "####" in str(sample.answer):
                try:
                    sample = _as_in_training(sample, record, column, path.parent)
                except CellError as error:
                    if "images" in needs:
                        raise
                    warn_once(origin, f"training would refuse such a row, so its cells are passed unread: {error}")
            if "images" in needs and not sample.images and IMAGE_MARKER in sample.prompt:
                warn_once(origin, "a function reads the prompt's images, but the row has none. Add a column `images`.")
            group = _group(record, sample) if for_functions else None
            yield ResponseRow(origin, _with_request(sample, record, needs), group)
        except CellError as error:
            raise InputError(f"{origin}: {error}") from None


def _open(path: Path) -> Records:
    try:
        if not path.is_file():
            raise InputError(f"There is no file {path}. Give a JSONL, JSON, CSV, TSV or Parquet file.")
        return open_records(path, ["response", *_ANSWER_COLUMNS], _ANSWER_COLUMNS)
    except ModuleNotFoundError as error:
        raise InputError(f"Reading {path} needs {error.name}, which is not installed. Run `mm-rl setup`.") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}). Check its permissions.") from None


def _sample(record: Record) -> tuple[RewardInput, str]:
    """The sample from the cells as they are, and the answer's column."""
    response, answer_column = record.get("response"), record.first_present(_ANSWER_COLUMNS)
    if response is ABSENT or answer_column is None:
        missing = "response" if response is ABSENT else "answer"
        raise CellError(f"the row needs a column named {missing}. {record.describe(missing)}")
    if response is None or isinstance(response, list | dict):
        raise CellError(f"the response is {reprlib.repr(response)}. Give one text per row.")
    answer = answer_cell(record, answer_column)
    if is_empty(answer) and not isinstance(answer, str):
        raise CellError("the answer is empty. Fill it in, or remove the row.")
    extra_info = structured(_optional(record, "extra_info", {}))
    if not isinstance(extra_info, dict):
        raise CellError(f"extra_info is {reprlib.repr(extra_info)}. Give an object.")
    others = {name: cell for name, cell in record.cells.items() if name not in (*_OWN_COLUMNS, answer_column)}
    sizes, resized = _sizes(record, "image_sizes"), _sizes(record, "resized_image_sizes")
    if resized and len(resized) != len(sizes):
        raise CellError("resized_image_sizes needs image_sizes, with one size for each image in both.")
    sample = RewardInput(
        response=as_text(response),
        answer=answer,
        raw_response=as_text(_optional(record, "raw_response", response)),
        data_source=as_text(_optional(record, "data_source", "")),
        extra_info=extra_info or others,
        image_sizes=sizes,
        resized_image_sizes=resized or sizes,
        prompt=as_text(_optional(record, "prompt", _optional(record, "question", ""))),
        columns=dict(record.cells),
    )
    return sample, answer_column


@functools.cache
def _schema(answer_column: str, folder: Path) -> Schema:
    return Schema(DataSettings.model_validate({"columns": {"answer": answer_column}}), folder, "")


def _as_in_training(sample: RewardInput, record: Record, answer_column: str, folder: Path) -> RewardInput:
    """The sample as training would read its row. Placeholders fill a missing prompt, image or answer text."""
    left_out = set(map(plain_name, _RESPONSE_COLUMNS))
    own = {name: cell for name, cell in record.cells.items() if plain_name(name) not in left_out}
    own |= {name: sample.answer for name in own if plain_name(name) == plain_name(answer_column)}
    prompt_column = record.first_present(_PROMPT_COLUMNS) or "prompt"
    prompt, missing = record.get(prompt_column), dict[str, Any]()
    image_cells = [record.get(name) for name in RECOGNISED["images"][0]]
    if is_empty(prompt):
        missing["prompt"] = "?"
    elif (markers := as_text(prompt).count(IMAGE_MARKER)) and not image_sources(image_cells, folder):
        missing["images"] = [b"?"] * markers
    if is_empty(sample.answer):
        missing[answer_column] = "?"
    row = _schema(answer_column, folder).row(Record(own | missing), "")
    return replace(
        sample,
        answer=sample.answer if answer_column in missing else row.answer,
        prompt="" if "prompt" in missing else row.question,
        messages=[] if "prompt" in missing else row.messages,
        is_chat=row.is_chat,
        images=() if "images" in missing else row.images,
        extra_info=row.extra_info,
        columns={name: own[name] if name in missing else cell for name, cell in row.columns.items() if name in own},
    )


def _group(record: Record, sample: RewardInput) -> str | None:
    if name := next((name for name in ("group", "uid") if not is_empty(record.get(name))), None):
        return as_text(record.get(name))
    shared = (sample.messages or sample.prompt, sample.answer, sample.data_source, hash(sample.images))
    return repr((*shared, _optional(record, "step", 0))) if sample.prompt else None


def _with_request(sample: RewardInput, record: Record, needs: Collection[str]) -> RewardInput:
    """What training knows of a response beyond its text, from the row's own columns."""
    if not needs:
        return sample.keeping(needs)
    ids = structured(_optional(record, "token_ids", _optional(record, "completion_ids", [])))
    numbers = {}
    for name in {"step", "response_length"}.intersection(needs):
        if not (text := as_text(_optional(record, name, 0))).isdecimal():
            raise CellError(f"{name} is {reprlib.repr(text)}. Give a whole number.")
        numbers[name] = int(text)
    if {"token_ids", "response_length"}.isdisjoint(needs):
        ids = []
    if not isinstance(ids, list) or any(type(token) is not int for token in ids):
        raise CellError(f"the token ids are {reprlib.repr(ids)}. Give a list of whole numbers.")
    length = numbers.get("response_length") or len(ids)
    return replace(sample.keeping(needs), token_ids=ids, response_length=length, step=numbers.get("step", 0))


def _optional(record: Record, name: str, default: Any) -> Any:
    cell = record.get(name)
    return default if is_empty(cell) else cell


def _sizes(record: Record, name: str) -> tuple[tuple[int, int], ...]:
    sizes = structured(_optional(record, name, []))
    if isinstance(sizes, list) and all(map(_is_size, sizes)):
        return tuple((width, height) for width, height in sizes)
    raise CellError(f"{name} is {reprlib.repr(sizes)}. Give [width, height] in pixels per image: [[640, 480]].")


def _is_size(size: Any) -> bool:
    return isinstance(size, list) and len(size) == 2 and all(type(side) is int and side > 0 for side in size)
