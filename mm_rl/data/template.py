"""The prompt template: `{column}` fields in text that also holds LaTeX and JSON, or a Jinja file."""

import re
from collections.abc import Callable, Sequence
from string import ascii_uppercase
from typing import Any, Protocol

from mm_rl.config.files import user_path
from mm_rl.data.damage import lost_backslash
from mm_rl.data.limits import MAX_TEMPLATE_CHARACTERS
from mm_rl.data.record import ABSENT, CellError, as_text, plain_name, structured
from mm_rl.errors import InputError

_FILE = re.compile(r"[^{}\n]+\.(?:(?P<jinja>jinja2?|j2)|txt|md|tmpl|tpl|template)", re.IGNORECASE)
_NAME = r"[^\W\d][\w.]*(?:[ -]\w+)*"
_PARTS = re.compile(
    rf"\{{(?P<escaped>\{{(?:{_NAME})?\}})\}}"
    # A command with its arguments, or a short sub- or superscript. A typed \n or \t is not a command.
    r"|\\(?![nt]\{)[A-Za-z]+\*?(?:\[[^\[\]]*\])?(?:\{(?:[^{}]|(?<!\{)\{[^{}]*\})*\})+|[_^]\{\w{1,3}\}"
    rf"|\{{ *(?P<field>{_NAME}) *\}}"
)
_FOREIGN = re.compile(r"\{\{ +\w[^{}]*\}\}|\{%|\{prompt[!:\[][^{}]*\}")


class Template(Protocol):
    name: str
    fields: list[str]

    @property
    def question_fields(self) -> Sequence[str]:
        """The fields that stand for the row's own text."""

    def fill(self, cell: Callable[[str], Any]) -> str:
        """`cell` gives a field's value, or `ABSENT`. Raises `CellError`."""


def load_template(given: str, key: str) -> Template:
    """`given` is a template's text, or the path of its file."""
    if cause := lost_backslash(given):
        raise InputError(f"{key} {cause}. Put it in single quotes, or double each backslash.")
    if not (file := _FILE.fullmatch(given.strip())):
        return PromptTemplate(given, key)
    name = f"{key} {file[0]}"
    try:
        with user_path(file[0]).open(encoding="utf-8-sig") as opened:
            text = opened.read(MAX_TEMPLATE_CHARACTERS + 1)
    except OSError as error:
        raise InputError(f"{name} cannot be read ({error.strerror}). Check its path.") from None
    except ValueError:
        raise InputError(f"{name} is not UTF-8 text. Save it as UTF-8.") from None
    if len(text) > MAX_TEMPLATE_CHARACTERS:
        raise InputError(f"{name} is over the limit of {MAX_TEMPLATE_CHARACTERS:,} characters. Shorten it.")
    if not file["jinja"] and not re.search(r"\{\{[ -]+\w|\{\{content|\{%", text):
        return PromptTemplate(text.strip(), name)
    from mm_rl.data.jinja_template import JinjaTemplate

    return JinjaTemplate(text.strip(), name)


class PromptTemplate:
    question_fields = ("prompt",)

    def __init__(self, text: str, name: str) -> None:
        if foreign := _FOREIGN.search(text):
            raise InputError(
                f"{name} holds {foreign.group()}, but takes only plain fields. Write {{prompt}} for the row's own "
                "text and {name} for a column, or save Jinja as a .jinja file and give its path."
            )
        self._text, self.name = text, name
        self.fields = [match["field"] for match in _PARTS.finditer(text) if match["field"]]

    def fill(self, cell: Callable[[str], Any]) -> str:
        def replace(match: re.Match[str]) -> str:
            if not (name := match["field"]):
                return match["escaped"] or match.group()
            if (value := cell(name)) is ABSENT:
                raise CellError(
                    f"{self.name} has the field {{{name}}}, which is no column. For text, write {{{{{name}}}}}."
                )
            return _field_text(name, value)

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
