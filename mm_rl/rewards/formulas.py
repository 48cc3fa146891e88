"""Telling arithmetic and names of unknowns from other text, without loading sympy."""

import re
from functools import lru_cache

from mm_rl.rewards.cleaning import GREEK
from mm_rl.rewards.units import split_quantity

_FUNCTIONS = "frac|sqrt|binom|cdot|times|div|infty|(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?|log|ln|exp|[lr]floor|[lr]ceil"
_GREEK = rf"\\(?:var)?(?i:{'|'.join(GREEK)})(?![a-zA-Z])"
# Series are not among the commands, as sympy generates and runs Python code to evaluate one.
_COMMAND = re.compile(rf"\\(?:{_FUNCTIONS})(?![a-zA-Z])|{_GREEK}")
_NOT_ARITHMETIC = re.compile(
    r"[^a-zA-Z0-9 .+*/^_!|°(){}\[\]#-]|\.(?!\d)|\.\d+\.|!!"
    r"|(?<![_^])\d [\d.]|\d ?_|° ?\d|[a-zA-Z] ?\d|(?<![\d.])0\d"  # `1 2`, `52_8`, `30°15`, `H2O`, `1 in 6`, `03`
    r"|^\(?[\d./]+ ?([A-Za-z]*)°?(?: ?- ?[\d./]+ ?\1°?)+\)?$"  # ranges: `2-5`, `1/4-1/2`, `10k-20k`
    r"|^\d+(?:/\d+){2,}$|^\(\d+\) ?\d+-\d+$"  # dates and phone numbers
    r"|^[A-Za-z]+-\d{2,}$|^[A-Z](?:-[A-Z]){2,}$|^(?=(?:.*[A-Z]){2})[A-Za-z\d_{}() ]+$"  # codes, paths and formulas
    r"|(?<![a-zA-Z_{])(?!abc)(?=[a-zA-Z]*[aeiou])(?:[a-zA-Z]{4}|[A-Za-z][a-z]{2}(?= |$))"  # words
    r"|(?:^| )(?:is|in|of|to|on|or|no|it|up)(?: |$)"
)
_CHEMICAL = re.compile(r"(?:(?:[A-Z][a-z]?|[()])(?:_\d|_\{\d+\})?){2,}")
_PRODUCT_OF_LETTERS = re.compile(r"[a-zA-Z]|abc?|[b-df-hj-np-tv-z]{2,3}|xyz?|[a-z][A-Z]")
NAME = re.compile(
    rf"(?:m ?)?(?:\\angle|\\triangle|\\Delta)? ?"
    rf"(?:[A-Za-z]+(?: [A-Za-z]{{2,}})*|{_GREEK}|\\overline ?\{{\w+\}}|(?<=angle )\d)"
    r" ?'?(?:_ ?(?:\w+|\{[^{}]*\}))?(?:\^\{-1\})?(?: ?\([^()]*\))?|\([a-z](?:, ?[a-z])+\)"
)


@lru_cache(maxsize=4096)
def is_arithmetic(text: str) -> bool:
    """Whether cleaned text is one expression, made only of numbers, variables and known operations."""
    if text.isalpha():  # as products of letters, `listen` would equal `silent`
        return bool(_PRODUCT_OF_LETTERS.fullmatch(text))
    return bool(text) and not _NOT_ARITHMETIC.search(_COMMAND.sub("#", text.replace("#", "?")))


def has_variables(text: str) -> bool:
    return bool(re.search(r"(?<![\\a-zA-Z])[a-df-hj-zA-Z]", split_quantity(text).value))


def is_name(text: str) -> bool:
    """Whether it can name what was asked for, as `AB` and `m + n` can, and `2x` cannot."""
    if NAME.fullmatch(text):
        return not re.search(r"\b(?:not|or|if)\b", text) and text != r"\pi"
    return bool(re.search(r"(?<![\\a-z])[a-zA-Z]|\\theta|\\alpha", text)) and not re.search(r"[\d,<>≤≥≠!]|\bor\b", text)


def compact(text: str) -> str:
    """Without the spaces and braces that make no difference in LaTeX."""
    text = re.sub(r"(?<!\d) | (?!\d)", "", text)
    if _CHEMICAL.fullmatch(text):
        return re.sub("[_{}]", "", text)
    return re.sub(r"([_^])\{(\w)\}", r"\1\2", text) if "{" in text else text
