"""Telling kinds of answer apart without sympy: times, dates, bases, figures, choices, arithmetic and names."""

import re
from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import NamedTuple

from mm_rl.rewards.cleaning import GREEK
from mm_rl.rewards.units import split_quantity

_CLOCK = re.compile(r"(?i)([0-2]?\d)(?: ?: ?([0-5]\d)(?::([0-5]\d))?)? ?(?:([ap])\.? ?m|(o'clock))?")
_MONTHS = "january february march april may june july august september october november december"
_MONTH_NUMBERS = {name[:end]: number for number, name in enumerate(_MONTHS.split(), 1) for end in (3, 4, None)}
_DAY, _MONTH, _YEAR = r"(?P<day>\d\d?) ?(?:st|nd|rd|th)?", r"(?P<month>[a-z]{3,9})\.?", r"(?P<year>\d{4})"
_DATES = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"{_YEAR}[-/.年](?P<month>\d\d?)[-/.月]{_DAY}日?",
        rf"(?:the )?{_DAY}[ -](?:of )?{_MONTH}(?:,?[ -]{_YEAR})?",
        rf"{_MONTH} {_DAY}(?:,? {_YEAR})?",
        rf"{_MONTH},? {_YEAR}",
    )
]
_DATE_IN_DIGITS = re.compile(r"(\d\d?)([-/.])(\d\d?)\2(\d{4}|\d\d)")
_SEASON = re.compile(r"((?:19|20)\d\d)[-/](\d\d)")
_BASE = re.compile(r"(-?) ?\(?(\d[\dA-Fa-f.]*|[A-F][\dA-F]+)\)? ?(?:_ ?\{? ?(\d+) ?\}?|\(?(?:in )?base (\d+)\)?)")
_ANGLE = re.compile(r"(?:\\angle|(?i:angle)) ?([A-Z]{3}|[A-Z]|\d)")
_SEGMENT = re.compile(r"\\overline ?\{ ?([A-Z]{2}) ?\}|(?i:segment) ([A-Z]{2})")
_TRIANGLE = re.compile(r"(?:\\triangle|\\Delta|(?i:triangle)) ?([A-Z]{3})")

_CHOICE = re.compile(
    r"(?i:(?:option|choice|选项?) ?)?(?:[(\[] ?([A-Ja-j]) ?[)\]][.:]?"
    r"|([A-Ja-j])(?:$| ?[.:)](?: |$|(?=[^a-zA-Z]|[A-Za-z][a-z]{2}))| ?、 ?)"
    r"|([A-J])(?: (?=\d|\(\w\w)| [-—] (?=\w\w)| is (?:the )?(?:correct|right)(?: answer| option)?$))(.*)"
)
_LETTER = r"\(?\b[A-J]\b\)?"
# An option may speak of others, as `Both A and B` does.
_OPTIONS_NAMED = re.compile(rf"(?:^|(?<=[a-z] ))(?<!\bor )(?<!\band ){_LETTER}(?:(?:,|,? (?:and|n?or)) {_LETTER})+")
_SECOND_CHOICE = re.compile(
    r"^(?:or|and|[,/&])(?!\w)|^\(?[A-J]\)?$|^[A-J]、|(?:^|[ ,/;])(?:\([A-J]\)|[A-J][.:)、])(?: |$)"
    r"|(?:\b(?i:or|and|maybe|perhaps|possibly|option)|[,/;或]) ?\(?\b[A-J]\b(?![-'])"
    r"|^\(?is (?:wrong|incorrect|not)\b"
)

_COMMANDS = "frac|sqrt|binom|cdot|times|div|infty|(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?|log|ln|exp|[lr]floor|[lr]ceil"
_GREEK = rf"\\(?:var)?(?i:{'|'.join(GREEK)})(?![a-zA-Z])"
# Series are not among the commands, as sympy generates and runs Python code to evaluate one.
_COMMAND = re.compile(rf"\\(?:{_COMMANDS})(?![a-zA-Z])|{_GREEK}")
_NOT_ARITHMETIC = re.compile(
    r"[^a-zA-Z0-9 .+*/^_!|°(){}\[\]#-]|\.(?!\d)|\.\d+\.|!!|\^\d+\^"
    r"|(?<![_^])\d [\d.]|\d ?_|° ?\d|[a-zA-Z] ?\d|(?<![\d.])0\d"  # `1 2`, `52_8`, `30°15`, `H2O`, `1 in 6`, `03`
    r"|^\(?[\d./]+ ?([A-Za-z]*)°?(?: ?- ?[\d./]+ ?\1°?)+\)?$"  # ranges: `2-5`, `1/4-1/2`, `10k-20k`
    r"|^\d+(?:/\d+){2,}$|^\(\d+\) ?\d+-\d+$"  # dates and phone numbers
    r"|^[A-Za-z]+-\d{2,}$|^[A-Z](?:-[A-Z]){2,}$|^(?=(?:.*[A-Z]){2})[A-Za-z\d_{}() ]+$"  # codes, paths and formulas
    r"|(?<![a-zA-Z_{])(?!abc)(?=[a-zA-Z]*[aeiou])(?:[a-zA-Z]{4}|[A-Za-z][a-z]{2}(?= |$))"  # words
    r"|(?:^| )(?:is|in|of|to|on|or|no|it|up)(?: |$)"
)
# The `d` of `dy/dx` is no factor, and must not cancel.
_DERIVATIVE = re.compile(r"(?<![a-zA-Z])(d|\\[dD]elta)(?:\^\{?\d\}?)? ?\\?[a-zA-Z]* ?(?:\} ?\{|/) ?\1 ?[a-zA-Z\\]")
_CHEMICAL = re.compile(r"(?:(?:[A-Z][a-z]?|[()])(?:_\d|_\{\d+\})?){2,}")
_PRODUCT_OF_LETTERS = re.compile(r"[a-zA-Z]|abc?|[b-df-hj-np-tv-z]{2,3}|xyz?|[a-z][A-Z]")
NAME = re.compile(
    rf"(?:m ?)?(?:\\angle|\\triangle|\\Delta)? ?"
    rf"(?:[A-Za-z]+(?: [A-Za-z]{{2,}})*|{_GREEK}|\\overline ?\{{\w+\}}|(?<=angle )\d)"
    r" ?'?(?:_ ?(?:\w+|\{[^{}]*\}))?(?:\^\{-1\})?(?: ?\([^()]*\))?|\([a-z](?:, ?[a-z])+\)"
)


def clock(text: str) -> tuple[int, int, str | None] | None:
    found = _CLOCK.fullmatch(text)
    if found is None or not any(found.groups()[1:]):
        return None
    hour = int(found[1])
    if found[4] and hour <= 12:
        hour = hour % 12 + (12 if found[4].lower() == "p" else 0)
    return hour, int(found[2] or 0), found[3]


def date(text: str) -> Hashable:
    if (season := _SEASON.fullmatch(text)) and (int(season[1]) + 1) % 100 == int(season[2]):
        return "season", season[1]
    if found := _DATE_IN_DIGITS.fullmatch(text):  # day and month may be in either order, so they stay as written
        return "as written", int(found[1]), int(found[3]), found[4]
    for pattern in _DATES:
        if found := pattern.fullmatch(text):
            month = int(found["month"]) if found["month"].isdigit() else _MONTH_NUMBERS.get(found["month"].lower())
            if month:
                return found["year"], month, int(found.groupdict().get("day") or 0)
    return None


def numeral_in_base(text: str) -> Hashable:
    found = _BASE.fullmatch(text)
    if found is None:
        return None
    return found[1], found[2].upper().lstrip("0"), int(found[3] or found[4])


def figure(text: str) -> Hashable:
    """An angle or a segment reads the same from both ends. The order of a triangle's corners can matter."""
    for kind, pattern in (("angle", _ANGLE), ("segment", _SEGMENT), ("triangle", _TRIANGLE)):
        if found := pattern.fullmatch(text):
            points = "".join(found.groups(""))
            return kind, points if kind == "triangle" else min(points, points[::-1])
    return None


READERS: tuple[Callable[[str], Hashable], ...] = (date, numeral_in_base, figure)
"""Each gives one key for all the ways to write an answer, and None for text of another kind."""


class Choice(NamedTuple):
    letter: str
    text: str
    """The option's text, if it follows the letter."""


def choice(text: str) -> Choice | None:
    """The one option that cleaned text names; None if it names none or several."""
    found = _CHOICE.fullmatch(text)
    if found is None:
        return None
    letter, rest = found[1] or found[2] or found[3], found[4].strip()
    if _SECOND_CHOICE.search(_OPTIONS_NAMED.sub("them", rest)):
        return None
    if rest and found[1] and (re.match(r"[-+*/^(=] ?[a-zA-Z(]|[a-z]$", rest) or (letter.islower() and " " not in text)):
        return None  # `(a) b` is a product
    return Choice(letter.upper(), rest)


@lru_cache(maxsize=4096)
def is_arithmetic(text: str) -> bool:
    """Whether cleaned text is one expression, made only of numbers, variables and known operations."""
    if text.isalpha():  # as products of letters, `listen` would equal `silent`
        return bool(_PRODUCT_OF_LETTERS.fullmatch(text))
    masked = _COMMAND.sub("#", text.replace("#", "?"))
    return bool(text) and not _NOT_ARITHMETIC.search(masked) and not _DERIVATIVE.search(text)


def has_variables(text: str) -> bool:
    return bool(re.search(r"(?<![\\a-zA-Z])[a-df-hj-zA-Z]", split_quantity(text).value))


def is_name(text: str) -> bool:
    """Whether the text can name what was asked for, as `AB` and `m + n` can, and `2x` cannot."""
    if NAME.fullmatch(text):
        return not re.search(r"\b(?:not|or|if)\b", text) and text != r"\pi"
    return bool(re.search(r"(?<![\\a-z])[a-zA-Z]|\\theta|\\alpha", text)) and not re.search(r"[\d,<>≤≥≠!]|\bor\b", text)


def compact(text: str) -> str:
    """The text without the spaces and braces that make no difference in LaTeX."""
    text = re.sub(r"(?<!\d) | (?!\d)", "", text)
    if _CHEMICAL.fullmatch(text):
        return re.sub("[_{}]", "", text)
    return re.sub(r"([_^])\{(\w)\}", r"\1\2", text) if "{" in text else text
