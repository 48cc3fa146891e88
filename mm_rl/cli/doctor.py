from typing import Annotated

import typer

from mm_rl.cli.arguments import Overrides
from mm_rl.doctor.examination import examine
from mm_rl.reporting.terminal import printable


def command(
    overrides: Overrides = None,
    quick: Annotated[bool, typer.Option("--quick", help="Check only packages and variables.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Check the devices even if a package is wrong.")] = False,
) -> None:
    """Check packages and variables, then kernels, collectives, memory and a tiny training cycle on the devices."""
    failures = 0
    for finding in examine(overrides or (), quick, force):
        failures += finding.verdict == "FAIL"
        cure = f"\n{'':21}{finding.cure}" if finding.cure else ""
        print(printable(f"{finding.verdict:<5} {finding.subject:<14} {finding.text}{cure}"), flush=True)
    print(f"\n{failures} failed." if failures else "\nNothing failed.")
    raise typer.Exit(1 if failures else 0)
