"""Answers that look like arithmetic and are not: times, dates, numerals in a base, and the names of figures.

Each reader gives one key for all the ways to write an answer, and None for text of another kind.
"""

import re
from collections.abc import Callable, Hashable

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
