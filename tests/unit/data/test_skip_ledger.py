"""The count of bad rows across a resume."""

import pytest
from support.material import recipe

from mm_rl import InputError
from mm_rl.data.skips import Skip, SkipTracker
from mm_rl.errors import RowError


def test_rows_mended_since_the_checkpoint_no_longer_count():
    def load(index):
        if index == 0:
            raise RowError("still bad")

    ledger = SkipTracker(100, recipe(load="unused", max_bad_row_share=0.03).data, print)
    ledger.inherit({"bad": [0, 1, 2]}, load)
    for index in (50, 51):
        ledger.record(index, Skip("bad", "new"))
    assert ledger.rows["bad"] == {0, 50, 51}
    with pytest.raises(InputError, match="4 of 100 rows"):
        ledger.record(52, Skip("bad", "new"))
