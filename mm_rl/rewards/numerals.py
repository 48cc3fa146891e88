"""Reading numbers exactly, in digits or in English words."""

import re
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import lru_cache

_SMALL = (
    "zero one two three four five six seven eight nine ten "
    "eleven twelve thirteen fourteen fifteen sixteen seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
WORDS = {word: value for value, word in enumerate(_SMALL.split())}
WORDS |= {word: 20 + 10 * index for index, word in enumerate(_TENS.split())}
_SCALES = {"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12, "dozen": 12}
_SCALES |= {"lakh": 10**5, "crore": 10**7, "mn": 10**6, "bn": 10**9, "万": 10**4, "亿": 10**8}
SCALE = rf"(?i:(?:{'|'.join(_SCALES)})s?(?![a-z]))"
_ORDINALS = "first second third fourth fifth sixth seventh eighth ninth tenth eleventh twelfth"
_PLACES = _ORDINALS.split()
_PARTS = {word: place for place, word in enumerate(_PLACES, 1) if place > 2}
_PARTS |= {"half": 2, "halve": 2, "quarter": 4, "hundredth": 100, "thousandth": 1000}
_CHANGES_VALUE = re.compile(
    rf"(?:{'|'.join([*WORDS, *_SCALES, *_PARTS])}|\w+illion(?:th)?|\w+(?:teen|tie)th|googol"
    r"|myriad|millone|excluding|except|without|gross|score|grand|mil|mille|sixe"
    r"|or|and|not|no|nor|never|but|if|unless|maybe|perhap|possibly|probably|either|wrong|incorrect|false|actually|wait"
    r"|plu|minu|negative|squared|cubed|doubled?|tripled?|halved|twice|factorial|root|inverse|reciprocal|power"
    r"|pair|couple|duo|twin|trio|triplet|quadruplet?|quartet|quintet|square|cube|radical|logarithm|opposite|complement"
    r"|mod|modulo|base|percent\w*"
    r"|more|les|fewer|least|most|than|over|under|above|below|before|after|ago|earlier|later|max|maximum|minimum"
    r"|(?:in|de)creased?|los|lose|debt|gain|up|down|left|right|(?:north|south)?(?:east|west)|north|south|(?:counter)?clockwise"
    r"|pi|alpha|beta|gamma|delta|theta|lambda|omega|phi|multiple|.*[十百千万亿半或负不多].*)s?"
)

_DECIMAL = r"(?:[1-9]\d{0,2}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+"
_POWER = r"[eE](?P<e>[-+]?\d{1,3})| ?(?:\\times|\\cdot|[x*]) ?10 ?\^ ?(?P<ten>-?\d{1,3}|\{ ?[-+]?\d{1,3} ?\})"
_PLAIN = re.compile(rf"(?P<digits>{_DECIMAL})(?:{_POWER})?")
_SCALED = re.compile(rf"(.+?) ?({SCALE})")
_REPEATING = re.compile(
    r"(\d*)\.(\d*?) ?(?:\\(?:overline|bar|dot) ?(?:\{ ?(\d+) ?\}|(\d))|(\d{1,6}?)\5{2,} ?(?:\.\.\.|…|\\[lc]?dots))"
)
_SLASH = re.compile(r"(?:(\d+) (?:and )?)?(-?\d+) ?/ ?(\d+)")
_FRAC = re.compile(r"(?:(\d+) ?)?\\frac ?\{ ?(-?\d+) ?\} ?\{ ?(\d+) ?\}")
_SIGN = re.compile(r"(?:(-|(?i:negative|minus) )|\+) ?")
_SPACED_THOUSANDS = re.compile(r"[1-9]\d{0,2}(?: \d{3})+(?:\.\d+)?")
_MAX_DIGITS = 1000
_ROUNDED_DECIMALS = 6
_FLOAT_DECIMALS = 12

_ONES = "|".join(_SMALL.split()[1:10])
_BELOW_100 = rf"(?:(?:{'|'.join(_TENS.split())})(?:[- ](?:{_ONES})\b)?|{'|'.join(_SMALL.split())})\b"
_BELOW_1000 = rf"(?:(?:{_BELOW_100}|a) hundred\b(?: (?:and )?{_BELOW_100})?|{_BELOW_100})"
IN_WORDS = rf"\b(?:(?:{_BELOW_1000}|a) thousand\b(?:,? (?:and )?{_BELOW_1000})?|{_BELOW_1000})"
_WHOLE_IN_WORDS = re.compile(IN_WORDS, re.IGNORECASE)
_PART = rf"({'|'.join(_PARTS)})s?\b"
_PARTS_IN_WORDS = re.compile(rf"(?:({_BELOW_100}|a)[- ]|(?=half)){_PART}", re.IGNORECASE)
# What makes the digits before it part of another value: `/4`, `:30`, `^2` or ` million`.
_CONTINUATION = re.compile(
    rf"[/:^_-]\{{?-?\d[\d./:-]*|[eE][-+]?\d+| \d+/\d+| ?(?:\\(?:sqrt|pi|frac)|[√π²³½¼¾]|{SCALE})"
)
_ANY_NUMBER = re.compile(
    rf"(?:(?<![\w-])[-\u2212]|\b(?:negative|minus) )?(?:(?<![\d.])(?:{_DECIMAL})|{IN_WORDS})"
    rf"(?:{_CONTINUATION.pattern}|[- ](?!quarters){_PART}| and a half)?",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Number:
    value: Fraction
    """As written: 50 for `50%`."""
    percent: bool = False
    decimals: int = 0
    reduced: bool = True
    """False for a fraction that is not in lowest terms."""

    @property
    def is_rounded(self) -> bool:
        """Whether it has enough decimals to stand for a value that has no exact decimal."""
        return self.decimals >= _ROUNDED_DECIMALS

    def stands_for(self, value: Fraction) -> bool:
        """Whether this is the value, or the value rounded or cut to six decimals or more."""
        if value == self.value or not self.is_rounded:
            return value == self.value
        error, shift = abs(value - self.value), 10**self.decimals
        if self.decimals > _FLOAT_DECIMALS and error * 10**15 <= abs(value):  # a printed float's last digits are noise
            return True
        # The relative bound keeps small numbers apart, which all round to zero.
        return self.value * shift in (round(value * shift), int(value * shift)) and error * 10_000 <= abs(value)


def changes_value(word: str) -> bool:
    """Whether a word beside a number scales, signs, bounds or hedges it."""
    return bool(_CHANGES_VALUE.fullmatch(word.lower()))


@lru_cache(maxsize=4096)
def parse_number(text: str) -> Number | None:
    """The number that the whole text spells: a decimal, a fraction, a mixed number, a percentage or words."""
    if len(text) > _MAX_DIGITS:
        return None
    percent = text.endswith("%")
    text = text.removesuffix("%").strip()
    sign = _SIGN.match(text)
    number = _unsigned(text[sign.end() :] if sign else text)
    if number and (sign or percent):
        return replace(number, value=-number.value if sign and sign[1] else number.value, percent=percent)
    return number


def _unsigned(text: str) -> Number | None:
    if _SPACED_THOUSANDS.fullmatch(text):
        text = text.replace(" ", "")
    if plain := _PLAIN.fullmatch(text):
        digits = plain["digits"].replace(",", "")
        if power := plain["e"] or plain["ten"]:
            return Number(Fraction(digits) * Fraction(10) ** int(power.strip("{ }")))
        return Number(Fraction(digits), decimals=len(digits.partition(".")[2]))
    if fraction := _SLASH.fullmatch(text) or _FRAC.fullmatch(text):
        whole, top, bottom = (int(part or 0) for part in fraction.groups())
        if bottom == 0 or (whole and not 0 < top < bottom):
            return None
        part = Fraction(top, bottom)
        return Number(whole + part, reduced=part.denominator == bottom)
    if repeating := _REPEATING.fullmatch(text):
        fixed, period = repeating[2], repeating[3] or repeating[4] or repeating[5]
        shifted = int(repeating[1] + fixed or 0) + Fraction(int(period), 10 ** len(period) - 1)
        return Number(shifted / 10 ** len(fixed))
    if _WHOLE_IN_WORDS.fullmatch(text):
        return Number(Fraction(_value_of_words(text)))
    if text.lower() in _PLACES:
        return Number(Fraction(_PLACES.index(text.lower()) + 1))
    if parts := _PARTS_IN_WORDS.fullmatch(text):
        count = 1 if (parts[1] or "a").lower() == "a" else _value_of_words(parts[1])
        # `twenty-third` is an ordinal.
        return Number(Fraction(count, _PARTS[parts[2].lower()])) if count == 1 or text.endswith("s") else None
    if text.endswith(" and a half") and (number := _unsigned(text.removesuffix(" and a half"))):
        return Number(number.value + Fraction(1, 2))
    if len(text) < 50 and (scaled := _SCALED.fullmatch(text)) and (number := _unsigned(re.sub("^a$", "1", scaled[1]))):
        return Number(number.value * _SCALES[scaled[2].lower().removesuffix("s")])
    return None


def stands_alone(text: str, start: int, end: int) -> bool:
    """Whether the digits at this place are a whole value, unlike the 3 and the 4 of `3/4`."""
    joined_before = re.search(r"\d[/:^_]\{?$|\\(?:sqrt|frac)\{$|\}\{$|√$", text[max(0, start - 6) : start])
    return not joined_before and not _CONTINUATION.match(text, end)


def first_number(text: str) -> Fraction | None:
    """The first number anywhere in the text; None if that is part of a time, a range or an expression."""
    found = _ANY_NUMBER.search(re.sub(r"\.{2,}|(?<=[^\W\d])\.", " ", text))
    number = parse_number(found.group().replace("\u2212", "-").rstrip(".")) if found else None
    return number.value if number else None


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
