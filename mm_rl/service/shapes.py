"""The JSON of the API. Fields may be added; none may change or go."""

import base64
import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from mm_rl.config.limits import Budget
from mm_rl.errors import InputError

State = Literal["running", "pausing", "paused", "cancelling", "cancelled", "finished", "failed"]
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _texts(item)


def _from_base64(text: object) -> bytes:
    if not isinstance(text, str):
        raise ValueError("give the file's content as base64 text")
    return base64.b64decode("".join(text.split()), validate=True)


class _Request(BaseModel):
    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _plain_text(cls, values: Any) -> Any:
        """Limit the size, and refuse the characters that JSON can hold but no path, argument or UTF-8 file can."""
        # Only images may be large, so they count as values and not by their length.
        counted = values
        if isinstance(values, dict) and isinstance(images := values.get("images"), list):
            counted = values | {"images": [None if isinstance(image, str) else image for image in images]}
        try:
            Budget("it").spend_tree(counted)
        except InputError as error:
            raise ValueError(str(error).rstrip(".")) from None
        if any(map(_NOT_TEXT.search, _texts(counted))):
            raise ValueError("remove the NUL character or half of a surrogate pair from its text")
        return values


class NewRun(_Request):
    recipe: str | dict[str, Any] = Field(description="The path of a recipe on the server, or the recipe itself")
    overrides: list[str] = Field([], description="`a.b=c` settings that replace the recipe's")


class Run(BaseModel):
    id: str
    state: State
    iteration: int | None = Field(description="The latest that has metrics")
    folder: str = Field(description="The run folder")
    created: str = Field(description="UTC, in ISO 8601")
    error: str | None = Field(description="Why it failed")


class RunList(BaseModel):
    runs: list[Run] = Field(description="Oldest first")


class RunMetrics(BaseModel):
    metrics: list[dict[str, int | float | None]] = Field(description="The lines of `metrics.jsonl`")


class RunLog(BaseModel):
    lines: list[str]


class Message(_Request):
    role: Literal["system", "user", "assistant"]
    content: str


class Question(_Request):
    model: str = Field(
        min_length=1, max_length=4096, description="A run folder, a checkpoint, a Megatron or HF folder, or a hub name"
    )
    messages: list[Message] = Field(min_length=1, description="Together they hold one `<image>` for each image")
    images: list[Annotated[bytes, BeforeValidator(_from_base64)]] = Field([], description="Image files, in base64")
    seed: int | None = Field(None, ge=0, lt=2**32, description="Samples by the recipe's settings; without it, greedy")
    recipe: str | dict[str, Any] | None = Field(None, description="Default: that of the model's run, if it has one")
    overrides: list[str] = Field([], description="`a.b=c` settings that replace the recipe's")


class Answer(BaseModel):
    response: str = Field(description="The model's last turn")
    turns: int = Field(description="The model's turns")
    outcome: str = Field(description="How the episode ended")
    tokens: int = Field(description="Those of all turns and tool results")


class Problem(BaseModel):
    error: str = Field(description="What is wrong, and how to fix it")
