"""The commands that install and check the packages: `setup` and `doctor`."""

import dataclasses
import shlex
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from mm_rl.cli.arguments import Overrides
from mm_rl.doctor.examination import examine
from mm_rl.errors import InputError
from mm_rl.platform import stack
from mm_rl.platform.detect import platform_name
from mm_rl.platform.requirements.offline import Target
from mm_rl.reporting.terminal import printable


class PlatformName(StrEnum):
    cpu = "cpu"
    cuda = "cuda"
    ascend = "ascend"


def setup_command(
    dev: Annotated[bool, typer.Option("--dev", help="Also the test and lint tools.")] = False,
    download: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Install nothing: fill DIR for a machine without a network.")
    ] = None,
    offline: Annotated[Path | None, typer.Option(metavar="DIR", help="Install from such a folder alone.")] = None,
    platform: Annotated[PlatformName | None, typer.Option(help="Default: this machine's.")] = None,
    python: Annotated[str | None, typer.Option(help="With --download: the other machine's, such as 3.12.")] = None,
    machine: Annotated[str | None, typer.Option(help="With --download: the other machine's `uname -m`.")] = None,
) -> None:
    """Install the pinned stack for this platform into the current environment."""
    if download and offline:
        raise InputError("Give --download on the machine with a network, and --offline on the one without; not both.")
    if (python or machine) and not download:
        raise InputError("--python and --machine describe another machine. Give them with --download only.")
    target = Target.here(platform.value if platform else platform_name())
    if download:
        target = dataclasses.replace(target, python=python or target.python, machine=machine or target.machine)
        print(f"Downloading for {target}.", file=sys.stderr)
        wheel, folder = stack.download(target, download, dev), shlex.quote(str(download))
        print(f"Copy {download} to the other machine, and run there:")
        print(f"  pip install --no-index --find-links {folder} {shlex.quote(str(wheel))}")
        print(f"  mm-rl setup --offline {folder} --platform {target.platform}{' --dev' if dev else ''}")
        return
    size = "" if target.platform == "ascend" else " (several GB the first time)"
    print(f"Installing the pinned stack for {target.platform}{size}.", file=sys.stderr)
    stack.install(target, dev, offline)
    print("Ready. Try `mm-rl demo`.")


def doctor_command(
    overrides: Overrides = None,
    quick: Annotated[bool, typer.Option("--quick", help="Check only packages and variables.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Check the devices even if a package is wrong.")] = False,
) -> None:
    """Check packages and variables, then kernels, collectives, memory and a tiny training cycle on the devices."""
    failures = 0
    for finding in examine(overrides or (), quick, force):
        failures += finding.status == "FAIL"
        cure = f"\n{'':21}{finding.advice}" if finding.advice else ""
        print(printable(f"{finding.status:<5} {finding.subject:<14} {finding.text}{cure}"), flush=True)
    print(f"\n{failures} failed." if failures else "\nNothing failed.")
    raise typer.Exit(1 if failures else 0)
