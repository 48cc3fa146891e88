"""The folder of wheels for a machine without a network."""

import base64
import hashlib
import importlib.metadata
import json
import platform
import sys
import zipfile
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

from mm_rl.errors import InputError
from mm_rl.platform.requirements.pins import canonical, version_of

_LABEL = "target.json"
_PACKAGE = Path(__file__).parents[2]
# The glibc of Ubuntu 22.04, which the lists are compiled for.
_NEWEST_GLIBC = 35


@dataclass(frozen=True)
class Target:
    """What a wheel must suit."""

    platform: str
    python: str
    machine: str

    @classmethod
    def here(cls, platform_name: str) -> "Target":
        return cls(platform_name, f"{sys.version_info.major}.{sys.version_info.minor}", platform.machine())

    def __str__(self) -> str:
        return f"--platform {self.platform} --python {self.python} --machine {self.machine}"

    def pip_options(self) -> list[str]:
        tags = [*(f"manylinux_2_{glibc}" for glibc in range(_NEWEST_GLIBC, 16, -1)), "manylinux2014"]
        return [f"--python-version={self.python}", *(f"--platform={tag}_{self.machine}" for tag in tags)]


def label_folder(folder: Path, target: Target) -> None:
    (folder / _LABEL).write_text(json.dumps(asdict(target)))


def check_folder(folder: Path, target: Target, pins: Mapping[str, str]) -> None:
    advice = f"Fill it with `mm-rl setup --download DIR {target}` on a machine with a network"
    try:
        filled_for = Target(**json.loads((folder / _LABEL).read_text()))
    except (OSError, ValueError, TypeError):
        raise InputError(f"{folder} is not a finished download. {advice}.") from None
    if filled_for != target:
        raise InputError(f"{folder} was filled for {filled_for}. {advice}.")
    wheels = {(canonical(wheel.name.split("-")[0]), wheel.name.split("-")[1]) for wheel in folder.glob("*-*.whl")}
    if absent := [package for package, pin in pins.items() if (package, version_of(pin)) not in wheels]:
        named = ", ".join(absent[:5]) + (" and more" if absent[5:] else "")
        raise InputError(f"{folder} lacks {named}. {advice}, with this version of mm_rl and the same --dev.")


def write_own_wheel(folder: Path) -> Path:
    """Builds mm_rl's wheel from the files in use, since an install from a wheel or a git URL has no source tree."""
    try:
        own = importlib.metadata.distribution("mm_rl")
    except importlib.metadata.PackageNotFoundError:
        raise InputError("mm_rl itself is not installed. Run `pip install .` in its clone first.") from None
    stem = f"mm_rl-{own.version}"
    contents = {
        path.relative_to(_PACKAGE.parent).as_posix(): path.read_bytes()
        for path in sorted(_PACKAGE.rglob("*"))
        if path.is_file() and "__pycache__" not in path.parts
    }
    description = {
        "METADATA": own.read_text("METADATA") or own.read_text("PKG-INFO"),
        "entry_points.txt": own.read_text("entry_points.txt"),
        "WHEEL": "Wheel-Version: 1.0\nGenerator: mm-rl\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    contents |= {f"{stem}.dist-info/{name}": (text or "").encode() for name, text in description.items()}
    record = f"{stem}.dist-info/RECORD"
    lines = [f"{name},sha256={_digest(content)},{len(content)}\n" for name, content in contents.items()]
    contents[record] = "".join([*lines, f"{record},,\n"]).encode()
    path = folder / f"{stem}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as wheel:
        for name, content in contents.items():
            wheel.writestr(name, content)
    return path


def _digest(content: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
