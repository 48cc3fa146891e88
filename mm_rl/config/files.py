"""Reading a YAML or JSON file of settings."""

import os
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import GrammarParseError, OmegaConfBaseException
from yaml.reader import ReaderError

from mm_rl.errors import InputError

LITERAL_HINT = r"A reference reads ${section.key}; write \${ for the plain text ${."


def user_path(path: str | Path) -> Path:
    """With `~` expanded, which no shell does in a file or in `a.b=~/c`."""
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path's raises on an unknown user)


def read_mapping(path: str | Path, what: str) -> dict[str, Any]:
    """The file's top-level mapping, with `${...}` references left as they are."""
    try:
        # Given bytes, the YAML reader finds the encoding itself.
        with user_path(path).open("rb") as stream:
            loaded = OmegaConf.load(stream)
    except OSError as error:
        raise InputError(f"Cannot read the {what} {path}: {error.strerror or error}. Check the path.") from None
    except ReaderError as error:
        raise InputError(f"The {what} {path} is not plain text at byte {error.position}. Save it as UTF-8.") from None
    except GrammarParseError as error:
        raise InputError(f"{error.full_key} in the {what} {path} has a broken reference. {LITERAL_HINT}") from None
    except (yaml.YAMLError, OmegaConfBaseException, RecursionError) as error:
        raise InputError(f"The {what} {path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(loaded, DictConfig):
        raise InputError(f"The {what} {path} must hold `key: value` lines, not a list.")
    return {str(name): value for name, value in OmegaConf.to_container(loaded).items()}  # type: ignore[union-attr]
