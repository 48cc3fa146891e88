"""The order of the checks. Nothing heavy is imported until the packages are known to be there."""

import os
import platform as host
from collections.abc import Iterator, Sequence

from mm_rl.doctor.installation import Finding, check_packages, check_variables
from mm_rl.platform.detect import VARIABLE, platform_name
from mm_rl.platform.stack import installed_versions


def examine(overrides: Sequence[str], quick: bool, force: bool) -> Iterator[Finding]:
    name = platform_name()
    chosen = f"set by {VARIABLE}" if os.environ.get(VARIABLE) else "detected"
    yield Finding("ok", "platform", f"{name} ({chosen}), {host.machine()}, Python {host.python_version()}")
    findings = [*check_packages(name, installed_versions()), *check_variables(name, os.environ)]
    yield from findings
    if quick:
        return
    if not force and any(finding.status == "FAIL" for finding in findings):
        yield Finding("skip", "devices", "are not checked until the above is fixed", "Or pass --force.")
        return
    try:
        from mm_rl.doctor.devices import check_devices
    except (ImportError, OSError, RuntimeError) as error:
        cause = f"{error} ({error.__cause__})" if error.__cause__ else str(error)
        yield Finding("FAIL", "imports", cause, "Check the driver and its libraries, or run `mm-rl setup`.")
        return
    yield from check_devices(overrides)
