"""From a file of any known kind to a checked native recipe."""

import io
import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from omegaconf import OmegaConf

from mm_rl.config.files import user_path
from mm_rl.config.limits import MOST_BYTES, check_overrides
from mm_rl.config.loading import build_config
from mm_rl.errors import InputError
from mm_rl.importers.agent_sdk import read_agent_config
from mm_rl.importers.draft import Draft
from mm_rl.importers.easyr1 import read_launch
from mm_rl.importers.foreign import Secrets
from mm_rl.importers.hello_agents import TRAINING_VARIABLE, read_env
from mm_rl.importers.verl_script import EASYR1_MODULE, ENTRY, read_script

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
            source, draft = read_launch(arguments, path, False, secrets, ignored)
        elif kind in (_VERL, _EASYR1_SCRIPT):
            source, draft = read_script(path, text, arguments, environment, secrets, ignored)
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
