import csv
import json
import sys
from pathlib import Path

import pytest
from PIL import Image

from mm_rl.cli.main import main

EXAMPLES = Path(__file__).parents[3] / "examples" / "rewards"


@pytest.fixture
def score(monkeypatch, capfd):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["mm-rl", "score", *map(str, arguments)])
        with pytest.raises(SystemExit) as end:
            main()
        printed = capfd.readouterr()
        return end.value.code, [json.loads(line) for line in printed.out.splitlines()], printed.err

    return run


def test_the_example_file(score):
    code, lines, summary = score(EXAMPLES / "responses.jsonl", "--verifier", "acc_for_dapo")
    assert (code, lines) == (0, [{"score": 1, "correct": True}] * 2 + [{"score": -1, "correct": False}] * 2)
    assert summary == "correct: 2 of 4 (50.0%); mean score: 0.0000; time-outs: 0; errors: 0\n"


def test_the_example_functions_in_a_weighted_sum(score):
    file = EXAMPLES / "my_rewards.py"
    options = ["--verifier", f"{file}:close_count", "--weight", 1, "--verifier", file, "--weight", 10]
    _, lines, _ = score(EXAMPLES / "responses.jsonl", *options)
    assert [(line["score"], line["correct"], line["extras"]["answered"]) for line in lines] == [
        (11, True, 1), (1, True, 1), (0.5, False, 1), (0, False, 0)
    ]  # fmt: skip


def test_a_spreadsheet_with_routes_and_image_sizes(score, tmp_path):
    (tmp_path / "rows.csv").write_text(
        "Response;Answer;Data Source;image_sizes;resized_image_sizes\r\n"
        "[0, 0, 5, 10];[0, 0, 20, 20];boxes;[[200, 200]];[[100, 100]]\r\n"
        "Four.;4;count;;\r\n",
        encoding="utf-16",
    )
    routes = ["--route", "boxes=box_iou", "--route", "*=first_number"]
    _, lines, _ = score(tmp_path / "rows.csv", "--verifier", "by_data_source", *routes)
    assert [line["score"] for line in lines] == [0.5, 1]


def test_errors_are_shown_as_text_and_counted(score, tmp_path):
    (tmp_path / "f.py").write_text("def f(response): raise ValueError('\\x1b[2J[red]')")
    code, lines, messages = score(EXAMPLES / "responses.jsonl", "--verifier", tmp_path / "f.py:f")
    assert (code, [line["failure"] for line in lines]) == (1, ["error"] * 4)
    assert "\\x1b[2J[red]" in messages
    assert "errors: 4" in messages


def write_rows(path, rows):
    with path.open("w", newline="") as file:
        if path.suffix == ".jsonl":
            file.writelines(json.dumps(row) + "\n" for row in rows)
        else:
            cells = ([cell if isinstance(cell, str) else json.dumps(cell) for cell in row.values()] for row in rows)
            csv.writer(file).writerows([rows[0], *cells])
    return path


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_csv_and_jsonl_hold_the_same_answers(score, tmp_path, suffix):
    cases = [("#### 15", 15.0), ("#### 7", ["6", "7"]), ("#### 2", {"answer": "2"}), ("#### 1", "[1, 2]")]
    rows = write_rows(tmp_path / f"rows.{suffix}", [{"response": text, "answer": answer} for text, answer in cases])
    assert [line["score"] for line in score(rows, "--verifier", "gsm8k")[1]] == [1, 1, 1, 0]


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_a_function_gets_groups_and_rows_as_in_training(score, tmp_path, suffix):
    (tmp_path / "f.py").write_text("""
def f(prompts, completions, completion_ids, trainer_state, images, solution, answer, scale):
    assert prompts[0][0]["content"].startswith("<image>Q") and solution[0] == r"So \\boxed{4}" and answer[0] == "4"
    lengths = sorted(map(len, completion_ids))
    return [
        {"score": scale * lengths.index(len(ids)), "step": trainer_state.global_step, "width": own[0].width}
        for ids, own in zip(completion_ids, images)
    ]
""")
    Image.new("RGB", (5, 2)).save(tmp_path / "a.png")
    shared = {"response": "r", "solution": r"So \boxed{4}", "image": "a.png", "step": 3}
    rows = [
        shared | {"prompt": [{"role": "user", "content": question}], "token_ids": [1] * length}
        for question, length in [("Q1", 3), ("Q2", 1), ("Q1", 1), ("Q2", 5), ("Q1", 2)]
    ]
    options = ["--verifier", tmp_path / "f.py:f", "--reward-kwargs", "scale=1e1"]
    _, lines, messages = score(write_rows(tmp_path / f"rows.{suffix}", rows), *options)
    assert [line["score"] for line in lines] == [20, 0, 0, 10, 10], messages
    assert lines[0]["extras"] == {"step": 3, "width": 5}
    assert messages.startswith("groups: 2, of up to 3 responses")


def test_token_counts_come_from_a_tokenizer_or_with_a_warning(score, tmp_path, qwen):
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "<image>?", "response": "<|im_end|>", "answer": 1}])
    options = ["--verifier", EXAMPLES / "other_trainers.py:easyr1_batch", "--reward-kwargs", '{"length_weight": 100}']
    for more, length in (([], 10), (["--tokenizer", qwen()], 1)):
        _, [line], messages = score(rows, *options, *more)
        assert (line["score"], "warning" in messages) == (-length, not more)


GOOD = '{"response": "a", "answer": "a"}\n'


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (None, [], "There is no file"),
        ("", [], "has no rows"),
        (GOOD + '{"respons": "a", "answer": 1}', [], "row 2"),
        (GOOD + "{oops", [], "not valid JSON"),
        (GOOD + "[1]", [], '{"response"'),
        ('{"response": "a", "answer": null}', [], "the answer is empty"),
        ('{"response": ["a"], "answer": 1}', [], "one text per row"),
        ('{"response": "a", "answer": 1, "image_sizes": [[0, 5]]}', [], "[width, height]"),
        (GOOD, ["--verifier", "geo3"], "--verifier: there is no verifier 'geo3'"),
        (GOOD, ["--verifier", "by_data_source"], "Add a route to --route"),
        (GOOD, ["--route", "a"], "PATTERN=NAME"),
        (GOOD, ["--timeout", "0"], "--timeout"),
        (GOOD, ["--weight", "nan"], "--weight"),
        (GOOD, ["--reward-kwargs", "a"], "KEY=VALUE"),
        (GOOD, ["--reward-kwargs", "a=1"], "--reward-kwargs has a"),
    ],
)
def test_bad_input_exits_with_2_before_any_grade(score, tmp_path, content, options, message):
    if content is not None:
        (tmp_path / "rows.jsonl").write_text(content)
    code, lines, messages = score(tmp_path / "rows.jsonl", *options)
    assert (code, lines) == (2, [])
    assert message in messages


def test_rows_under_any_wrapper_key(score, tmp_path):
    rows = [{"response": "Answer: 4", "answer": answer} for answer in "45"]
    (tmp_path / "rows.json").write_text(json.dumps({"model": "m", "results": rows}))
    assert [line["correct"] for line in score(tmp_path / "rows.json")[1]] == [True, False]
