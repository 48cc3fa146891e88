"""Reading a YAML or JSON file of settings."""

from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from mm_rl.errors import InputError


def read_mapping(path: str | Path, what: str) -> dict[str, Any]:
    """The file's top-level mapping, with `${...}` references left as they are."""
    try:
        # Given bytes, the YAML reader finds the encoding itself.
        with Path(path).open("rb") as stream:
            loaded = OmegaConf.load(stream)
    except OSError as error:
        raise InputError(f"Cannot read the {what} {path}: {error.strerror or error}. Check the path.") from None
    except (yaml.YAMLError, OmegaConfBaseException, RecursionError) as error:
        raise InputError(f"The {what} {path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(loaded, DictConfig):
        raise InputError(f"The {what} {path} must hold `key: value` lines, not a list.")
    return {str(name): value for name, value in OmegaConf.to_container(loaded).items()}  # type: ignore[union-attr]
