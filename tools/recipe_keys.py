"""Rewrite the generated tables of docs/configuration.md from the schema."""

import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from mm_rl.config.inert import ALWAYS_INERT, ONLY_VALUE
from mm_rl.config.resuming import CHANGEABLE
from mm_rl.config.schema import GROUPS

PAGE = Path(__file__).parents[1] / "docs/configuration.md"


def table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    header = list(header)
    lines = ["| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def code(value: Any) -> str:
    return "" if value in (None, (), {}) else "`" + json.dumps(value).replace('"', "") + "`"


def choices(annotation: Any) -> tuple[Any, ...]:
    return get_args(annotation) if get_origin(annotation) is Literal else ()


def meaning(field: Any) -> str:
    options = choices(field.annotation)
    if type(None) in get_args(field.annotation):
        options = choices(get_args(field.annotation)[0])
    unnamed = any(f"`{option}`" not in field.description for option in options)
    return field.description + (f". One of {', '.join(map(code, options))}" if unnamed else "")


def settings() -> str:
    parts = []
    for group in GROUPS.values():
        rows = (
            (code(field.alias), code(field.default), meaning(field), "yes" if field.alias in CHANGEABLE else "")
            for field in group.model_fields.values()
        )
        parts += [f"### {group.__doc__}", table(("Key", "Default", "Meaning", "May change"), rows)]
    return "\n\n".join(parts)


def without_effect() -> str:
    keys: dict[str, list[str]] = {}
    for name, reason in ALWAYS_INERT.items():
        keys.setdefault(reason, []).append(code(name))
    return table(("Keys", "Reason"), ((", ".join(names), reason) for reason, names in keys.items()))


def one_value() -> str:
    rows = ((code(name), code(value), reason) for name, (value, reason) in ONLY_VALUE.items())
    return table(("Key", "Only value", "Reason"), rows)


def refreshed(page: str) -> str:
    tables: Mapping[str, str] = {"settings": settings(), "without effect": without_effect(), "one value": one_value()}
    for name, text in tables.items():
        start, end = f"<!-- tools/recipe_keys.py: {name} -->\n", "<!-- end -->"
        match = re.search(f"{re.escape(start)}(.*?){end}", page, re.DOTALL)
        if not match:
            raise SystemExit(f"{PAGE} lacks the lines {start.strip()} and {end}. Restore them.")
        page = f"{page[: match.start(1)]}\n{text}\n\n{page[match.end(1) :]}"
    return page


if __name__ == "__main__":
    PAGE.write_text(refreshed(PAGE.read_text("utf-8")), "utf-8")
