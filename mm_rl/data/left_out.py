"""What a row holds beside its prompt, and the model may need: further images, other media, and text."""

import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from mm_rl.data.image_cells import IMAGE_SUFFIX, image_sources, is_embedded_image
from mm_rl.data.record import CellError, Record, Warn, as_text, holds_nothing, plain_name, structured
from mm_rl.data.row import IMAGE_MARKER, MAX_ROW_BYTES, VIDEO_MARKER, ImageSource, Row, Rows
from mm_rl.errors import RowError

_IMAGE_WORD = r"image|img|pic(?:ture)?|photo|fig(?:ure)?|diagram|screenshot|chart|frame|scan|图"
_NAMES_IMAGE = re.compile(rf"(?<![a-z])(?:{_IMAGE_WORD})s?(?![a-z])|image|img", re.IGNORECASE)
_IS_IMAGE = re.compile(rf"(?:{_IMAGE_WORD}|pixel(?:value)?)s?\d*")
_OTHER_MEDIA = re.compile(
    r"data:(?:audio|video|application)/|.{1,300}\.(?:mp[34]|avi|mov|mkv|webm|wav|flac|ogg|m4a)\Z", re.IGNORECASE
)
_IMAGE_FILE_STARTS = (b"\x89PNG", b"\xff\xd8\xff", b"GIF8", b"RIFF", b"BM", b"II*\0", b"MM\0*")
_LINKED_IMAGE = re.compile(r"!\[[^\[\]]{0,200}\]\([^)\s]|<img\s[^<>]{0,200}src=|data:image/\w+;base64,")
_FILE_NAME = re.compile(r"(?:name|path|file|id|source)s?\Z")
_LONGEST_PATH = 1024

_PROMPT_PART = re.compile(
    r"(?:prompt|message|conversation|problem|question|query|instruction|input|context|passage|paragraph|article"
    r"|document|table|hint|caption|premise|hypothesis|system(?:prompt|message)?|history|tool|function"
    r"|(?:answer)?(?:choice|option)|candidate|body|story|statement|stem|scenario|code)s?(?:text|[a-j]|\d+)?|[a-e]"
)
# Prose in these columns is for the verifier, or describes the row.
_NOT_FOR_THE_MODEL = re.compile(
    r"solution|answer|response|completion|output|explanation|rationale|reason|think|cot|truth|label|target|reference"
    r"|rubric|test|reward|source|licen[sc]e|title|note|comment|categor|topic|subject|skill|type|name|tags|meta|info"
)
_INNER_PART = re.compile(r"choices|options|context|passage")
_WORDS = re.compile(r"[\u3040-\u9fff]|\w+")
_PROSE_WORDS = 6


def unread_images(
    record: Record, read: Collection[str], folder: Path, shown: Sequence[ImageSource] = ()
) -> Iterator[tuple[str, bool]]:
    """The columns and entries, other than `read`, with an image not among `shown`, and whether it surely is one."""
    for name, value in _unread(record.cells, {plain_name(name) for name in read}):
        if _is_image(name, value, folder):
            if not _is_shown(name, value, folder, shown):
                yield name, not str(value).startswith("http") or bool(_NAMES_IMAGE.search(name))
        elif not shown and _IS_IMAGE.fullmatch(plain_name(name)) and not _is_shown(name, value, folder, ()):
            yield name, False


def warn_of_left_out(record: Record, row: Row, read: Collection[str], folder: Path, warn: Warn) -> None:
    """Warns of content that does not reach the prompt. `read` are the columns that the row holds in full."""
    known = {plain_name(name) for name in read}
    prompt = "\n".join(message["content"] for message in row.messages)
    images = dict(unread_images(record, read, folder, row.images))
    for name in images:
        warn(f"the image in {name:.60} is left out of the prompt. data_columns.images names the column to read.")
    if not row.images and _LINKED_IMAGE.search(prompt):
        warn("the prompt links to an image, which the model will not see. Give it in an images column.")
    for name, value in _unread(record.cells, known):
        if isinstance(value, str) and _OTHER_MEDIA.match(value):
            warn(
                f"the audio, video or document in {name:.60} is left out of the prompt. "
                "data_columns.videos names a column of videos to read."
            )
    if not row.videos and marks_video(prompt):
        warn(f"the prompt has {VIDEO_MARKER}, but the row has no video. data_columns.videos names its column.")
    inner = {
        f"{column}.{name}": entry
        for column, cell in record.cells.items()
        if isinstance(entries := structured(cell), dict) and plain_name(column) not in known
        for name, entry in entries.items()
        if _INNER_PART.fullmatch(plain_name(str(name)))
    }
    for name, cell in (record.cells | inner).items():
        if plain_name(name) in known or name in images or not (name in inner or _may_belong_in_prompt(name, cell)):
            continue
        # The question may name every choice and still lack their letters.
        lettered = plain_name(name).endswith(("choices", "options")) and re.fullmatch("[A-J]", str(row.answer))
        if not holds_nothing(cell) and not _words([cell, row.answer] if lettered else cell) <= _words(
            [prompt, row.response]
        ):
            warn(
                f"text of the column {name:.60} is left out of the prompt. "
                f"If the model needs it, put {{{name:.60}}} in prompt_template (--template)."
            )


def marks_video(text: str) -> bool:
    """As opposed to quoting HTML."""
    return VIDEO_MARKER in text and "</video>" not in text


def names_prompt_part(name: str) -> bool:
    return bool(_PROMPT_PART.fullmatch(plain_name(name)))


def _may_belong_in_prompt(name: str, cell: Any) -> bool:
    if names_prompt_part(name):
        return True
    if _NOT_FOR_THE_MODEL.search(plain_name(name)):
        return False
    texts = [text for _, text in _leaves(name, cell) if isinstance(text, str) and not is_embedded_image(text)]
    prose = (text[:300].strip() for text in texts if " " in text or not text.isascii())
    return any(text.endswith(("?", "\uff1f")) or len(_WORDS.findall(text)) >= _PROSE_WORDS for text in prose)


def _words(cell: Any) -> set[str]:
    leaves = _leaves("", cell)
    texts = (
        as_text(leaf) for name, leaf in leaves if not name.endswith((".role", ".from", ".type")) and _is_text(leaf)
    )
    return set(_WORDS.findall(" ".join(texts).replace(IMAGE_MARKER, " ").casefold()))


def _is_text(value: Any) -> bool:
    return not isinstance(value, bool) and not is_embedded_image(value)


def _unread(cells: dict[str, Any], known: set[str]) -> Iterator[tuple[str, Any]]:
    for column, cell in cells.items():
        if plain_name(column) not in known:
            yield from ((name, leaf) for name, leaf in _leaves(column, cell) if plain_name(name) not in known)


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """The filled values at any depth, each with its dotted name. `{bytes, path}` is one value."""
    value = structured(value)
    if isinstance(value, dict) and ("bytes" in value or set(value) == {"path"}):
        yield from _leaves(name, value.get("bytes") or value.get("path"))
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _leaves(f"{name}.{key}", item)
    elif isinstance(value, list):
        # A list of numbers may be long, so only its first is read.
        for item in value[:1] if value and isinstance(value[0], int | float) else value:
            yield from _leaves(name, item)
    elif not holds_nothing(value):
        yield name, value


def _is_image(name: str, value: Any, folder: Path) -> bool:
    if isinstance(value, bytes):
        return value.startswith(_IMAGE_FILE_STARTS) or bool(_NAMES_IMAGE.search(name))
    if not isinstance(value, str):
        return False
    if is_embedded_image(text := value.strip()):
        return True
    if len(text) > _LONGEST_PATH or "\n" in text:
        return False
    named = bool(_NAMES_IMAGE.search(name))
    if text.lower().startswith(("http://", "https://")) and " " not in text:
        return named or bool(IMAGE_SUFFIX.search(re.split("[?#]", text)[0]))
    # A sentence may end in a file's name.
    if IMAGE_SUFFIX.search(text):
        return named or " " not in text or os.path.isfile(folder / text)  # noqa: PTH113 (Path's raises on long names)
    return named and os.path.isfile(folder / text)  # noqa: PTH113


def _is_shown(name: str, value: Any, folder: Path, shown: Sequence[ImageSource]) -> bool:
    """Whether the prompt already has this image. Data sets often keep its name, address or a copy beside it."""
    if isinstance(value, bool):
        return True
    with suppress(CellError, OSError, ValueError):
        sources = image_sources(value, folder)
        if not sources or sources[0] in shown:
            return True
        if isinstance(other := sources[0], Path) and not other.is_file():
            names = [image.name for image in shown if isinstance(image, Path)]
            return other.name in names or (len(names) < len(shown) and bool(_FILE_NAME.search(plain_name(name))))
        # Two files are two images, even with the same content.
        shown = [image for image in shown if isinstance(image, bytes) or isinstance(other, bytes)]
        return any(
            0 < _size(image) == _size(other) <= MAX_ROW_BYTES and _content(image) == _content(other) for image in shown
        )
    return False


def _size(image: ImageSource) -> int:
    return image.stat().st_size if isinstance(image, Path) else len(image)


def _content(image: ImageSource) -> bytes:
    return image if isinstance(image, bytes) else image.read_bytes()


class RowWarnings:
    """Passes on each distinct warning once, with the first row that has it."""

    _MOST = 20

    def __init__(self, warn: Warn, said: Iterable[str] = ()) -> None:
        self._warn, self.said = warn, set(said)

    def read(self, rows: Rows, indices: Iterable[int], more: Callable[[Row], list[str]]) -> None:
        """Passes on these rows' warnings, without decoding images. A bad row is reported where it is skipped."""
        for index in indices:
            with suppress(RowError):
                row = rows[index]
                self.add(row.origin, *row.warnings, *more(row))

    def add(self, origin: str, *warnings: str) -> None:
        for warning in warnings:
            if warning not in self.said and len(self.said) <= self._MOST:
                self.said.add(warning)
                more = len(self.said) > self._MOST
                self._warn(f"{origin}: " + ("further warnings about rows are not shown." if more else warning))
