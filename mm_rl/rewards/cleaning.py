"""Removing what surrounds a short answer's value: markup, currency, degrees and units."""

import re

from mm_rl.rewards.numerals import SCALES, WORDS

MAX_ANSWER_LENGTH = 1000
"""Longer text is no short answer; the bound keeps every pattern below quick."""

_SIGNS = str.maketrans(
    {
        **dict.fromkeys("\u2212\u2013", "-"),
        **dict.fromkeys("€£¥`", ""),
        **{chr(0xFF01 + offset): chr(0x21 + offset) for offset in range(94)},  # full-width ASCII
        "\u00d7": r"\times ", "·": r"\cdot ", "÷": "/", "π": r"\pi ", "∞": r"\infty ", "≤": r"\le ", "≥": r"\ge ",
        "²": "^2", "³": "^3", "½": r"\frac{1}{2}", "¼": r"\frac{1}{4}", "¾": r"\frac{3}{4}", "。": ".", "~": " ",
    }
)  # fmt: skip
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"(?<=[\w)])\*\*(?=[-(\d])", "^"),
        (r"\\?\$|\*\*|(?<!\\)\\[()\[\]!]|\\displaystyle|\\(?:left|right)(?![a-zA-Z])", ""),
        (r"(?<!\\)\\(?:[,;: ]|q?quad)", " "),
        (r"\{,\}", ","),
        (r"\\[dtc]frac", r"\\frac"),
        (r"√ ?(\d+(?:\.\d+)?|[a-z]|\([^()]*\)|\{[^{}]*\})", r"\\sqrt{\1}"),
        (r"(?:\^ ?\{ ?\\circ ?\}|\^ ?\\circ|\\degree|°)(?: ?(?:[CF]|\\(?:text|mathrm)\{ ?[CF]\})$)?", ""),
        # A unit set as text is one whatever its letters, unlike the `m` of `2m`.
        (r"(?<=[\d}]) *\\(?:text|mathrm|mbox) ?\{ *[mgshLNJWVK] *\}(?:\^\{?\d\}?)?\.? *$", ""),
        (r"\\(?:text(?:bf|it|rm|normal)?|math(?:rm|bf|it)|mbox) ?\{([^{}]*)\}", r" \1 "),
        (r"(?<=\d) *(?:percent|per cent)\b", "%"),
        (r"(?<![\\a-zA-Z])pi\b", r"\\pi"),
        (r"\s+", " "),
        (r"(?i)^ ?(?:final )?answer ?:", ""),
    )
]
_LEAD_IN = re.compile(r"(?:[A-Za-z']+ )+?(?:is|are|equals):? (?=.)")
_ROUGHLY = re.compile(r"^(?:(?i:about|approximately) |(?:\\approx|≈|=) ?)")
_BRACKETED_UNIT = re.compile(r"(?<=\d) \(([A-Za-z]{3,}[A-Za-z ]*)\)$")
_SHORT_UNITS = "mm|cm|dm|km|ft|in|yd|mi|mg|kg|lb|oz|ml|mL|hr|sq|cu|ms"
_UNIT = re.compile(
    rf"(?:(?<=[\d}}%)])|(?<=\\pi))(?P<scale> (?:{'|'.join(SCALES)}))?"
    rf"(?P<unit>(?: ?(?:{_SHORT_UNITS})| [A-Za-z]{{3,}}+| m(?= ?/|$))(?:[ ./'-]+[A-Za-z]++)*+(?: ?\^ ?\{{?[23]\}}?)?"
    r"| ?(?![\u4e00-\u9fff]*[十百千万亿半或])[\u4e00-\u9fff]{1,4})$"
)
# Words that change the value before them, or hedge it.
_NOT_UNITS = {*WORDS, *SCALES, "or", "not", "plus", "minus", "squared", "cubed", "factorial", "root", "sqrt", "half"}
_NOT_UNITS |= {"dozen", "thirds", "fourths", "fifths", "tenths", "sin", "cos", "tan", "log", "ln", "exp", "than"}
_NOT_UNITS |= {"alpha", "beta", "gamma", "delta", "theta", "lambda", "omega", "phi", "abc", "xyz"}


def clean(text: str) -> str:
    """The answer without markup, currency signs, degree signs and a closing full stop."""
    text = text.translate(_SIGNS)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return text.lstrip(" *\"'").rstrip(' *".,;')


def bare_value(text: str) -> str:
    """A cleaned answer without the words around its value: `18` for `The cost is 18 dollars a day`."""
    if lead_in := _LEAD_IN.match(text):
        text = text[lead_in.end() :]
    text = _BRACKETED_UNIT.sub(r" \1", _ROUGHLY.sub("", text))
    unit = _UNIT.search(text)
    if unit and _NOT_UNITS.isdisjoint(re.findall("[a-z]+", unit["unit"].lower())):
        return text[: unit.start("unit")]
    return text
