"""Whether two short answers have one value. Exact rules decide the common cases; sympy sees only the rest."""

import re
from fractions import Fraction

from mm_rl.rewards.cleaning import MAX_ANSWER_LENGTH, bare_value, clean
from mm_rl.rewards.numerals import Number, parse_number

_LETTER = re.compile(r"\(?([A-Ja-j])\)?")
_CHOICE = re.compile(
    r"(?i:(?:option|choice) )?(?:[(\[] ?([A-Ja-j]) ?[)\]][.:]?|([A-Ja-j])(?:$| ?[.:)])|([A-J])(?= \d))(?: (.*))?"
)
_OTHER_CHOICE = re.compile(r"(?:^|[ ,/])\(?[A-J][.:)](?: |$)|(?:^|\b(?:or|and) )\(?[A-J]\)?$")
_ASSIGNMENT = re.compile(r"[A-Za-z]{1,3} ?= ?")
_WORDS_ONLY = re.compile(r"[^\W\d_]+(?:[ '-][^\W\d_]+)*")
_CLOCK = re.compile(r"[0-2]?\d:[0-5]\d")
_LOOSE_DIGITS = re.compile(r"[\d ]+")
_ROUNDED_DECIMALS = 6


def same_value(given: str, reference: str, *, lowest_terms: bool = False) -> bool:
    """With `lowest_terms`, a fraction that can be reduced is wrong unless the reference is one too."""
    if max(len(given), len(reference)) > MAX_ANSWER_LENGTH:
        return given.split() == reference.split()
    given, reference = clean(given), clean(reference)
    if not given or not reference:
        return False
    if given == reference:
        return True

    letter, rest = _split_choice(given)
    if (wanted := _LETTER.fullmatch(reference)) and (letter or reference not in ("e", "i")):
        return letter == wanted[1].upper()
    wanted_letter, wanted_rest = _split_choice(reference)
    if letter and wanted_letter:
        return letter == wanted_letter
    given, reference = bare_value(rest or given), bare_value(wanted_rest or reference)

    if _CLOCK.fullmatch(given) and _CLOCK.fullmatch(reference):  # as ratios, 4:30 would equal 2:15
        return given.lstrip("0") == reference.lstrip("0")
    wanted_number = parse_number(reference)
    if wanted_number:
        assignment = _ASSIGNMENT.match(given)
        if number := parse_number(given[assignment.end() :] if assignment else given):
            in_form = not lowest_terms or number.reduced or not wanted_number.reduced
            return in_form and _same_number(number, wanted_number)
        # The LaTeX parser would add up digits that stand side by side.
        if _LOOSE_DIGITS.fullmatch(given) or not re.search(r"[\d\\]", given):
            return False
    if _WORDS_ONLY.fullmatch(given) and _WORDS_ONLY.fullmatch(reference):
        # As products of letters, `listen` would equal `silent`.
        return given.casefold().replace(" ", "") == reference.casefold().replace(" ", "")

    from mm_rl.rewards.symbolic import same_expression

    return given == reference or same_expression(given, reference)


def _split_choice(text: str) -> tuple[str | None, str | None]:
    """The one choice letter that the text names, and the option's text after it."""
    found = _CHOICE.fullmatch(text) or _CHOICE.fullmatch(bare_value(text))
    if found is None or _OTHER_CHOICE.search(found[4] or ""):
        return None, None
    if found[1] and found[1].islower() and found[4]:  # `(a) b` may be a product
        return None, None
    return (found[1] or found[2] or found[3]).upper(), found[4]


def _same_number(given: Number, reference: Number) -> bool:
    pairs = [(given.value, reference.value)]
    if given.percent != reference.percent:
        pairs.append((given.value / (100 if given.percent else 1), reference.value / (100 if reference.percent else 1)))
    rounded = max(given.decimals, reference.decimals) >= _ROUNDED_DECIMALS
    return any(a == b or (rounded and _round_alike(a, b)) for a, b in pairs)


def _round_alike(a: Fraction, b: Fraction) -> bool:
    # The relative bound keeps small numbers apart, which all round to zero.
    return round(a, _ROUNDED_DECIMALS) == round(b, _ROUNDED_DECIMALS) and abs(a - b) * 10_000 <= abs(b)
