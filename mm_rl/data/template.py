"""The prompt template: `{column}` fields in text that also holds LaTeX and JSON."""

import re
from collections.abc import Callable
from string import ascii_uppercase
from typing import Any

from mm_rl.data.record import as_text, plain_name, structured
from mm_rl.errors import InputError

_NAME = r"[^\W\d][\w.]*(?:[ -]\w+)*"
_PARTS = re.compile(
    rf"\{{(?P<escaped>\{{(?:{_NAME})?\}})\}}"
    # A command with its arguments, or a short sub- or superscript. A typed \n or \t is not a command.
    r"|\\(?![nt]\{)[A-Za-z]+\*?(?:\[[^\[\]]*\])?(?:\{(?:[^{}]|(?<!\{)\{[^{}]*\})*\})+|[_^]\{\w{1,3}\}"
    rf"|\{{ *(?P<field>{_NAME}) *\}}"
)
_FOREIGN = re.compile(r"\{\{ +\w[^{}]*\}\}|\{%|\{prompt[!:\[][^{}]*\}")


class PromptTemplate:
    def __init__(self, text: str) -> None:
        if foreign := _FOREIGN.search(text):
            raise InputError(
                f"prompt_template holds {foreign.group()}, but takes only plain fields. "
                "Write {prompt} for the row's own text and {name} for a column."
            )
        self._text = text
        self.fields = [match["field"] for match in _PARTS.finditer(text) if match["field"]]

    def fill(self, cell: Callable[[str], Any]) -> str:
        def replace(match: re.Match[str]) -> str:
            if name := match["field"]:
                return _field_text(name, cell(name))
            return match["escaped"] or match.group()

        return _PARTS.sub(replace, self._text)


def _field_text(name: str, value: Any) -> str:
    if plain_name(name.rpartition(".")[2]) not in ("choices", "options"):
        return as_text(value)
    choices = structured(value)
    if isinstance(choices, dict):
        return "\n".join(f"{label}. {as_text(text)}" for label, text in choices.items() if text is not None)
    if not isinstance(choices, list) or len(choices) > len(ascii_uppercase):
        return as_text(value)
    lettered = [(letter, as_text(choice)) for letter, choice in zip(ascii_uppercase, choices, strict=False)]
    if all(re.match(rf"\(?{letter}[.):]", text) for letter, text in lettered):
        return "\n".join(text for _, text in lettered)
    return "\n".join(f"{letter}. {text}" for letter, text in lettered)
