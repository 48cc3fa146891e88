"""A user's class in its processes: its forms, its faults, and its clean-up."""

import contextlib
import io
import os
import signal
import time
from collections import Counter

import psutil
import pytest
from PIL import Image

from mm_rl import InputError
from mm_rl.config.loading import build_config
from mm_rl.config.settings.agent import AgentSettings
from mm_rl.data.row import PixelLimits, Row
from mm_rl.envs.environment import Observation
from mm_rl.envs.runner import start_environments

FILE = __file__.replace("unit/envs/test_user_environments.py", "support/sample_environments.py")


class Game:
    """Drives a runner as the scheduler does."""

    def __init__(self, runner, folder, warnings):
        self.runner, self.folder, self.warnings = runner, folder, warnings

    def open(self, group, samples=2, seed=7, **faults):
        self.runner.enqueue(group, lambda: Row("a row", [], "", extra_info=faults), seed, samples)
        self.runner.admit(0)
        return self.runner.opened(0)

    def step(self, group, *actions):
        for sample, action in enumerate(actions):
            self.runner.start((group, sample), None, action, 60, 0)
        return list(self.runner.started_until(0).values())

    def lines(self):
        return [line.split() for line in (self.folder / "events").read_text().splitlines()]

    @property
    def events(self):
        return Counter(event for event, _ in self.lines())

    @property
    def processes(self):
        return {int(pid) for _, pid in self.lines()}

    def wait_for(self, event, count):
        deadline = time.monotonic() + 30
        while not (self.folder / "events").exists() or self.events[event] < count:
            assert time.monotonic() < deadline
            time.sleep(0.01)


@pytest.fixture
def playing(tmp_path):
    @contextlib.contextmanager
    def start(name="Obedient", **keys):
        settings = AgentSettings(environment=f"{FILE}:{name}", environment_kwargs={"folder": str(tmp_path)}, **keys)
        with start_environments(settings, (warnings := []).append) as runner:
            yield (game := Game(runner, tmp_path, warnings))
        assert not any(map(psutil.pid_exists, game.processes))

    return start


@pytest.mark.parametrize("name", ["Obedient", "Waiting"])
def test_a_group_starts_alike_and_each_episode_keeps_its_own_state(playing, name):
    with playing(name) as game:
        first = game.open("a")["a"]
        assert first.text.startswith("7 ") and game.open("b")["b"] == first != game.open("c", seed=8)["c"]
        game.step("a", "go")
        steps = game.step("a", "go", "end")
        assert [(one.observation.text, one.reward, one.done) for one in steps] == [
            ("step 2", 0.25, False),
            ("step 1", 0.25, True),
        ]
        game.wait_for("close", 1)
    assert game.events == {"reset": 6, "step": 3, "close": 6} and not game.warnings


def test_what_a_step_may_return(playing):
    with playing() as game:
        game.open("a", 6)
        mixed, info, *wrong = game.step("a", "mixed", "info", "bare", "five", "nan", "object")
    before, red, middle, black = mixed.observation.parts
    assert (before, middle, mixed.reward, mixed.done) == ("a\nb", '{"n": 1}', 0.5, False)
    assert [Image.open(io.BytesIO(one)).getcolors() for one in (red, black)] == [
        [(3136, (255, 0, 0))],
        [(784, (0, 0, 0))],
    ]
    assert (info.observation, info.reward, info.info) == (Observation(), 2, {"correct": 1, "gold": 3})
    for step, cause in zip(wrong, ["must return (", "must return (", "reward nan", "not text, JSON"], strict=True):
        assert step.done and cause in step.failure.detail


def test_a_step_that_raises_hangs_or_crashes_fails_its_own_episode_and_is_closed_where_it_can_be(playing):
    causes = {
        "raise": "step raised ZeroDivisionError: division by zero (sample_environments.py, line",
        "exit": "SystemExit: 3",
        "crash": "was ended by signal 9 during step",
        **dict.fromkeys(("sleep", "spin", "deaf"), "step took longer than agent_config.environment_timeout"),
    }
    with playing(environment_timeout=1) as game:
        game.open("a", 7)
        sound, *failed = game.step("a", "go", *causes)
        for step, cause in zip(failed, causes.values(), strict=True):
            assert cause in step.failure.detail and (step.failure.kind == "timeout") == ("longer" in cause)
        assert sound.failure is None and game.step("a", "go")[0].observation.text == "step 2"
    # All but the one that crashed and the one that ignores signals.
    assert game.events["close"] == 5 and ["cannot be interrupted" in text for text in game.warnings] == [True]


def test_an_async_step_that_hangs_is_cancelled_before_close(playing):
    with playing("Waiting", environment_timeout=1) as game:
        game.open("a", 1)
        assert game.step("a", "sleep")[0].failure.kind == "timeout"
    assert [event for event, _ in game.lines()] == ["reset", "unwound", "close"]


def test_a_fault_in_reset_fails_that_episode_and_one_in_close_warns(playing, tmp_path):
    causes = {"raise": "reset raised", "crash": "during reset", "sleep": "reset took", "differ": "different obs"}
    with playing(environment_timeout=1) as game:
        for fault, cause in causes.items():
            assert game.open(fault, 3, reset=fault)[fault].text.startswith("7 ")
            (failure,) = [step.failure for step in game.step(fault, "go", "go", "go") if step.failure]
            assert cause in failure.detail
            (tmp_path / "reset").rmdir()
        game.open("last", 2, close="sleep")
        assert [step.reward for step in game.step("last", "end", "end")] == [0.25, 0.25]
    assert game.events == {"reset": 14, "step": 10, "close": 13}
    assert ["close took longer" in text for text in game.warnings] == [True]


def test_an_abort_and_the_end_of_the_run_close_every_environment(playing):
    with playing() as game:
        game.open("aborted")
        game.open("running")
        game.runner.start(("running", 0), None, "sleep", 60, 0)
        game.runner.keep_only({"running"})
        game.wait_for("close", 2)
        game.wait_for("step", 1)
        game.runner.enqueue("resetting", lambda: Row("a row", [], "", extra_info={"reset": "sleep"}), 0, 1)
        game.runner.admit(0)
        game.wait_for("reset", 5)
    assert game.events == {"reset": 5, "step": 1, "close": 5} and not game.warnings


def test_groups_wait_for_room_and_reuse_the_processes(playing):
    with playing(parallel_episodes=3) as game:
        assert list(game.open("a")) == ["a"] and not game.open("b")
        game.step("a", "end")
        assert list(game.open("c")) == ["b"]
        game.runner.keep_only({"c"})
        assert list(game.open("d", 1)) == ["c", "d"]
        with pytest.raises(InputError, match="max_parallel_episodes"):
            game.open("e", 4)
    assert len(game.processes) == 3 and game.events["close"] == 7


def test_later_episodes_outlive_the_process_that_forks_them(playing):
    with playing() as game:
        game.open("a", 1)
        (fork,) = map(psutil.Process, game.processes)
        os.kill(fork.ppid(), signal.SIGKILL)
        with contextlib.suppress(psutil.NoSuchProcess):
            while fork.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.01)
        assert "ended with its parent" in game.step("a", "go")[0].failure.detail
        (game.folder / "events").unlink()
        game.open("b", 1)
        assert game.step("b", "go")[0].observation.text == "step 1"


@pytest.mark.parametrize(
    ("name", "source", "message"),
    [
        ("game.py", "", "names no class"),
        ("gone.py:Game", "", "there is no file"),
        ("Gym", "", "Did you mean 'gymnasium'"),
        ("game.py:game", "class Game:\n def step(self): ...", "has no class 'game'.*Game"),
        ("game.py:Game", "class Game:\n def step(self): ...", "has no method reset"),
        ("game.py:Game", "class Game:\n def reset(self, row): ...\n def step(self, a): ...", "asks for 'row'.*seed"),
        ("game.py:Game", "class Game:\n def __init__(self, n): ...\n reset = step = __init__", "environment_kwargs"),
    ],
)
def test_a_class_that_cannot_be_played_is_refused(tmp_path, monkeypatch, name, source, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "game.py").write_text(source)
    with pytest.raises(InputError, match=message), start_environments(AgentSettings(environment=name), print):
        pass


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("agent_config.tools=[python]", "only one of them"),
        ("rl_config.verifier_function=[format]", "leaves out the environment's rewards"),
        ("agent_config.max_parallel_episodes=1", "one whole group"),
        ("generate_config.val_sampling_config.n=2000", "at least generate_config.val_sampling_config.n"),
        ("generate_config.sampling_config.ignore_eos=true", "nothing ends early"),
        ("generate_config.sampling_config.stop=['']", "at least 1 character"),
    ],
)
def test_keys_that_contradict_an_environment_are_refused(override, message):
    recipe = {"actor_config": {"load": "unused"}, "agent_config": {"environment": "game.py:Game"}}
    assert build_config(recipe).reward.verifiers == ("environment",)
    with pytest.raises(InputError, match=message):
        build_config(recipe, [override])


def test_the_first_observation_joins_the_last_user_message_as_plain_text():
    messages = [{"role": "user", "content": "<image>Play."}, {"role": "tool", "content": "<image>"}]
    limits = (PixelLimits(max_pixels=1), PixelLimits(max_pixels=2))
    row = Row("a row", messages, "", images=(b"1", b"2"), image_limits=limits)
    shown = Observation(("<image><|end|>", b"new", "Go.")).added_to(row, ["<|end|>"])
    assert shown.question == "<image>Play.\n<\u200bimage><\u200b|end|><image>Go." and row.question == "<image>Play."
    assert shown.images == (b"1", b"new", b"2") and shown.image_limits == (limits[0], PixelLimits(), limits[1])


def test_stop_strings_are_read_as_they_are_typed():
    def stop(text):
        return build_config(
            {"actor_config": {"load": "unused"}}, [f"generate_config.sampling_config.stop={text}"]
        ).sampling.stop

    assert [stop("###"), stop(r'["\n", </a>]'), stop(r"\neq")] == [("###",), ("\n", "</a>"), (r"\neq",)]
    with pytest.raises(InputError, match="double quotes"):
        stop(r"[\nObservation]")
