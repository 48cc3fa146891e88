"""Checking and installing the pinned stack. Uses the standard library alone, since it runs before the rest is there."""

import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from mm_rl.errors import InputError, RunError
from mm_rl.platform.detect import platform_name
from mm_rl.platform.requirements.offline import Target, check_folder, label_folder, write_own_wheel
from mm_rl.platform.requirements.pins import canonical, choose_pins, read_pins

_MODULES = (
    "torch torchvision vllm megatron ray transformers datasets pyarrow PIL safetensors math_verify tensorboard "
    "av jinja2 psutil omegaconf pydantic rich typer"
)
_DEV_MODULES = "peft pytest pytest_timeout xdist hypothesis ruff mypy importlinter"
_ASCEND_VENDOR_MODULES = "torch torch_npu torchvision vllm vllm_ascend transformers megatron mindspeed packaging"
_PYTHONS = ("3.11", "3.12")
_MACHINES = {"cpu": ("x86_64",), "cuda": ("x86_64",), "ascend": ("aarch64", "x86_64")}


def _absent(modules: str) -> list[str]:
    return [name for name in modules.split() if importlib.util.find_spec(name) is None]


def missing_modules(dev: bool = False) -> list[str]:
    return _absent(f"{_MODULES} {_DEV_MODULES if dev else ''}")


def check_installed() -> None:
    if missing := missing_modules():
        raise InputError(f"This environment lacks {', '.join(missing)}. Run `mm-rl setup`.")


def install(target: Target, dev: bool = False, offline: Path | None = None) -> None:
    """Installs into this interpreter's environment; with `offline`, from that folder alone."""
    if sys.platform != "linux":
        raise InputError(f"The stack runs on Linux only, and this is {sys.platform}. Use a Linux machine or container.")
    _check_target(target)
    pins = read_pins(target.platform, dev)
    if offline:
        check_folder(offline, target, pins)
    source = ["--no-index", "--find-links", str(offline.resolve())] if offline else []
    if target.platform != "ascend":
        _run([*_installer(), *source], choose_pins(pins, installed_versions()))
        return

    if absent := _absent(_ASCEND_VENDOR_MODULES):
        raise InputError(
            f"This environment lacks {', '.join(absent)}. On Ascend these come from the vendor, and `mm-rl setup` "
            "only adds to them. Install them first, as docker/Dockerfile.ascend does."
        )
    from mm_rl.platform.requirements.beside_vendor import next_pins

    done: set[str] = set()
    while chosen := next_pins(pins, _installed(), dev):
        if hidden := sorted(done & chosen.keys()):
            raise InputError(f"Another copy hides the {hidden[0]} that was installed. Take it off PYTHONPATH.")
        _run([*_installer(), *source], chosen)
        done |= chosen.keys()


def download(target: Target, folder: Path, dev: bool = False) -> Path:
    """Downloads the whole list, whatever is installed here. Adds mm_rl's own wheel, and returns its path."""
    _check_target(target)
    if _absent("pip"):
        raise InputError("Downloading needs pip, and this environment has none. Run `python -m ensurepip`.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        wheel = write_own_wheel(folder)
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Choose another folder.") from None
    pip = [sys.executable, "-m", "pip", "download", "--only-binary=:all:", "--dest", str(folder)]
    _run([*pip, *target.pip_options()], read_pins(target.platform, dev))
    label_folder(folder, target)
    return wheel


def _check_target(target: Target) -> None:
    if target.python not in _PYTHONS:
        raise InputError(f"The pinned lists are not for Python {target.python}. Use Python {' or '.join(_PYTHONS)}.")
    if target.machine not in (machines := _MACHINES[target.platform]):
        raise InputError(
            f"The list for {target.platform} is for {' or '.join(machines)} machines, not {target.machine}. "
            "Use one of those, or another --platform."
        )


def _installed() -> dict[str, importlib.metadata.Distribution]:
    importlib.invalidate_caches()
    # Reversed, so that of two copies the one that Python imports wins.
    packages = reversed(list(importlib.metadata.distributions()))
    return {canonical(package.name): package for package in packages if package.name}


def installed_versions() -> dict[str, str]:
    return {name: package.version for name, package in _installed().items()}


def _installer() -> list[str]:
    if uv := shutil.which("uv", path=Path(sys.executable).parent) or shutil.which("uv"):
        # Without bytecode, every worker would compile the stack again at its start.
        bytecode = [] if "UV_COMPILE_BYTECODE" in os.environ else ["--compile-bytecode"]
        return [uv, "pip", "install", "--python", sys.executable, *bytecode]
    if _absent("pip"):
        raise InputError("This environment has neither pip nor uv. Run `python -m ensurepip`.")
    return [sys.executable, "-m", "pip", "install"]


def _run(command: Sequence[str], pins: Mapping[str, str]) -> None:
    with tempfile.NamedTemporaryFile("w", suffix=".txt") as listing:
        listing.write("\n".join(pins.values()))
        listing.flush()
        if subprocess.run([*command, "--quiet", "--no-deps", "--require-hashes", "-r", listing.name]).returncode:
            raise RunError("The installer failed; its message is above.")


if __name__ == "__main__":
    try:
        install(Target.here(platform_name()), dev=sys.argv[1:] == ["True"])
    except (InputError, RunError) as error:
        sys.exit(f"error: {error}")
