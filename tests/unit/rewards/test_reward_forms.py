"""Functions in each form, called in this process. Their groups' way through the pool is tested at the end."""

import asyncio
import io
from dataclasses import replace

import pytest
from PIL import Image

from mm_rl.config.loading import build_config
from mm_rl.config.settings.reward import RewardSettings
from mm_rl.errors import InputError
from mm_rl.rewards.forms.loading import load_function
from mm_rl.rewards.pool import RewardPool
from mm_rl.rewards.registry import check_verifiers
from mm_rl.rewards.verifier import Failure, RewardInput


def png(width):
    Image.new("RGB", (width, 2)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


ROW = RewardInput(
    "",
    "4",
    prompt="2 + 2?",
    data_source="sums",
    extra_info={"level": 3},
    step=7,
    max_steps=10,
    images=(png(5), png(6)),
    messages=[{"role": "system", "content": "Add."}, {"role": "user", "content": "2 + 2?"}],
    columns={"solution": "so 4", "answer": "2 + 2 #### 4", "level": 3, "image": None},
)
GROUP = [replace(ROW, response=text, token_ids=[9] * len(text), response_length=len(text)) for text in ("4", "55", "")]


@pytest.fixture
def call(tmp_path):
    """The results on GROUP of the function `f` of this source. Only what it needs travels, as in the pool."""

    def run(source, is_chat=False, group=GROUP, **kwargs):
        (path := tmp_path / f"f{len(list(tmp_path.iterdir()))}.py").write_text(source)
        form = load_function(path, "f", kwargs)
        run.needs = set(form.traits.needs)
        sent = [replace(attempt, is_chat=is_chat).keeping(run.needs) for attempt in group]
        parts = [sent] if form.traits.grouped else [[attempt] for attempt in sent]
        run.results = [result for part in parts for result in asyncio.run(form.score(part))]
        return [result.detail if isinstance(result, Failure) else result.score for result in run.results]

    return run


@pytest.mark.parametrize("is_chat", [False, True])
@pytest.mark.parametrize(
    ("parameters", "score", "expected"),
    [
        ("", "sorted(completions).index(c)", [1, 2, 0]),
        ("", "len(c)", [1, 2, 0]),
        ("answer,", "c == answer[i]", [1, 0, 0]),
        ("level, prompt,", "level[i] + len(prompt[i])", [9, 9, 9]),
        ("step=0.5,", "step", [0.5] * 3),
        ("", "len({name: values[i] for name, values in kwargs.items()}) > 5", [1] * 3),
        ("", "len(c[0]['content'])", [1, 2, 0]),
        ("", "c[-1].get('role') == 'assistant'", [1] * 3),
        ("answer,", "c == answer[i].split('#### ')[1]", [1, 0, 0]),
        ("answer,", "len(c[0]['content']) + len(answer[i])", [13, 14, 12]),
        ("solution,", "c[0]['content'] == solution[i][-1]", [1, 0, 0]),
        ("solution,", "c.strip() == solution[i][-1]", [1, 0, 0]),
        ("prompts,", "len(prompts[i][0]['content'] + c[0]['content'])", [5, 6, 4]),
        ("prompts,", "len(prompts[i].strip() + c)", [7, 8, 6]),
        ("completion_ids,", "sum(completion_ids[i])", [9, 18, 0]),
        ("", "sum(kwargs.get('completion_ids')[i])", [9, 18, 0]),
        ("trainer_state,", "trainer_state.global_step / trainer_state.max_steps", [0.7] * 3),
        ("image, images,", "image[i].width + 10 * images[i][1].width", [65] * 3),
        ("", "None if c == '55' else 1", [1, None, 1]),
    ],
)
def test_trl(call, parameters, score, expected, is_chat):
    source = f"def f(completions, {parameters} **kwargs): return [{score} for i, c in enumerate(completions)]"
    assert call(source, is_chat) == expected


def test_a_function_that_names_prompts_gets_messages_for_a_chat_row_only(call):
    source = "def f(prompts, completions): return [10 * len(p) + len(c) for p, c in zip(prompts, completions)]"
    assert (call(source, is_chat=True), call(source)) == ([21] * 3, [61, 62, 60])


def test_a_function_that_hides_its_error_on_text_still_gets_messages(call):
    source = """
def f(completions, answer):
    try:
        return [c[0]["content"] == a for c, a in zip(completions, answer)]
    except Exception:
        return [0] * len(completions)
"""
    assert call(source) == [1, 0, 0]


def test_messages_do_not_hide_an_error_that_has_another_cause(call):
    details = call("def f(completions): return [1 / 0 if '5' in c else 0 for c in completions]", is_chat=True)
    assert all("ZeroDivisionError" in detail for detail in details)


def test_trl_logging_becomes_extras(call):
    source = """
import numpy
def f(completion_ids, log_metric, log_extra, **kwargs):
    log_metric("size", 3), log_extra("text", "abc"), log_extra("place", [0, 1, 2])
    return numpy.array([len(ids) for ids in completion_ids])
"""
    assert call(source) == [1, 2, 0]
    assert call.results[2].extras == {"size": 3, "place": 2}


ONE = "{'overall': w * x['response_length'], 'accuracy': x['response'] == x['ground_truth']}"


@pytest.mark.parametrize(
    "source",
    [
        f"def f(reward_inputs, w=1): return [{ONE} for x in reward_inputs]",
        f"def f(reward_input, w=1):\n x = reward_input\n return {ONE}",
        f"REWARD_TYPE = 'batch'\ndef f(xs, w): return [{ONE} for x in xs]",
        f"REWARD_TYPE = 'sequential'\ndef f(reward_inputs, w):\n x = reward_inputs\n return {ONE}",
        f"def f(xs, w): return [{ONE} for x in xs]",
        f"async def f(x, w): return {ONE}",
        "def f(predict, ground_truth, w): return {'overall': w * len(predict), 'accuracy': predict == ground_truth}",
        "def f(predicts, ground_truths, w):\n"
        " return [{'overall': w * len(p), 'accuracy': p == t} for p, t in zip(predicts, ground_truths)]",
        "def f(data_source, solution_str, ground_truth, extra_info=None, **kwargs):\n"
        " return {'score': kwargs['w'] * len(solution_str), 'acc': solution_str == ground_truth}",
        "def f(data_sources, solution_strs, ground_truths, extra_infos, w):\n"
        " return [{'score': w * len(s) * e['num_turns'], 'acc': s == '4'} for s, e in zip(solution_strs, extra_infos)]",
    ],
)
def test_easyr1_and_verl_with_their_keyword_arguments(call, source):
    assert call(source, w=0.3) == [0.3, 0.6, 0]
    assert [result.correct for result in call.results] == [True, False, False]


def test_only_what_a_function_asks_for_travels(call):
    call("def f(response, step=0.1, **kwargs): return step")
    assert not call.needs
    call("def f(completions, **kwargs): return [0] * 3")
    assert call.needs == {"messages", "columns"}
    source = "def f(token_ids, images, step, columns): return sum(token_ids) + images[0].width + step + len(columns)"
    assert call(source) == [25, 34, 16]
    assert ROW.keeping(["columns"]) == replace(ROW, images=(), messages=[])


@pytest.mark.parametrize(
    "source",
    [
        "def g(completion_ids, **_): return map(len, completion_ids)\ndef f(completions, **kw): return g(**kw)",
        "KEY = 'completion_ids'\ndef f(completions, **kw): return [len(kw.get(KEY)[i]) for i in range(3)]",
        "class F:\n def ids(self, kw): return kw['completion_ids']\n"
        " def __call__(self, completions, **kw): return map(len, self.ids(kw))\nf = F()",
        "def make(key): return lambda completions, **kw: map(len, kw[key])\nf = make('completion_ids')",
    ],
)
def test_what_a_function_takes_from_its_kwargs_is_found_in_its_own_code(call, source):
    assert call(source + "\ndef neighbour(completions, images): ...") == [1, 2, 0]
    assert call.needs == {"token_ids", "messages", "columns"}


def test_none_abstains_only_in_a_list_of_trl(call):
    for source in ("def f(response): pass", "def f(completions): pass", "def f(reward_inputs): return [None] * 3"):
        assert all("returned None" in detail for detail in call(source))


FUNCTIONS = """
import asyncio, os, time

def first_only(completions): return [len(completions[0])]
def unpacks(completions):
    (text,) = completions
    return [len(text)]
def ranks(completions):
    values = [eval(text) for text in completions]
    return [sorted(values).index(value) + 1 for value in values]
def needs_the_group(prompts, completions): return ranks(completions)
def abstains(completions): return [None if text == "1" else -1 for text in completions]
def own_loop(response, scale): return asyncio.run(asyncio.sleep(0, scale))

arrived, most = [], 0
async def meets(response):
    arrived.append(response)
    while len(arrived) < 6:
        await asyncio.sleep(0.01)
    return float(response)
async def waits(response):
    result = eval(response)
    return await result if asyncio.iscoroutine(result) else result
"""


@pytest.fixture
def grade(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(FUNCTIONS)
    monkeypatch.chdir(tmp_path)

    def run(responses, *names, **settings):
        run.warnings = []
        verifiers = [f"mine.py:{name}" for name in names]
        with RewardPool(RewardSettings(verifiers=verifiers, **settings), run.warnings.append) as pool:
            return pool.submit([RewardInput(text, "") for text in responses]).result(60)

    return run


def test_functions_for_a_list_of_one_keep_their_scores_beside_one_that_ranks(grade):
    names = ("abstains", "first_only", "unpacks", "ranks", "own_loop")
    grades = grade(["30", "1", "2.5"], *names, function_kwargs={"scale": 10})
    assert [list(each.scores.values()) for each in grades] == [
        [-1, 2, 2, 3, 10],
        [None, 1, 1, 1, 10],
        [-1, 3, 3, 2, 10],
    ]
    assert [(each.score, each.correct, each.failure) for each in grades[:2]] == [(16, False, None), (13, True, None)]
    assert [warning.split()[0] for warning in grade.warnings] == ["mine.py:unpacks"]


@pytest.mark.parametrize("bad", ["1 / 0", "os._exit(1)", "time.sleep(99)"])
def test_a_response_that_breaks_a_group_call_fails_alone(grade, bad):
    grades = grade(["7", bad, "5"], "ranks", timeout=0.5 if "sleep" in bad else 10)
    assert [(each.score, bool(each.failure)) for each in grades] == [(2, False), (0, True), (1, False)]


def test_a_function_written_for_groups_is_never_given_single_responses(grade):
    assert all("ZeroDivision" in each.failure_detail for each in grade(["7", "1 / 0"], "needs_the_group"))


def test_async_calls_run_at_once(grade):
    assert [each.score for each in grade(list("123456"), "meets")] == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize(
    ("bad", "kind"), [("asyncio.sleep(99)", "timeout"), ("time.sleep(99)", "timeout"), ("os._exit(1)", "error")]
)
def test_an_async_call_that_hangs_or_crashes_fails_alone(grade, bad, kind):
    grades = grade(["asyncio.sleep(0.1, 1)", bad, "asyncio.sleep(0.1, 2)"], "waits", timeout=0.7)
    assert [(each.score, each.failure) for each in grades] == [(1, None), (0, kind), (2, None)]


def test_async_calls_that_block_do_not_use_up_each_others_time(grade):
    grades = grade(["time.sleep(0.2) or asyncio.sleep(0.1, 1)"] * 5, "waits", timeout=0.7)
    assert [each.score for each in grades] == [1] * 5


@pytest.mark.parametrize("verifier", ["mine.py:own_loop", "step"])
def test_a_keyword_that_no_function_takes_is_refused(grade, verifier):
    with pytest.raises(InputError, match=r"reward_kwargs has scael.*no function"):
        check_verifiers(RewardSettings(verifiers=[verifier], function_kwargs={"scale": 1, "scael": 1}))


@pytest.mark.parametrize(
    ("keys", "ordered"),
    [
        ({"verifier_function": ["step", "mine.py:ranks"]}, True),
        ({"verifier_function": ["step", "llm_judge"]}, False),
        ({"verifier_function": ["by_data_source"], "verifier_routes": {"*": "mine.py:waits"}}, False),
        ({"verifier_function": ["mine.py:waits"], "guarantee_order": True}, True),
    ],
)
def test_verifiers_that_wait_are_not_waited_for_by_default(grade, keys, ordered):
    assert build_config({"actor_config": {"load": "unused"}, "rl_config": keys}).run.reproducible == ordered
