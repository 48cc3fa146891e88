import json
import sys
from pathlib import Path

import pytest
from PIL import Image
from support.material import REFERENCE, recipe

from mm_rl.cli.main import main

QWEN = REFERENCE / "data/model-configs/Qwen2.5-VL-7B-Instruct"


@pytest.fixture
def data(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Image.new("RGB", (84, 56), "red").save("red.png")
    Image.new("RGB", (84, 56), "blue").save("blue.png")

    def data(records, *arguments):
        Path("a.jsonl").write_text("\n".join(map(json.dumps, records)))
        monkeypatch.setattr(sys, "argv", ["mm-rl", "data", *arguments])
        with pytest.raises(SystemExit) as caught:
            main()
        return caught.value.code, *capsys.readouterr()

    return data


def test_json_lines_with_a_column_map_and_template(data):
    records = [{"q": "Hue?", "y": 2.0, "scan": "red.png"}, {"q": "Box?", "y": [1, 2], "scan": None}]
    columns = ["--column", "prompt=q", "--column", "answer=y", "--column", "images=scan"]
    status, out, _ = data(records, "a.jsonl", "--json", *columns, "--template", r"{prompt} \boxed{}")
    assert status == 0
    assert list(map(json.loads, out.splitlines())) == [
        {"messages": [{"role": "user", "content": r"<image>Hue? \boxed{}"}], "answer": "2", "images": [[84, 56]]},
        {"messages": [{"role": "user", "content": r"Box? \boxed{}"}], "answer": [1, 2], "images": []},
    ]


def test_the_summary_counts_repeats_by_text_and_pixels_and_text_stays_text(data):
    text = "[bold]Hue?[/bold] \x1b[2J"
    records = [{"problem": text, "answer": hue, "image": f"{hue}.png"} for hue in ("red", "blue", "red", "red")]
    status, out, _ = data(records, "a.jsonl", "--show", "1")
    assert status == 0
    assert out.count(r"[bold]Hue?[/bold] \x1b[2J") == 1
    for expected in ("a.jsonl: 4 rows", "repeats   2", '"red" (75.0%)', "images    4, from 84 x 56"):
        assert expected in out


def test_bad_rows_are_an_error_after_the_whole_scan(data):
    records = [{"problem": "Q", "answer": 1, "image": name} for name in ["red.png"] + ["gone.png"] * 12 + ["red.png"]]
    status, out, err = data(records, "a.jsonl", "--json")
    assert (status, len(out.splitlines())) == (2, 2)
    assert err.startswith("error: a.jsonl, row 2: the image") and err.endswith("a.jsonl has 2 more bad rows.\n")
    assert data(records, "a.jsonl", "--limit", "1")[0] == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Give a FILE"),
        (["a.jsonl", "--column", "label=y"], "PART=NAME"),
        (["a.jsonl", "--max-prompt-length", "9"], "--model"),
    ],
)
def test_bad_arguments(data, arguments, message):
    status, _, err = data([{"problem": "Q", "answer": 1}], *arguments)
    assert status == 2 and message in err


@pytest.mark.skipif(not QWEN.is_dir(), reason="Qwen's processor in ../shared is absent")
def test_token_lengths_and_drops_follow_the_recipe(data):
    from transformers import AutoProcessor

    keys = {
        "megatron_training": {"data_path": "a.jsonl", "tokenizer_name_or_path": str(QWEN)},
        "rl_config": {"max_prompt_length": 64},
    }
    Path("recipe.yaml").write_text(json.dumps(keys))
    records = [{"problem": "Hue?", "answer": 1, "image": "red.png"}, {"problem": "word " * 100, "answer": 1}]
    processor = AutoProcessor.from_pretrained(QWEN)
    turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Hue?"}]}
    text = processor.apply_chat_template([turn], add_generation_prompt=True)
    length = len(processor(text=[text], images=[Image.open("red.png")])["input_ids"][0])

    _, out, _ = data(records, "--config", "recipe.yaml", "--json")
    assert [(row["tokens"], row["dropped"]) for row in map(json.loads, out.splitlines())] == [
        (length, False),
        (None, True),
    ]
    status, out, _ = data(records, "a.jsonl", "--model", str(QWEN), "--max-prompt-length", "60")
    assert status == 0
    assert "dropped   1 (50.0%) over max_prompt_length 60" in out and "Training would stop" in out


def test_each_warning_is_given_once_with_its_first_row(data):
    records = [{"problem": "Q", "answer": 1, "choices": choices} for choices in (None, ["x"], ["y"])]
    status, out, err = data(records, "a.jsonl", "--json")
    assert (status, len(out.splitlines()), len(err.splitlines())) == (0, 3, 1)
    assert err.startswith("warning: a.jsonl, row 2: text of the column choices is left out")
    assert "warned    2" in data(records, "a.jsonl")[1]
    Path("t.jinja").write_text("{{ content }} {{ choices | join }}")
    assert data(records, "a.jsonl", "--json", "--template", "t.jinja")[::2] == (0, "")


def test_training_warns_as_the_command_does(qwen, tmp_path):
    from mm_rl.driver.preflight import check_inputs

    good = {"problem": "Find x.", "answer": 1}
    (tmp_path / "a.jsonl").write_text(json.dumps(good | {"hint": "Odd."}))
    (tmp_path / "b.jsonl").write_text("\n".join(map(json.dumps, [good] * 600 + [good | {"context": "Even."}])))
    config = recipe(load=qwen(), data_path=str(tmp_path / "a.jsonl"), val_data_path=str(tmp_path / "b.jsonl"))
    check_inputs(config, (said := []).append, trains=False)
    assert "a.jsonl, row 1: text of the column hint" in said[-2]
    assert "b.jsonl, row 601: text of the column context" in said[-1]
