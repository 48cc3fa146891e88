"""Whether a short answer is the reference answer. The reference's kind decides how the two are compared.

What is of no known kind is compared as text: a missed right answer costs less than a paid wrong one.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import lru_cache, partial
from itertools import accumulate
from typing import Any

from mm_rl.rewards import groups, notations
from mm_rl.rewards.cleaning import MAX_ANSWER_LENGTH, clean, without_lead_in
from mm_rl.rewards.groups import Group, split_outside_brackets
from mm_rl.rewards.notations import NAME, Choice, choice, compact, has_variables, is_arithmetic, is_name
from mm_rl.rewards.numerals import Number, changes_value, parse_number
from mm_rl.rewards.units import Quantity, split_quantity, with_unit_names

Check = Callable[[str], bool]

_MAX_NESTING = 10
"""The parser's time grows steeply with depth, and a model stuck in a loop opens many brackets."""
_MAX_ITEMS = 64
_RANGE = re.compile(r"(?:from )?([$€£]?\d[\d.,]*%?) ?(?:--?|to|—) ?([$€£]?\d.*)")
# Only after a zero: `3,4` may offer two answers.
_DECIMAL_COMMA = re.compile(r"^([-$€]?0),(?=\d++(?![,.]))")
_REMARK = re.compile(r"(.+?)(?:\. ([A-Z][A-Za-z' ,]+ [A-Za-z' ,.!]+)| \(([A-Za-z' ,.]{4,})\))")
_YES_OR_NO = re.compile(
    r"(?i)(?!(?:yes|true).*(?:\bnot\b|n't))(yes|no|true|false)"
    r"(?:!|[,.] (?!.*\b(?:yes|no|true|false|or|maybe|but|wait|(?:un)?known?|(?:un)?sure|tell|idea)\b).*)"
)
_WORD = re.compile(r"[^\W\dA-Z_]{3}|^(?:[A-Z][a-z]{2}|[A-Z]{3,}|(?i:no|up|on|in|ok|us|uk|tv))$")


def same_value(given: str, reference: str, *, lowest_terms: bool = False) -> bool:
    """With `lowest_terms`, a fraction that can be reduced is wrong unless the reference is one too."""
    if max(len(given), len(reference)) > MAX_ANSWER_LENGTH:
        return given.split() == reference.split()
    given, reference = clean(given), clean(reference).removeprefix("≈").lstrip()
    if not given or not reference:
        return False
    if given == reference:
        return True
    if _nesting(given) > _MAX_NESTING or _nesting(reference) > _MAX_NESTING:
        return compact(given) == compact(reference)
    check = _check_for(reference, lowest_terms)
    if given.isalnum():
        return check(given) or (not given.isascii() and check(without_lead_in(given)))
    return any(map(check, _readings(given, reference))) or _restates(given, check)


def _same(given: str, reference: str) -> bool:
    """Compares the parts of larger answers."""
    return bool(given and reference) and (given == reference or _check_for(reference, False)(given))


# Finding the value in what the model wrote


def _readings(given: str, reference: str) -> Iterator[str]:
    """The answer as written, and then without each thing around it that leaves its meaning alone."""
    yield given
    if (shorter := without_lead_in(given)) != given:
        yield (given := shorter)
    if (chosen := choice(given)) and chosen.text and not choice(reference):
        yield (given := chosen.text)
    if estimate := re.fullmatch(r"(.+) \((?:about|approximately|approx\.|≈) ?([^()]+)\)", given):
        yield f"{estimate[1]} ≈ {estimate[2]}"
    remark = _REMARK.fullmatch(given)
    # Words in brackets may be a unit, which must not hide from the reference's.
    if remark and (remark[2] or not split_quantity(reference).words):
        words = re.findall(r"\w+", re.sub("n't|cannot", " not", remark[2] or remark[3]))
        if not any(map(changes_value, words)):
            yield remark[1]


def _restates(given: str, check: Check) -> bool:
    """Whether the text gives the answer in several forms, all right, as `1/2 or 0.5` and `1/2 (50%)` do."""
    given = re.sub(r" \((?:or |i\.e\.,? )?([^()]+)\)$", r" or \1", given)
    forms = split_outside_brackets(given, r",? \b(?:or|and)\b")[0]
    return len(forms) > 1 and all(form and check(form) for form in forms)


def _named(check: Check, name: str, given: str) -> bool:
    """Applies a check to the value in `x = 2 + 3 = 5` or `\\sqrt{2} ≈ 1.41`. A name must agree with the reference's."""
    if "=" not in given and "≈" not in given:
        return check(given)
    sides, signs = split_outside_brackets(given, "[=≈]")
    if not signs:
        return check(given)
    if name and len(sides) == 2 and compact(sides[1]) == name:
        sides.reverse()
    if is_name(sides[0]):
        if name and compact(sides[0]) != name and {name, compact(sides[0])} != {"y", "f(x)"}:
            return False
        sides, signs = sides[1:], signs[1:]
    if signs[-1:] == ["≈"]:
        if not _approximates(sides[-1], sides[-2]):
            return False
        return check(sides.pop()) or all(map(check, sides))
    return all(side and check(side) for side in sides)


def _approximates(decimal: str, exact: str) -> bool:
    number, exact = parse_number(split_quantity(decimal).value), split_quantity(exact).value
    if number is None:
        return False
    scale = 100 if number.percent else 1
    tolerance = Fraction(9, 10 ** (number.decimals + 1) * scale)
    if known := parse_number(exact):
        return abs(known.value / (100 if known.percent else 1) - number.value / scale) <= tolerance
    return is_arithmetic(exact) and _symbolic().has_value(exact, Number(number.value / scale), tolerance=tolerance)


# Classifying the reference


@lru_cache(maxsize=4096)
def _check_for(reference: str, lowest_terms: bool) -> Check:
    if (wanted := choice(reference)) and reference not in ("e", "i"):
        return partial(_same_choice, wanted)
    sides, signs = groups.relation(reference)
    is_list = len(split_outside_brackets(reference, r",(?!\d{3})|;|\b(?:and|or)\b")[0]) > 1
    if signs == ["="] and NAME.fullmatch(sides[0]) and sides[1] and not is_list:
        name, value = compact(sides[0]), sides[1]
        check: Check = partial(_named, _check_for_value(value, lowest_terms), name)
        if has_variables(value):  # `y = 2x + 3` is also the line `2x - y + 3 = 0`
            return lambda given: check(given) or _same_relation(sides, signs, given)
        return check
    check = _check_for_value(reference, lowest_terms)
    if signs:
        return lambda given: compact(given) == compact(reference) or check(given)
    if groups.group(reference):  # its items may have names: `x = 1, y = 2`
        return lambda given: _named(check, "", given) or ("=" in given and check(given))
    return partial(_named, check, "")


def _check_for_value(reference: str, lowest_terms: bool) -> Check:
    if parse_number(reference) and ("/" not in reference or not notations.date(reference)):
        return partial(_same_quantity, Quantity(reference), reference, lowest_terms)
    for reader in notations.READERS:
        if key := reader(reference):
            return lambda given: reader(given) == key
    if notations.clock(reference):
        return partial(_same_time, reference)
    if rows := groups.matrix(reference):
        return partial(_same_matrix, rows)
    quantity = split_quantity(reference)
    if parse_number(quantity.value) and not {"and", "or"} & set(quantity.words):
        return partial(_same_quantity, quantity, reference, lowest_terms)
    members = groups.group(reference)
    if (union := groups.intervals(reference)) and union != ("", [members]):  # a lone `(1, 2)` may be a point
        return partial(_same_intervals, *union)
    if members:
        return partial(_same_group, members, reference)
    sides, signs = groups.relation(reference)
    if signs:
        return partial(_same_relation, sides, signs)
    if len(terms := split_outside_brackets(reference, ":")[0]) > 1 and all(map(is_arithmetic, terms)):
        return partial(_same_ratio, terms)
    if _RANGE.fullmatch(quantity.value) and _ends(reference):
        return partial(_same_range, reference)
    if is_arithmetic(quantity.value):
        return partial(_same_quantity, quantity, reference, lowest_terms)
    return partial(_same_text, reference)


def _nesting(text: str) -> int:
    if len(text) <= _MAX_NESTING:
        return 0
    return max(accumulate((character in "{([") - (character in "})]") for character in text))


# Comparing each kind


def _same_choice(wanted: Choice, given: str) -> bool:
    chosen = choice(given)
    if chosen is None:
        return _same(given, wanted.text)
    return chosen.letter == wanted.letter and (not chosen.text or not wanted.text or _same(chosen.text, wanted.text))


def _same_quantity(wanted: Quantity, reference: str, lowest_terms: bool, given: str) -> bool:
    given = _DECIMAL_COMMA.sub(r"\1.", given)
    found = Quantity(given) if parse_number(given) else split_quantity(given, expect_unit=bool(wanted.words))
    if found.words and not wanted.words:
        wanted = split_quantity(reference, expect_unit=True)
    a, b = parse_number(found.value), parse_number(wanted.value)
    if not found.agrees_with(wanted):
        return False
    if a and b:
        if a.percent != b.percent and (wanted if a.percent else found).words:  # `50%` is not `50 cm`
            return False
        return (not lowest_terms or a.reduced or not b.reduced) and _same_number(a, b)
    if compact(found.value) == compact(wanted.value):
        return True
    if b and ":" in given:
        return _same_ratio(given.split(":"), reference)
    if number := a or b:
        expression = wanted.value if a else found.value
        if not is_arithmetic(expression) or not re.search(r"[\d\\]", expression):
            return False
        return _symbolic().has_value(expression, _as_fraction(number))
    return is_arithmetic(found.value) and _symbolic().same_expression(found.value, wanted.value)


def _same_number(given: Number, reference: Number) -> bool:
    pairs = [(_as_fraction(given), _as_fraction(reference))]
    # References often leave out the sign, but one below 1 is more likely a proportion: `0.25%` is not 0.25.
    if given.percent != reference.percent and (reference.percent or abs(reference.value) >= 1):
        pairs.append((given, reference))
    return any(a.stands_for(b.value) or b.stands_for(a.value) for a, b in pairs)


def _as_fraction(number: Number) -> Number:
    if not number.percent:
        return number
    return replace(number, value=number.value / 100, decimals=number.decimals + 2, percent=False)


def _same_time(reference: str, given: str) -> bool:
    # `4:30` leaves the half of the day open, and may be a ratio.
    if reference[-1].isdigit() and reference[0] != "0":
        if _same_ratio(reference.split(":"), given):
            return True
        if notations.clock(re.sub(r"(?i) ?[ap]\.? ?m$", "", given)) == notations.clock(reference):
            return True
    return notations.clock(given) == notations.clock(reference)


def _same_ratio(terms: list[str], given: str) -> bool:
    """Term by term: a score of `2:1` is not one of `4:2`. A fraction in lowest terms is the ratio of its two parts."""
    number = parse_number(given)
    if number and number.reduced and re.search(r"/|\\frac", given):
        return [term.strip() for term in terms] == [str(number.value.numerator), str(number.value.denominator)]
    return _in_order(split_outside_brackets(given, r":|\bto\b")[0], [term.strip() for term in terms])


def _ends(text: str) -> list[str] | None:
    found = _RANGE.fullmatch(text)
    return list(found.groups()) if found and parse_number(split_quantity(found[2]).value) else None


def _same_range(reference: str, given: str) -> bool:
    found, wanted = _ends(given), _ends(reference)
    # A leading zero marks a code, such as `555-0123`.
    if found is None or wanted is None or any(re.match(r"0\d", end) for end in found + wanted):
        return compact(given) == compact(reference)
    return _in_order(found, wanted)


def _same_matrix(rows: list[list[str]], given: str) -> bool:
    if found := groups.matrix(given):
        return _in_order(found, rows, _in_order)
    vector = groups.group(given)
    return vector is not None and vector.brackets == "()" and _in_order([[x] for x in vector.items], rows, _in_order)


def _same_intervals(name: str, union: list[Group], given: str) -> bool:
    found = groups.intervals(given)
    if found is None or (name and found[0] and name != found[0]):
        return False
    return _in_any_order(found[1], union, _same_interval)


def _same_interval(given: Group, wanted: Group) -> bool:
    compare = _in_any_order if wanted.brackets == "{}" else _in_order
    return given.brackets == wanted.brackets and compare(given.items, wanted.items)


def _same_group(wanted: Group, reference: str, given: str) -> bool:
    if _same_text(reference, given) or (wanted.brackets and _same_intervals("", [wanted], given)):
        return True
    found = groups.group(re.sub(r"^[A-Z] ?(?=\()", "", given))  # a point may have a name
    if column := groups.matrix(given):
        found = Group("()", [" & ".join(row) for row in column])
    elif found is None:
        is_letters = given.isalpha() and given.isupper()
        found = Group("", list(given) if is_letters else [given])
    brackets = {found.brackets, wanted.brackets}
    # One side may leave out its brackets, unless they may be those of a closed interval.
    optional = {"()", "{}"} if len(wanted.items) == 2 else {"()", "{}", "[]"}
    if len(brackets) > 1 and not ("" in brackets and brackets & optional):
        return False
    names, wanted_names = (
        [item.partition("=")[0].strip() for item in side.items if "=" in item] for side in (found, wanted)
    )
    if _has_or(given) != _has_or(reference) and not all(map(_is_solution, wanted.items)):
        return False
    if not wanted.brackets and not wanted_names:  # `x_1` and `x_2` are two roots
        names = [name.partition("_")[0] for name in names]
    if len(set(names)) > 1 and len(set(wanted_names)) < 2:  # `y = 2, x = 1` is the point (1, 2)
        return _in_order(sorted(found.items), wanted.items)
    if len(set(wanted_names)) > 1:
        return (_in_any_order if len(names) == len(found.items) else _in_order)(found.items, wanted.items)
    unordered = "{}" in brackets or (brackets == {""} and _is_unordered(wanted.items))
    return (_in_any_order if unordered else _in_order)(found.items, wanted.items)


def _is_unordered(items: list[str]) -> bool:
    """Whether a bare list holds solutions or options, and is no sequence or ranking."""
    if all(re.fullmatch("[A-Z]", item) for item in items):
        return items == sorted(items)
    values = [number.value for number in map(parse_number, items) if number]
    if len(values) == len(items) > 2:
        return values in (sorted(set(values)), sorted(set(values), reverse=True))
    return all(map(_is_solution, items))


def _is_solution(item: str) -> bool:
    value = split_quantity(item).value
    return not item.isalpha() and bool("=" in item or parse_number(value) or groups.group(item) or is_arithmetic(value))


def _has_or(text: str) -> bool:
    return " or " in text or "或" in text


def _same_relation(sides: list[str], signs: list[str], given: str) -> bool:
    found, found_signs = groups.relation(given)
    if found_signs != signs:
        return False
    if _in_order(found, sides) or (signs in (["="], ["≠"]) and _in_order(found[::-1], sides)):
        return True
    is_solved = any(map(NAME.fullmatch, sides)) and not all(map(has_variables, sides))
    if is_solved or len(signs) > 1 or not all(map(is_arithmetic, found + sides)):
        return False
    return _symbolic().same_relation(found, sides, ordered=signs[0] in "<≤")


def _same_text(reference: str, given: str) -> bool:
    if compact(with_unit_names(given)) == compact(with_unit_names(reference)):
        return True
    is_options = re.fullmatch("[A-J]{2,}", reference) and list(reference) == sorted(set(reference))
    if is_options and (found := groups.group(given)) and not found.brackets and not _has_or(given):
        return sorted(found.items) == list(reference)
    if short := _YES_OR_NO.fullmatch(given):
        given = short[1]
    # Case tells symbols apart, as in `Co`, `CO` and `AaBb`, but not words.
    words = re.findall(r"(?<![\\\w])[^\W\d_]+(?![\w({])", reference)
    return any(map(_WORD.search, words)) and _folded(given) == _folded(reference)


def _folded(text: str) -> str:
    text = re.sub(r"^(?:[Tt]he|[Aa]n|a) (?!and |or )|(?<=[a-zA-Z]{2})-(?=[a-zA-Z]{2})|(?<=[a-zA-Z]{2})!$", "", text)
    return compact(text.casefold())


def _in_order(given: Sequence[Any], wanted: Sequence[Any], same: Callable[[Any, Any], bool] = _same) -> bool:
    return len(given) == len(wanted) and all(map(same, given, wanted))


def _in_any_order(given: Sequence[Any], wanted: Sequence[Any], same: Callable[[Any, Any], bool] = _same) -> bool:
    if len(given) != len(wanted) or len(wanted) > _MAX_ITEMS:
        return _in_order(given, wanted, same)
    left = list(given)
    for item in wanted:
        index = next((index for index, other in enumerate(left) if same(other, item)), None)
        if index is None:
            return False
        del left[index]
    return True


def _symbolic() -> Any:
    """Loads sympy only once an answer needs it."""
    from mm_rl.rewards import symbolic

    return symbolic
