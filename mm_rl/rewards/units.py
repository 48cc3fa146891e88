"""Splitting a quantity into its value and the words after it, and telling units from words that change the value."""

import re
from functools import lru_cache
from typing import NamedTuple

from mm_rl.rewards.numerals import IN_WORDS, SCALE, changes_value, parse_number

LETTER_UNITS = {
    "m": "meter", "g": "gram", "s": "second", "h": "hour", "L": "liter", "l": "liter", "N": "newton", "J": "joule",
    "W": "watt", "V": "volt", "A": "ampere", "K": "kelvin",
}  # fmt: skip
"""Units of one letter, which could also be variables."""
_CURRENCIES = {"$": "dollar", "€": "euro", "£": "pound", "¥": "yuan", "₹": "rupee"}
# Each entry is a unit's name and its other spellings. Names also match in the plural and in any case.
_SPELLINGS = """
    meter metre 米, centimeter centimetre cm 厘米, millimeter millimetre mm 毫米, decimeter dm 分米, nanometer nm,
    kilometer kilometre km 千米 公里, micrometer micron, inch inches in, foot feet ft, yard yd yds, mile mi, unit,
    acre, hectare ha 公顷, liter litre 升, milliliter millilitre ml mL 毫升, gallon gal, quart qt, pint, cup, cc,
    gram 克, kilogram kg kgs 千克 公斤, milligram mg, pound lb lbs GBP, ounce oz, ton tonne 吨, mole mol, mmol,
    second sec secs 秒, millisecond ms, minute min mins 分钟, hour hr hrs 小时, day 天, week 周, month,
    year yr yrs 年 岁,
    degree deg ° 度, radian rad, celsius, fahrenheit, kelvin, newton, kN, joule, kilojoule kJ, calorie cal, kcal,
    eV, keV, MeV, watt, kilowatt kW, MW, mW, kWh, volt, kV, mV, ampere amp, mA, ohm \\Omega, coulomb, farad, tesla,
    hertz Hz, kHz, MHz, GHz, pascal Pa, kPa, MPa, atm, psi, mmHg, dB, rpm, bpm, ppm, byte, bit, kB KB, MB, GB, TB,
    pixel px, dollar USD, cent ¢, euro EUR, yuan RMB 元, yen, rupee Rs INR, 分, 角
"""
_UNITS = {spelling: entry.split()[0] for entry in _SPELLINGS.split(",") for spelling in entry.split()} | LETTER_UNITS
_UNIT_NAMES = frozenset(_UNITS.values())
_IRREGULAR_PLURALS = re.compile(r"people|children|\w*men|mice|geese|teeth|sheep|\w*fish|deer|dice|cattle|staff|pcs")
_AFTER_THE_NOUN = ("/", "of", "on", "for")
_PLURAL = re.compile(r"[a-z]{2,}(?<![sui])(?<!ward)s")
_COUNTED_IN_CHINESE = re.compile(r"[个只本人名位条张件次种辆棵支块台头匹页道份颗朵根把盒箱瓶袋组][\u4e00-\u9fff]{0,3}")
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"\\cdot|[.()]|-(?=[a-z])", " "),
        (r"^ *(?:st|nd|rd|th)\b|\b(?:in total|in all|total|altogether|each|apiece|old|long|wide|tall|high) *$", ""),
        (r"(?:°|\bdeg(?:rees?)?) *(?:C|[cC]elsius)\b", "celsius"),
        (r"(?:°|\bdeg(?:rees?)?) *(?:F|[fF]ahrenheit)\b", "fahrenheit"),
        (r"\\mu +(?:m|meter)\b", "micrometer"),
        (r"(?<=[a-z]{2}s) +in +(?=the |his |her |their )", " of "),
        (r"\bmph\b", "mi/h"),
        (r"\b(?:kph|kmh|kmph)\b", "km/h"),
        (r"\b(?:per|an?|each|every)\b", "/"),
        (r"(?:\b(?:square|sq) +|平方)(\w+)|(\w+) +squared\b", r"\1\2^2"),
        (r"(?:\b(?:cubic|cu) +|立方)(\w+)|(\w+) +cubed\b", r"\1\2^3"),
        (r"(\w+) *\^ *\{? *-(\d) *\}?", r"/\1^\2"),
        (r"\^ *\{? *(\d) *\}?", r"^\1"),
        (r"\^1", ""),
    )
]
_TOKEN = re.compile(r"\\?[^\W\d_]+|\^\d|\S")
_CURRENCY = re.compile(r"(-?) ?(?:US)?([$€£¥₹]) ?(.+)|(.+?) ?([$€£¥₹])")
_SHORT_SCALES = {"k": "thousand", "K": "thousand", "M": "million", "m": "million", "B": "billion"}
_TAIL = re.compile(
    rf"(?:(?:(?<=[\d}})%])|(?<=\\pi)|^(?i:{IN_WORDS})(?= ))(?: ?{SCALE})*+)"
    r"(?P<tail> ?\(?(?:[^\W\d_]|[°¢]|\\Omega|\\mu)(?:[^\W\d_]|[ ./'°)-]|\\cdot|\^ ?(?:-?\d|\{ ?-?\d ?\}))*+)$"
)
_WORD = re.compile(r"(?i)(?!abc)(?=[a-z]*[aeiou])[a-z]{3,}|up|[^\x00-\x7f]+")
TRIGONOMETRY = re.compile(r"\\(?:sin|cos|tan|cot|sec|csc)")
_VARIABLE = re.compile(r"(?<![\\a-zA-Z])[a-zA-Z]")


class Quantity(NamedTuple):
    value: str
    words: tuple[str, ...] = ()
    """What follows the value, with each unit under one name: `("kilometer", "east")`."""
    optional: bool = True
    """Whether the words are only a unit or the thing counted, so that the value means the same without them."""

    def agrees_with(self, other: "Quantity") -> bool:
        """Whether the two values, if equal, are the same quantity."""
        if self.words == other.words:
            return True
        short, long = sorted((self.words, other.words), key=len)
        if not (self.optional and other.optional):
            return False
        if len(short) != 1:
            return not short
        if short[0] in _CURRENCIES.values():
            return long[:2] == (short[0], "/")  # `$18` and `18 dollars a day`
        if short == ("degree",) or long == ("degree",):
            return {*short, *long} - {"degree"} in ({"celsius"}, {"fahrenheit"})
        return short[0] == long[-1] and _UNIT_NAMES.isdisjoint(long)  # `3 balls` and `3 red balls`


@lru_cache(maxsize=4096)
def split_quantity(text: str, *, expect_unit: bool = False) -> Quantity:
    """Splits cleaned text. With `expect_unit`, the `m` of `5m` is a unit and not a variable."""
    text = re.sub(r"^(USD|EUR|GBP|RMB|INR|Rs)\.? ?(\d.*)", r"\2 \1", text)
    if money := _CURRENCY.fullmatch(text):
        amount = re.sub(r"(?<=\d) ?([kKMmB])$", lambda found: " " + _SHORT_SCALES[found[1]], money[3] or money[4])
        value, words, optional = split_quantity((money[1] or "") + amount)
        name = _CURRENCIES[money[2] or money[5]]
        return Quantity(value, words if words[:1] == (name,) else (name, *words), optional)
    found = _TAIL.search(text)
    if found is None or parse_number(text):
        return Quantity(text)
    value, tail = text[: found.start("tail")].strip(), found["tail"]
    if value.count("(") != value.count(")") or tail.count("(") != tail.count(")"):
        return Quantity(text)
    if tail.startswith("° ") and TRIGONOMETRY.search(value):  # the degree sign belongs to the angle
        value, tail = value + "°", tail[1:]
    spelled, is_spaced = _TOKEN.findall(tail), tail[0] == " "
    if spelled[1:] == ["left"] and _name(spelled[0]) not in _UNIT_NAMES:  # `3 eggs left`, unlike `3 units left`
        tail = tail if re.match("step|space|block|square|place", spelled[0]) else spelled[0]
    if spelled[0] == "more" and spelled[1:] and not value.endswith("%"):  # `3 more eggs`, unlike `3 more`
        tail = tail.replace("more", "", 1)
    for pattern, replacement in _REWRITES:
        tail = pattern.sub(replacement, tail)
    tokens = _TOKEN.findall(tail)
    words = tuple(_name(token) for token in tokens)
    number = parse_number(value)
    if not number and (_VARIABLE.search(value) or TRIGONOMETRY.search(value)):
        # After an expression, letters are factors unless they spell a unit.
        is_unit = is_spaced and _WORD.fullmatch(words[0] if words else "") and words[0] in _UNIT_NAMES
        if not is_unit or spelled[0] in (*LETTER_UNITS, "mg"):
            return Quantity(text)
    if spelled[0] in (*LETTER_UNITS, "mg", "a") and not expect_unit and not (spelled[1:] and len(spelled[-1]) > 2):
        in_digits = number and value[-1].isdigit()
        if not in_digits or (not is_spaced and spelled[0] != "mg") or spelled[0] == "a":
            return Quantity(text)
    if _only_names_a_unit(tokens, words, singular=bool(number and number.value == 1)):
        return Quantity(value, words)
    if any(_WORD.fullmatch(token) for token in tokens if token != "°"):
        return Quantity(value, words, optional=False)
    return Quantity(text)


def with_unit_names(text: str) -> str:
    """The text with one name for each unit that follows a number: `1 hour 30 minute` for `1 hr 30 mins`."""
    return re.sub(r"(?<=\d) ?([A-Za-z]+)", lambda unit: " " + _UNITS.get(_name(unit[1]), unit[1]), text)


def _name(token: str) -> str:
    if token in _UNITS or len(token) < 3:
        return _UNITS.get(token) or ("centimeter" if token.lower() == "cm" else token)
    word = token.lower()
    stem = re.sub("(?<=ch|sh|ss)es$|(?<=x)es$|(?<![su])s$", "", re.sub("ies$", "y", word))
    return _UNITS.get(word) or (_UNITS.get(stem, stem) if len(stem) > 2 else word)


def _only_names_a_unit(tokens: list[str], words: tuple[str, ...], singular: bool) -> bool:
    """True for `km/h`, `cups of flour` and `red balls per box`; false for `km east` and `hundredths`."""
    if any(changes_value(token) for token, word in zip(tokens, words, strict=True) if word not in _UNIT_NAMES):
        return False
    head = next((index for index, word in enumerate(words) if index and word in _AFTER_THE_NOUN), len(words))
    if not all(word in _UNIT_NAMES or word in _AFTER_THE_NOUN or _WORD.match(word) or word[0] == "^" for word in words):
        return False
    if words[:1] == ("/",) or all(word in _UNIT_NAMES or word[0] == "^" for word in words[:head]):
        return words[:2] not in (("degree", "newton"), ("degree", "watt"))  # 30° N is a latitude
    if head > 3 or words[0] in _UNIT_NAMES:
        return False
    noun = tokens[head - 1].lower()
    if not noun.isascii():
        return bool(_COUNTED_IN_CHINESE.fullmatch(noun))
    return (singular and tokens[0].islower()) or bool(_PLURAL.fullmatch(noun) or _IRREGULAR_PLURALS.fullmatch(noun))
