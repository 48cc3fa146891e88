"""Prompt templates: `{column}` fields in text that also holds LaTeX and JSON, or a sandboxed Jinja file."""

import itertools
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from string import ascii_uppercase
from typing import Any

import jinja2
from jinja2 import meta, nodes
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from mm_rl.config.files import user_path
from mm_rl.data.record import ABSENT, CellError, Record, Warn, as_text, holds_nothing, is_empty, plain_name, structured
from mm_rl.data.row import IMAGE_MARKER, MAX_TEMPLATE_CHARACTERS, MAX_TEMPLATE_LOOPS
from mm_rl.data.text_cells import check_not_missing, lost_backslash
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

_TOO_LONG = f"it makes a text or number over the limit of {MAX_TEMPLATE_CHARACTERS:,} characters"
# The loop counter's variable, whose name no template can spell.
_LOOPS = "loop count"
_OTHER_QUESTION = "\ue000"


def load_template(given: str, key: str) -> "PromptTemplate | JinjaTemplate":
    """The template that `given` holds as text, or whose file it names."""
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


class _Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's sandbox with size limits. On its own, it does not stop a template from exhausting memory."""

    intercepted_binops = frozenset(("*", "**", "+"))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        sizes = [value.bit_length() if isinstance(value, int) else _length(value) for value in (left, right)]
        size = sum(sizes)
        if operator == "**" and isinstance(right, int):
            size = sizes[0] * right
        elif operator == "*" and isinstance(left, int) != isinstance(right, int):
            size = left * sizes[1] if isinstance(left, int) else sizes[0] * right
        if size > MAX_TEMPLATE_CHARACTERS:
            raise OverflowError(_TOO_LONG)
        return super().call_binop(context, operator, left, right)


def _length(value: Any) -> int:
    return len(value) if isinstance(value, str | list | tuple) else 0


@jinja2.pass_context
def _counted(context: Context, items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        if next(context[_LOOPS]) >= MAX_TEMPLATE_LOOPS:
            raise OverflowError(f"its loops are over the limit of {MAX_TEMPLATE_LOOPS:,} steps")
        yield item


class JinjaTemplate:
    question_fields = ("prompt", "content")

    def __init__(self, text: str, name: str) -> None:
        self.name = name
        sandbox = _Sandbox(undefined=jinja2.StrictUndefined)
        sandbox.filters["counted"] = _counted
        try:
            tree = sandbox.parse(text)
            self._variables = sorted(meta.find_undeclared_variables(tree))
            for loop in list(tree.find_all(nodes.For)):
                loop.iter = nodes.Filter(loop.iter, "counted", [], [], None, None, lineno=loop.lineno)
            self._template = sandbox.from_string(tree.set_environment(sandbox))  # type: ignore[arg-type]
        except jinja2.TemplateSyntaxError as error:
            raise InputError(
                f"{name}, line {error.lineno}: this is not valid Jinja ({error.message}). "
                "Put text that only looks like Jinja between {% raw %} and {% endraw %}."
            ) from None
        except (RecursionError, SyntaxError):
            raise InputError(f"{name} nests too deeply. Simplify it.") from None
        entries = (_dotted(node) for node in tree.find_all((nodes.Getattr, nodes.Getitem)))
        self.fields = self._variables + [entry for entry in entries if entry.partition(".")[0] in self._variables]

    def fill(self, cell: Callable[[str], Any]) -> str:
        values = {
            name: value if name in self.question_fields else structured(value)
            for name in self._variables
            if (value := cell(name)) is not ABSENT
        }
        chunks, length = [], 0
        try:
            for chunk in self._template.generate({**values, _LOOPS: itertools.count()}):
                chunks.append(chunk)
                if (length := length + len(chunk)) > MAX_TEMPLATE_CHARACTERS:
                    raise OverflowError(_TOO_LONG)
        except Exception as error:  # A template's expressions raise whatever Python's do.
            raise CellError(
                f"{self.name} cannot be filled ({error!s:.200}). It may use content, which is the row's own text, "
                "and the row's columns."
            ) from None
        return "".join(chunks)


def _dotted(node: nodes.Node) -> str:
    if isinstance(node, nodes.Getattr):
        return f"{_dotted(node.node)}.{node.attr}"
    if isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Const):
        return f"{_dotted(node.node)}.{node.arg.value}"
    return node.name if isinstance(node, nodes.Name) else ""


class QuestionTemplate:
    """Applies `prompt_template` to rows, and refuses a template that drops the question or shows the answer."""

    def __init__(self, given: str, mapped_column: str, usual_columns: Collection[str]) -> None:
        self._template = template = load_template(given, "prompt_template")
        self._is_plain = isinstance(template, PromptTemplate)
        self._fix = f"Put {'{prompt}' if self._is_plain else '{{ content }}'} in it."
        self._own_text = [name for name in template.fields if plain_name(name) in template.question_fields]
        self.reads_prompt = bool(self._own_text)
        self.whole_columns = [name for name in template.fields if self._is_plain and name not in self._own_text]
        """The columns that the template is sure to print in full."""
        # A template may also take the question by its column's name.
        self._named_questions = [
            name
            for name in ([] if self.reads_prompt else template.fields)
            if plain_name(name) == plain_name(mapped_column) or plain_name(name.rpartition(".")[2]) in usual_columns
        ]

    def check(self, sample: Sequence[Record], answer_column: str, has_images: bool) -> None:
        """Raises `CellError` for the faults that hold for every row."""
        template = self._template
        for name in template.fields:
            text = f" For text, write {{{{{name}}}}}." if self._is_plain else ""
            if plain_name(name) == plain_name(answer_column):
                raise CellError(f"the field {{{name}}} of {template.name} gives the answer away.{text}")
            if name in self.whole_columns and all(record.get(name) is ABSENT for record in sample):
                raise CellError(
                    f"{template.name} has the field {{{name}}}, which is no column. {sample[0].describe(name)}{text}"
                )
        if not template.fields and not has_images:
            raise CellError(f"{template.name} has no field, so it leaves out the question. {self._fix}")

    def fill(self, record: Record, column: str | None, own_text: str, warn: Warn) -> str:
        """The user message. `column` is the row's prompt column, and `own_text` its last user message."""
        name, text = self._template.name, self._render(record, own_text, warn)
        asked = self._named_questions or self._template.fields
        if not self.reads_prompt:
            if column and not self._named_questions and not holds_nothing(record.get(column)):
                raise CellError(f"{name} leaves out the question (column {column}). {self._fix}")
            if asked and all(holds_nothing(record.get(field)) for field in asked):
                raise CellError(f"the question is empty: {name} finds nothing in {', '.join(asked)}. Fill it in.")
        if self._is_plain:
            return text
        # Jinja can name the question and still not print it.
        changed = None
        if self.reads_prompt or any("." not in field and field in record.cells for field in self._named_questions):
            with suppress(CellError):
                changed = self._render(record, _OTHER_QUESTION, warn, replace_named=True)
        if changed == text:
            raise CellError(f"{name} leaves out the question. {self._fix}")
        # The template's own text may join the question's first or last word.
        words, printed = _words(own_text), _words(text)
        if " ".join(words) not in " ".join(printed) and not set(words) <= set(printed):
            warn(f"{name} leaves out a part of the question.")
        return text

    def _render(self, record: Record, question: str, warn: Warn, replace_named: bool = False) -> str:
        def cell(name: str) -> Any:
            if name in self._own_text or (replace_named and name in self._named_questions):
                return question
            check_not_missing(record.get(name), f"the column {name}", record.typed, warn)
            return field_value(record, name)

        return self._template.fill(cell)


def field_value(record: Record, name: str) -> Any:
    value = record.get(name)
    return "" if value is not ABSENT and is_empty(value) else value


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.replace(IMAGE_MARKER, " ").casefold())
