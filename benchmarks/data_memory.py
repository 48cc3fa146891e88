"""Peak memory and speed of reading every row of a file in shuffled order, as the file grows.

Each row has an image of its own, and a Parquet file is one row group. Every figure comes from a fresh process.
"""

import argparse
import base64
import io
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image


def write(path: Path, rows: int, side: int) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    random = np.random.default_rng(0)

    def row(index: int) -> dict:
        png = io.BytesIO()
        Image.fromarray(random.integers(0, 256, (side, side, 3), np.uint8)).save(png, "PNG", compress_level=0)
        return {"problem": f"<image>What is in image {index}?", "answer": str(index), "image": png.getvalue()}

    if path.suffix == ".parquet":
        parts = [pa.Table.from_pylist([row(i) for i in range(rows)[at : at + 1000]]) for at in range(0, rows, 1000)]
        pq.write_table(pa.concat_tables(parts), path, row_group_size=rows)
    else:
        with path.open("w") as file:
            for index in range(rows):
                print(json.dumps(row(index), default=lambda png: base64.b64encode(png).decode()), file=file)


def read(path: str) -> dict[str, float]:
    from mm_rl.config.settings.data import DataSettings
    from mm_rl.data.images import decode_image
    from mm_rl.data.readers import open_rows

    start = time.perf_counter()
    rows = open_rows(path, DataSettings())
    opened = time.perf_counter()
    for index in np.random.default_rng(0).permutation(len(rows)):
        row = rows[int(index)]
        if row.answer != str(index):
            raise SystemExit(f"{row.origin} holds the answer {row.answer}")
        decode_image(row.images[0], row.origin)
    seconds = time.perf_counter() - opened
    # Not getrusage, whose peak is inherited from the parent.
    peak = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    return {"open": opened - start, "rate": len(rows) / seconds, "peak": peak / 1024}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--side", type=int, default=56, help="side of each noise image, in pixels")
    parser.add_argument("--read", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.read:
        print(json.dumps(read(arguments.read)))
        return
    print("| Format | Rows | File | Peak memory | First open | Rows per second |\n|---|---|---|---|---|---|")
    for name in ("Parquet", "JSONL"):
        for rows in arguments.rows:
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, f"rows.{name.lower()}")
                write(path, rows, arguments.side)
                command = [sys.executable, __file__, "--read", str(path)]
                seen = json.loads(subprocess.check_output(command, env={**os.environ, "MM_RL_CACHE": folder}))
                print(
                    f"| {name} | {rows:,} | {path.stat().st_size / 2**20:,.0f} MiB | {seen['peak']:.0f} MiB "
                    f"| {seen['open']:.1f} s | {seen['rate']:,.0f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
