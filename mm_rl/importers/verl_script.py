"""A launch script of verl or of its fork EasyR1: the one command in it that starts the trainer."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath

from mm_rl.errors import InputError
from mm_rl.importers import easyr1, hydra
from mm_rl.importers.draft import Draft
from mm_rl.importers.foreign import Foreign, Secrets, names_a_secret
from mm_rl.importers.shell import unknowns
from mm_rl.importers.shell.walk import Call, Walk
from mm_rl.importers.verl import translate_verl

ENTRY = re.compile(r"(?:\S*/)?(?:verl|recipe|dapo)[\w./]*[./](\w*(?:main|trainer)\w*)(?:\.py)?")
_TRAINERS = ("main_ppo", "main_ppo_sync", "main_dapo", "fully_async_main", "main")
EASYR1_MODULE = re.compile(r"verl[./]trainer[./]main\b")
BUILT_IN_CONFIG = re.compile(r"(?:(?:one_step_off_|fully_async_)?ppo|dapo)(?:_megatron)?_trainer(?:\.yaml)?")
_FLAGS = ("--config-path", "-cp", "--config-dir", "-cd", "--config-name", "-cn")


def read_script(
    path: Path,
    text: str,
    arguments: Sequence[str],
    environment: Mapping[str, str],
    secrets: Secrets,
    ignored: Sequence[str],
) -> tuple[Foreign, Draft]:
    """Arguments with `=` are further overrides, and the others are the script's `$1`, `$2` and so on."""
    overrides = [argument for argument in arguments if hydra.OVERRIDE.fullmatch(argument)]
    walk = Walk([argument for argument in arguments if argument not in overrides], environment)
    try:
        walk.follow(text)
    finally:
        secrets.learn(walk.assigned)
    launch, trainer, words = _launch(walk.calls)
    config_name, settings = _split_flags(words, launch.line, arguments)
    if trainer == "main":
        source, draft = easyr1.read_launch([*settings, *overrides], path, True, secrets, ignored)
    else:
        values = hydra.resolved(hydra.overridden({}, [*settings, *overrides]))
        source, draft = Foreign(values, secrets, ignored), Draft()
        translate_verl(source, draft, entry=f"{trainer} {config_name}")
        source.refuse_the_rest()
    _account_for_the_shell(walk, launch, source, draft)
    return source, draft


def _launch(calls: list[Call]) -> tuple[Call, str, list[str]]:
    """The call, the trainer's module and its arguments."""
    launches = []
    for call in calls:
        if re.match(r"[+~]*[a-z_]+\.[\w.]+=", call.words[0]):
            raise InputError(
                f"line {call.line} holds a setting outside any command. Above it, end each line of the command with "
                "a backslash, with no space after it and no comment or empty line in between."
            )
        for place, word in enumerate(call.words):
            before = call.words[place - 1] if place else ""
            if (entry := ENTRY.fullmatch(word)) and (before == "-m" or (word.endswith(".py") and "python" in before)):
                launches.append((call, entry[1], call.words[place + 1 :]))
                break
    trainers = [
        launch
        for launch in launches
        if launch[1] in _TRAINERS and (launch[1] != "main" or EASYR1_MODULE.search(" ".join(launch[0].words)))
    ]
    if not trainers:
        other = f"it starts {launches[0][1]}" if launches else "no command that it reaches starts verl"
        raise InputError(f"{other}. Only scripts that start {' or '.join(_TRAINERS)} can be imported.")
    if any(launch[1:] != trainers[0][1:] for launch in trainers):
        lines = ", ".join(dict.fromkeys(str(call.line) for call, *_ in trainers))
        raise InputError(f"verl is started with several different settings (line {lines}). Keep one launch.")
    return trainers[0]


def _split_flags(words: list[str], line: int, own_arguments: Sequence[str]) -> tuple[str, list[str]]:
    config_name, settings, remaining = "ppo_trainer", [], iter(words)
    for word in remaining:
        flag, equals, value = word.partition("=")
        if flag in _FLAGS:
            value = value if equals else next(remaining, "")
            config_name = value if flag in _FLAGS[-2:] else config_name
        elif hydra.OVERRIDE.fullmatch(word):
            settings.append(word)
        elif why := unknowns.explain(flag):
            raise InputError(f"the command at line {line} {why}.")
        elif word not in own_arguments:
            after = f"after {settings[-1].partition('=')[0]}" if settings else "before the first setting"
            raise InputError(
                f"the command at line {line} has an argument that is no setting, {after}. "
                "Write key=value, in quotes if it has spaces, and leave no space after a line's backslash."
            )
    if not BUILT_IN_CONFIG.fullmatch(config_name):
        raise InputError(
            f"--config-name {unknowns.known_part(config_name)} is a file of settings that the script does not show. "
            "Write its settings into the command, and name ppo_trainer."
        )
    return config_name, settings


def _account_for_the_shell(walk: Walk, launch: Call, source: Foreign, draft: Draft) -> None:
    for name in walk.exported:
        if names_a_secret(name):
            source.without_effect[name] = "a secret, which is never copied: export it where it is needed"
        elif name not in walk.variables.read and name.isidentifier():
            source.without_effect[name] = "an environment variable: mm_rl sets those it needs, and inherits the shell's"
    if inherited := sorted(walk.variables.inherited - {"HOME", "PATH"}):
        draft.notes.append(f"Read from this shell's environment: {', '.join(inherited)}.")
    others = [call for call in walk.calls if call is not launch]
    if sourced := [call.words[1] for call in others if call.words[0] in ("source", ".") and call.words[1:]]:
        files = ", ".join(dict.fromkeys(map(unknowns.known_part, sourced)))
        draft.notes.append(f"Not read: {files}. Source what the devices need before you train.")
        if absent := sorted(walk.variables.absent):
            draft.notes.append(
                f"Taken as unset: {', '.join(absent)}. If those files set any, export it and import again."
            )
    programs = (PurePosixPath(unknowns.known_part(call.words[0])).name for call in others)
    if programs_left := [name for name in dict.fromkeys(programs) if name not in ("source", "")]:
        draft.notes.append(f"Not run: the script's other commands ({', '.join(programs_left)}).")
