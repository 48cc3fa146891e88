"""Settings of the rows and their prompts."""

from typing import Any, Literal, Self

from pydantic import ConfigDict, NonNegativeInt, PositiveFloat, PositiveInt, PrivateAttr, field_validator

from mm_rl.config.settings.declaration import ACTOR, MEGATRON, RL, Settings, key


class DataFile(Settings):
    model_config = ConfigDict(extra="forbid")

    path: str
    weight: PositiveFloat | None = None


class DataSettings(Settings):
    """Data"""

    files: tuple[DataFile, ...] = key(
        MEGATRON + "data_path", (), "Training data: a path, or a list of paths or of `{path, weight}`"
    )
    validation_sets: dict[str, str] = key(
        MEGATRON + "val_data_path", {}, "Validation data: a path, or a map of name to path"
    )
    split: str = key(
        MEGATRON + "split", "100,0,0", "Weights that cut each file into training, validation and unused rows"
    )
    keep_file_order: bool = key(MEGATRON + "no_shuffle", False, "Read rows in file order, not in a new order each pass")
    columns: dict[Literal["prompt", "answer", "images", "videos", "data_source"], str] = key(
        MEGATRON + "data_columns", {}, "Column of `prompt`, `answer`, `images`, `videos` or `data_source`, if not found"
    )
    image_dir: str | None = key(
        MEGATRON + "image_dir", None, "Where relative image and video paths start; default: the data file's folder"
    )
    prompt_template: str | None = key(
        MEGATRON + "prompt_template", None, "The user message, with `{prompt}` and `{column}` fields, or a Jinja file"
    )
    system_prompt: str | None = key(MEGATRON + "system_prompt", None, "System message for rows that have none")
    chat_template: bool = key(MEGATRON + "apply_chat_template", True, "False gives the model the messages' bare text")
    response_template: str | None = key(
        MEGATRON + "response_template", None, "For SFT: the text to learn, with `{solution}`, `{answer}` or `{column}`"
    )
    decode_ids: bool = key(
        MEGATRON + "decode_prompt_ids", False, "Read the prompts of a `.bin` file as a user's text, not as finished ids"
    )
    template_arguments: dict[str, Any] = key(
        MEGATRON + "chat_template_kwargs", {}, "Variables of the chat template, such as `enable_thinking`"
    )
    max_rows: PositiveInt | None = key(MEGATRON + "max_samples", None, "Train on only the first N rows of each file")
    max_validation_rows: PositiveInt | None = key(
        MEGATRON + "max_val_samples", None, "Validate on only the first N rows of each set"
    )
    multimodal: bool = key(RL + "is_multimodal", True, "False declares a text run: a row with an image is bad")
    text_prompt_cut: PositiveInt | None = key(
        MEGATRON + "seq_length", None, "In a text run, prompts are cut after this many tokens"
    )
    max_prompt_tokens: PositiveInt = key(
        RL + "max_prompt_length", 1024, "Prompt tokens with images expanded; images shrink to fit, longer rows drop"
    )
    truncation: Literal["drop", "error", "left", "right", "middle"] = key(
        RL + "truncation", "drop", "A longer row is dropped, stops the run, or loses the text at that place"
    )
    min_pixels: PositiveInt | None = key(RL + "min_pixels", None, "Least image area; default: the processor's")
    max_pixels: PositiveInt | None = key(RL + "max_pixels", None, "Greatest image area; default: the processor's")
    video_fps: float = key(RL + "video_fps", 2.0, "Frames taken of each second of a video", gt=0, le=1000)
    video_min_frames: int = key(RL + "video_min_frames", 4, "Least frames taken of a video that has so many", ge=2)
    video_max_frames: int = key(RL + "video_max_frames", 768, "Most frames taken of a video", ge=2)
    video_min_pixels: PositiveInt | None = key(
        RL + "video_min_pixels", None, "Least area of a frame; default: that of 128 tokens"
    )
    video_max_pixels: PositiveInt | None = key(
        RL + "video_max_pixels", None, "Greatest area of a frame; default: that of 768 tokens"
    )
    max_bad_share: float = key(
        RL + "max_bad_row_share", 0.01, "Fraction of rows that may be unreadable and skipped", ge=0, lt=1
    )
    max_dropped_share: float = key(
        RL + "max_dropped_row_share", 0.2, "Fraction of rows that may be dropped as too long", ge=0, lt=1
    )
    loader_threads: NonNegativeInt = key(ACTOR + "num_workers", 2, "Threads per rank that decode rows; 0 is one")

    _supervised: bool = PrivateAttr(False)
    _answers_optional: bool = PrivateAttr(False)

    def for_supervised_training(self) -> Self:
        copy = self.model_copy()
        copy._supervised = True
        return copy

    def with_optional_answers(self) -> Self:
        copy = self.model_copy()
        copy._answers_optional = True
        return copy

    @property
    def needs_answers(self) -> bool:
        return not (self._supervised or self._answers_optional)

    @property
    def supervised(self) -> bool:
        """In SFT, rows also give the text to learn, which may be their last message."""
        return self._supervised

    @field_validator("files", mode="before")
    @classmethod
    def _paths_as_files(cls, value: Any) -> Any:
        entries = value if isinstance(value, list | tuple) else [value]
        return [{"path": entry} if isinstance(entry, str) else entry for entry in entries]

    @field_validator("validation_sets", mode="before")
    @classmethod
    def _path_as_set(cls, value: Any) -> Any:
        return {"val": value} if isinstance(value, str) else value

    @field_validator("split")
    @classmethod
    def _three_weights(cls, value: str) -> str:
        parts = [part.strip() for part in value.split(",")]
        if len(parts) > 3 or not all(part.replace(".", "", 1).isdecimal() for part in parts) or not float(parts[0]):
            raise ValueError("give up to three weights with the first above 0, such as 90,10,0")
        return value

    @property
    def split_shares(self) -> tuple[float, float]:
        """The fractions of each file that are for training and for validation."""
        weights = [float(part) for part in self.split.split(",")] + [0.0]
        return weights[0] / sum(weights), weights[1] / sum(weights)
