"""How a recipe names a user's function: `file.py:name`."""

import ast
from pathlib import Path

_DEFAULT_FUNCTION = "compute_score"


def split_name(name: str) -> tuple[Path, str] | None:
    """The file and function that a verifier's name gives; None if it names no Python file."""
    file, _, function = (name, "", _DEFAULT_FUNCTION) if name.endswith(".py") else name.rpartition(":")
    return (Path(file).expanduser(), function) if file.endswith(".py") else None


def is_async(name: str) -> bool:
    """Whether the file defines the function with `async def`. The file is parsed, not run."""
    try:
        if not (target := split_name(name)) or not target[0].is_file():
            return False
        statements = ast.parse(target[0].read_bytes()).body
    except (OSError, SyntaxError, ValueError, RuntimeError):  # Loading the function reports these.
        return False
    return any(isinstance(node, ast.AsyncFunctionDef) and node.name == target[1] for node in statements)
