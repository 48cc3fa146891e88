import base64
import io
import json
import re
from pathlib import Path

import pytest
from PIL import Image
from support.material import REFERENCE

from mm_rl.config.settings.data import DataSettings
from mm_rl.data.readers import open_rows
from mm_rl.errors import InputError, RowError

SHARED = REFERENCE / "data"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the sample data in ../shared is absent")
GOOD = {"problem": "Why?", "answer": "1"}


def user(content):
    return [{"role": "user", "content": content}]


@pytest.fixture
def read(tmp_path):
    def read(*records, **settings):
        path = tmp_path / "set.jsonl"
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
        return open_rows(str(path), DataSettings(**settings))[-1]

    return read


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": user("Q"), "reward_model": {"ground_truth": "1200"}, "extra_info": {"answer": "long working"}},
        {"prompt": user("Q"), "extra_info": {"answer": "1200"}},
        {"problem": "Q", "answer": "1200", "images": [], "videos": []},
        {"question": "Q", "answer": "600 * 2 = 1200\n#### 1,200"},
        {"prompt": user("Q"), "meta": {"solution": "other", "gt": 1200}},
        {"prompt": user("Q"), "meta": {"gt": None, "solution": "1200"}},
        {"prompt": json.dumps(user("Q")), "meta": json.dumps({"solution": r"not \boxed{3} but \boxed{1200}."})},
        {"problem": "Q", "solution": "<think>a</think><answer> 1200 </answer>"},
        {" Question": "Q", "Ground Truth": 1200.0, "IMAGE": float("nan")},
        {"prompt": [{"from": "human", "value": "Q"}], "reward_model.ground_truth": " 1200 "},
    ],
)
def test_known_schemas(read, record):
    row = read(record)
    assert (row.messages, row.answer, row.images, row.data_source) == (user("Q"), "1200", (), "set")


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        (0, "0"),
        (1e-7, "0.0000001"),
        (10**30 + 1, "1" + "0" * 29 + "1"),
        ("007", "007"),
        ("None", "None"),
        ("[1, 2]", "[1, 2]"),
        ("Text\n#### Heading", "Text\n#### Heading"),
        (r"\boxed{1}", r"\boxed{1}"),
        ([1, 2.5], [1, 2.5]),
        ({"box": [1, 2]}, {"box": [1, 2]}),
    ],
)
def test_answers_keep_their_value(read, stored, expected):
    assert read({"problem": "Q", "answer": stored}).answer == expected


def test_a_boxed_solution_keeps_its_inner_braces(read):
    assert read({"problem": "Q", "solution": r"So \boxed{\frac{1}{2}\}} it is {x}"}).answer == r"\frac{1}{2}\}"


def test_extra_info_is_the_struct_or_else_the_other_columns(read):
    assert read(GOOD | {"id": 3, "extra_info": {"index": 9}}).extra_info == {"index": 9}
    row = read(GOOD | {"id": 3, "gap": float("nan"), "data_source": "mine", "image": None})
    assert (row.extra_info, row.data_source) == ({"id": 3, "gap": None}, "mine")


def test_rewards_get_every_column_but_no_pixels(read):
    record = {"Question": "Q", "solution": r"So \boxed{2}", "image": "data:image/png;base64,AAAA", "level": [1.5]}
    assert (read(record).columns, read(record).is_chat) == (record | {"image": None}, False)
    assert read({"prompt": user("Q"), "answer": 1}).is_chat


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "BMP", "WEBP", "TIFF", "GIF"])
def test_base64_is_told_from_a_path(read, kind):
    out = io.BytesIO()
    Image.new("RGB", (4, 4), "red").save(out, kind)
    text = base64.b64encode(out.getvalue()).decode()
    wrapped, url_safe = base64.encodebytes(out.getvalue()).decode(), base64.urlsafe_b64encode(out.getvalue()).decode()
    cells = [text, wrapped, url_safe.rstrip("="), f"data:image/x;base64,{text}", {"bytes": text, "path": "old.png"}]
    assert read(GOOD | {"images": cells}).images == (out.getvalue(),) * 5


def test_paths_are_relative_to_the_file_and_markers_are_added(read, tmp_path):
    row = read(GOOD | {"images": ["a\\b.png", None, {"bytes": None, "path": "c.png"}, "file:///d%20e.png"]})
    assert row.images == (tmp_path / "a/b.png", tmp_path / "c.png", Path("/d e.png"))
    assert row.messages == user("<image><image><image>Why?")


def test_content_parts_place_their_images(read, tmp_path):
    parts = [{"type": "text", "text": "A"}, {"type": "image_url", "image_url": {"url": "x.png"}}, {"text": "B"}]
    row = read({"messages": user(parts), "answer": 1})
    assert (row.messages, row.images) == (user("A<image>B"), (tmp_path / "x.png",))
    row = read({"prompt": user([{"type": "text", "text": "A"}, {"type": "image"}]), "answer": 1, "image": "y.png"})
    assert (row.messages, row.images) == (user("A<image>"), (tmp_path / "y.png",))


def test_the_system_prompt_yields_to_the_rows_own(read):
    own = [{"role": "system", "content": "Own"}, *user("Q")]
    assert read({"prompt": own, "answer": 1}, system_prompt="Mine").messages == own
    assert read(GOOD, system_prompt="Mine").messages == [{"role": "system", "content": "Mine"}, *user("Why?")]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (r"\boxed{} \boxed{answer} \frac{a}{b} x_{i} \boxed{\text{unit}} \sqrt[3]{x}", None),
        ('{"box": {"x": 1}} {1, 2} {}', None),
        (r"{{unit}} \boxed{{}}", r"{unit} \boxed{}"),
        (r"{unit}{Meta.level} \n{unit}", r"cm2 \ncm"),
        ("{choices}", "A. 5\nB. {unit}"),
        ("{options}", "(A) x\n(B) y"),
    ],
)
def test_templates(read, template, expected):
    record = GOOD | {"unit": "cm", "meta": {"level": 2}, "choices": [5, "{unit}"], "options": ["(A) x", "(B) y"]}
    assert read(record, prompt_template="{prompt} " + template).messages == user("Why? " + (expected or template))


def test_a_template_replaces_the_last_user_message_or_a_missing_prompt(read):
    turns = [*user("a"), {"role": "assistant", "content": "b"}]
    assert read({"prompt": turns + user("c"), "answer": 1}, prompt_template="{prompt}!").messages == turns + user("c!")
    row = read({"scan": "a.png", "n": 4}, prompt_template="Count.", columns={"images": "scan", "answer": "n"})
    assert (row.messages, row.answer) == (user("<image>Count."), "4")


@pytest.mark.parametrize(
    ("record", "settings", "message"),
    [
        (GOOD | {"choices": []}, {"prompt_template": "{prompt} {choises}"}, "Did you mean choices?"),
        (GOOD, {"prompt_template": "{promt}"}, "Did you mean prompt?"),
        (GOOD, {"prompt_template": "{prompt} Answer: {answer}"}, "gives the answer away"),
        (GOOD, {"prompt_template": "{{ content | trim }}"}, "only plain fields"),
        (GOOD, {"prompt_template": "Solve."}, "has no field"),
        (GOOD, {"columns": {"answer": "anser"}}, "Did you mean answer?"),
        ({"text": "Q", "answer": 1}, {}, "no prompt column was found. The columns are: text, answer."),
        ({"problem": "Q", "y": 1}, {}, "data_columns.answer"),
        (GOOD | {"scan": "a/b.JPG"}, {}, "--column images=scan"),
    ],
)
def test_a_fault_of_every_row_is_a_fault_of_the_file(read, record, settings, message):
    with pytest.raises(InputError, match=re.escape(message)) as caught:
        read(record, **settings)
    assert not isinstance(caught.value, RowError)


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (GOOD | {"answer": None, "solution": "2"}, "the answer (column answer) is empty"),
        (GOOD | {"problem": " "}, "the prompt (column problem) is empty"),
        (GOOD | {"problem": "<image>Q", "image": None}, "1 <image> marker(s) but the row has 0"),
        (GOOD | {"problem": "<image>Q", "images": ["a", "b"]}, "1 <image> marker(s) but the row has 2"),
        (GOOD | {"audios": ["a.wav"]}, "audio"),
        (GOOD | {"image": "https://example.invalid/a.png"}, "is a URL"),
        (GOOD | {"image": "data:image/png;base64,@@@"}, "not valid base64"),
        (GOOD | {"image": 7}, "7 is not an image"),
        (GOOD | {"problem": [*user("Q"), {"role": "assistant", "content": "1"}]}, "ends with an assistant"),
        (GOOD | {"problem": [{"role": "boss", "content": "Q"}]}, "role 'boss'"),
        (GOOD | {"problem": ["a", "b"]}, "neither text nor"),
        (GOOD | {"problem": "half a pair \ud83d"}, "not valid UTF-8"),
        (GOOD | {"x": json.loads("[" * 40 + "]" * 40)}, "32 levels"),
        ({"problem": "Q", "Answer": 1, "ANSWER": 2}, "could both be answer"),
        ([1], "not an object"),
    ],
)
def test_a_bad_row_is_named(read, record, cause):
    with pytest.raises(RowError, match=r"set\.jsonl, row 2: .*" + re.escape(cause)):
        read(GOOD, record)


def test_a_text_run_refuses_images(read):
    with pytest.raises(RowError, match="is_multimodal"):
        read(GOOD | {"image": "a.png"}, multimodal=False)


@needs_shared
def test_geometry3k_as_multiple_choice():
    path = SHARED / "geometry3k" / "train.jsonl"
    settings = DataSettings(columns={"answer": "answer_letter"}, prompt_template="{prompt}\n{choices}")
    rows = open_rows(str(path), settings)
    for row, stored in zip(rows, map(json.loads, path.read_text().splitlines()), strict=True):
        assert f"{row.answer}. {stored['answer']}" in row.messages[0]["content"].split("\n")
        assert row.images == (path.parent / stored["image"],)


@needs_shared
def test_every_gsm8k_label_is_its_final_number():
    lines = (SHARED / "gsm8k" / "test.jsonl").read_bytes().splitlines()
    expected = [json.loads(line)["answer"].split()[-1].replace(",", "") for line in lines]
    assert [row.answer for row in open_rows(str(SHARED / "gsm8k"), DataSettings(), validation=True)] == expected
