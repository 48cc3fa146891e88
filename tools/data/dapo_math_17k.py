"""Write DAPO-Math-17k as train.parquet with each problem once; the published file repeats them many times."""

from collections.abc import Iterator

from mm_rl.data.prepare import every_row, prepare
from mm_rl.data.row import Row, Rows


def distinct(rows: Rows) -> Iterator[Row]:
    """A problem listed with two different answers is left out, since one of them would reward a wrong response."""
    problems: dict[str, dict[str, Row]] = {}
    for row in every_row(rows):
        problems.setdefault(repr(row.messages), {}).setdefault(repr(row.answer), row)
    disputed = sum(len(answers) > 1 for answers in problems.values())
    print(f"{len(problems):,} distinct problems; {disputed:,} left out because their answers disagree")
    return (row for answers in problems.values() if len(answers) == 1 for row in answers.values())


if __name__ == "__main__":
    prepare(
        __doc__,
        hub_name="BytedTsinghua-SIA/DAPO-Math-17k",
        data_source="math_dapo",
        verifier="acc_for_dapo",
        out="data/dapo-math-17k",
        splits=("train",),
        template="{prompt}",  # Its prompts already ask for an "Answer:" line.
        select=distinct,
    )
