"""What the preparation scripts share: their command line, and writing rows as Parquet in verl's schema."""

import argparse
import sys
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from mm_rl.config.settings.data import DataSettings
from mm_rl.data.images import decode_image
from mm_rl.data.left_out import RowWarnings
from mm_rl.data.readers import open_rows
from mm_rl.data.record import as_text
from mm_rl.data.row import Row, Rows
from mm_rl.errors import InputError

_ROWS_PER_GROUP = 256
_SCHEMA = pa.schema(
    {
        "data_source": pa.string(),
        "prompt": pa.list_(pa.struct({"role": pa.string(), "content": pa.string()})),
        "images": pa.list_(pa.struct({"bytes": pa.binary(), "path": pa.string()})),
        "ability": pa.string(),
        "reward_model": pa.struct({"style": pa.string(), "ground_truth": pa.string()}),
        "extra_info": pa.struct({"split": pa.string(), "index": pa.int64(), "answer": pa.string()}),
    }
)


def every_row(rows: Rows) -> Iterator[Row]:
    return (rows[index] for index in range(len(rows)))


def prepare(
    description: str | None,
    *,
    hub_name: str,
    data_source: str,
    verifier: str,
    out: str,
    splits: tuple[str, ...],
    template: str,
    select: Callable[[Rows], Iterable[Row]] = every_row,
) -> None:
    """Run a preparation script. Raises `SystemExit` with status 2 on bad input."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--source", default=hub_name, help="hub name, folder of splits, or one file to train on")
    parser.add_argument("--out", type=Path, default=Path(out), help="folder for a Parquet file per split")
    parser.add_argument("--template", default=template, help="the user message")
    arguments = parser.parse_args()
    source, settings = arguments.source, DataSettings(prompt_template=arguments.template)
    paths = {"train": source} if Path(source).is_file() else {split: f"{source}@{split}" for split in splits}
    if len(splits) == 1:
        paths = {splits[0]: source}
    try:
        if arguments.out.resolve() in (Path(source).resolve(), Path(source).resolve().parent):
            raise InputError(f"{arguments.out} holds the source, which must not be overwritten. Give another --out.")
        for split, rows in {split: open_rows(path, settings) for split, path in paths.items()}.items():
            target = arguments.out / f"{split}.parquet"
            written = _write(select(rows), target, data_source, split)
            print(f"{target}: {written:,} of {len(rows):,} rows")
        if arguments.template == template:
            print(f"These prompts ask for the answer in the form that verifier_function: [{verifier}] scores.")
    except (InputError, OSError) as error:
        _report("error", str(error))
        sys.exit(2)


def _report(kind: str, text: str) -> None:
    # Messages quote the data, which must not steer the terminal.
    print(f"{kind}:", "".join(c if c.isprintable() else repr(c)[1:-1] for c in text), file=sys.stderr)


def _write(rows: Iterable[Row], target: Path, data_source: str, split: str) -> int:
    warnings = RowWarnings(lambda text: _report("warning", text))
    records = (_record(row, data_source, split, index, warnings) for index, row in enumerate(rows))
    written = 0
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_suffix(".partial")
    try:
        with pq.ParquetWriter(partial, _SCHEMA) as writer:
            while group := list(islice(records, _ROWS_PER_GROUP)):
                writer.write_table(pa.Table.from_pylist(group, _SCHEMA))
                written += len(group)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
    return written


def _record(row: Row, data_source: str, split: str, index: int, warnings: RowWarnings) -> dict[str, Any]:
    if row.videos:
        raise InputError(f"{row.origin} has a video, which this script does not write. Train on the file as it is.")
    limits = ["its images' own pixel limits are not written."] if row.image_limits else []
    warnings.add(row.origin, *row.warnings, *limits)
    for source in row.images:
        decode_image(source, row.origin)
    answer = as_text(row.answer)
    return {
        "data_source": data_source,
        "prompt": row.messages,
        "images": [{"bytes": image.read_bytes() if isinstance(image, Path) else image} for image in row.images],
        "ability": "math",
        "reward_model": {"style": "rule", "ground_truth": answer},
        # MindSpeed takes its label from here.
        "extra_info": {"split": split, "index": index, "answer": answer},
    }
