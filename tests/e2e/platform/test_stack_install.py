"""The real installers on tiny wheels and lists, in new environments. tools/check_install.sh does the real stack."""

import hashlib
import os
import shutil
import subprocess
import sys
import venv
import zipfile
from importlib.metadata import distributions
from pathlib import Path

import packaging
import pytest
from support.material import ROOT

from mm_rl.platform import stack
from mm_rl.platform.requirements import pins
from mm_rl.platform.requirements.offline import Target, label_folder, write_own_wheel

UV = shutil.which("uv", path=Path(sys.executable).parent) or shutil.which("uv")
pytestmark = pytest.mark.skipif(not UV, reason="needs uv")

_INSTALL = """
import sys; from pathlib import Path
from mm_rl.platform.requirements import pins
pins.LISTS = Path(sys.argv[1])
from mm_rl.platform import stack
stack.install(stack.Target.here(sys.argv[2]), offline=Path(sys.argv[3]))
"""


def wheel(folder, name, version, *requires, modules=()):
    folder.mkdir(exist_ok=True)
    info, path = f"{name}-{version}.dist-info", folder / f"{name}-{version}-py3-none-any.whl"
    needs = "".join(f"Requires-Dist: {need}\n" for need in requires)
    files = {f"{module}.py": "" for module in (name, *modules)} | {
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    with zipfile.ZipFile(path, "w") as archive:
        for member, text in files.items():
            archive.writestr(member, text)
        archive.writestr(f"{info}/RECORD", "".join(f"{member},,\n" for member in [*files, f"{info}/RECORD"]))
    return path


class Machine:
    def __init__(self, folder):
        self.folder, self.lists, self.wheels = folder, folder / "lists", folder / "wheels"
        self.lists.mkdir()
        venv.create(folder / "env", symlinks=True)
        self.python, self.site = folder / "env/bin/python", next(folder.glob("env/lib/*/site-packages"))
        (folder / "env/bin/uv").symlink_to(UV)
        (self.site / "packaging").symlink_to(Path(packaging.__file__).parent)
        self.variables = os.environ | {"UV_NO_CACHE": "1", "PYTHONPATH": str(ROOT)}

    def pin(self, platform, *wheels):
        lines = (
            "{}=={}".format(*path.name.split("-"))
            + f" \\\n --hash=sha256:{hashlib.sha256(path.read_bytes()).hexdigest()}\n"
            for path in wheels
        )
        (self.lists / f"{platform}.txt").write_text("".join(lines))

    def has(self, *wheels):
        command = [UV, "pip", "install", "--quiet", "--no-index", "--no-deps", "--python", self.python, *wheels]
        subprocess.run(command, check=True, env=self.variables)

    def set_up(self, platform):
        command = [self.python, "-c", _INSTALL, self.lists, platform, self.wheels]
        return subprocess.run(command, env=self.variables, capture_output=True, text=True, cwd=self.folder)

    def versions(self):
        return {package.name: package.version for package in distributions(path=[str(self.site)])}


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


@pytest.fixture
def downloaded(machine, monkeypatch):
    """A machine with a folder that pip filled from a local source."""
    source = machine.folder / "source"
    machine.pin("cuda", wheel(source, "first", "1.0"), wheel(source, "second", "2.0", "unlisted"))
    wheel(source, "first", "1.1")
    for name, value in {"CONFIG_FILE": os.devnull, "NO_INDEX": "1", "FIND_LINKS": str(source)}.items():
        monkeypatch.setenv(f"PIP_{name}", value)
    monkeypatch.setattr(pins, "LISTS", machine.lists)
    stack.download(Target.here("cuda"), machine.wheels)
    shutil.rmtree(source)
    return machine


def test_a_download_installs_offline_and_each_flaw_of_the_folder_is_refused(downloaded):
    assert "was filled for --platform cuda" in set_up_as_cpu(downloaded)
    second = downloaded.wheels / "second-2.0-py3-none-any.whl"
    aside = second.rename(downloaded.folder / "aside")
    assert "lacks second" in downloaded.set_up("cuda").stderr
    wheel(downloaded.wheels, "second", "2.0", modules=["other_content"])
    assert "Hash mismatch" in downloaded.set_up("cuda").stderr
    assert "second" not in downloaded.versions()

    aside.replace(second)
    assert downloaded.set_up("cuda").returncode == 0
    assert downloaded.versions() == {"first": "1.0", "second": "2.0"}
    assert list(downloaded.wheels.glob("mm_rl-*.whl"))


def set_up_as_cpu(machine):
    shutil.copy(machine.lists / "cuda.txt", machine.lists / "cpu.txt")
    return machine.set_up("cpu").stderr


def test_our_own_wheel_installs_with_its_command_lists_and_needs(machine):
    machine.has(write_own_wheel(machine.folder))
    (own,) = distributions(path=[str(machine.site)])
    assert any(need.startswith("typer") for need in own.requires)
    assert "mm_rl.cli.main" in (machine.folder / "env/bin/mm-rl").read_text()
    for name in ("cli/main.py", "demo/counting.yaml", "platform/requirements/ascend.in"):
        assert (machine.site / "mm_rl" / name).read_bytes() == (ROOT / "mm_rl" / name).read_bytes()


@pytest.fixture
def ascend(machine):
    """Our list asks for a new ray, which needs a new msgpack and any numpy."""
    listed = [("ray", "2.0", "msgpack>=2", "numpy", "cupy; extra == 'gpu'"), ("msgpack", "2.0"), ("numpy", "2.0")]
    listed += [("pillow", "2.0"), ("datasets", "2.0", "dill"), ("dill", "2.0"), ("cupy", "2.0")]
    machine.pin("ascend", *(wheel(machine.wheels, *entry) for entry in listed))
    (machine.lists / "ascend.in").write_text("# ours\n-c limits.in\nray>=2\npillow\ndatasets\n")
    label_folder(machine.wheels, Target.here("ascend"))
    return machine


def with_vendor_stack(machine, *requires):
    old, modules = machine.folder / "old", "torch torch_npu torchvision vllm_ascend transformers megatron mindspeed"
    machine.has(
        wheel(old, "vllm", "1.0", *requires, modules=modules.split()),
        *(wheel(old, name, "1.0") for name in ("ray", "msgpack", "numpy", "pillow")),
    )
    return machine


def test_on_ascend_whatever_will_do_stays(ascend):
    assert with_vendor_stack(ascend, "numpy==1.0").set_up("ascend").returncode == 0
    kept, new = ("vllm", "numpy", "pillow"), ("ray", "msgpack", "datasets", "dill")
    assert ascend.versions() == dict.fromkeys(kept, "1.0") | dict.fromkeys(new, "2.0")


def test_on_ascend_a_version_that_the_vendor_pins_is_not_replaced(ascend):
    assert "but vllm requires msgpack<2" in with_vendor_stack(ascend, "msgpack<2").set_up("ascend").stderr
    assert ascend.versions()["msgpack"] == "1.0"


def test_on_ascend_the_vendors_stack_comes_first(ascend):
    assert "lacks torch, torch_npu" in ascend.set_up("ascend").stderr
    assert ascend.versions() == {}


def test_on_ascend_the_launch_scripts_build_no_cpu_environment(machine):
    checkout = machine.folder / "checkout"
    (checkout / "tools").mkdir(parents=True)
    (checkout / "mm_rl").symlink_to(ROOT / "mm_rl")
    script = shutil.copy(ROOT / "tools/environment.sh", checkout / "tools")
    (machine.site / "torch_npu.py").touch()
    variables = {"PATH": f"{machine.python.parent}:/usr/bin:/bin", "PIP_NO_INDEX": "1"}
    ended = subprocess.run(["bash", "-euc", f"source {script}"], env=variables, capture_output=True, text=True)
    assert (ended.returncode, "mm-rl setup" in ended.stderr, (checkout / ".venv").exists()) == (2, True, False)
