from typing import Annotated

import typer

from mm_rl.platform import stack
from mm_rl.platform.detect import platform_name


def command(dev: Annotated[bool, typer.Option("--dev", help="Also the test and lint tools.")] = False) -> None:
    """Install the pinned stack for this platform into the current environment."""
    print(f"Installing the pinned stack for {platform_name()} (several GB the first time).", flush=True)
    stack.install(dev)
    print("Ready. Try `mm-rl demo`.")
