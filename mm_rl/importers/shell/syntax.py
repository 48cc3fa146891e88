"""The part of bash's grammar that launch scripts use. Words stay as written."""

import bisect
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass

from mm_rl.errors import InputError


@dataclass(frozen=True)
class Simple:
    words: list[str]
    line: int


@dataclass(frozen=True)
class If:
    """An `if` command, or `a && b` or `a || b`."""

    condition: "list[Command]"
    then: "list[Command]"
    otherwise: "list[Command]"
    keeps_status: bool = False


@dataclass(frozen=True)
class Case:
    subject: str
    arms: "list[tuple[list[str], list[Command]]]"


@dataclass(frozen=True)
class For:
    name: str
    words: list[str]
    body: "list[Command]"


@dataclass(frozen=True)
class While:
    condition: "list[Command]"
    body: "list[Command]"


@dataclass(frozen=True)
class Function:
    name: str
    body: "list[Command]"


@dataclass(frozen=True)
class Group:
    body: "list[Command]"
    negated: bool = False
    subshell: bool = False


Command = Simple | If | Case | For | While | Function | Group

_MOST_TOKENS = 50_000
_BLANK = re.compile(r"(?:[ \t]|\\\n)*(?:#.*)?")
_OPERATOR = re.compile(r"\n|;;&?|;&?|&&|\|\||\|&?|&(?!>)|\((?!\()|\)")
_REDIRECTION = re.compile(r"(?:\d*(?:<<<|<<-?|>>|[<>][&|]?)|&>>?)[ \t]*")
_ARRAY_START = re.compile(r"[A-Za-z_]\w*\+?=")
_CLOSERS = {"'": "'", '"': '"', "`": "`", "(": ")", "{": "}"}
_SEPARATORS = ("\n", ";", "&")
_OPERATORS = (*_SEPARATORS, ";;", ";;&", ";&", "&&", "||", "|", "|&", "(", ")", "")


def _fault(text: str, position: int, problem: str) -> InputError:
    return InputError(f"line {text.count(chr(10), 0, position) + 1}: {problem}")


def end_of(text: str, start: int) -> int:
    """The position after the quote or bracket that closes the one at `start`."""
    opener, position = text[start], start + 1
    while position < len(text):
        char = text[position]
        if char == _CLOSERS[opener]:
            return position + 1
        if opener == "'":
            position += 1
        elif char == "\\":
            position += 2
        elif text.startswith(("$(", "${"), position):
            position = end_of(text, position + 1)
        elif opener == "(" and char == "#" and text[position - 1] in " \t\n":
            position = (text + "\n").index("\n", position)
        elif char == "`" or (opener in "({" and char in "'\"" + opener):
            position = end_of(text, position)
        else:
            position += 1
    raise _fault(text, start, f"this {opener} is never closed. Close it.")


def _end_of_word(text: str, start: int) -> int:
    position = start
    while position < len(text):
        char = text[position]
        if char == "\\":
            position += 2
        elif text.startswith(("$(", "${"), position):
            position = end_of(text, position + 1)
        elif char in "'\"`" or (char == "(" and (position == start or _ARRAY_START.fullmatch(text, start, position))):
            position = end_of(text, position)
        elif char in " \t\n;&|<>()":
            break
        else:
            position += 1
    return position


def tokens(text: str) -> Iterator[tuple[str, int]]:
    """Words and operators with their positions, without comments, redirections and here-documents."""
    position, documents, in_test = 0, [], False
    while (position := _BLANK.match(text, position).end()) < len(text):  # type: ignore[union-attr]
        start = position
        if in_test and text[position] in "<>":
            position += 1
        elif found := _REDIRECTION.match(text, position):
            # A target may be a process, as in `> >(tee log)`.
            position = _end_of_word(text, found.end() + text.startswith((">(", "<("), found.end()))
            if found.group().strip().endswith(("<<", "<<-")) and "<<<" not in found.group():
                documents.append(re.sub(r"['\"\\]", "", text[found.end() : position]))
            continue
        elif found := _OPERATOR.match(text, position):
            position = found.end()
        else:
            position = _end_of_word(text, position)
        token = text[start:position]
        in_test = token == "[[" or (in_test and token != "]]")
        yield token, start
        while token == "\n" and documents:
            last = re.compile(rf"^\t*{re.escape(documents.pop(0))}$", re.MULTILINE).search(text, position)
            position = last.end() if last else len(text)


def parse(text: str) -> list[Command]:
    return _Parser(text).commands("")


class _Parser:
    def __init__(self, text: str) -> None:
        self._text = text
        self._line_ends = [found.start() for found in re.finditer("\n", text)]
        self._tokens = [("", len(text)), *reversed(list(itertools.islice(tokens(text), _MOST_TOKENS)))]
        if len(self._tokens) > _MOST_TOKENS:
            raise InputError(f"the script reaches the limit of {_MOST_TOKENS:,} words and lines. Shorten it.")

    @property
    def _next(self) -> str:
        return self._tokens[-1][0]

    def _take(self, *expected: str) -> str:
        token, position = self._tokens[-1]
        if token not in expected if expected else not token:
            wanted = " or ".join(f"`{word}`" for word in expected) or "a word"
            raise _fault(self._text, position, f"{wanted} is missing here. Check the script with `bash -n`.")
        return self._tokens.pop()[0]

    def _skip(self, *skipped: str) -> None:
        while self._next in skipped:
            self._take()

    def commands(self, *ends: str) -> list[Command]:
        found = []
        self._skip(*_SEPARATORS)
        while self._next not in (*ends, ""):
            found.append(self._and_or())
            self._skip(*_SEPARATORS)
        return found

    def _until(self, end: str) -> list[Command]:
        body = self.commands(end)
        self._take(end)
        return body

    def _and_or(self) -> Command:
        command = self._pipeline()
        while self._next in ("&&", "||"):
            both = self._take() == "&&"
            self._skip("\n")
            second = [self._pipeline()]
            command = If([command], second if both else [], [] if both else second, keeps_status=True)
        return command

    def _pipeline(self) -> Command:
        if self._next == "!":
            self._take()
            return Group([self._pipeline()], negated=True)
        parts = [self._command()]
        while self._next in ("|", "|&"):
            self._take()
            self._skip("\n")
            parts.append(self._command())
        return Group(parts, subshell=True) if len(parts) > 1 else parts[0]

    def _command(self) -> Command:
        position = self._tokens[-1][1]
        if self._next in (*_OPERATORS, "then", "fi", "do", "done", "esac", "}") and self._next != "(":
            raise _fault(self._text, position, "a command is missing here. Check the script with `bash -n`.")
        first = self._take()
        if first == "if":
            return self._if()
        if first == "case":
            return self._case()
        if first == "for":
            return self._for()
        if first in ("while", "until"):
            return While([Group(self._until("do"), negated=first == "until")], self._until("done"))
        if first in ("{", "("):
            return Group(self._until(_CLOSERS[first]), subshell=first == "(")
        if first == "function" or self._next == "(":
            name = self._take() if first == "function" else first
            if self._next == "(":
                self._take()
                self._take(")")
            self._skip("\n")
            return Function(name, [self._command()])
        words = [first]
        while self._next and (words[-1] != "]]" if first == "[[" else self._next not in _OPERATORS):
            words.append(self._take())
        return Simple([word for word in words if word != "\n"], bisect.bisect_left(self._line_ends, position) + 1)

    def _if(self) -> If:
        condition, then = self._until("then"), self.commands("elif", "else", "fi")
        end = self._take("elif", "else", "fi")
        return If(condition, then, [self._if()] if end == "elif" else self._until("fi") if end == "else" else [])

    def _case(self) -> Case:
        subject, arms = self._take(), []
        self._skip("\n")
        self._take("in")
        self._skip("\n")
        while self._next not in ("esac", ""):
            self._skip("(")
            patterns = [self._take()]
            while self._take("|", ")") == "|":
                patterns.append(self._take())
            arms.append((patterns, self.commands(";;", "esac")))
            self._skip(";;", "\n")
        self._take("esac")
        return Case(subject, arms)

    def _for(self) -> Command:
        name, words = self._take(), []
        while self._next not in (*_SEPARATORS, "do"):
            words.append(self._take())
        self._skip(*_SEPARATORS)
        self._take("do")
        if name.startswith("(("):
            return While([Simple(["for"], 0)], self._until("done"))
        return For(name, words[1:] if words else ['"$@"'], self._until("done"))
