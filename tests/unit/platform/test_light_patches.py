"""The patches to dependencies that need no worker."""

import importlib.machinery
import importlib.util
import sys
from unittest import mock

import pytest
import torch

from mm_rl.errors import InputError
from mm_rl.platform.patches import on_ascend


def test_keep_events(monkeypatch):
    event = torch.cuda.Event
    with on_ascend.keep_events():
        monkeypatch.setattr(torch.cuda, "Event", object)
    assert torch.cuda.Event is event


def test_real_compile(monkeypatch):
    real = torch.compile
    monkeypatch.setattr(torch, "compile", switched_off := lambda function: function)
    with on_ascend.real_compile():
        assert torch.compile is real
    assert torch.compile is switched_off


@pytest.mark.parametrize("installed", [False, True])
def test_no_fake_flash_attn(installed):
    package = importlib.util.module_from_spec(importlib.machinery.ModuleSpec("flash_attn", None))
    with mock.patch.dict(sys.modules, {"flash_attn": package if installed else None}):
        with on_ascend.no_fake_flash_attn():
            sys.modules["flash_attn"] = sys.modules["flash_attn.flash_attn_interface"] = package
        assert ("flash_attn" in sys.modules) == ("flash_attn.flash_attn_interface" in sys.modules) == installed


def test_mindspeed_activation_hides_the_arguments_and_must_come_first(tmp_path, monkeypatch):
    (tmp_path / "mindspeed").mkdir()
    (tmp_path / "mindspeed/__init__.py").touch()
    (tmp_path / "mindspeed/megatron_adaptor.py").write_text(
        "import argparse\nargparse.ArgumentParser().parse_known_args()\ngiven = {}\nrepatch = given.update\n"
    )
    activate = on_ascend.mindspeed_activation.__wrapped__
    monkeypatch.setattr(sys, "argv", ["worker.py", "-h"])
    with mock.patch.dict(sys.modules, {"mindspeed": None}):
        sys.modules.pop("megatron.core", None)
        with pytest.raises(InputError, match="MindSpeed"):
            activate()
        del sys.modules["mindspeed"]
        monkeypatch.syspath_prepend(tmp_path)
        with pytest.raises(SystemExit):
            importlib.import_module("mindspeed.megatron_adaptor")
        activate()
        assert sys.modules["mindspeed.megatron_adaptor"].given == {"use_flash_attn": True}
        assert sys.argv == ["worker.py", "-h"]
        sys.modules["megatron.core"] = None
        with pytest.raises(RuntimeError, match="imported before"):
            activate()
