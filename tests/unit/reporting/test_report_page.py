import json
import shutil
import subprocess
import sys
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import pytest
from PIL import Image

from mm_rl.reporting import figures
from mm_rl.reporting.history import LoggedGroup, LoggedSample, RunHistory, validation_file, validation_files
from mm_rl.reporting.report import write_report
from mm_rl.reporting.responses import LoggedRow, write_responses

SAMPLE = LoggedSample("Answer: 4", 5, 1.0, 0.75, True, None)
GROUP = LoggedGroup("a.jsonl row 3", "sums", "2+2?", "4", True, [], [], [SAMPLE])


class Page(HTMLParser):
    def __init__(self, folder):
        super().__init__()
        self.elements, self.pieces = [], []
        self.feed(write_report(folder).read_text(encoding="utf-8"))
        self.text = " ".join(" ".join(self.pieces).split())

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.pieces.append(data)

    def all(self, name):
        return [attributes for tag, attributes in self.elements if tag == name]


def write_lines(folder, lines):
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


def page_of(folder, group, **metrics):
    RunHistory(folder, None).append({"iteration": 1, **metrics}, [group])
    return Page(folder)


def test_the_figures(tmp_path):
    times = {"timing/all": 10, "timing/rollout": 6, "timing/update": 3}
    write_lines(
        tmp_path,
        [
            {"iteration": 0, "val/accuracy": 0.2, "val/source/a/b/accuracy": 0.1, "timing/validation": 5},
            {"iteration": 1, "val/accuracy": 0.9, "source/a/b/accuracy": 0.3, "reward/timeouts": 2, **times},
            {"iteration": 2, "val/accuracy": 0.8, "source/a/b/accuracy": 0.7, "reward/timeouts": 1, **times},
        ],
    )
    (tmp_path / "config.yaml").write_text("lr: 1.0e-06")
    text = Page(tmp_path).text
    assert "Validation accuracy 80.0% from 20.0%, best 90.0%" in text
    assert "Time 25s 10s per iteration" in text
    assert "rollout 48.0% 12s update 24.0% 6.0s validation 20.0% 5.0s other 8.0% 2.0s" in text
    assert "Time-outs: 3. Errors: 0." in text
    assert "a/b 30.0% 70.0% \N{EN DASH} 10.0% 10.0%" in text
    assert "config.yaml lr: 1.0e-06" in text
    assert "Entropy" not in text


def test_points_lie_on_their_ticks():
    laid_out = figures.plot([[(0, 0.2), (5, 1.0), (10, 0.6)]], (0, 10), "{:.1f}".format, from_zero=True)
    x, y = ({label: at for at, label in ticks} for ticks in (laid_out.x_ticks, laid_out.y_ticks))
    assert (x["0"], x["10"], y["0.0"], y["1.0"]) == (figures.LEFT, figures.RIGHT, figures.BOTTOM, figures.TOP)
    assert laid_out.curves[0].dots == [(x["0"], y["0.2"]), ((x["4"] + x["6"]) / 2, y["1.0"]), (x["10"], y["0.6"])]


def test_one_spike_in_a_long_run_stays_visible():
    points = [(iteration, 1.0 if iteration == 4321 else 0.0) for iteration in range(10_000)]
    (curve,) = figures.plot([points], (0, 9999), str, from_zero=True).curves
    assert len(curve.line.split()) == figures.MAX_POINTS
    assert [corner.split(",")[1] for corner in curve.band.split()].count(str(figures.TOP)) == 1


@pytest.mark.parametrize("values", [[0.0], [-3.0, -3.0], [1e-320, 0.0], [1e99, -1e99], [1, 1], [1.0, 1.0 + 1e-15]])
@pytest.mark.parametrize("from_zero", [True, False])
def test_flat_and_extreme_curves_stay_in_the_frame(values, from_zero):
    (curve,) = figures.plot([list(enumerate(values))], (0, len(values) - 1), str, from_zero).curves
    assert [figures.TOP <= y <= figures.BOTTOM for _, y in curve.dots] == [True] * len(values)


def test_values_that_cannot_be_drawn_are_left_out():
    line = {"iteration": 1, "a": None, "b": float("nan"), "c": "text", "d": 1e308, "e": 2.0}
    assert figures.by_name([line]) == {"iteration": [(1, 1)], "e": [(1, 2.0)]}


def test_the_page_is_bounded(tmp_path):
    wide = replace(GROUP, samples=[replace(SAMPLE, response="start" + "x" * 20_000 + "the end")] * 16)
    RunHistory(tmp_path, None).append({"iteration": 1}, [wide] * 8)
    sources = {f"source/{index:03d}/accuracy": 0.5 for index in range(200)}
    lines = [{"iteration": index, "reward/mean": index % 7 / 7} for index in range(10_000)]
    write_lines(tmp_path, [*lines, {"iteration": 10_000, **sources}])
    text = Page(tmp_path).text
    assert (tmp_path / "report.html").stat().st_size < 160_000
    assert text.count("the end") == 24
    for notice in ("16,012 characters left out", "10 more responses", "and 192 more", "150 more sources"):
        assert notice in text


@pytest.mark.parametrize(
    ("count", "shown"),
    [(1, {"Latest": 1}), (2, {"Early": 1, "Latest": 2}), (9, {"Early": 1, "Middle": 5, "Latest": 9})],
)
def test_samples_come_from_early_middle_and_latest_iterations(tmp_path, count, shown):
    history = RunHistory(tmp_path, None)
    for iteration in range(1, count + 1):
        history.append({"iteration": iteration}, [replace(GROUP, prompt=f"question {iteration}")])
    page = Page(tmp_path)
    assert [piece for piece in page.pieces if ": iteration" in piece] == [
        f"{k}: iteration {v}" for k, v in shown.items()
    ]
    assert [piece for piece in page.pieces if "question" in piece] == [f"question {at}" for at in shown.values()]


def test_rare_kinds_of_response_are_shown(tmp_path):
    wrong = LoggedSample("no", 1, -1.0, float("nan"), False, None)
    text = page_of(tmp_path, replace(GROUP, samples=[wrong] * 14 + [SAMPLE, replace(wrong, failure="timeout")])).text
    assert "1 of 16 right" in text
    assert "right reward 0.75 · score 1 · 5 tokens Answer: 4" in text
    assert "reward: timeout" in text


@pytest.mark.parametrize("answer", [[100, 40, 300, 240], "[100, 40, 300, 240]", {"bbox_2d": [100, 40, 300, 240]}])
def test_boxes_are_drawn_in_the_originals_pixels(tmp_path, answer):
    sample = replace(SAMPLE, response="<|box_start|>(10,20),(50,60)<|box_end|>")
    image = Image.new("RGB", (800, 400))
    page = page_of(
        tmp_path, replace(GROUP, answer=answer, images=[image], resized_sizes=[(200, 200)], samples=[sample])
    )
    boxes = {(box["class"], *(float(box[key]) for key in ("x", "y", "width", "height"))) for box in page.all("rect")}
    assert boxes == {("expected", 100, 40, 200, 200), ("given", 40, 40, 160, 80)}
    assert [svg["viewbox"] for svg in page.all("svg")] == ["0 0 800 400"] * 2
    assert page.all("use") == [{"href": "#" + page.all("image")[0]["id"]}]


@pytest.mark.parametrize(("response", "count"), [("The points (0,0), (3,4)", 0), ('{"bbox_2d": [0, 0, 3, 4]}', 1)])
def test_without_a_box_in_the_answer_only_marked_boxes_are_drawn(tmp_path, response, count):
    group = replace(GROUP, images=[Image.new("RGB", (8, 8))], resized_sizes=[(8, 8)])
    assert len(page_of(tmp_path, replace(group, samples=[replace(SAMPLE, response=response)])).all("rect")) == count


def test_small_shares_and_memory_are_readable(tmp_path):
    text = page_of(tmp_path, GROUP, **{"actor/pg_clipfrac": 0.0002, "memory/update": 3 * 2**29}).text
    assert "share 0.02%" in text
    assert "Peak memory in GiB 0 0.5 1 1.5 1 2 update 1.5" in text


def test_text_stays_text_and_the_page_needs_no_other_file(tmp_path):
    text = '"></pre><script>{{ 6 * 7 }}</script>\x1b\u202e'
    samples = [replace(SAMPLE, response=text, failure=text)]
    (tmp_path / "config.yaml").write_text(text, encoding="utf-8")
    group = LoggedGroup(text, text, text, text, True, [Image.new("RGB", (4, 4))], [(4, 4)], samples)
    page = page_of(tmp_path, group, **{f"source/{text}/accuracy": 1.0})
    assert page.all("script") == []
    assert page.text.count('"></pre><script>{{ 6 * 7 }}</script>\\x1b\\u202e') == 9
    links = [value for _, attributes in page.elements for key, value in attributes.items() if key in ("href", "src")]
    assert {link[0] if link[0] == "#" else link.partition(",")[0] for link in links} == {"#", "data:image/png;base64"}


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ('"groups"', "", "Expecting"),
        ('"format_version": 1', '"format_version": 2', "its format_version is not 1"),
        ("data:image/png;base64,", "other.png#", "1 validation error"),
    ],
)
def test_a_damaged_rollout_file_is_named_and_the_rest_shown(tmp_path, old, new, reason):
    page_of(tmp_path, replace(GROUP, images=[Image.new("RGB", (4, 4))], resized_sizes=[(4, 4)]), e2e_tps=5.0)
    path = tmp_path / "rollouts/iter_0000001.json"
    path.write_text(path.read_text().replace(old, new))
    page = Page(tmp_path)
    assert f"iter_0000001.json cannot be read: {reason}" in page.text
    assert (len(page.all("polyline")), page.all("image")) == (1, [])


def test_the_command(tmp_path):
    command = [sys.executable, "-m", "mm_rl", "report", str(tmp_path)]
    refused = subprocess.run(command, capture_output=True, text=True)
    message = f"error: {tmp_path} has no metrics.jsonl. Give a run folder: the recipe's actor_config.save.\n"
    assert (refused.returncode, refused.stderr) == (2, message)
    RunHistory(tmp_path, None)
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, f"{tmp_path / 'report.html'}\n")
    assert "No iteration has finished yet." in (tmp_path / "report.html").read_text(encoding="utf-8")


def validated(folder, iteration, rows, **metrics):
    write_responses(validation_file(folder, iteration), iteration, metrics, (LoggedRow(0, "a", row) for row in rows))


def test_validation_responses_stay_text_and_bounded(tmp_path):
    markup = "</pre><script>alert(1)</script>"
    samples = [replace(SAMPLE, response=markup + "x" * 50_000, correct=number > 0) for number in range(9)]
    row = replace(GROUP, prompt=markup, samples=samples, images=[Image.new("RGB", (9, 9))], resized_sizes=[(28, 28)])
    scores = {"val/accuracy": 0.5, "val/pass@8": 0.75, f"val/source/{markup}/pass@8": 1.0}
    write_lines(tmp_path, [{"iteration": 3} | scores])
    for iteration in range(4):
        validated(tmp_path, iteration, [row] * 12, **scores)
    page = Page(tmp_path)
    assert not page.all("script") and len(page.all("image")) == 2 * 8 == page.text.count("greedy ·")
    assert f"Rows accuracy pass@8 all rows 50.0% 75.0% source {markup} \N{EN DASH} 100.0%" in page.text
    assert "First: iteration 0" in page.text and "Latest: iteration 3" in page.text
    assert (tmp_path / "report.html").stat().st_size < 500_000
    lines = [json.loads(line) for line in validation_file(tmp_path, 3).read_text().splitlines()[1:]]
    assert [("images" in line, line["samples"][8]["response"]) for line in lines] == [
        (number < 8, samples[8].response) for number in range(12)
    ]


def test_a_resume_forgets_later_validations_and_a_damaged_one_is_named(tmp_path):
    for iteration in (0, 10, 20):
        validated(tmp_path, iteration, [GROUP])
    RunHistory(tmp_path, resume_after=10)
    assert list(validation_files(tmp_path)) == [0, 10]
    validation_file(tmp_path, 10).write_text('{"format_version": 2}')
    assert "iter_0000010.jsonl cannot be read" in Page(tmp_path).text


def test_released_responses_open(tmp_path):
    shutil.copy(Path(__file__).parents[2] / "reporting/released/v1/responses.jsonl", tmp_path)
    page = Page(tmp_path)
    assert "all rows 100.0% 62.4% 85.3% 97.5% 62.5% 77.0%" in page.text
    assert len(page.all("image")) == 4 and "4 of 5 right" in page.text
