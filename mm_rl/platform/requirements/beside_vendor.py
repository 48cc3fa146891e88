"""Choosing from Ascend's list. The vendor's packages pin much of the environment, so whatever will do stays."""

from collections.abc import Iterable, Iterator, Mapping
from importlib.metadata import Distribution

from packaging.requirements import InvalidRequirement, Requirement

from mm_rl.errors import InputError
from mm_rl.platform.requirements.pins import LISTS, canonical, version_of


def next_pins(pins: Mapping[str, str], installed: Mapping[str, Distribution], dev: bool = False) -> dict[str, str]:
    """The pins of what is absent or will not do. Ask again once they are installed, since they bring needs too."""
    listed = (LISTS / "ascend.in").read_text() + ((LISTS / "dev.in").read_text() if dev else "")
    needs = list(_requirements(line for line in listed.splitlines() if line[:1].isalpha()))
    unmet, ours = set(), set()
    while needs:
        need = needs.pop()
        if (package := canonical(need.name)) not in pins:
            continue
        if package not in installed or not _accepts(need, installed[package].version):
            unmet.add(package)
        elif package not in ours:
            needs += _requirements(installed[package].requires or ())
        ours.add(package)

    # An installed pin that still does not do is a clash among the vendor's versions, which mm_rl cannot fix.
    chosen = {
        package: pins[package]
        for package in sorted(unmet)
        if package not in installed or installed[package].version != version_of(pins[package])
    }
    for name in sorted(installed.keys() - pins.keys()):
        for need in _requirements(installed[name].requires or ()):
            if (package := canonical(need.name)) in chosen and package in installed:
                _check_replacement(name, need, installed[package].version, version_of(chosen[package]))
    return chosen


def _check_replacement(owner: str, need: Requirement, present: str, pinned: str) -> None:
    if _accepts(need, present) and not _accepts(need, pinned):
        raise InputError(
            f"mm_rl needs {canonical(need.name)} {pinned} in the place of {present}, but {owner} requires {need}. "
            f"Uninstall {owner} if you do not use it, or take the versions of docs/install.md."
        )


def _accepts(need: Requirement, version: str) -> bool:
    return need.specifier.contains(version, prereleases=True)


def _requirements(lines: Iterable[str]) -> Iterator[Requirement]:
    for line in lines:
        try:
            need = Requirement(line)
        except InvalidRequirement:
            # Older installers took malformed metadata, and it binds nothing.
            continue
        if not need.marker or need.marker.evaluate({"extra": ""}):
            yield need
