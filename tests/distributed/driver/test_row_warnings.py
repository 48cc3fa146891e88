import json

import pytest


@pytest.mark.slow
def test_a_row_outside_the_first_sample_is_warned_of_when_drawn(train, tmp_path, capfd):
    rows = [{"problem": "Find x.", "answer": "1"} for _ in range(1024)]
    rows[1]["hint"] = "Odd."
    (path := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    train(stage="sft", data_path=path, no_shuffle=True, global_batch_size=2, micro_batch_size=2)
    assert " ".join("".join(capfd.readouterr()).split()).count("column hint is left out") == 1
