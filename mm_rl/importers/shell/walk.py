"""Following a script's assignments, tests and branches, and noting the programs that it would start."""

import operator
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from mm_rl.errors import InputError
from mm_rl.importers.shell import unknowns
from mm_rl.importers.shell.expansion import Variables
from mm_rl.importers.shell.syntax import Case, Command, For, Function, Group, If, Simple, While, parse, tokens

Status = bool | str
"""Success, failure, or the mark of the unknown thing that decides it."""

_INTEGER = re.compile(r"-?\d{1,19}")
_COMPARISONS = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


def negation(status: Status) -> Status:
    return status if isinstance(status, str) else not status


def holds(words: list[str], patterns: bool) -> Status:
    """The result of `[ ]` or `[[ ]]`. With `patterns`, the right side of a comparison is a pattern."""
    for joints, decisive in ((("||", "-o"), True), (("&&", "-a"), False)):
        for place, word in enumerate(words):
            if word in joints and "(" not in words:
                sides = (holds(words[:place], patterns), holds(words[place + 1 :], patterns))
                doubts = [side for side in sides if isinstance(side, str)]
                return decisive if decisive in sides else doubts[0] if doubts else not decisive
    if words[:1] == ["!"]:
        return negation(holds(words[1:], patterns))
    if doubt := unknowns.first_unknown(*words):
        return doubt
    match [unknowns.as_bash_has_it(word) for word in words]:
        case []:
            return False
        case [text] | ["-n", text]:
            return bool(text)
        case ["-z", text]:
            return not text
        case [left, "=" | "==" | "!=" as sign, right]:
            return (fnmatchcase(left, right) if patterns else left == right) != (sign == "!=")
        case [left, sign, right] if sign in _COMPARISONS and _INTEGER.fullmatch(left) and _INTEGER.fullmatch(right):
            return bool(_COMPARISONS[sign](int(left), int(right)))
    return unknowns.unknown("[...]")


_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(?:\[([^\]]+)\])?(\+?)=(.*)", re.DOTALL)
_DECLARATIONS = ("export", "readonly", "local", "declare", "typeset")
_MOST_COMMANDS = 20_000


@dataclass(frozen=True)
class Call:
    words: list[str]
    line: int


class _Leave(Exception):
    """`exit`, `return`, `break` or `continue`."""


class Walk:
    def __init__(self, arguments: Sequence[str], environment: Mapping[str, str]) -> None:
        self.variables = Variables(environment, {"@": list(arguments), "PWD": ["."]})
        self.calls: list[Call] = []
        self.exported: list[str] = []
        self.assigned: list[tuple[str, str]] = []
        """Every value that a variable had."""
        self._functions: dict[str, list[Command]] = {}
        self._commands = 0

    def follow(self, script: str) -> None:
        self._until_left(parse(script), "exit", "return", "break", "continue")

    def _until_left(self, commands: list[Command], *ways: str) -> Status:
        try:
            return self._run(commands)
        except _Leave as way:
            if way.args[0] not in ways:
                raise
            return unknowns.unknown(way.args[0])

    def _run(self, commands: list[Command]) -> Status:
        status: Status = True
        for command in commands:
            self._commands += 1
            if self._commands > _MOST_COMMANDS:
                raise InputError(f"the script goes on for over {_MOST_COMMANDS:,} commands. Remove its loop.")
            status = self._step(command)
        return status

    def _step(self, command: Command) -> Status:
        variables = self.variables
        match command:
            case Simple():
                return self._simple(command)
            case If(condition, then, otherwise, keeps_status):
                if isinstance(status := self._run(condition), str):
                    return self._either([then, otherwise], status)
                branch = then if status else otherwise
                return self._run(branch) if branch or not keeps_status else status
            case Case(subject, arms):
                if doubt := unknowns.first_unknown(text := variables.text(subject)):
                    complete = any("*" in patterns for patterns, _ in arms)
                    return self._either([body for _, body in arms] + [[]] * (not complete), doubt)
                for patterns, body in arms:
                    if any(fnmatchcase(unknowns.as_bash_has_it(text), variables.text(pattern)) for pattern in patterns):
                        return self._run(body)
            case For() | While():
                self._loop(command)
            case Function(name, body):
                self._functions[name] = body
            case Group(body, negated, subshell):
                variables.spend(len(variables.own) // 8)
                before = dict(variables.own)
                status = self._until_left(body, "exit") if subshell else self._run(body)
                if subshell:
                    variables.own = before
                return negation(status) if negated else status
        return True

    def _loop(self, loop: For | While) -> None:
        try:
            if isinstance(loop, For):
                for value in self._fields(loop.words):
                    self.variables.own[loop.name] = [value]
                    self._until_left(loop.body, "continue")
                return
            while (status := self._run(loop.condition)) is True:
                self._until_left(loop.body, "continue")
            if isinstance(status, str):
                self._either([loop.body, []], status)
        except _Leave as way:
            if way.args[0] != "break":
                raise

    def _either(self, branches: list[list[Command]], doubt: str) -> str:
        """A variable on which the branches differ becomes unknown. A branch that exits is a guard, and is not taken."""
        before, outcomes, way_out = self.variables.own, [], None
        for branch in branches:
            self.variables.spend(len(before))
            self.variables.own = dict(before)
            try:
                self._run(branch)
            except _Leave as way:
                way_out = way
                if way.args[0] == "exit":
                    continue
            outcomes.append(self.variables.own)
        if way_out and not outcomes:
            raise way_out
        self.variables.own = {
            name: values if all(other.get(name) == values for other in outcomes) else [doubt]
            for outcome in outcomes
            for name, values in outcome.items()
        }
        return doubt

    def _fields(self, words: list[str]) -> list[str]:
        return [field for word in words for field in self.variables.fields(word)]

    def _assign(self, word: str) -> None:
        name, index, adds, value = _ASSIGNMENT.fullmatch(word).groups()  # type: ignore[union-attr]
        before = self.variables.values(name) if adds or index else []
        if index:
            place = self.variables.integer(index)
            if place is None or not 0 <= place <= len(before):
                values = [unknowns.unknown(f"{name}[...]")]
            else:
                item = "".join(before[place : place + 1] if adds else []) + self.variables.text(value)
                values = [*before[:place], item, *before[place + 1 :]]
        elif value.startswith("("):
            values = before + self._fields([token for token, _ in tokens(value[1:-1]) if token != "\n"])
        else:
            values = ["".join(before[:1]) + self.variables.text(value)]
        self.variables.own[name] = values
        self.assigned += [(name, value) for value in values]

    def _simple(self, command: Simple) -> Status:
        first, *rest = words = command.words
        if first == "[[":
            return holds([self.variables.text(word) for word in rest[:-1]], patterns=True)
        if first.startswith("(("):
            if counter := re.match(r"\(\(\W*(\w+)\s*(?:\+\+|--|[-+*/]?=(?!=))", first):
                self.variables.own[counter[1]] = [unknowns.unknown("((...))")]
            return holds([self.variables.number(first[2:-2]), "-ne", "0"], patterns=False)
        if first in _DECLARATIONS or all(map(_ASSIGNMENT.fullmatch, words)):
            for word in filter(_ASSIGNMENT.fullmatch, words):
                self._assign(word)
            self.exported += [re.split(r"\+?=", word)[0] for word in rest if first == "export"]
            return True
        while setting := _ASSIGNMENT.fullmatch(words[0]):
            self.exported.append(setting[1])
            self.assigned.append((setting[1], self.variables.text(setting[4])))
            words = words[1:]
        fields = self._fields(words)
        return self._call(fields, command.line) if fields else True

    def _call(self, words: list[str], line: int) -> Status:
        own = self.variables.own
        match words:
            case ["true" | ":" | "false" as name, *_]:
                return name != "false"
            case ["[", *test, "]"] | ["test", *test]:
                return holds(test, patterns=False)
            case ["exit" | "return" | "break" | "continue" as way, *_]:
                raise _Leave(way)
            case ["shift", *count]:
                steps = self.variables.integer("".join(count) or "1")
                if steps is not None and not 0 <= steps <= len(own["@"]):
                    return False
                own["@"] = [unknowns.unknown("shift")] if steps is None else self.variables.values("@")[steps:]
            case ["set", "--", *arguments]:
                own["@"] = arguments
            case ["set", *arguments] if arguments and not arguments[0].startswith(("-", "+")):
                own["@"] = arguments
            case ["unset", *names]:
                own |= {name: [] for name in names}
            case ["read" | "mapfile" | "readarray" | "let" as name, *names] | ["printf" as name, "-v", *names]:
                own |= {re.split(r"\W", word)[0]: [unknowns.unknown(name)] for word in names}
                return unknowns.unknown(name)
            case [name, *arguments] if name in self._functions:
                outer, own["@"] = own["@"], arguments
                status = self._until_left(self._functions[name], "return")
                self.variables.own["@"] = outer
                return status
            case ["eval", *texts] if not unknowns.first_unknown(*texts):
                return self._run(parse(" ".join(texts)))
            case [*_, "bash" | "sh", "-c" | "-lc", text]:
                return self._run([Group(parse(text), subshell=True)])
            case ["echo" | "printf" | "set", *_]:
                pass
            case _:
                self.calls.append(Call(words, line))
                return unknowns.unknown("the-result-of-a-command")
        return True
