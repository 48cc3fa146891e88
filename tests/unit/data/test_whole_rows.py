"""All that a row holds reaches the prompt, or the row is refused, or a warning names what is left out."""

import base64
import csv
import io
import json
import random
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from mm_rl.config.settings.data import DataSettings
from mm_rl.data.readers import open_rows
from mm_rl.data.record import structured
from mm_rl.data.row import PixelLimits
from mm_rl.errors import InputError, RowError

GOOD = {"problem": "Why?", "answer": "1"}
Image.new("RGB", (4, 4), "red").save(_file := io.BytesIO(), "PNG")
PNG = _file.getvalue()
BASE64 = base64.b64encode(PNG).decode()
CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'


def user(content, **more):
    return [{"role": "user", "content": content, **more}]


def chat(messages):
    return {"messages": messages, "answer": "1"}


@pytest.fixture
def rows(tmp_path):
    for name in ("a.png", "b.png", "my pic.png", "no-suffix"):
        (tmp_path / name).write_bytes(PNG if name == "a.png" else PNG + name.encode())

    def rows(name, text, **settings):
        (tmp_path / name).write_text(text)
        return open_rows(str(tmp_path / name), DataSettings(**settings))

    return rows


@pytest.fixture
def read(rows):
    return lambda *records, **settings: rows("a.jsonl", "\n".join(map(json.dumps, records)), **settings)[-1]


STRAYS = [
    ("picture", "my pic.png"),
    ("x", "my pic.png"),
    ("Photo File", "no-suffix"),
    ("x", "gone/b.AVIF"),
    ("img_url", "https://example.invalid/4"),
    ("x", "data:image/png;base64," + BASE64[:-8]),
    ("x", [None, {"bytes": None, "path": "b.png"}]),
    ("x", "['b.png' 'gone.png']"),
]


@pytest.mark.parametrize(("name", "cell"), STRAYS)
@pytest.mark.parametrize("base", [GOOD, chat(user("Why?"))])
def test_an_image_in_another_column_is_never_dropped_silently(read, base, name, cell):
    with pytest.raises(InputError, match=f"--column images={name}"):
        read(base | {name: cell})
    assert f"the image in {name} is left out" in read(base | {"image": "a.png", name: cell}).warnings[0]
    assert f"the image in {name} is left out" in read(base | {"image": None, name: cell}).warnings[0]


@pytest.mark.parametrize(
    ("record", "named"),
    [
        (GOOD | {"extra_info": {"files": [{"src": "b.png"}]}}, "image in extra_info.files.src"),
        (GOOD | {"link": "https://example.invalid/a.png?size=2"}, "image in link"),
        (GOOD | {"image": "a.png", "image_path": "b.png"}, "image in image_path"),
        (GOOD | {"pixels": [[0, 255], [255, 0]]}, "image in pixels"),
        (GOOD | {"problem": "What is ![this](a.png)?"}, "links to an image"),
        (GOOD | {"clip": "a b.mp4"}, "in clip"),
        (GOOD | {"choices": ["cat", "dog"]}, "column choices"),
        ({"problem": "2 or 3?", "answer": "B", "options": [2, 3]}, "column options"),
        (GOOD | {"meta": {"choices": ["cat", "dog"]}}, "column meta.choices"),
        (GOOD | {"image": BASE64, "image_right": "gone.png"}, "image in image_right"),
        (GOOD | {"Option A": 7}, "column Option A"),
        (GOOD | {"system": "Be brief."}, "column system"),
        (GOOD | {"question": "Which one?"}, "column question"),
        (GOOD | {"story": "Ann has three apples and eats one."}, "column story"),
        (GOOD | {"tools": [{"name": "add"}]}, "column tools"),
        (GOOD | {"image": {"path": "a.png", "crop": [0, 0, 2, 2]}}, "entry crop of an image"),
        (chat(user("Q", name="Ann")), "entry name of a message"),
        (chat(user("Q", reasoning_content="Hm.")), "entry reasoning_content"),
        (chat(user([{"type": "text", "text": "Q", "value": "R"}])), "entry value of a text part"),
        (chat(user([{"type": "image", "index": 1}, "Q"])) | {"image": "a.png"}, "entry index"),
        (GOOD | {"answer": "Think.\n#### Paris"}, "may be a heading"),
        (GOOD | {"answer": "#DIV/0!"}, "may mark an error"),
    ],
)
def test_a_warning_names_what_is_left_out(read, record, named):
    (warning,) = read(record).warnings
    assert named in warning


@pytest.mark.parametrize(
    "record",
    [
        GOOD | {"id": 3, "level": "Level 5", "solution": "It is one, as anyone can see here.", "hint": ""},
        GOOD | {"problem": "Rename a.png", "answer": "b.png", "image_width": 4, "has_image": False},
        GOOD | {"image": BASE64, "image_path": "a.png", "file_name": "0001.png"},
        GOOD | {"image": "a.png", "decoded_image": {"bytes": BASE64}, "name": "old/a.png"},
        GOOD | {"problem": "Cat or dog?", "choices": ["cat", "dog"], "question": "<image>Cat or dog?"},
        chat(user("Why? Be brief.", tool_calls=None)) | {"extra_info": {"question": "Why is it so, do you think?"}},
        chat(user([{"type": "image", "index": 0, "text": None}, {"type": "text", "text": "Q", "index": None}]))
        | {"images": ["a.png"], "videos": [], "audio": None},
    ],
)
def test_a_whole_row_gets_no_warning(read, record):
    assert read(record).warnings == ()


@pytest.mark.parametrize(
    ("record", "text", "images"),
    [
        (GOOD | {"image_10": "my pic.png", "Image 2": "b.png", "image": "a.png"}, "Why?", "a.png b.png my pic.png"),
        (GOOD | {"image": "a.png", "image_1": "a.png", "image_2": "b.png", "image_3": None}, "Why?", "a.png b.png"),
        (GOOD | {"images": [], "image": "b.png"}, "Why?", "b.png"),
        (chat(user("Q", images=["a.png"])), "Q", "a.png"),
        (chat(user([{"type": "image", "value": "a.png"}, {"type": "text", "content": "Q"}])), "Q", "a.png"),
        (
            chat(user([{"type": "input_image", "image_url": "a.png"}, {"type": "input_text", "text": "Q"}])),
            "Q",
            "a.png",
        ),
        (chat(user([{"type": "image", "source": {"type": "url", "url": "a.png"}, "text": "Q"}])), "Q", "a.png"),
        (chat(user(json.dumps([{"type": "image", "image": "a.png"}, {"type": "text", "text": "Q"}]))), "Q", "a.png"),
        (chat(user([[{"type": "text", "text": {"value": "Q"}}], {"type": "text", "text": 0}])), "Q0", ""),
        (chat([{"role": "user", "parts": [{"text": "Q"}]}]), "Q", ""),
        (chat(user('[{"type": "cat"}]')), '[{"type": "cat"}]', ""),
        (
            GOOD | {"problem": '[{"role": "a", "content": "b"}] In YAML?'},
            '[{"role": "a", "content": "b"}] In YAML?',
            "",
        ),
    ],
)
def test_texts_and_images_are_read_wherever_they_stand(read, record, text, images):
    row = read(record)
    assert " ".join(image.name for image in row.images) == images
    assert (row.messages, row.warnings) == (user("<image>" * len(row.images) + text), ())


@pytest.mark.parametrize(
    ("entries", "expected"),
    [
        ({"content": None, "tool_calls": [{"id": "1", "function": {"name": "add", "arguments": '{"a":1}'}}]}, CALL),
        ({"tool_calls": [{"name": "add", "args": {"a": 1}}] * 2}, f"{CALL}\n{CALL}"),
        ({"content": "Wait.", "function_call": {"name": "add", "arguments": {"a": 1}}}, f"Wait.\n{CALL}"),
    ],
)
def test_earlier_tool_calls_are_written_out(read, entries, expected):
    result = {"role": "tool", "content": "2", "tool_call_id": "1", "name": "add"}
    row = read(chat([*user("Q"), {"role": "assistant", **entries}, result]))
    assert ([message["content"] for message in row.messages], row.warnings) == (["Q", expected, "2"], ())


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (chat(user([{"type": "text", "body": "Q"}])), "has 'body' but no text"),
        (chat(user([{"type": "input_audio", "input_audio": {}}, "Q"])), "audio"),
        (chat(user("Q", video_file="a.mp4")), "video_file"),
        (GOOD | {"problem": json.dumps(json.dumps(user("Q")))}, "printed list"),
        (chat([{"content": "Q"}]), "lacks its role"),
        (GOOD | {"answer": [["\frac12"]]}, "Double each backslash"),
        (GOOD | {"audio": "a.wav"}, "audio"),
        (chat([*user("Q"), {"role": "assistant", "tool_calls": [{"a": 1}]}, *user("R")]), "tool call has no name"),
        (GOOD | {"problem": "[{'role': 'user', 'content': 'What is"}, "printed list of messages"),
        (GOOD | {"problem": "[{'role': 'user', 'content': 'Q'}\n ...\n {'role': 'user'}]"}, "printed list"),
        (GOOD | {"problem": r'[{"role": "user", "content": "\sqrt{2}"}]'}, "printed list"),
        (GOOD | {"image": {"path": "a.png", "min_pixels": "many"}}, "min_pixels is 'many'"),
        (GOOD | {"image": {"path": "a.png", "min_pixels": 10**9}}, "over the limit"),
        (GOOD | {"image": {"path": "a.png", "min_pixels": 9, "max_pixels": 8}}, "over its max_pixels"),
        (GOOD | {"image": {"path": "a.png", "resized_width": 9}}, "Give both"),
    ],
)
def test_a_row_that_cannot_be_whole_is_refused(read, record, cause):
    with pytest.raises(RowError, match=re.escape(cause)):
        read(GOOD | {"image": None}, record)


def test_pixel_limits_of_an_image_a_part_or_a_row(read):
    images = [{"image": "a.png", "min_pixels": 900.0, "max_pixels": None}, "b.png"]
    assert read(GOOD | {"images": images}).image_limits == (PixelLimits(900), PixelLimits())
    assert read(GOOD | {"images": images, "min_pixels": 4}).image_limits == (PixelLimits(900), PixelLimits(4))
    part = {"type": "image", "image": "a.png", "resized_width": 56, "resized_height": 28}
    assert read(chat(user([part]))).image_limits == (PixelLimits(None, None, 56, 28),)
    bare = {"type": "image", "max_pixels": 900}
    assert read(chat(user([bare])) | {"image": "a.png"}).image_limits == (PixelLimits(None, 900),)


def test_what_numpy_prints_is_read_back():
    source = random.Random(0)

    def text():
        return "".join(source.choices("ab '\"\\\n,:[]{}()é", k=source.randrange(40)))

    for _ in range(200):
        turns = [{"role": text(), "content": [{"text": text(), "n": None}, text()], "w": -1.5} for _ in range(3)]
        arrays = np.array([turn | {"content": np.array(turn["content"], object)} for turn in turns])
        assert structured(str(arrays)) == structured(repr(arrays)) == structured(str(turns)) == turns
    assert structured("['1' '2']") == ["1", "2"]


@pytest.mark.parametrize(
    "latex",
    [
        r"\frac12",
        r"2\times3",
        r"\beta",
        r"\theta",
        r"5\text{ cm}",
        r"x \neq y",
        r"\tan x",
        r"x \ne 3",
        r"5\textdegree",
        r"$a+\nu$",
        r"A\rightarrow B",
    ],
)
@pytest.mark.parametrize("line", ['{"problem": "Find %s", "answer": 1}', '{"problem": "Q", "answer": "%s"}'])
def test_latex_whose_backslash_was_an_escape(rows, latex, line):
    found = rows("a.jsonl", line % latex + "\n" + line % latex.replace("\\", "\\\\"))
    with pytest.raises(RowError, match="Double each backslash"):
        found[0]
    assert latex in found[1].question + found[1].answer


@pytest.mark.parametrize(
    "text",
    ["a\tan\tthe", "Pay $5\ne) $6", "$$\nu = 3\n$$", "Solve:\neq 1: x\neq 2: y", "if x:\n\ttext = 1", "End.\x0cNext"],
)
def test_real_tabs_and_line_ends_stay(read, text):
    assert read(GOOD | {"problem": text}).question == text


@pytest.mark.parametrize(
    ("end", "answer"),
    [
        ("1,200.", "1200"),
        ("-$1,200.50", "-1200.50"),
        (r"\$18", "18"),
        ("**18**", "18"),
        ("\n18", "18"),
        ("18\nThe answer is: 18", "18"),
        ("3/4", "3/4"),
        ("1,2", "1,2"),
        ("25%", "25%"),
        (r"$\frac{a}{b}$", r"\frac{a}{b}"),
        ("B", "B"),
        ("Yes.", "Yes"),
    ],
)
def test_the_result_after_four_hashes(read, end, answer):
    assert read(GOOD | {"answer": f"Work.\n#### {end}"}).answer == answer


@pytest.mark.parametrize(
    "cell", ["#N/A", "#REF!", "#NAME?", "#WERT!", "#¡VALOR!", "Err:502", "########", "nan", "<NA>"]
)
def test_a_spreadsheets_errors_are_no_text(rows, cell):
    found = rows(
        "a.csv", f"question,answer,n\nQ,{cell},1\n{cell},1,1\nQ,1,{cell}\nQ,#1,N", prompt_template="{prompt}{n}"
    )
    for index in range(3):
        with pytest.raises(RowError, match="marks an error or a missing value"):
            found[index]
    assert (found[3].answer, found[3].warnings) == ("#1", ())


def test_quotes_that_are_text(rows):
    plain = rows("a.tsv", 'question\tanswer\n"Hi" has?\t2\n"Open\t3\n')
    assert [row.question for row in plain] == ['"Hi" has?', '"Open']
    with pytest.raises(RowError, match="joins 2 lines"):
        rows("a.tsv", 'question\tanswer\nA\t"\nB\t"\nC\t1\n')[0]
    with pytest.raises(RowError, match="joins 2 lines"):
        rows("a.tsv", 'question\tanswer\tn\n"A\t1\nB"\t2\t1\n')[0]
    assert "joins several lines" in rows("a.csv", 'question,answer\n"Call me,1\nIs it 5",3\n')[0].warnings[0]
    with pytest.raises(InputError, match="quoting is broken"):
        rows("a.tsv", 'question\tanswer\n"Two\nlines"\t1\n"Hi" has?\t2\n')


@pytest.mark.parametrize("delimiter", ",\t;")
def test_quotes_that_a_writer_put(rows, delimiter):
    texts = ["If x, then\nfind y", "(1,2)\nis where?", "def f():\n\treturn 1", '"Hi"\tis\nlong', "Sum:\na\t1\nb\t2"]
    csv.writer(out := io.StringIO(), delimiter=delimiter).writerows([("question", "answer"), *((t, 1) for t in texts)])
    assert [(row.question, row.warnings) for row in rows("a.csv", out.getvalue())] == [(text, ()) for text in texts]


def test_cells_under_no_name_or_the_same_name(rows):
    found = rows("a.csv", ",question,,answer\n0,Q,,1\n1,Q,b.png,1\n")
    assert found[0].warnings == () and "column 3 has no name" in found[1].warnings[0]
    with pytest.raises(RowError, match="the key 'image' stands twice"):
        rows("a.jsonl", '{"problem": "Q", "answer": 1, "image": "a.png", "image": "b.png"}')[0]


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    "document",
    [
        {"version": "1", "data": [GOOD, GOOD]},
        {"meta": {"n": 2}, "licenses": [{"id": 1}], "questions": [GOOD, GOOD]},
        {"examples": ["a"], "set": {"items": [GOOD, GOOD]}},
    ],
)
def test_rows_inside_an_object(rows, document, indent):
    for text in (json.dumps(document, indent=indent), json.dumps(document).replace("}, ", "},\n")):
        assert [(row.question, row.warnings) for row in rows("a.json", text)] == [("Why?", ())] * 2


def test_an_object_beside_its_rows(rows):
    (row,) = rows("a.json", json.dumps({"problem": "Q", "answer": 2, "examples": [GOOD]}, indent=1))
    assert row.question == "Q"
    assert (
        "instruction is left out" in rows("a.json", json.dumps({"instruction": "Add.", "data": [GOOD]}))[0].warnings[0]
    )
    with pytest.raises(InputError, match=r"several lists of rows \(train, test\)"):
        rows("a.json", json.dumps({"train": [GOOD], "test": [GOOD]}))


@pytest.mark.parametrize("narrow", [pa.float32(), pa.float16()])
def test_narrow_floats_at_any_depth(tmp_path, narrow):
    kind = pa.struct({"box": pa.large_list(pa.list_(narrow, 2)), "by": pa.map_(pa.string(), narrow)})
    answer = {"box": [[0.1, None]], "by": {"a": 2.7}}
    pq.write_table(pa.table({"problem": ["Q"], "answer": pa.array([answer], kind)}), tmp_path / "a.parquet")
    assert open_rows(str(tmp_path / "a.parquet"), DataSettings())[0].answer == answer


@pytest.fixture
def jinja(read, tmp_path):
    def jinja(text, *records, name="format.jinja"):
        (tmp_path / name).write_text(text, encoding="utf-8-sig", newline="\r\n")
        return read(*records or [GOOD], prompt_template=str(tmp_path / name))

    return jinja


@pytest.mark.parametrize(
    "text",
    [
        "{{ content | trim }} Put it in \\boxed{}.\nThink.\n",
        "\n{% if hint %}{{ hint }}\n{% endif %}{{content}}{% for c in choices %}\n{{ loop.index }}{{c}}{% endfor %}",
        "{{ problem }} {{ meta.level * 2 }} {{ gone | default('-') }}",
    ],
)
def test_a_jinja_file_gives_what_jinja_does(jinja, text):
    from jinja2 import Template

    record = GOOD | {"problem": " <image>Is {{ 7*7 }} <b>? ", "hint": "", "choices": [5, 6], "meta": {"level": 2}}
    expected = Template(text.strip()).render(content=record["problem"], **record)
    assert jinja(text, record | {"image": "a.png"}).messages == user(expected)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("Solve it.", "leaves out the question"),
        ("{# {{ content }} #}{{ id }}", "leaves out the question"),
        ("{% if id > 5 %}{{ content }}{% endif %}", "leaves out the question"),
        ("{% set kept = problem %}Solve it.", "leaves out the question"),
        ("{{ content }} {{ hnt }}", "'hnt' is undefined"),
        ("{{ content }} {{ answer }}", "gives the answer away"),
        ("\\boxed{{{ content }}}", "line 1: this is not valid Jinja"),
        ("{{ content | nope }}", "not valid Jinja"),
        ("{{ content.__class__.__mro__ }}", "unsafe"),
        ("{{ content }}{% include 'a.jsonl' %}", "cannot be filled"),
        ("{{ content * 10**10 }}", "over the limit"),
        ("{{ content }}{{ 9**99999999 }}", "over the limit"),
        ("{{ content }}{% for a in range(999) %}{% for b in range(999) %}{% endfor %}{% endfor %}", "over the limit"),
    ],
)
def test_a_bad_jinja_file_is_refused_on_opening(jinja, text, cause):
    with pytest.raises(InputError, match=re.escape(cause)) as caught:
        jinja(text, GOOD | {"image": "a.png", "id": 1})
    assert not isinstance(caught.value, RowError)


def test_a_template_that_loses_some_rows_question(jinja, read):
    with pytest.raises(RowError, match=r"row 2: .* leaves out the question"):
        jinja("{% if id %}{{ content }}{% endif %}!", GOOD | {"id": 1}, GOOD | {"id": 0})
    assert "a part of the question" in jinja("{{ content[:2] }}").warnings[0]
    assert jinja("{prompt} Go.\n", name="plain.txt").question == "Why? Go."
    with pytest.raises(RowError, match="finds nothing in q"):
        read({"q": "Why?", "answer": 1}, {"q": None, "answer": 1}, prompt_template="Say {q}")


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("format.jinja", "format.jinja cannot be read"),
        ("Answer briefly.", "leaves out the question"),
        ("{{content}}", "leaves out the question"),
        (r"\boxed{prompt} {id}", "leaves out the question"),
        ("{prompt} \boxed{}", r"\boxed was meant"),
    ],
)
def test_a_template_without_the_question_is_an_error(read, template, cause):
    with pytest.raises(InputError, match=re.escape(cause)) as caught:
        read(GOOD | {"image": "a.png", "id": 1}, prompt_template=template)
    assert not isinstance(caught.value, RowError)


@pytest.mark.parametrize(
    "printed",
    ["[('user', 'Q')]", '[["system", "S"], ["human", "Q"]]', "(('user', 'Q'),)", "[HumanMessage(content='Q')]"],
)
def test_messages_printed_as_pairs_are_refused(read, printed):
    with pytest.raises(RowError, match="printed list"):
        read({"prompt": printed, "answer": "1"})
    assert read({"prompt": f"{printed} has which length?", "answer": "1"}).question.startswith(printed)


def test_tsv_rows_joined_around_a_doubled_quote_are_warned_of(rows):
    (row,) = rows("a.tsv", 'problem\tanswer\n"Is s\t1\nIs s == "" for 5"\t2\n')
    assert "look like a row" in row.warnings[0]


@pytest.mark.parametrize(
    ("image", "warned"),
    [
        ({"path": "a.png", "url": "https://example.invalid/b.png"}, True),
        ({"path": "a.png", "image": "b.png"}, True),
        ({"path": "a.png", "url": "https://example.invalid/a.png"}, False),
        ({"bytes": BASE64, "path": "old.png"}, False),
    ],
)
def test_an_image_with_a_second_address(read, image, warned):
    row = read(GOOD | {"image": image})
    assert (len(row.images), any("is left out" in text for text in row.warnings)) == (1, warned)


@pytest.mark.parametrize(
    ("template", "warned"), [(r"Solve.\n\n{{ content | trim }}\n\nGo.", False), ("{{ content[:9] }}", True)]
)
def test_a_template_may_touch_the_question_but_not_cut_it(read, tmp_path, template, warned):
    (tmp_path / "t.jinja").write_text(template)
    row = read({"problem": "What is two and two", "answer": "4"}, prompt_template=str(tmp_path / "t.jinja"))
    assert bool(row.warnings) == warned


def test_csv_answers_regain_their_types(rows):
    text = 'problem,answer\nA,15.0\nB,"[""cat"", ""kitten""]"\nC,"[1, 2]"\nD,15.50\n'
    assert [row.answer for row in rows("a.csv", text)] == ["15", ["cat", "kitten"], "[1, 2]", "15.50"]


@pytest.mark.parametrize(
    ("solution", "answer"),
    [
        (r"So $\boxed{1}$ and $\boxed{\frac{1}{2}}$.", r"1 and \frac{1}{2}"),
        (r"\boxed{1}, \boxed{2}, or \boxed{3}", "1, 2, or 3"),
        (r"First \boxed{1}, then \frac{1}{2}, \boxed{3}", "3"),
        ("Halve it.\n#### 0,500", "0,500"),
    ],
)
def test_a_solution_keeps_its_whole_result(read, solution, answer):
    assert read({"problem": "Q", "solution": solution}).answer == answer


@pytest.mark.parametrize(
    "cells", [{"body": "Bob is 5."}, {"problem": "[object Object]"}, {"problem": "[{'speaker': 'me', 'text': 'Q'}]"}]
)
def test_short_context_and_printed_objects_are_warned_of(read, cells):
    assert len(read(GOOD | cells).warnings) == 1
