"""Taking apart answers that hold several values: tuples, sets, lists, intervals, matrices and relations."""

import re
from typing import NamedTuple

_BRACKET = r"(?P<open>\\\{|\\langle|\\begin|[(\[{])|(?P<close>\\\}|\\rangle|\\end|[)\]}])"
_ENCLOSED = re.compile(r"(\\\{|\\langle|[(\[{])(.*?)(\\\}|\\rangle|[)\]}])")
_JOINT = r",? ?\b(?:and|or)\b|[;、或和]"
_MATRIX = re.compile(r"[(\[]? ?\\begin\{([pb]?matrix|array)\}(?:\{[lcr]+\})?(.*?)(?:\\\\ ?)?\\end\{\1\} ?[)\]]?")
_SYMBOL = re.compile(r"[A-Za-z]|\\(?!pi|infty)[a-z]+")
_SET_BUILDER = re.compile(r"\\\{ ?[a-z] ?(?:\\in ?\\mathbb\{R\} ?)?(?:\||:|\\mid)(.*)\\\}")
_REALS = re.compile(r"\\mathbb ?\{R\}|(?i:all real numbers)")
_REVERSED = {">": "<", "≥": "≤"}


class Group(NamedTuple):
    brackets: str
    """Such as `()`, `[)` or `{}`; empty for a bare list."""
    items: list[str]


def split_outside_brackets(text: str, separator: str) -> tuple[list[str], list[str]]:
    """The parts between the separators that no bracket encloses, and those separators."""
    parts, separators, start, depth = [], [], 0, 0
    for found in re.finditer(rf"{_BRACKET}|{separator}", text):
        if found["open"] or found["close"]:
            depth += 1 if found["open"] else -1
        elif depth == 0:
            parts.append(text[start : found.start()].strip())
            separators.append(found.group().strip())
            start = found.end()
    return [*parts, text[start:].strip()], separators


def group(text: str) -> Group | None:
    r"""The items of a tuple, an interval, a set or a bare list. `1 \pm x` is a list of two."""
    items = _items(text)
    if len(items) > 1:
        return Group("", items)
    if text == r"\emptyset" or text.lower() in ("empty set", "the empty set"):
        return Group("{}", [])
    if (found := _ENCLOSED.fullmatch(text)) and len(split_outside_brackets(text, r"[^\s]")[0]) == 1:
        brackets = {r"\langle": "(", r"\rangle": ")"}
        opening, closing = (brackets.get(mark, mark[-1]) for mark in (found[1], found[3]))
        items = _items(found[2]) if found[2].strip() else []
        if (len(items) > 1 or found[1] == r"\{") and _is_balanced(found[2]):
            return Group(opening + closing, items)
    return None


def _items(text: str) -> list[str]:
    # Where other commas are followed by a space, the one in `1,000` separates nothing.
    spaced = re.search(rf", |{_JOINT}", text)
    items = split_outside_brackets(text, rf"{_JOINT}|,(?!\d{{3}}(?!\d))" if spaced else ",")[0]
    return [
        signed.strip()
        for item in items
        for signed in ([item.replace(r"\pm", sign) for sign in "+-"] if _has_two_signs(item) else [item])
    ]


def _has_two_signs(item: str) -> bool:
    return item.count(r"\pm") == 1 and r"\pmod" not in item and not item.startswith(r"\{")


def _is_balanced(text: str) -> bool:
    depth = 0
    for found in re.finditer(_BRACKET, text):
        depth += 1 if found["open"] else -1
        if depth < 0:
            return False
    return depth == 0


def matrix(text: str) -> list[list[str]] | None:
    found = _MATRIX.fullmatch(text)
    return [[cell.strip() for cell in row.split("&")] for row in found[2].split("\\\\")] if found else None


def relation(text: str) -> tuple[list[str], list[str]]:
    """The sides of a chain of relations and the signs between them, reversed so that `>` reads `<`."""
    sides, signs = split_outside_brackets(text, "[=<>≤≥≠]")
    if signs and all(sign in _REVERSED for sign in signs):
        return sides[::-1], [_REVERSED[sign] for sign in reversed(signs)]
    return sides, signs


def intervals(text: str) -> tuple[str, list[Group]] | None:
    """The variable, if one is named, and the intervals of a union or of inequalities that are solved for it."""
    if builder := _SET_BUILDER.fullmatch(text):
        text = builder[1].strip()
    names, union = set(), []
    for part in split_outside_brackets(text, r"\\cup|(?<= )U(?= )|,? ?\bor\b|或")[0]:
        name, _, part = (side.strip() for side in re.sub(r"\\in(?![a-z])", "∈", part).rpartition("∈"))
        sides, signs = relation(part)
        if _REALS.fullmatch(part):
            union.append(Group("()", [r"-\infty", r"\infty"]))
        elif signs:
            places = [index for index, side in enumerate(sides) if _SYMBOL.fullmatch(side)]
            if not set(signs) <= {"<", "≤"} or (len(sides), places) not in ((2, [0]), (2, [1]), (3, [1])):
                return None
            name = sides[places[0]]
            if places == [0]:
                sides, signs = [r"-\infty", *sides], ["<", *signs]
            elif len(sides) == 2:
                sides, signs = [*sides, r"\infty"], [*signs, "<"]
            union.append(Group("(["[signs[0] == "≤"] + ")]"[signs[1] == "≤"], [sides[0], sides[2]]))
        elif (found := group(part)) and found.brackets and (len(found.items) == 2 or found.brackets == "{}"):
            union.append(found)
        else:
            return None
        names.add(name)
    names.discard("")
    return ("".join(names), union) if len(names) < 2 else None
