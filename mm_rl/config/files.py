"""Reading a YAML or JSON file of settings."""

import io
import os
import re
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import GrammarParseError, OmegaConfBaseException
from yaml.reader import ReaderError

from mm_rl.config.limits import MOST_BYTES, Budget
from mm_rl.errors import InputError

LITERAL_HINT = r"A reference reads ${section.key}; write \${ for the plain text ${."
# What pasting leaves behind, and the parser's own words do not name.
_UNSEEN = {
    rb"^ *\t": "Indent with spaces, not tabs.",
    "\u00a0".encode(): "Replace its no-break spaces with plain ones.",
    rb"^```": "Remove the ``` lines.",
}


def user_path(path: str | Path) -> Path:
    """The path with `~` expanded, which no shell does in a file or in `a.b=~/c`."""
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path's raises on an unknown user)


def read_mapping(path: str | Path, what: str) -> dict[str, Any]:
    """The file's top-level mapping, with `${...}` references left as they are."""
    try:
        with user_path(path).open("rb") as file:
            content = file.read(MOST_BYTES + 1)
        if len(content) > MOST_BYTES:
            raise InputError(f"The {what} {path} is over the limit of {MOST_BYTES >> 20} MiB. Check the path.")
        Budget(f"The {what} {path}").spend_yaml(content)
        # Given bytes, the YAML reader finds the encoding itself.
        loaded = OmegaConf.load(io.BytesIO(content))
    except OSError as error:
        raise InputError(f"Cannot read the {what} {path}: {error.strerror or error}. Check the path.") from None
    except ReaderError as error:
        raise InputError(f"The {what} {path} is not plain text at byte {error.position}. Save it as UTF-8.") from None
    except GrammarParseError as error:
        raise InputError(f"{error.full_key} in the {what} {path} has a broken reference. {LITERAL_HINT}") from None
    except (yaml.YAMLError, OmegaConfBaseException, RecursionError, ValueError) as error:
        cause = " ".join(str(error).split()).replace('in "<file>",', "at")
        cures = "".join(f" {cure}" for pattern, cure in _UNSEEN.items() if re.search(pattern, content, re.MULTILINE))
        raise InputError(f"The {what} {path} is not valid YAML: {cause}.{cures}") from None
    if not isinstance(loaded, DictConfig):
        raise InputError(f"The {what} {path} must hold `key: value` lines, not a list.")
    return {str(name): value for name, value in OmegaConf.to_container(loaded).items()}  # type: ignore[union-attr]
