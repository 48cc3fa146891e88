"""Shell variables, the expansion of words, and bash's integer arithmetic."""

import ast
import operator
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from mm_rl.config.limits import MOST_CHARACTERS
from mm_rl.errors import InputError
from mm_rl.importers.shell import unknowns
from mm_rl.importers.shell.syntax import end_of

_PLAIN = re.compile(r"\$([A-Za-z_]\w*|[\d@*#?!$])")
_BRACED = re.compile(
    r"(#(?=[\w@]))?([A-Za-z_]\w*|\d+|[@*#])(?:\[([^\]]+)\])?(:?[-=+?]|:|##?|%%?|//?|,,|\^\^)?(.*)", re.S
)
_BREAK = "\2"
"""Stands between the fields of a word."""
_SHIELD, _UNSHIELD = str.maketrans(" \t\n", "\3\4\5"), str.maketrans("\3\4\5\2", " \t\n ")
"""For quoted white space within `${A:-"b c"}`, at which the result is not split."""
_LONGEST_WORD = 1 << 18


@dataclass
class Variables:
    environment: Mapping[str, str]
    own: dict[str, list[str]] = field(default_factory=dict)
    """Every variable is an array, and `@` holds the arguments. An unset one is empty."""
    read: set[str] = field(default_factory=set)
    inherited: set[str] = field(default_factory=set)
    """The variables read from the environment."""
    absent: set[str] = field(default_factory=set)
    """The variables read before anything had set them."""
    spent: int = 0
    """Characters read and made so far."""

    def spend(self, characters: int) -> None:
        self.spent += characters
        if self.spent > MOST_CHARACTERS:
            raise InputError(f"the script expands past the limit of {MOST_CHARACTERS:,} characters. Shorten it.")

    def values(self, name: str) -> list[str]:
        found = self._values(name)
        self.spend(len(found) + sum(map(len, found)) // 8)  # copying is cheaper than expanding
        return found

    def _values(self, name: str) -> list[str]:
        self.read.add(name)
        if name.isdecimal():
            return self.own["@"][int(name) - 1 : int(name)] if int(name) else [unknowns.unknown("the-script's-path")]
        if name in ("@", "*", "#"):
            return [str(len(self.own["@"]))] if name == "#" else self.own["@"]
        if name in ("?", "!", "$", "RANDOM", "BASH_SOURCE"):
            return [unknowns.unknown(f"${{{name}}}")]
        if name not in self.own and name in self.environment:
            self.inherited.add(name)
            return [self.environment[name]]
        if name not in self.own:
            self.absent.add(name)
        return self.own.get(name, [])

    def fields(self, word: str) -> list[str]:
        """The arguments that a word gives. Patterns are not matched against files."""
        parts = list(self._parts(word))
        text = "".join(re.sub(r"[ \t\n]+", _BREAK, part) if splits else part for part, splits in parts)
        kept = [part.translate(_UNSHIELD) for part in text.split(_BREAK) if unknowns.as_bash_has_it(part)]
        return kept or ([text] if word.startswith(("'", '"')) and "@" not in word else [])

    def text(self, word: str) -> str:
        """A word's value as on the right of an assignment, without splitting."""
        return "".join(part for part, _ in self._parts(word)).translate(_UNSHIELD)

    def number(self, expression: str) -> str:
        def value(name: re.Match[str]) -> str:
            return f"({(self.values(name.group()) or [unknowns.unset(name.group())])[0]})"

        parts = re.split("([\0\1][^\0\1]*[\0\1])", self.text(expression))
        filled = "".join(parts) if len(parts) > 1 else re.sub(r"\b[A-Za-z_]\w*", value, parts[0])
        if unknowns.explain(filled):
            return unknowns.first_unknown(filled) or filled
        result = _evaluate(filled)
        return unknowns.unknown("$((...))") if result is None else str(result)

    def _parts(self, word: str, quoted: bool = False) -> Iterator[tuple[str, bool]]:
        """The parts of a word, and whether each is split at white space."""
        position = length = 0
        while position < len(word):
            char, start = word[position], position
            if char == "\\":
                position += 2
                escaped = word[start + 1 : position]
                part = "" if escaped == "\n" else char + escaped if quoted and escaped not in '$`"\\' else escaped
            elif char == '"' or (char == "'" and not quoted):
                position = end_of(word, start)
                part = word[start + 1 : position - 1]
                if char == '"':
                    part = "".join(inner for inner, _ in self._parts(part, quoted=True))
            elif char == "`":
                position = end_of(word, start)
                part = _output_of(word[start + 1 : position - 1])
            elif word.startswith(("$(", "${"), start):
                position = end_of(word, start + 1)
                part = self._substitution(word[start + 1 : position], quoted)
            elif plain := _PLAIN.match(word, start):
                position, part = plain.end(), self._parameter(plain[1], quoted)
            else:
                position, part = start + 1, char
            if (length := length + len(part)) > _LONGEST_WORD:
                raise InputError(f"a word expands to over {_LONGEST_WORD:,} characters. Shorten it.")
            self.spend(len(part) or 1)
            yield part, not quoted and char not in "\\'\""

    def _substitution(self, bracketed: str, quoted: bool) -> str:
        if bracketed.startswith("((") and bracketed.endswith("))"):
            return self.number(bracketed[2:-2])
        return _output_of(bracketed[1:-1]) if bracketed[0] == "(" else self._parameter(bracketed[1:-1], quoted)

    def _parameter(self, content: str, quoted: bool) -> str:
        if content[:1] == "!" and re.fullmatch(r"\w+|#", content[1:]):
            content = self._parameter(content[1:], quoted)  # the name that this one holds
        form = _BRACED.fullmatch(content)
        if not form or (form[5] and not form[4]):
            return unknowns.unknown("${...}")
        count, name, index, operation, operand = form.groups()
        values, index = self.values(name), index or (name if name in ("@", "*") else "0")
        if index not in ("@", "*"):
            if (place := self.integer(index)) is None:
                return unknowns.unknown("${...}")
            values, index = values[place:][:1] if place >= -len(values) else [], "0"
        if operation == ":":
            return self._slice(name, values, index, operand)
        text = (" " if index == "*" else _BREAK).join(values)
        plain = unknowns.as_bash_has_it(text)
        if count:
            return unknowns.first_unknown(text) or str(len(plain if index.isdecimal() else values))
        if operation and operation[-1] in "-=+?":
            present = bool(plain) if operation[0] == ":" else bool(values)
            if operation[-1] == "+":
                return self._operand(operand, quoted) if present else ""
            if present or operation[-1] == "?":
                return text if present else unknowns.unset(name)
            # The user's fix for an unknown default is to set this variable.
            text = unknowns.with_cause(self._operand(operand, quoted), f"${name}")
            if operation[-1] == "=":
                self.own[name] = [text.translate(_UNSHIELD)]
            return text
        if not values:
            return unknowns.unset(name) if index.isdecimal() else ""
        if not operation or unknowns.explain(text):
            return text
        return (" " if index == "*" else _BREAK).join(self._edited(value, operation, operand) for value in values)

    def integer(self, expression: str) -> int | None:
        found = expression if re.fullmatch(r"\d{1,9}", expression) else self.number(expression.strip() or "0")
        return None if unknowns.explain(found) else int(found)

    def _slice(self, name: str, values: list[str], index: str, span: str) -> str:
        """`${name:offset:length}`, of an array's items or of one value's characters."""
        offset, limited, length = span.partition(":")
        start, count = self.integer(offset), self.integer(length)
        if start is None or count is None or (count < 0 and index != "0"):
            return unknowns.unknown("${...}")
        if index == "0" and (not values or unknowns.explain(values[0])):
            return values[0] if values else unknowns.unset(name)
        if doubt := values[1:] == [] and unknowns.first_unknown(*values):
            return doubt  # it may stand for any number of items
        items = list(values[0]) if index == "0" else self.values("0") * (name in ("@", "*")) + values
        start = start if start >= 0 else len(items) + start
        end = None if not limited else count if count < 0 else start + count
        return {"0": "", "*": " ", "@": _BREAK}[index].join(items[start:end] if start >= 0 else [])

    def _operand(self, word: str, quoted: bool) -> str:
        return "".join(part if splits else part.translate(_SHIELD) for part, splits in self._parts(word, quoted))

    def _edited(self, text: str, operation: str, operand: str) -> str:
        if operation in (",,", "^^"):
            return text.lower() if operation == ",," else text.upper()
        if operation[0] == "/":
            old, new = (self.text(part) for part in [*re.split(r"(?<!\\)/", operand, maxsplit=1), ""][:2])
            if not old or re.search(r"[*?\[]|^[#%]", old):
                return unknowns.unknown("${...}")
            self.spend(len(new) * (text.count(old) if operation == "//" else 1))
            return text.replace(old, new, -1 if operation == "//" else 1)
        pattern, lengths = self.text(operand), range(len(text) + 1)
        for length in reversed(lengths) if len(operation) == 2 else lengths:
            cut = length if operation[0] == "#" else len(text) - length
            removed, kept = (text[:cut], text[cut:]) if operation[0] == "#" else (text[cut:], text[:cut])
            self.spend(1 + len(text) // 64)
            if fnmatchcase(removed, pattern):
                return kept
        return text


def _output_of(command: str) -> str:
    """The mark for a command's output. It names only the program, as the arguments may hold a secret."""
    program = re.match(r"\s*([\w.-]*)", command)[1]  # type: ignore[index]
    return "." if program == "pwd" else unknowns.unknown(f"$({program}...)")


def _quotient(a: int, b: int) -> int:
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


_OPERATIONS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: _quotient,
    ast.Mod: lambda a, b: a - b * _quotient(a, b),
    ast.Pow: lambda a, b: pow(a, b, 2**64),
    ast.LShift: lambda a, b: a << b % 64,
    ast.RShift: operator.rshift,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}


def _evaluate(expression: str) -> int | None:
    """The value of an expression in numbers alone; None where it has no value or an operator that is not read."""
    try:
        return _value(ast.parse(" ".join(expression.split()), mode="eval").body)
    except (SyntaxError, ValueError, KeyError, ZeroDivisionError, MemoryError):
        return None


def _value(node: ast.expr) -> int:
    match node:
        case ast.Constant(value=int(number)):
            return number
        case ast.UnaryOp(op=sign, operand=operand):
            return int(_OPERATIONS[type(sign)](_value(operand)))
        case ast.BinOp(left=left, op=op, right=right) | ast.Compare(left=left, ops=[op], comparators=[right]):
            return (int(_OPERATIONS[type(op)](_value(left), _value(right))) + 2**63) % 2**64 - 2**63
    raise ValueError
