"""Calls are found in a model's text, and a user's functions answer them."""

import io
import json
import os
import signal
import time
from pathlib import Path

import pytest
from PIL import Image

from mm_rl import InputError
from mm_rl.config.settings.agent import AgentSettings
from mm_rl.data.row import Row
from mm_rl.envs.tool_calling import find_calls
from mm_rl.tools.calls import ToolCall
from mm_rl.tools.pool import ToolPool, check_tools

FILE = Path(__file__).with_name("sample_tools.py")
TOOLS = (*(f"{FILE}:{name}" for name in ("convert", "echo", "give", "misbehave", "meet")), "crop_and_zoom")


def png(image):
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


def quadrants():
    image = Image.new("RGB", (200, 100), "white")
    image.paste("red", (100, 0, 200, 50))
    return image


ROW = Row("row 1", [], "", (png(Image.new("RGB", (4, 2), "blue")), png(quadrants())), extra_info={"index": 7})


def run(pool, name, **arguments):
    return pool.submit([ToolCall(name, arguments)], ROW).result()[0]


@pytest.fixture(scope="module")
def pool():
    with ToolPool(AgentSettings(tools=TOOLS, result_tokens=10)) as pool:
        yield pool


def tagged(*bodies):
    return "so ".join(f"<tool_call>\n{body}\n</tool_call>" for body in bodies)


@pytest.mark.parametrize(
    ("text", "calls"),
    [
        ('{"name": "a"}', []),
        (tagged('{"name": "a", "arguments": {"x": [1]}}', '{"name": "b"}'), [("a", {"x": [1]}), ("b", {})]),
        (tagged("{", "[]", '{"name": 1}', '{"name": "a", "arguments": 1}', '{"name": "b"}'), [("b", {})]),
        (tagged('{"name": "a"} {"name": "b"}'), []),
        ('<tool_call>{"name": "a"}', []),
        ('<tool_call>{"name": "a"} <tool_call>{"name": "b"}</tool_call>', [("b", {})]),
        (tagged('{"name": "a", "arguments": {"x": "</tool_call>"}}'), [("a", {"x": "</tool_call>"})]),
        (tagged("[" * 100_000, "9" * 5000), []),
    ],
    ids=range(8),
)
def test_finding_calls(text, calls):
    assert find_calls(text) == [ToolCall(*call) for call in calls]


def test_the_schema_comes_from_signature_and_docstring():
    convert, python = check_tools(AgentSettings(tools=(TOOLS[0], "python")))
    assert convert == {
        "type": "function",
        "function": {
            "name": "convert",
            "description": "Converts a length to metres.\n\nIt is exact.",
            "parameters": {
                "type": "object",
                "$defs": {"Unit": {"enum": ["m", "ft"], "title": "Unit", "type": "string"}},
                "properties": {
                    "length": {"description": "The number.", "type": "number"},
                    "unit": {"$ref": "#/$defs/Unit"},
                    "schema": {
                        "default": "short",
                        "description": "How much to say.",
                        "enum": ["short", "long"],
                        "type": "string",
                    },
                },
                "required": ["length", "unit"],
            },
        },
    }
    parameters = python["function"]["parameters"]
    assert (list(parameters["properties"]), parameters["required"]) == (["code", "timeout"], ["code"])


@pytest.mark.parametrize(
    ("name", "arguments", "text"),
    [
        ("convert", {"length": "10", "unit": "ft"}, '{"米": 3.048, "row": 7}'),
        ("echo", {"text": 12, "times": 2}, "1212"),
        ("echo", {"text": "ab", "times": 10_000}, "ab" * 160 + "\n...\n" + "ab" * 160),
        ("give", {"kind": "none"}, ""),
        ("give", {"kind": "array"}, "[0, 1, 2]"),
    ],
    ids=range(5),
)
def test_results(pool, name, arguments, text):
    result = run(pool, name, **arguments)
    assert (result.text, result.failure) == (text, None) and result.seconds > 0


def test_text_and_images_together(pool):
    result = run(pool, "give", kind="mixed")
    assert result.text == 'a\n{"b": 1}'
    images = [Image.open(io.BytesIO(image), formats=["PNG"]) for image in result.images]
    assert [(image.size, image.getpixel((0, 0))) for image in images] == [((4, 2), (0, 0, 255))] * 2


@pytest.mark.parametrize(
    ("name", "arguments", "words"),
    [
        ("python", {}, "no tool 'python'. The tools are: convert, echo,"),
        ("convert", {"unit": "yd"}, "length: Field required; unit: Input should be 'm' or 'ft'"),
        ("convert", {"length": 1, "unit": "m", "extra_info": {}}, "no argument 'extra_info'"),
        ("convert", {"length": float("inf"), "unit": "m"}, "finite"),
        ("echo", {"text": "\ud83d"}, "echo takes text, times"),
        ("give", {"kind": "odd"}, "not text, JSON or an image"),
        ("misbehave", {"how": "raise"}, "KeyError: 'no such city' (sample_tools.py, line"),
        ("misbehave", {"how": "exit"}, "SystemExit"),
        ("crop_and_zoom", {"box": [0, 0, 9]}, "at least 4 items"),
        ("crop_and_zoom", {"box": [500, 0, 500, 9]}, "the box is empty"),
        ("crop_and_zoom", {"box": [0, 0, 9, 9], "image_number": 0}, "no image 0; the question has 2"),
    ],
)
def test_errors_tell_the_model_what_was_wrong(pool, name, arguments, words):
    result = run(pool, name, **arguments)
    assert result.failure == "error" and words in result.text


def test_crop_and_zoom(pool):
    (image,) = run(pool, "crop_and_zoom", box=[500, -20, 1200, 500], image_number=2).images
    assert Image.open(io.BytesIO(image)).getcolors() == [(200 * 100, (255, 0, 0))]
    (image,) = run(pool, "crop_and_zoom", box=[250, 0, 750, 1000], image_number=2).images
    assert Image.open(io.BytesIO(image)).tobytes() == quadrants().crop((50, 0, 150, 100)).tobytes()


def test_quick_calls_keep_their_order_and_share_few_processes(pool):
    results = pool.submit([ToolCall("echo", {"text": str(number)}) for number in range(250)], ROW).result()
    assert [result.text for result in results] == list(map(str, range(250)))
    results = pool.submit([ToolCall("misbehave", {"how": ""})] * 250, ROW).result()
    assert len({result.text for result in results}) < 8
    assert pool.submit([], ROW).result() == []


def test_a_hang_or_a_crash_costs_one_result():
    with ToolPool(AgentSettings(tools=TOOLS[3:4], tool_timeout=1, parallel_calls=1)) as pool:
        calls = [ToolCall("misbehave", {"how": how}) for how in ("", "hang", "crash", "")]
        results = pool.submit(calls, ROW).result()
        assert [result.failure for result in results] == [None, "timeout", "error", None]
        assert "exited with code 7" in results[2].text
        assert not Path("/proc", results[0].text).exists()
        # And a process that dies while idle costs none.
        os.kill(int(results[3].text), signal.SIGKILL)
        os.waitid(os.P_PID, int(results[3].text), os.WEXITED | os.WNOWAIT)
        assert run(pool, "misbehave", how="").failure is None


def test_slow_calls_run_together_up_to_the_limit_and_waiting_ones_can_be_cancelled(tmp_path):
    def meeting(name, others):
        return [ToolCall("meet", {"folder": str(tmp_path), "name": name, "others": others})]

    with ToolPool(AgentSettings(tools=TOOLS[4:5], parallel_calls=2)) as pool:
        running = [pool.submit(meeting(name, 2), ROW) for name in "ab"]
        dropped, last = pool.submit(meeting("dropped", 0), ROW), pool.submit(meeting("last", 9), ROW)
        while len(list(tmp_path.iterdir())) < 2:
            time.sleep(0.01)
        time.sleep(1)  # long enough for a third process, were one allowed
        assert dropped.cancel()
        (tmp_path / "test").touch()
        assert [future.result()[0].failure for future in running] == [None, None]
        while not (tmp_path / "last").exists():
            time.sleep(0.01)
    assert not (tmp_path / "dropped").exists()
    assert last.result(0)[0].failure == pool.submit(meeting("late", 0), ROW).result(0)[0].failure == "error"


@pytest.mark.parametrize(
    ("tools", "words"),
    [
        (["pyton"], "Did you mean 'python'"),
        (["nowhere.py:f"], "there is no file"),
        ([str(FILE)], "names no function"),
        (["python", f"{FILE}:python"], "two tools called 'python'"),
        ([f"{FILE}:ecko"], "no function 'ecko'.*echo"),
    ],
)
def test_bad_names(tools, words):
    with pytest.raises(InputError, match=words):
        check_tools(AgentSettings(tools=tools))


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("def f(x: int): ...", "no docstring"),
        ("def f(x): 'Does.'", "x has no type"),
        ("def f(**x: int): 'Does.'", "cannot be passed by name"),
        ("def f(x: 'Missing'): 'Does.'", "the type of x is unknown"),
        ("import io\ndef f(x: io.BytesIO): 'Does.'", "JSON cannot express"),
        ("import os; os._exit(3)", "exited with code 3 while loading"),
    ],
)
def test_bad_functions(tmp_path, source, words):
    (tmp_path / "tool.py").write_text(source)
    with pytest.raises(InputError, match=words):
        check_tools(AgentSettings(tools=[f"{tmp_path}/tool.py:f"]))


def test_the_example_of_the_manual(tmp_path):
    manual = Path(__file__).parents[3].joinpath("docs/tools.md").read_text()
    (tmp_path / "my_tools.py").write_text(manual.split("```python\n")[1].split("```")[0])
    (call,) = find_calls(manual.split("```text\n")[1].split("```")[0])
    with ToolPool(AgentSettings(tools=[f"{tmp_path}/my_tools.py:{call.name}"])) as pool:
        assert json.loads(pool.submit([call], ROW).result()[0].text) == {"red": 0, "green": 0, "blue": 255}
