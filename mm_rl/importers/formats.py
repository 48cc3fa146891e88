"""From a file of any known kind to a checked native recipe. In a script, the one launch of a trainer counts."""

import io
import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from omegaconf import OmegaConf

from mm_rl.config.files import user_path
from mm_rl.config.limits import MOST_BYTES, check_overrides
from mm_rl.config.loading import build_config
from mm_rl.errors import InputError
from mm_rl.importers import easyr1, hydra
from mm_rl.importers.agent_sdk import read_agent_config
from mm_rl.importers.draft import Draft
from mm_rl.importers.foreign import Foreign, Secrets, names_a_secret
from mm_rl.importers.hello_agents import TRAINING_VARIABLE, read_env
from mm_rl.importers.shell import unknowns
from mm_rl.importers.shell.walk import Call, Walk
from mm_rl.importers.verl import BUILT_IN_CONFIG, translate_verl

_AGENT_SDK, _VERL, _HELLO_AGENTS = "an AgentSDK config", "a verl script", "a HelloAgents .env"
_EASYR1_SCRIPT, _EASYR1_CONFIG = "an EasyR1 script", "an EasyR1 config"


@dataclass(frozen=True)
class Imported:
    kind: str
    recipe: str
    """The text of the native recipe."""
    without_effect: dict[str, str]
    notes: list[str]


def import_recipe(
    path: Path,
    arguments: Sequence[str] = (),
    ignored: Sequence[str] = (),
    environment: Mapping[str, str] = os.environ,
    count_devices: Callable[[], int] = lambda: 1,
) -> Imported:
    secrets, text = Secrets(), _read(path)
    secrets.learn(environment.items())
    try:
        check_overrides(arguments)
        if (kind := _kind(text)) == _AGENT_SDK:
            source, draft = read_agent_config(path, arguments, secrets, ignored)
        elif kind == _EASYR1_CONFIG:
            source, draft = easyr1.read_launch(arguments, path, False, secrets, ignored)
        elif kind in (_VERL, _EASYR1_SCRIPT):
            source, draft = _read_script(path, text, arguments, environment, secrets, ignored)
        else:
            source, draft = read_env(text, arguments, environment, secrets, ignored, count_devices)
        if source.problems:
            raise InputError("\n".join(dict.fromkeys(source.problems)))
        recipe = draft.text(f"Imported from {kind}. A comment names the setting that its line came from.")
        if secrets.hide(recipe) != recipe:
            raise InputError("a name or path in it holds a key or a password, which no recipe may. Remove that.")
        _check(recipe, draft)
    except RecursionError:
        raise InputError(f"Cannot import {path}: it is nested too deeply, or a function calls itself.") from None
    except InputError as error:
        message = secrets.hide(str(error))
        listed = "".join(f"\n  {line}" for line in message.splitlines()) if "\n" in message else f" {message}"
        raise InputError(f"Cannot import {path}:{listed}") from None
    without_effect = {secrets.hide(name): reason for name, reason in source.without_effect.items()}
    return Imported(kind, recipe, without_effect, list(map(secrets.hide, draft.notes)))


def _read(path: Path) -> str:
    try:
        with user_path(path).open("rb") as file:
            content = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    # Comments may be in any encoding; a setting that does not decode is refused where it is read.
    text = io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content), errors="replace").read()
    if len(content) > MOST_BYTES or re.search("[\0-\5]", text):
        raise InputError(f"{path} is not a short text file (at most 1 MiB). Give a launch script or a config.")
    return text


def _kind(text: str) -> str:
    """The kind of a file by its content, since these files are often renamed."""
    code = re.sub(r"(?m)^[ \t]*#.*", "", text)
    modules = re.findall(r"(?:-m|python\S{,16})[\s\\'\"]+([\w$}{./]+)", code)
    if re.search(r"(?m)^[^\w\n]*(verl_conf|train_instances)\W?\s*:", code):
        return _AGENT_SDK
    if EASYR1_MODULE.search(code):
        return _EASYR1_SCRIPT
    if re.search(r"""(?m)^(worker|[ \t{]*"worker")[ \t]*:""", code):
        return _EASYR1_CONFIG
    if "actor_rollout_ref." in code or any(map(ENTRY.fullmatch, modules)):
        return _VERL
    if re.search(rf"(?mi)^[ \t]*(export\s+)?{TRAINING_VARIABLE}\s*=", code):
        return _HELLO_AGENTS
    if re.search(r"(?m)^[ \t]*(megatron_training|actor_config|rl_config)\s*:", code):
        raise InputError("it is a native recipe already. Give it to `mm-rl plan` or `mm-rl train`.")
    raise InputError(
        "it is not a script that starts verl or EasyR1, a .env with RL_*, SFT_* or GRPO_* variables, an EasyR1 config "
        "with worker, or an AgentSDK config with verl_conf. Give one of those."
    )


def _check(recipe: str, draft: Draft) -> None:
    """Check the recipe. The checks name native keys, so each message also says where those came from."""
    try:
        build_config(OmegaConf.to_container(OmegaConf.create(recipe)))  # type: ignore[arg-type]
    except InputError as error:
        problems = []
        for problem in str(error).splitlines():
            words = set(re.findall(r"\w+", problem))
            origins = (
                f"{key.rpartition('.')[2]}: {line.comment}"
                for key, line in draft.lines.items()
                if key.rpartition(".")[2] in words and line.comment
            )
            named = "; ".join(dict.fromkeys(origins))
            problems.append(f"{problem} In your file: {named}." if named else problem)
        raise InputError("\n".join(problems)) from None


ENTRY = re.compile(r"(?:\S*/)?(?:verl|recipe|dapo)[\w./]*[./](\w*(?:main|trainer)\w*)(?:\.py)?")
_TRAINERS = ("main_ppo", "main_ppo_sync", "main_dapo", "fully_async_main", "main")
EASYR1_MODULE = re.compile(r"verl[./]trainer[./]main\b")
_FLAGS = ("--config-path", "-cp", "--config-dir", "-cd", "--config-name", "-cn")


def _read_script(
    path: Path,
    text: str,
    arguments: Sequence[str],
    environment: Mapping[str, str],
    secrets: Secrets,
    ignored: Sequence[str],
) -> tuple[Foreign, Draft]:
    """Translates a script. Arguments with `=` are further overrides, and the others are `$1`, `$2` and so on."""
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
    known = [launch for launch in launches if launch[1] in _TRAINERS]
    trainers = [one for one in known if one[1] != "main" or EASYR1_MODULE.search(" ".join(one[0].words))]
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
