"""Which rows a run reads: their order, the splits, and those it skips."""

import json
import random

import numpy as np
import pytest

from mm_rl.config.settings.data import DataSettings
from mm_rl.data.dataset import open_dataset
from mm_rl.data.left_out import RowWarnings
from mm_rl.data.prompts import PromptTooLong
from mm_rl.data.row import Row
from mm_rl.data.sampler import Sampler, derive_seed
from mm_rl.data.skips import Skip, SkipTracker, TooManySkips
from mm_rl.errors import InputError, RowError


def draws(sampler, count, start=0):
    return [sampler.row_at(position) for position in range(start, start + count)]


@pytest.mark.parametrize("first_pass", [0, 10_000 // 13, 10**9])
def test_each_pass_has_each_row_once_in_an_order_of_its_own(first_pass):
    rows = draws(Sampler([9, 4], None, shuffle=True, seed=1), 26, 13 * first_pass)
    assert sorted(rows[:13]) == sorted(rows[13:]) == [*range(13)] != rows[:13] != rows[13:]
    assert rows != draws(Sampler([9, 4], None, shuffle=True, seed=2), 26, 13 * first_pass)


def test_file_order():
    assert draws(Sampler([2, 1], None, shuffle=False, seed=1), 7) == [0, 1, 2, 0, 1, 2, 0]
    assert draws(Sampler([2, 3], [1, 1], shuffle=False, seed=1), 8) == [0, 2, 1, 3, 0, 4, 1, 2]


def test_weights_hold_in_every_stretch_and_each_file_makes_whole_passes():
    rows = draws(Sampler([7, 1000], [3, 1], shuffle=True, seed=1), 12_000)
    from_small = np.array(rows) < 7
    assert set(np.convolve(from_small, np.ones(32), "valid")) <= {23, 24, 25}
    small, large = [row for row in rows if row < 7], [row for row in rows if row >= 7]
    assert all(sorted(small[first : first + 7]) == [*range(7)] for first in range(0, len(small) - 7, 7))
    assert sorted(large) == sorted([*range(7, 1007)] * 3)


def test_a_tiny_weight_is_not_rounded_to_nothing():
    assert draws(Sampler([1, 1], [1e9, 1], shuffle=False, seed=1), 10_001).count(1) == 1


def test_a_row_depends_on_its_position_alone():
    def sampler():
        return Sampler([5, 11], [1, 2], shuffle=True, seed=1)

    in_order, positions, resumed = draws(sampler(), 300), random.Random(0).sample(range(300), 300), sampler()
    assert [resumed.row_at(position) for position in positions] == [in_order[position] for position in positions]


def test_derived_seeds_are_far_apart_whatever_the_integer_type():
    seeds = sorted(derive_seed(root, draw) for root in range(30) for draw in range(30))
    assert min(np.diff(seeds)) > 10_000
    assert derive_seed(np.int64(1), "a", np.int32(2)) == derive_seed(1, "a", 2)


@pytest.fixture
def dataset(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, count in {"a": 10, "b": 20, "c": 2}.items():
        rows = ({"question": "Why?", "answer": f"{name}{number}"} for number in range(count))
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return lambda **settings: open_dataset(DataSettings(**settings), tokenizer=None)


def test_each_file_is_split_on_its_own(dataset):
    data = dataset(files=["a.jsonl", "b.jsonl"], split="70,10,20", validation_sets={"extra": "c.jsonl"})
    assert data.training.sizes == [7, 14]
    assert [data.training[n].answer for n in (0, 6, 7, 20)] == ["a0", "a6", "b0", "b13"]
    validation = [(data.validation.set_name(n), data.validation[n].answer) for n in range(len(data.validation))]
    assert validation == [("extra", "c0"), ("extra", "c1"), ("valid", "a7"), ("valid", "b14"), ("valid", "b15")]


def test_a_file_too_small_to_give_held_out_rows_does_not_shift_the_others(dataset):
    validation = dataset(files=["c.jsonl", "a.jsonl"], split="9,1").validation
    assert (len(validation), validation[0].answer) == (1, "a9")
    assert len(dataset(files=["a.jsonl"]).validation) == 0


@pytest.mark.parametrize(("split", "message"), [("1,99", "no rows to train on"), ("99,1", "no row for validation")])
def test_a_split_that_leaves_a_side_empty(dataset, split, message):
    with pytest.raises(InputError, match=message):
        dataset(files=["a.jsonl"], split=split)


def test_a_skipped_row_counts_and_warns_once_and_each_kind_has_its_own_limit():
    warnings = []
    ledger = SkipTracker(200, DataSettings(), warnings.append)
    for index in (1, 1, 2, 1):
        ledger.record(index, Skip.of(RowError(f"row {index} is unreadable")))
    assert warnings == ["Skipping a row: row 1 is unreadable", "Skipping a row: row 2 is unreadable"]
    for index in range(100, 140):
        ledger.record(index, Skip.of(PromptTooLong("long")))
    assert len(warnings) == 2 + 20
    with pytest.raises(TooManySkips, match=r"41 of 200 rows are too long, more than rl_config\.max_dropped_row_share"):
        ledger.record(140, Skip.of(PromptTooLong("long")))
    with pytest.raises(TooManySkips, match=r"third\nAt least 3 of 200 rows are unusable"):
        ledger.record(3, Skip.of(RowError("third")))


def probe(total, is_bad):
    class Encoder:
        def encode(self, row, warn):
            tried.append(row)
            if is_bad(row.answer):
                raise RowError(row.origin)

    tried, rows = [], [Row(f"row {n}", [], n, data_source=f"part {2 * n // total}") for n in range(total)]
    return SkipTracker(total, DataSettings(), lambda _: None).probe(rows, Encoder(), RowWarnings(print)), len(tried)


def test_the_probe_samples_the_whole_data_and_stops_only_a_clear_excess():
    assert probe(10_000, lambda number: number < 100) == ({"part 0", "part 1"}, 256)
    assert probe(0, lambda number: True) == (set(), 0)
    with pytest.raises(TooManySkips, match="14 of 256 rows are unusable"):
        probe(10_000, lambda number: number > 9_000)
