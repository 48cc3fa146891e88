import os
import sys
from unittest.mock import Mock, call

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from mm_rl.config.settings.run import RunSettings
from mm_rl.errors import InputError
from mm_rl.reporting.trackers import Trackers, check_trackers

RECIPE = {"actor_config.lr": 1e-6}


@pytest.fixture(autouse=True)
def own_environment(monkeypatch):
    monkeypatch.setattr(os, "environ", {key: value for key, value in os.environ.items() if "WANDB" not in key})


@pytest.fixture
def wandb(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", Mock(spec=["init", "Settings"]))
    return sys.modules["wandb"]


@pytest.fixture
def swanlab(monkeypatch):
    double = Mock(spec=["init", "Settings"])
    double.Settings.return_value.project.name = None
    double.Settings.return_value.experiment.name = "from the environment"
    monkeypatch.setitem(sys.modules, "swanlab", double)
    return double


def trackers(folder, resume_after=None, warn=pytest.fail, **enabled):
    return Trackers(RunSettings(folder=str(folder), **enabled), "abc123", RECIPE, resume_after, warn)


def scalars(folder):
    events = EventAccumulator(str(folder / "tensorboard")).Reload()
    return {tag: [(event.step, event.value) for event in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def test_tensorboard_can_be_read_during_the_run(tmp_path):
    with trackers(tmp_path, tensorboard=True) as run:
        run.log({"iteration": 3.0, "reward/mean": 0.5, "train/accuracy": 0.75, "actor/grad_norm": float("inf")})
        assert scalars(tmp_path) == {"train/reward/mean": [(3, 0.5)], "train/train/accuracy": [(3, 0.75)]}


@pytest.mark.parametrize(("resume_after", "kept"), [(1, [(0, 1.0), (1, 1.0)]), (0, [(0, 1.0)]), (None, [])])
def test_tensorboard_drops_the_steps_after_a_resume(tmp_path, resume_after, kept):
    with trackers(tmp_path, tensorboard=True) as run:
        for iteration in range(4):
            run.log({"iteration": iteration, "a": 1.0})
    with trackers(tmp_path, resume_after, tensorboard=True) as run:
        run.log({"iteration": len(kept), "a": 2.0})
    assert scalars(tmp_path) == {"train/a": [*kept, (len(kept), 2.0)]}


def test_nothing_is_on_by_default(tmp_path, wandb, swanlab):
    with trackers(tmp_path) as run:
        run.log({"iteration": 1, "a": 1.0})
    assert (list(tmp_path.iterdir()), wandb.mock_calls, swanlab.mock_calls) == ([], [], [])


def test_wandb_resumes_by_id_with_the_iteration_as_its_axis(tmp_path, wandb):
    os.environ["WANDB_PROJECT"] = "mine"
    with trackers(tmp_path, 4, wandb=True) as run:
        run.log({"iteration": 5, "a": 0.5})
    expected = {"project": "mine", "name": tmp_path.name, "id": "abc123", "resume": "allow", "config": RECIPE}
    assert {key: wandb.init.call_args.kwargs[key] for key in expected} == expected
    assert wandb.init.return_value.mock_calls == [
        call.define_metric("*", step_metric="iteration"),
        call.log({"iteration": 5, "a": 0.5}),
        call.finish(exit_code=0),
    ]
    assert os.environ["WANDB_ERROR_REPORTING"] == "false"


@pytest.mark.parametrize(("given", "wanted"), [({}, "60"), ({"WANDB_FINISH_TIMEOUT": "5"}, "5")])
def test_wandb_starts_with_a_time_limit_for_its_finish(tmp_path, wandb, given, wanted):
    os.environ.update(given)
    limits = []
    wandb.init.side_effect = lambda **_: limits.append(os.environ["WANDB_FINISH_TIMEOUT"]) or Mock()
    with trackers(tmp_path, wandb=True):
        assert limits == [wanted]


def test_swanlab_resumes_by_id(tmp_path, swanlab):
    with trackers(tmp_path, 4, swanlab=True) as run:
        run.log({"iteration": 5, "a": 0.5})
    expected = {"project": "mm_rl", "name": "from the environment", "id": "abc123", "resume": "allow", "config": RECIPE}
    assert {key: swanlab.init.call_args.kwargs[key] for key in expected} == expected
    assert swanlab.init.return_value.mock_calls == [call.log({"a": 0.5}, step=5), call.finish()]


def test_a_failed_run_is_marked_and_its_error_passes(tmp_path, wandb, swanlab):
    with pytest.raises(KeyError), trackers(tmp_path, wandb=True, swanlab=True):
        raise KeyError
    wandb.init.return_value.finish.assert_called_once_with(exit_code=1)
    assert swanlab.init.return_value.finish.call_args.kwargs["state"] == "crashed"


def test_failing_trackers_warn_and_the_others_go_on(tmp_path, wandb, swanlab):
    swanlab.init.side_effect = RuntimeError("no key")
    wandb.init.return_value.log.side_effect = [OSError("down"), None] + [OSError("down")] * 9
    wandb.init.return_value.finish.side_effect = OSError("down")
    warnings = []
    with trackers(tmp_path, warn=warnings.append, tensorboard=True, wandb=True, swanlab=True) as run:
        for iteration in range(7):
            run.log({"iteration": iteration, "a": 1.0})
    assert warnings == [
        "swanlab could not start and is off for this run: RuntimeError: no key",
        *(f"wandb missed iteration {iteration}: OSError: down" for iteration in (0, 2, 3, 4)),
        "wandb failed 3 times in a row and is off for the rest of this run",
        "wandb could not finish: OSError: down",
    ]
    assert scalars(tmp_path) == {"train/a": [(iteration, 1.0) for iteration in range(7)]}


@pytest.mark.parametrize("name", ["tensorboard", "wandb", "swanlab"])
def test_a_missing_package_names_key_and_cure(monkeypatch, name):
    monkeypatch.setitem(sys.modules, name, None)
    check_trackers(RunSettings())
    with pytest.raises(InputError, match=rf"rl_config\.use_{name} is on.*pip install {name}"):
        check_trackers(RunSettings(**{name: True}))


def test_a_folder_of_logs_is_not_the_package(tmp_path, monkeypatch):
    (tmp_path / "wandb").mkdir()
    with monkeypatch.context() as patch:
        patch.setattr(sys, "path", [str(tmp_path)])
        with pytest.raises(InputError, match="wandb is not installed"):
            check_trackers(RunSettings(wandb=True))
        (tmp_path / "wandb/__init__.py").touch()
        check_trackers(RunSettings(wandb=True))
