"""Which column is the prompt, the answer and the images, and the `Row` that they make."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mm_rl.config.settings.data import DataSettings
from mm_rl.data.image_cells import image_sources, is_embedded_image, looks_like_image
from mm_rl.data.messages import NO_VIDEO, chat_turns, place_markers, read_messages
from mm_rl.data.record import ABSENT, CellError, Record, as_text, is_empty, plain_name, structured
from mm_rl.data.row import ImageSource, Row
from mm_rl.data.template import PromptTemplate

# For each part of a row, groups of columns by precedence. The first group that the row has decides, even when
# its cells are empty: an empty `answer` must not quietly turn `solution` into the label.
RECOGNISED: dict[str, tuple[tuple[str, ...], ...]] = {
    "prompt": (("prompt",), ("messages",), ("problem",), ("question",), ("query",)),
    "answer": (
        ("reward_model.ground_truth",),
        ("meta.gt", "meta.ground_truth", "meta.answer", "meta.solution"),
        ("ground_truth",),
        ("answer",),
        ("extra_info.answer",),
        ("solution",),
    ),
    "images": (("images", "image", "image_path", "image_paths", "image_url"),),
    "data_source": (("data_source",),),
}

_SOLUTIONS = ("response", "completion", "output", "solution", "meta.solution", "extra_info.answer")

_GSM8K_RESULT = re.compile(r"(?:^|\s)#### *(-?[\d,]{0,60}\.?\d{1,60})\Z")
_BRACES = re.compile(r"\\.|[{}]")


class Schema:
    """Makes rows of the records of one file. Its methods raise `CellError`."""

    def __init__(self, settings: DataSettings, folder: Path, data_source: str) -> None:
        self._settings = settings
        self._mapped = {str(part): name for part, name in settings.columns.items()}
        self._template = PromptTemplate(settings.prompt_template) if settings.prompt_template else None
        self._response = PromptTemplate(settings.response_template) if settings.response_template else None
        self._folder = folder
        self._data_source = data_source

    def check(self, sample: Sequence[Record]) -> None:
        """A column that none of these records has is a fault of the file or the recipe, not of one row."""

        def has(part: str) -> bool:
            return any(self._column(record, part) for record in sample)

        for part, name in self._mapped.items():
            if not has(part):
                raise CellError(f"data_columns.{part} names {name}, which is no column. {sample[0].describe(name)}")
        fields = self._template.fields if self._template else ["prompt"]
        for part in ("prompt", "answer") if any(map(_is_prompt, fields)) else ("answer",):
            if not has(part) and not (part == "answer" and self._settings.supervised):
                raise CellError(_no_column(part, sample[0]))
        if self._settings.multimodal and not has("images"):
            self._refuse_unread_images(sample)
        if not fields and not has("images"):
            raise CellError("prompt_template has no field, so all rows would be alike. Put {prompt} in it.")
        answer = self._column(sample[0], "answer") or ""
        for name in fields:
            if plain_name(name) == plain_name(answer):
                raise CellError(f"prompt_template's {{{name}}} gives the answer away. For text, write {{{{{name}}}}}.")
            if not _is_prompt(name) and all(record.get(name) is ABSENT for record in sample):
                raise CellError(_no_field(name, sample[0]))

    def row(self, record: Record, origin: str) -> Row:
        for name in ("videos", "video"):
            if not is_empty(video := structured(record.get(name))) and video != []:
                raise CellError(NO_VIDEO)
        columns = {part: self._column(record, part) for part in RECOGNISED}
        cells = {part: record.get(name) if name else None for part, name in columns.items()}

        messages, images = self._prompt(record, columns["prompt"])
        reply = messages.pop()["content"] if messages[-1]["role"] == "assistant" else None
        listed = image_sources(cells["images"], self._folder)
        if images and listed and images != listed:
            raise CellError(f"there are images both in the messages and in {columns['images']}. Keep them in one.")
        images = images or listed
        if images and not self._settings.multimodal:
            raise CellError("the row has an image, but is_multimodal is false. Set it to true.")
        if not images and not any(message["content"].strip() for message in messages if message["role"] == "user"):
            raise CellError("the prompt is empty. Fill it in, or remove the row.")
        if self._settings.system_prompt and all(message["role"] != "system" for message in messages):
            messages.insert(0, {"role": "system", "content": self._settings.system_prompt})
        place_markers(messages, len(images))

        source = self._data_source if is_empty(cells["data_source"]) else as_text(cells["data_source"]).strip()
        supervised = self._settings.supervised
        answer = "" if supervised and not columns["answer"] else self._answer(record, columns["answer"])
        return Row(
            origin=origin,
            messages=messages,
            answer=answer,
            response=self._text_to_learn(record, reply, cells["answer"], answer) if supervised else "",
            images=tuple(images),
            data_source=source,
            extra_info=_extra_info(record, {plain_name(name) for name in columns.values() if name}),
            columns=_json_value(_without_pixels(record.cells)),
            is_chat=bool(chat_turns(cells["prompt"])),
        )

    def _refuse_unread_images(self, sample: Sequence[Record]) -> None:
        """Without markers nothing else would show that the model is trained blind."""
        for record in sample:
            prompt = self._column(record, "prompt")
            if prompt and isinstance(structured(record.get(prompt)), list):
                continue  # Messages can carry their own images.
            for name, cell in record.cells.items():
                if looks_like_image(cell) and cell is not record.get(self._column(record, "answer") or ""):
                    raise CellError(
                        f"the column {name} seems to hold images, but would not be read. Name it with "
                        f"data_columns.images (--column images={name}), remove it, or set is_multimodal to false."
                    )

    def _column(self, record: Record, part: str) -> str | None:
        groups = [[self._mapped[part]]] if part in self._mapped else RECOGNISED[part]
        return next(filter(None, map(record.first_present, groups)), None)

    def _filled(self, record: Record, part: str, column: str | None) -> Any:
        if column is None:
            raise CellError(_no_column(part, record))
        if is_empty(value := record.get(column)):
            raise CellError(f"the {part} (column {column}) is empty. Fill it in, or remove the row.")
        return value

    def _prompt(self, record: Record, column: str | None) -> tuple[list[dict[str, str]], list[ImageSource]]:
        template = self._template
        if template and not any(map(_is_prompt, template.fields)):
            messages, images = read_messages("", self._folder)
        else:
            messages, images = read_messages(
                self._filled(record, "prompt", column), self._folder, self._settings.supervised
            )
        if template:
            last = next(message for message in reversed(messages) if message["role"] == "user")
            own = last["content"]
            last["content"] = template.fill(lambda name: own if _is_prompt(name) else _field(record, name))
        return messages, images

    def _text_to_learn(self, record: Record, reply: str | None, answer_cell: Any, answer: Any) -> str:
        column = None if "answer" in self._mapped else record.first_present(_SOLUTIONS)
        cell = reply if reply is not None else record.get(column) if column else answer_cell
        if isinstance(cell, list) and len(cell) == 1 and isinstance(cell[0], dict) and "content" in cell[0]:
            cell = cell[0]["content"]
        text = "" if is_empty(cell) else as_text(cell)
        if self._response:
            known = {"solution": _GSM8K_RESULT.sub("", text.strip()).strip(), "answer": answer}
            text = self._response.fill(lambda name: known[name] if name in known else _field(record, name))
        if not text.strip():
            raise CellError("there is no text to learn. Give a last assistant message, or a response or answer column.")
        return text

    def _answer(self, record: Record, column: str | None) -> Any:
        value = self._filled(record, "answer", column)
        if isinstance(value, list | dict):
            return _json_value(value)
        if isinstance(value, float) and math.isinf(value):
            raise CellError(f"the answer (column {column}) is not a finite number. Write it as text.")
        text = as_text(value).strip()
        if result := _GSM8K_RESULT.search(text):
            return result[1].replace(",", "")
        return _result_of_solution(text) if plain_name(str(column)).endswith("solution") else text


def _is_prompt(field: str) -> bool:
    return plain_name(field) == "prompt"


def _no_column(part: str, record: Record) -> str:
    return f"no {part} column was found. {record.describe()} Name it with data_columns.{part} (--column {part}=NAME)."


def _no_field(name: str, record: Record) -> str:
    return (
        f"prompt_template has the field {{{name}}}, which is no column. {record.describe(name)} "
        f"For text, write {{{{{name}}}}}."
    )


def _field(record: Record, name: str) -> Any:
    value = record.get(name)
    if value is ABSENT:
        raise CellError(_no_field(name, record))
    return "" if is_empty(value) else value


def _result_of_solution(text: str) -> str:
    """A `solution` may be the bare answer, or the working that leads to it."""
    if "<answer>" in text and text.endswith("</answer>"):
        text = text.removesuffix("</answer>").rpartition("<answer>")[2].strip()
    _, box, rest = text.rpartition("\\boxed{")
    depth = 1
    for brace in _BRACES.finditer(rest if box else ""):
        depth += {"{": 1, "}": -1}.get(brace.group(), 0)
        if not depth:
            return rest[: brace.start()].strip()
    return text


def _extra_info(record: Record, used: set[str]) -> dict[str, Any]:
    given = structured(record.get("extra_info"))
    if isinstance(given, dict):
        return _json_value(given)
    return _json_value({name: value for name, value in record.cells.items() if plain_name(name) not in used})


def _without_pixels(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _without_pixels(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_pixels(item) for item in value]
    return None if is_embedded_image(value) else value


def _json_value(value: Any) -> Any:
    """Answers and extra columns travel to graders and logs, so they hold JSON values only, and no pixels."""
    if isinstance(value, dict):
        return {str(name): _json_value(item) for name, item in value.items() if not isinstance(item, bytes)}
    if isinstance(value, list | tuple):
        return [_json_value(item) for item in value if not isinstance(item, bytes)]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, str | int) else as_text(value)
