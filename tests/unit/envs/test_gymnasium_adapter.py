"""The built-in environment `gymnasium`, against the package itself."""

import json

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from mm_rl.config.settings.agent import AgentSettings
from mm_rl.data.row import Row
from mm_rl.envs.gymnasium_adapter import Gymnasium
from mm_rl.envs.runner import start_environments

LAKE = {"id": "FrozenLake-v1", "actions": ["left", "down", "right", "up"], "is_slippery": False}
PAINTER = """
import gymnasium, numpy as np

class Painter(gymnasium.Env):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 1}
    action_space, observation_space = gymnasium.spaces.Discrete(3), gymnasium.spaces.Discrete(1)

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.pixels = np.full((28, 28, 3), options["grey"], np.uint8)
        return 0, {}

    def step(self, action):
        self.pixels[..., action] = 255
        return 0, 0.0, False, False, {"is_success": np.True_}

    def render(self):
        return self.pixels

gymnasium.register("Painter-v0", Painter, max_episode_steps=2)
"""


def test_frozen_lake_is_won_by_named_moves_and_an_invalid_turn_does_not_move():
    lake, plain = (
        Gymnasium(**LAKE, render_mode="ansi", invalid_reward=-1),
        gymnasium.make("FrozenLake-v1", is_slippery=False, render_mode="ansi"),
    )
    plain.reset(seed=3)
    assert lake.reset(3, {}) == plain.render()
    assert lake.step("<think>down</think>Upwards!") == (
        "That is not an action. Give one of: left, down, right, up.",
        -1,
        False,
        {},
    )
    turns = ["Down", "Not up but down.", "<action>right</action> or left", "right", "<think>up</think>down"]
    for text, action in zip(turns, (1, 1, 2, 2, 1), strict=True):
        plain.step(action)
        assert lake.step(text)[:3] == (plain.render(), 0, False)
    assert lake.step("right")[:3] == (None, 1, True)
    lake.close()


@pytest.mark.parametrize(
    ("name", "text", "action", "invalid"),
    [
        ("CartPole-v1", "At 0.01, I choose 1.", 1, "10 or -1"),
        ("Pendulum-v1", "After 3 steps: [-1.5]", np.float32([-1.5]), "2.5"),
    ],
)
def test_without_rendering_the_model_reads_the_state_and_writes_numbers(name, text, action, invalid):
    ours, plain = Gymnasium(name), gymnasium.make(name)
    assert json.loads(ours.reset(5, {})) == pytest.approx(plain.reset(seed=5)[0], abs=1e-4)
    assert ours.step(invalid)[0].startswith("That is not an action")
    (shown, reward, *_), (state, wanted, *_) = ours.step(text), plain.step(action)
    assert json.loads(shown) == pytest.approx(state, abs=1e-4) and reward == wanted


def test_what_cannot_be_played_is_refused():
    class Odd(gymnasium.Env):
        action_space = observation_space = spaces.Tuple([spaces.Discrete(2)])

    gymnasium.register("Odd-v0", Odd)
    for keys, message in [
        (LAKE | {"actions": ["left"]}, "4 different names"),
        (LAKE | {"render_mode": "human"}, "rgb_array or ansi"),
        ({"id": "Pendulum-v1", "actions": ["a"]}, "Discrete"),
        ({"id": "Odd-v0"}, "Tuple is not supported"),
    ]:
        with pytest.raises(ValueError, match=message):
            Gymnasium(**keys).reset(0, {})


def test_a_recipe_plays_a_users_registered_environment_from_its_images(tmp_path, monkeypatch):
    from mm_rl.data.images import decode_image

    (tmp_path / "painting.py").write_text(PAINTER)
    monkeypatch.chdir(tmp_path)
    keywords = {"id": "painting:Painter-v0", "render_mode": "rgb_array"}
    row = Row("a row", [], "", extra_info={"reset_options": {"grey": 9}})
    with start_environments(AgentSettings(environment="gymnasium", environment_kwargs=keywords), print) as runner:
        runner.enqueue("group", lambda: row, 0, 1)
        runner.admit(0)
        first, steps = runner.opened(0)["group"], []
        for action in "20":
            runner.start(("group", 0), None, action, 60, 0)
            steps += runner.started_until(0).values()
    colours = [decode_image(one.images[0], "").getpixel((0, 0)) for one in (first, steps[0].observation)]
    assert colours == [(9, 9, 9), (9, 9, 255)]
    assert [(step.done, step.info["correct"]) for step in steps] == [(False, 1), (True, 1)]
