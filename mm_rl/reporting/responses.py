"""The responses of one validation or `mm-rl eval`, as JSON lines: a header, and then one line for each row."""

import itertools
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from mm_rl.files import write_atomically
from mm_rl.reporting.history import LoggedGroup, StoredGroup, as_json, stored_group

EVAL_FILE = "responses.jsonl"
ILLUSTRATED_ROWS = 8
"""The first rows of a file, which alone have their images, and which the report shows."""


@dataclass(frozen=True)
class LoggedRow:
    number: int
    """The row's place among all validation rows."""
    set_name: str
    group: LoggedGroup
    """Its first sample is the greedy one."""


class Header(BaseModel):
    format_version: Literal[1]
    iteration: int | None
    rows: int
    metrics: dict[str, float | None]


def write_responses(path: Path, iteration: int | None, metrics: Mapping[str, float], rows: Iterable[LoggedRow]) -> None:
    def line(record: object) -> bytes:
        return json.dumps(as_json(record), ensure_ascii=False, allow_nan=False).encode(errors="replace") + b"\n"

    lines = []
    for place, row in enumerate(rows):
        left_out = ("kept", "weight_version") + ("images",) * (place >= ILLUSTRATED_ROWS)
        stored = {name: value for name, value in stored_group(row.group).items() if name not in left_out}
        lines.append(line({"row": row.number, "set": row.set_name} | stored))
    header = Header(format_version=1, iteration=iteration, rows=len(lines), metrics=dict(metrics))
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, b"".join([line(header.model_dump()), *lines]))


def read_responses(path: Path) -> tuple[Header, list[StoredGroup]]:
    """The header and the illustrated rows. Raises ValueError where the file is damaged or of another format."""
    with path.open("rb") as file:
        header = Header.model_validate_json(file.readline())
        return header, [StoredGroup.model_validate_json(line) for line in itertools.islice(file, ILLUSTRATED_ROWS)]
