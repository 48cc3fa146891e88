"""Reading the letter of a multiple-choice answer."""

import re
from typing import NamedTuple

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
