import json
import runpy
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from PIL import Image

from mm_rl.config.settings.data import DataSettings
from mm_rl.data.readers import open_rows

TOOLS = Path(__file__).parents[3] / "tools" / "data"


@pytest.fixture
def run(tmp_path, monkeypatch):
    def run(script, out="out", **splits):
        for split, records in splits.items():
            (tmp_path / f"{split}.jsonl").write_text("\n".join(map(json.dumps, records)))
        monkeypatch.setattr(sys, "argv", [script, "--source", str(tmp_path), "--out", str(tmp_path / out)])
        runpy.run_path(str(TOOLS / script), run_name="__main__")
        return {split: pq.read_table(tmp_path / out / f"{split}.parquet").to_pylist() for split in splits}

    return run


def test_geometry3k_embeds_its_diagrams(run, tmp_path):
    Image.new("RGBA", (3, 2)).save(tmp_path / "a.png")
    train = [{"problem": "Find x.", "answer": r"\frac{1}{2}", "image": "a.png"}]
    test = [{"problem": "<image>Find y.", "answer": 3, "images": ["a.png"]}]
    written = run("geometry3k.py", train=train, test=test)
    assert written["test"][0]["extra_info"] == {"split": "test", "index": 0, "answer": "3"}

    row = open_rows(str(tmp_path / "out"), DataSettings())[0]
    assert (row.answer, row.data_source) == (r"\frac{1}{2}", "hiyouga/geometry3k")
    assert row.images == ((tmp_path / "a.png").read_bytes(),)
    for text in (row.messages[0]["content"], written["test"][0]["prompt"][0]["content"]):
        assert text.startswith("<image>Find") and text.endswith(r"\boxed{}.")


def test_gsm8k_labels_are_the_final_numbers(run):
    train = [{"question": f"Q{number}", "answer": f"So.\n#### {number * 10:,}"} for number in range(300)]
    written = run("gsm8k.py", train=train, test=train[:1])["train"]
    assert [row["reward_model"]["ground_truth"] for row in written] == [str(number * 10) for number in range(300)]
    assert written[299]["prompt"][0]["content"].startswith("Q299\n")


def test_dapo_keeps_each_undisputed_problem_once(run, capsys):
    pairs = [("b", "2"), ("a", "-1"), ("c", "3"), ("d", "2")] * 3 + [("c", "4")]
    train = [
        {"prompt": [{"role": "user", "content": text}], "reward_model": {"ground_truth": label}, "extra_info": {"i": i}}
        for i, (text, label) in enumerate(pairs)
    ]
    written = run("dapo_math_17k.py", train=train)["train"]
    kept = [(row["prompt"][0]["content"], row["reward_model"]["ground_truth"]) for row in written]
    assert kept == [("b", "2"), ("a", "-1"), ("d", "2")]
    assert "4 distinct problems; 1 left out" in capsys.readouterr().out


@pytest.mark.parametrize(("out", "message"), [("out", "train.jsonl, row 1: the image"), (".", "another --out")])
def test_bad_input_leaves_no_file(run, tmp_path, capsys, out, message):
    records = [{"problem": "Q", "answer": 1, "image": "gone.png"}]
    with pytest.raises(SystemExit, match="2"):
        run("geometry3k.py", out, train=records, test=records)
    assert message in capsys.readouterr().err
    assert not list(tmp_path.rglob("*.par*"))
