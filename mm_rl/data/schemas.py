"""Which column is the prompt, the answer, the images and the videos, and the `Row` that they make."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from mm_rl.config.files import user_path
from mm_rl.config.settings.data import DataSettings
from mm_rl.data.image_cells import CellImage, is_embedded_image, read_images, with_limits
from mm_rl.data.left_out import marks_video, unread_images, warn_of_left_out
from mm_rl.data.messages import NO_AUDIO, MessageReader, chat_turns, place_markers
from mm_rl.data.record import ABSENT, CellError, Record, Warn, as_text, holds_nothing, is_empty, plain_name, structured
from mm_rl.data.row import IMAGE_MARKER, VIDEO_MARKER, Row, Video
from mm_rl.data.template import QuestionTemplate, field_value, load_template
from mm_rl.data.text_cells import answer_cell, check_latex, check_not_missing, final_answer, lost_backslash, working
from mm_rl.data.video_cells import read_videos, with_options
from mm_rl.errors import InputError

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
    "videos": (("videos", "video"), ("video_path", "video_paths")),
    "data_source": (("data_source",),),
}

_SOLUTIONS = ("response", "completion", "output", "solution", "meta.solution", "extra_info.answer")

_NUMBERED_IMAGE = re.compile(r"image(?:path)?(\d{1,4})")


class Schema:
    """Makes rows of the records of one file. Its methods raise `CellError`."""

    def __init__(self, settings: DataSettings, folder: Path, data_source: str) -> None:
        self._settings = settings
        self._mapped = {str(part): name for part, name in settings.columns.items()}
        prompt, response = settings.prompt_template, settings.response_template
        usual = [name for (name,) in RECOGNISED["prompt"]]
        self._template = QuestionTemplate(prompt, self._mapped.get("prompt", ""), usual) if prompt else None
        self._response = load_template(response, "response_template") if response else None
        if cause := lost_backslash(settings.system_prompt or ""):
            raise InputError(f"system_prompt {cause}. Put it in single quotes, or double each backslash.")
        self._folder = user_path(settings.image_dir).absolute() if settings.image_dir else folder
        self._data_source = data_source
        self._reads_prompt = not self._template or self._template.reads_prompt

    def check(self, sample: Sequence[Record]) -> None:
        """Refuses a missing column. If no record has it, the file or the recipe is at fault, and not one row."""

        def has(part: str) -> bool:
            return any(self._column(record, part) for record in sample)

        for part, name in self._mapped.items():
            if not has(part):
                raise CellError(f"data_columns.{part} names {name}, which is no column. {sample[0].describe(name)}")
        for part in ("prompt", "answer") if self._reads_prompt else ("answer",):
            if not has(part) and (part != "answer" or self._settings.needs_answers):
                raise CellError(_no_column(part, sample[0]))
        has_images = any(map(self._image_columns, sample))
        has_videos = any(not holds_nothing(record.get(self._column(record, "videos") or "")) for record in sample)
        if self._settings.multimodal and not has_images and not has_videos:
            self._refuse_unread_images(sample)
        if self._template:
            self._template.check(sample, self._column(sample[0], "answer") or "", has_images or has_videos)
            faults = []
            for record in sample:
                try:
                    self._template.fill(record, self._column(record, "prompt"), "A question", _ignore)
                    return
                except CellError as error:
                    faults.append(error)
            raise faults[0]

    def row(self, record: Record, origin: str) -> Row:
        if not holds_nothing([record.get("audios"), record.get("audio")]):
            raise CellError(NO_AUDIO)
        warnings = [record.warning] if record.warning else []
        warn = warnings.append
        columns = {part: self._column(record, part) for part in RECOGNISED}
        cells = {part: record.get(name) if name else None for part, name in columns.items()}

        reader = MessageReader(self._folder, warn)
        messages, read = self._prompt(record, columns["prompt"], reader, warn)
        reply = messages.pop()["content"] if messages[-1]["role"] == "assistant" else None
        if reply and IMAGE_MARKER in reply:
            raise CellError("the last assistant message has an image, which the model cannot write. Remove it.")
        image_columns = self._image_columns(record)
        images = self._images(record, image_columns, reader, warn)
        marked = any(marks_video(message["content"]) for message in messages)
        videos = self._videos(record, columns["videos"], marked, reader, warn)
        if not videos and columns["videos"] and marked:
            raise CellError(f"the prompt has {VIDEO_MARKER}, but {columns['videos']} gives no video. Fill it in.")
        columns["videos"] = columns["videos"] if videos else None
        if reply and videos and VIDEO_MARKER in reply:
            raise CellError("the last assistant message has a video, which the model cannot write. Remove it.")
        if not (images or videos or any(turn["content"].strip() for turn in messages if turn["role"] == "user")):
            raise CellError("the prompt is empty. Fill it in, or remove the row.")
        check_latex([message["content"] for message in messages], "the prompt")
        if self._settings.system_prompt and all(message["role"] != "system" for message in messages):
            messages.insert(0, {"role": "system", "content": self._settings.system_prompt})
        place_markers(messages, len(images), len(videos))

        source = self._data_source if is_empty(cells["data_source"]) else as_text(cells["data_source"]).strip()
        supervised = self._settings.supervised
        has_answer = self._settings.needs_answers or columns["answer"]
        answer = self._answer(record, columns["answer"], warn) if has_answer else ""
        row = Row(
            origin=origin,
            messages=messages,
            answer=answer,
            response=self._text_to_learn(record, reply, cells["answer"], answer) if supervised else "",
            images=tuple(image.source for image in images),
            data_source=source,
            extra_info=_extra_info(record, {plain_name(name) for name in (*columns.values(), *image_columns) if name}),
            columns=_json_value(_without_pixels(record.cells)),
            is_chat=bool(chat_turns(cells["prompt"])),
            image_limits=tuple(image.limits for image in images) if any(any(image.limits) for image in images) else (),
            videos=tuple(videos),
        )
        read += [*image_columns, *(columns[part] or "" for part in ("answer", "videos", "data_source"))]
        warn_of_left_out(record, row, read, self._folder, warn)
        return replace(row, warnings=tuple(dict.fromkeys(warnings))) if warnings else row

    def _refuse_unread_images(self, sample: Sequence[Record]) -> None:
        """Refuses an unread image column. Without markers, nothing else shows that the model gets no images."""
        for record in sample:
            reader = MessageReader(self._folder, _ignore)
            try:
                reader.read(record.get(self._column(record, "prompt") or ""), with_reply=True)
            except CellError:
                continue
            if reader.images or reader.videos:
                return
        for record in sample:
            try:
                read = [self._column(record, part) or "" for part in ("prompt", "answer")]
            except CellError:
                continue
            for name, surely in unread_images(record, read, self._folder):
                # An entry of a column may be for a tool or a verifier. It gets a warning.
                if surely and name in record.cells:
                    raise CellError(
                        f"the column {name} seems to hold images, but would not be read. Name it with "
                        f"data_columns.images (--column images={name}), remove it, or set is_multimodal to false."
                    )

    def _column(self, record: Record, part: str) -> str | None:
        groups = [[self._mapped[part]]] if part in self._mapped else RECOGNISED[part]
        return next(filter(None, map(record.first_present, groups)), None)

    def _image_columns(self, record: Record) -> list[str]:
        if "images" in self._mapped:
            return [name for name in [self._mapped["images"]] if record.get(name) is not ABSENT]
        present = [name for name in RECOGNISED["images"][0] if record.get(name) is not ABSENT]
        filled = [name for name in present if not holds_nothing(record.get(name))][:1]
        if filled and isinstance(structured(record.get(filled[0])), list):
            return filled
        numbers = {
            name: int(found[1]) for name in record.cells if (found := _NUMBERED_IMAGE.fullmatch(plain_name(name)))
        }
        return (filled or present[:1]) + sorted(numbers, key=numbers.__getitem__)

    def _images(self, record: Record, columns: list[str], reader: MessageReader, warn: Warn) -> list[CellImage]:
        in_messages = reader.images
        first, *others = [read_images(record.get(name), self._folder, warn) for name in columns] or [[]]
        numbered = [image for images in others for image in images]
        # `image` may be a copy of `image_1`.
        listed = numbered if numbered[:1] == first else first + numbered
        if in_messages and listed and [image.source for image in in_messages] != [image.source for image in listed]:
            raise CellError(f"there are images both in the messages and in {columns[0]}. Keep them in one.")
        images = listed or in_messages
        # A part may set the limits of an image that a column holds.
        if listed and len(reader.image_parts) == len(listed):
            images = [with_limits([one], part.get)[0] for one, part in zip(listed, reader.image_parts, strict=True)]
        if images and not self._settings.multimodal:
            raise CellError("the row has an image, but is_multimodal is false. Set it to true.")
        return with_limits(images, lambda key: record.get(key) if key.endswith("pixels") else None)

    def _videos(
        self, record: Record, column: str | None, marked: bool, reader: MessageReader, warn: Warn
    ) -> list[Video]:
        # Unless the prompt asks for a video, such a column may only name the one that the row was made from.
        may_be_origin = not (marked or reader.video_parts) or not self._settings.multimodal
        if may_be_origin and "videos" not in self._mapped and column in RECOGNISED["videos"][1]:
            column = None
        listed = read_videos(record.get(column), self._folder, warn) if column else []
        if reader.videos and listed and [one.source for one in reader.videos] != [one.source for one in listed]:
            raise CellError(f"there are videos both in the messages and in {column}. Keep them in one.")
        videos = listed or reader.videos
        if reader.video_parts and not videos:
            raise CellError("a message has a video part, but the row has no video. Give it there or in videos.")
        # A part may set the options of a video that a column holds.
        if listed and len(reader.video_parts) == len(listed):
            videos = [with_options([one], part.get)[0] for one, part in zip(listed, reader.video_parts, strict=True)]
        if videos and not self._settings.multimodal:
            raise CellError("the row has a video, but is_multimodal is false. Set it to true.")
        return with_limits(videos, lambda key: record.get(key) if key.endswith("pixels") else None, "a video")

    def _filled(self, record: Record, part: str, column: str | None, warn: Warn) -> Any:
        if column is None:
            raise CellError(_no_column(part, record))
        if is_empty(value := record.get(column)):
            raise CellError(f"the {part} (column {column}) is empty. Fill it in, or remove the row.")
        check_not_missing(value, f"the {part} (column {column})", record.typed, warn)
        return value

    def _prompt(
        self, record: Record, column: str | None, reader: MessageReader, warn: Warn
    ) -> tuple[list[dict[str, str]], list[str]]:
        """The messages, and the columns that are in them whole."""
        template = self._template
        cell = self._filled(record, "prompt", column, warn) if self._reads_prompt else ""
        messages = reader.read(cell, self._settings.supervised)
        read = [column] if column and self._reads_prompt else []
        if template:
            last = next(message for message in reversed(messages) if message["role"] == "user")
            check_latex(last["content"], "the prompt")
            last["content"] = template.fill(record, column, last["content"], warn)
            read += template.whole_columns
        return messages, read

    def _text_to_learn(self, record: Record, reply: str | None, stored_answer: Any, answer: Any) -> str:
        column = None if "answer" in self._mapped else record.first_present(_SOLUTIONS)
        cell = reply if reply is not None else record.get(column) if column else stored_answer
        if reply is None and (turns := chat_turns(cell)):
            if len(turns) > 1:
                raise CellError("the text to learn is several messages. Move all but the last into the prompt.")
            chat = [{"role": "user", "content": ""}, *turns]
            cell = MessageReader(self._folder, _ignore).read(chat, with_reply=True)[1]["content"]
        elif isinstance(cell, list) and len(cell) == 1 and isinstance(cell[0], dict) and "content" in cell[0]:
            cell = cell[0]["content"]
        text = "" if is_empty(cell) else as_text(cell)
        check_not_missing(text, "the text to learn", record.typed, _ignore)
        check_latex(text, "the text to learn")
        if self._response:
            known = {"solution": working(text), "answer": answer}
            text = self._response.fill(lambda name: known[name] if name in known else field_value(record, name))
        if not text.strip():
            raise CellError("there is no text to learn. Give a last assistant message, or a response or answer column.")
        return text

    def _answer(self, record: Record, column: str | None, warn: Warn) -> Any:
        self._filled(record, "answer", column, warn)
        value = answer_cell(record, str(column))
        if isinstance(value, list | dict):
            check_latex(value, f"the answer (column {column})")
            return _json_value(value)
        if isinstance(value, float) and math.isinf(value):
            raise CellError(f"the answer (column {column}) is not a finite number. Write it as text.")
        return final_answer(as_text(value), str(column), plain_name(str(column)).endswith("solution"), warn)


def _ignore(_: str) -> None:
    """Drops the warnings of a trial reading; the real reading repeats them."""


def _no_column(part: str, record: Record) -> str:
    return f"no {part} column was found. {record.describe()} Name it with data_columns.{part} (--column {part}=NAME)."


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
    return None if is_embedded_image(value) or str(value)[:11] == "data:video/" else value


def _json_value(value: Any) -> Any:
    """The value as JSON types without pixels, since answers and extra columns travel to verifiers and logs."""
    if isinstance(value, dict):
        return {str(name): _json_value(item) for name, item in value.items() if not isinstance(item, bytes)}
    if isinstance(value, list | tuple):
        return [_json_value(item) for item in value if not isinstance(item, bytes)]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, str | int) else as_text(value)
