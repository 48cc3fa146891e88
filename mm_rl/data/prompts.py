"""Encoding a row as the token ids, resized images and frames that rollout and training both get."""

import functools
import math
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jinja2 import TemplateError
from PIL import Image

from mm_rl.config.settings.data import DataSettings
from mm_rl.data.chat import Chat, after_open_thinking, opens_thinking
from mm_rl.data.group import Prompt, Response, SampledVideo, VideoTokens
from mm_rl.data.image_format import ImageFormat, Size
from mm_rl.data.images import decode_image
from mm_rl.data.record import SURROGATE, Warn
from mm_rl.data.row import IMAGE_MARKER, VIDEO_MARKER, Row
from mm_rl.data.video_format import PromptVideo, VideoFormat
from mm_rl.errors import RowError

Spans = tuple[tuple[int, int], ...]
_NOT_SHOWN = "Error: an image could not be shown."


class PromptTooLong(RowError):
    """The row does not fit `max_prompt_length`, even with its images and videos at their least size."""


class _Layout(NamedTuple):
    """A prompt whose images are not resized yet, and whose videos are not decoded."""

    ids: list[int]
    spans: Spans
    is_video: list[bool]
    """For each span."""
    images: list[tuple[Image.Image, Size]]
    videos: list[tuple[PromptVideo, SampledVideo]]


class PromptEncoder:
    def __init__(
        self,
        processor: Any,
        image_format: ImageFormat,
        image_token_id: int,
        settings: DataSettings,
        tools: Sequence[dict[str, Any]] = (),
        video: VideoTokens | None = None,
    ) -> None:
        self.tokenizer = getattr(processor, "tokenizer", processor)
        self.image_format = image_format
        self._chat, self._image_token_id, self._settings = Chat(processor, settings, tools), image_token_id, settings
        self._tokenizer_lock = threading.Lock()
        self.special_tokens = [one.content for one in self.tokenizer.added_tokens_decoder.values() if one.special]
        self._video_token_id = video.pad if video else -1
        self._feature_ids = {image_token_id, self._video_token_id}
        self._videos = video and VideoFormat(video, image_format, settings, functools.lru_cache(2**14)(self._tokenize))

    def encode(self, row: Row, warn: Warn = lambda _: None) -> Prompt:
        """The row's prompt. `warn` receives each part of the row that the recipe or the model leaves out."""
        layout = self._lay_out(row, warn)
        images = (self.image_format.resize(image, size).numpy() for image, size in layout.images)
        videos = (self._videos.decode(*video) for video in layout.videos if self._videos)
        return Prompt(
            np.array(layout.ids, np.int32),
            tuple(next(videos if is_video else images) for is_video in layout.is_video),
            layout.spans,
            tuple(image.size for image, _ in layout.images),
            tuple(sampled for _, sampled in layout.videos),
        )

    def check(self, row: Row, warn: Warn) -> None:
        """Raises and warns as `encode` does, but decodes only the first frame of each video."""
        self._lay_out(row, warn)

    def _lay_out(self, row: Row, warn: Warn) -> _Layout:
        settings = self._settings
        if row.videos and not self._videos:
            raise RowError(
                f"{row.origin} has a video, but only Qwen2.5-VL, Qwen3-VL and Qwen3.5 models take video. "
                "Use one of them, or give the frames as images."
            )
        if row.images and not settings.multimodal:
            raise RowError(f"{row.origin} has an image, but rl_config.is_multimodal is false. Set it to true.")
        if row.images and self._image_token_id < 0:
            raise RowError(f"{row.origin} has an image, but the model takes only text.")
        ids = self._prompt_ids(row)
        for warning in self.template_warnings(row):
            warn(warning)
        if not settings.multimodal and len(ids) > (settings.text_prompt_cut or len(ids)):
            ids = ids[: settings.text_prompt_cut]
            warn(f"the prompt's end is left out, since {settings.key_of('text_prompt_cut')} cuts it. Raise that.")
        if not ids:
            raise RowError(f"{row.origin} has an empty prompt. Fill it in or remove the row.")
        for kind, count, marker, token_id in (
            ("image", len(row.images), IMAGE_MARKER, self._image_token_id),
            ("video", len(row.videos), VIDEO_MARKER, self._video_token_id),
        ):
            if ids.count(token_id) != count:
                raise RowError(
                    f"{row.origin} has {count} {kind}s, but its prompt has {ids.count(token_id)} "
                    f"{self.tokenizer.convert_ids_to_tokens(token_id)} tokens. Mark each {kind} with {marker}, keep "
                    f"the model's own tokens out of the text, and use a chat template that prints {kind}s."
                )
        if row.videos:
            ids = self._without_video_brackets(ids)
        is_video = [token == self._video_token_id for token in ids if token in self._feature_ids]

        images = [decode_image(source, row.origin) for source in row.images]
        videos = [self._videos.open(video, row.origin) for video in row.videos if self._videos]
        budget = settings.max_prompt_tokens - (len(ids) - len(is_video))
        try:
            sizes = self._fit(row, [image.size for image in images], self._image_budget(videos, budget), warn)
            placeholders = [self.image_format.placeholder(size) for size in sizes]
            budget -= sum(map(len, placeholders))
            sampled = self._videos.fit(videos, budget, warn) if self._videos and videos else []
        except ValueError as error:
            kind = "a video or an image" if videos else "an image"
            raise RowError(f"{row.origin} has {kind} that the model cannot take: {error}. Crop or pad it.") from None
        ids, spans = self._expand(ids, placeholders, sampled)
        if settings.truncation in ("left", "right", "middle") and len(ids) > settings.max_prompt_tokens:
            warn(f"text at the prompt's {settings.truncation} is left out, to fit max_prompt_length. Raise that.")
            ids, spans = truncate(ids, spans, settings.max_prompt_tokens, settings.truncation)
        if len(ids) > settings.max_prompt_tokens:
            lower = ["min_pixels"] * bool(images) + ["video_min_pixels", "video_min_frames"] * bool(videos)
            raise PromptTooLong(
                f"{row.origin} needs {len(ids)} prompt tokens, over rl_config.max_prompt_length "
                f"({settings.max_prompt_tokens}). Raise that{', or lower ' * bool(lower)}{' or '.join(lower)}."
            )
        return _Layout(ids, spans, is_video, [*zip(images, sizes, strict=True)], [*zip(videos, sampled, strict=True)])

    def row_warnings(self, row: Row) -> list[tuple[str, str]]:
        """What of the row does not reach the prompt, each with the row's origin."""
        return [(row.origin, text) for text in (*row.warnings, *self.template_warnings(row))]

    def template_warnings(self, row: Row) -> list[str]:
        """What the model's chat template does not print of the row."""
        try:
            role = self._chat.dropped_role(row.messages) if row.prompt_ids is None else None
        except TemplateError:
            return []  # `encode` refuses the row.
        return [f"the model's chat template leaves out text of a {role} message. Move that text."] if role else []

    def encode_answer(self, row: Row, prompt: Prompt, limit: int, banned_ids: Sequence[int]) -> Response:
        """The response that SFT trains on. An answer that is cut gets no end token."""
        opened = opens_thinking(self.decode(prompt.token_ids[-16:], special_tokens=True))
        text = after_open_thinking(row.response) if opened else row.response
        ids = [*self._tokenize(text, row.origin), self.tokenizer.eos_token_id]
        if banned := set(banned_ids).intersection(ids):
            token = self.tokenizer.convert_ids_to_tokens(min(banned))
            raise RowError(f"{row.origin} has {token} in its answer, which no response may hold. Remove it.")
        kept = np.array(ids[:limit], np.int32)
        return Response(kept, np.zeros(len(kept), np.float32), np.ones(len(kept), bool), truncated=len(ids) > limit)

    def encode_results(
        self, results: Sequence[tuple[str, Sequence[bytes]]], end_token: int | None, text_limit: int, room: int
    ) -> Prompt | None:
        """The tools' texts and images, up to where the model goes on. None if they need more tokens than `room`.

        `end_token` is the one with which the model ended its turn, if it did.
        """
        shown = [[image for file in files if (image := self._usable_image(file))] for _, files in results]
        texts = [
            text if len(own) == len(files) else f"{text}\n{_NOT_SHOWN}"
            for (text, files), own in zip(results, shown, strict=True)
        ]
        frame, images = self._chat.around_results(list(map(len, shown))), [image for own in shown for image in own]
        return self._between_turns(frame, texts, images, end_token, text_limit, room)

    def encode_observation(
        self, parts: Sequence[str | bytes], end_token: int | None, text_limit: int, room: int
    ) -> Prompt | None:
        """As `encode_results`, for an environment's texts and image files, which become one user message."""
        shown = [part if isinstance(part, str) else self._usable_image(part) or _NOT_SHOWN for part in parts]
        frame = self._chat.around_observation([isinstance(part, str) for part in shown])
        texts = [part for part in shown if isinstance(part, str)]
        images = [part for part in shown if not isinstance(part, str)]
        return self._between_turns(frame, texts, images, end_token, text_limit, room)

    def _between_turns(
        self,
        frame: Sequence[str],
        texts: Sequence[str],
        images: Sequence[Image.Image],
        end_token: int | None,
        text_limit: int,
        room: int,
    ) -> Prompt | None:
        ids = self._tokenize(frame[0])
        if end_token is not None and end_token in ids[:2]:
            del ids[: ids.index(end_token) + 1]
        for text, closing in zip(texts, frame[1:], strict=True):
            ids += truncate(self._tokenize(text, as_plain_text=True), (), text_limit, "middle")[0]
            ids += self._tokenize(closing)
        # The engine's encoder is sized for a prompt's images.
        budget = min(room - len(ids) + len(images), self._settings.max_prompt_tokens)
        sizes = self.image_format.fit([image.size for image in images], budget)
        ids, spans = self._expand(ids, [self.image_format.placeholder(size) for size in sizes])
        pixels = (self.image_format.resize(image, size).numpy() for image, size in zip(images, sizes, strict=True))
        return Prompt(np.array(ids, np.int32), tuple(pixels), spans) if len(ids) <= room else None

    def decode(self, token_ids: np.ndarray, *, special_tokens: bool) -> str:
        """The ids as text. Ids beyond the tokenizer, which a padded vocabulary can produce, give none."""
        with self._tokenizer_lock:
            return str(self.tokenizer.backend_tokenizer.decode(token_ids.tolist(), not special_tokens))

    def _fit(self, row: Row, sizes: list[Size], budget: int, warn: Warn) -> list[Size]:
        own = {number: limits for number, limits in enumerate(row.image_limits) if any(limits)}
        for number, limits in own.items():
            sizes[number] = self.image_format.within_limits(sizes[number], limits)
        fitted = self.image_format.fit(sizes, budget)
        for number, limits in own.items():
            area = fitted[number][0] * fitted[number][1]
            if limits.resized_width:
                met = fitted[number] == sizes[number]
            else:
                met = (limits.min_pixels or 0) <= area <= (limits.max_pixels or area)
            if not met:
                warn("an image's own pixel limits yield to the model's, or to the recipe's pixels or prompt length.")
        return fitted

    def _image_budget(self, videos: Sequence[PromptVideo], budget: int) -> int:
        """Images get what the videos leave, and at least half unless the videos then cannot fit."""
        if not self._videos or not videos:
            return budget
        least, most = (self._videos.length(self._videos.fit(videos, limit)) for limit in (0, math.inf))
        return min(max(budget - most, budget // 2), budget - least)

    def _usable_image(self, file: bytes) -> Image.Image | None:
        try:
            image = decode_image(file, "A tool's result")
            self.image_format.fit([image.size], self._settings.max_prompt_tokens)
        except (RowError, ValueError):
            return None
        return image if self._settings.multimodal else None

    def _prompt_ids(self, row: Row) -> list[int]:
        try:
            if row.prompt_ids is not None and not self._chat.tools:
                return row.prompt_ids
            if row.prompt_ids is not None and not set(self.tokenizer.all_special_ids).isdisjoint(row.prompt_ids):
                # These ids have been through a template, so the tools get a turn in front of them.
                return self._tokenize(self._chat.prompt([], answer_follows=False)) + row.prompt_ids
            text = self._chat.prompt(row.messages, videos=bool(row.videos))
            return self._tokenize(text, row.origin, bare=not self._settings.chat_template)
        except TemplateError as error:
            raise RowError(f"{row.origin} does not suit the model's chat template: {error}") from None

    def _tokenize(self, text: str, origin: str = "", *, bare: bool = False, as_plain_text: bool = False) -> list[int]:
        """The text's ids. `bare` adds the tokenizer's start token, and `as_plain_text` parses no special token."""
        if SURROGATE.search(text):
            raise RowError(f"{origin} is not valid Unicode: it holds half of a surrogate pair. Fix its text.")
        options = {"add_special_tokens": bare, "split_special_tokens": as_plain_text, "verbose": False}
        with self._tokenizer_lock:
            return list(self.tokenizer.encode(text, **options))

    def _without_video_brackets(self, ids: list[int]) -> list[int]:
        """With timestamps, each pair of frames is opened and closed, and the video as a whole is not."""
        if not self._videos or not (around := self._videos.tokens.around_pair):
            return ids
        bracketed = [around[0], self._video_token_id, around[1]]
        middles = {place + 1 for place in range(len(ids)) if ids[place : place + 3] == bracketed}
        return [token for place, token in enumerate(ids) if place - 1 not in middles and place + 1 not in middles]

    def _expand(
        self, ids: list[int], placeholders: list[list[int]], videos: Sequence[SampledVideo] = ()
    ) -> tuple[list[int], Spans]:
        expanded, spans, done = [], [], 0
        next_image, next_video = iter(placeholders), iter(videos)
        for place in (place for place, token in enumerate(ids) if token in self._feature_ids):
            text = ids[done:place]
            if self._videos and ids[place] == self._video_token_id:
                placeholder = self._videos.placeholder(video := next(next_video))
                # The processor tokenises the first timestamp together with the text before it.
                for first in self._videos.timestamps(video)[:1]:
                    joined = self._tokenize(self.decode(np.array(text), special_tokens=True) + first)
                    own = len(self._tokenize(first))
                    text, placeholder = joined[:-own], joined[-own:] + placeholder[own:]
            else:
                placeholder = next(next_image)
            expanded += text
            spans.append((len(expanded), len(placeholder)))
            expanded += placeholder
            done = place + 1
        return expanded + ids[done:], tuple(spans)


def truncate(ids: Sequence[int], image_spans: Spans, limit: int, place: str) -> tuple[list[int], Spans]:
    """Takes text out at the `left`, `right` or `middle`. Images stay, with the tokens that open and close them."""
    is_text = np.ones(len(ids), bool)
    for start, length in image_spans:
        is_text[max(start - 1, 0) : start + length + 1] = False
    text, excess = np.flatnonzero(is_text), len(ids) - limit
    if not 0 < excess <= len(text):
        return list(ids), image_spans
    first = {"left": 0, "right": len(text) - excess, "middle": (len(text) - excess) // 2}[place]
    removed = text[first : first + excess]
    spans = tuple((start - int((removed < start).sum()), length) for start, length in image_spans)
    return np.delete(ids, removed).tolist(), spans
