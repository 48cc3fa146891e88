"""Reading numbers exactly, in digits or in English words."""

import re
from dataclasses import dataclass
from fractions import Fraction

_SMALL = (
    "zero one two three four five six seven eight nine ten "
    "eleven twelve thirteen fourteen fifteen sixteen seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
WORDS = {word: value for value, word in enumerate(_SMALL.split())}
WORDS |= {word: 20 + 10 * index for index, word in enumerate(_TENS.split())}
SCALES = {"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}

_DECIMAL = r"(?:[1-9]\d{0,2}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+"
_PLAIN = re.compile(rf"(?P<digits>{_DECIMAL})(?: ?[eE](?P<power>[-+]?\d{{1,3}}))?(?: (?P<scale>{'|'.join(SCALES)}))?")
_SLASH = re.compile(r"(?:(\d+) )?(-?\d+) ?/ ?(\d+)")
_FRAC = re.compile(r"(?:(\d+) ?)?\\frac ?\{ ?(-?\d+) ?\} ?\{ ?(\d+) ?\}")
_SPACED_THOUSANDS = re.compile(r"[1-9]\d{0,2}(?: \d{3})+(?:\.\d+)?")
_MAX_DIGITS = 1000

_ONES = "|".join(_SMALL.split()[1:10])
_BELOW_100 = rf"(?:(?:{'|'.join(_TENS.split())})(?:[- ](?:{_ONES})\b)?|{'|'.join(_SMALL.split())})\b"
_BELOW_1000 = rf"(?:(?:{_BELOW_100}|a) hundred\b(?: (?:and )?{_BELOW_100})?|{_BELOW_100})"
_IN_WORDS = rf"\b(?:(?:{_BELOW_1000}|a) thousand\b(?:,? (?:and )?{_BELOW_1000})?|{_BELOW_1000})"
_WHOLE_IN_WORDS = re.compile(_IN_WORDS, re.IGNORECASE)
_ANY_NUMBER = re.compile(rf"(?P<minus>(?<![\w-])[-\u2212])?(?<![\d.])(?P<digits>{_DECIMAL})|{_IN_WORDS}", re.IGNORECASE)


@dataclass(frozen=True)
class Number:
    value: Fraction
    """As written: 50 for `50%`."""
    percent: bool = False
    decimals: int = 0
    reduced: bool = True
    """False for a fraction that is not in lowest terms."""


def parse_number(text: str) -> Number | None:
    """The number that the whole text spells: a decimal, a fraction, a mixed number, a percentage or words."""
    if len(text) > _MAX_DIGITS:
        return None
    percent = text.endswith("%")
    text = text.removesuffix("%").removesuffix("\\").strip()
    sign = -1 if text.startswith("-") else 1
    text = text[1:].lstrip() if text.startswith(("-", "+")) else text
    if _SPACED_THOUSANDS.fullmatch(text):
        text = text.replace(" ", "")
    if plain := _PLAIN.fullmatch(text):
        digits = plain["digits"].replace(",", "")
        value = Fraction(digits) * Fraction(10) ** int(plain["power"] or 0) * SCALES.get(plain["scale"], 1)
        return Number(sign * value, percent, decimals=len(digits.partition(".")[2]))
    if fraction := _SLASH.fullmatch(text) or _FRAC.fullmatch(text):
        whole, top, bottom = (int(part or 0) for part in fraction.groups())
        if bottom == 0 or (whole and top < 0):
            return None
        part = Fraction(top, bottom)
        return Number(sign * (whole + part), percent, reduced=part.denominator == bottom)
    if _WHOLE_IN_WORDS.fullmatch(text):
        return Number(Fraction(sign * _value_of_words(text)), percent)
    return None


def first_number(text: str) -> Fraction | None:
    """The first number anywhere in the text."""
    found = _ANY_NUMBER.search(re.sub(r"\.{2,}|(?<=[^\W\d])\.", " ", text))
    if found is None or len(found.group()) > _MAX_DIGITS:
        return None
    if found["digits"] is None:
        return Fraction(_value_of_words(found.group()))
    return Fraction(found["digits"].replace(",", "")) * (-1 if found["minus"] else 1)


def _value_of_words(text: str) -> int:
    thousands = rest = 0
    for word in re.findall("[a-z]+", text.lower()):
        if word == "thousand":
            thousands, rest = rest or 1, 0
        elif word == "hundred":
            rest = (rest or 1) * 100
        else:
            rest += WORDS.get(word, 0)
    return 1000 * thousands + rest
