"""Rewriting a short answer in one notation, without its markup. Nothing that carries meaning is removed."""

import re
import unicodedata
from collections.abc import Callable
from functools import lru_cache

from mm_rl.data.text_cells import closing_brace
from mm_rl.rewards.units import LETTER_UNITS

MAX_ANSWER_LENGTH = 1000
"""Longer text is no short answer; the bound keeps every pattern below quick."""

_GREEK = "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi omicron pi rho varsigma sigma tau"
GREEK = f"{_GREEK} upsilon phi chi psi omega".split()
_FRACTIONS = "¼½¾⅐⅑⅒⅓⅔⅕⅖⅗⅘⅙⅚⅛⅜⅝⅞"
_SIGNS = str.maketrans(
    {
        **dict.fromkeys("\u2212\u2013\u2010\u2011", "-"),
        **dict.fromkeys("`✅✓✔☑🎉🎯👍👉😊🙂⭐🌟✨🔥💡🚀💯∎\ufe0f\u200b", ""),
        **{chr(0xFF01 + offset): chr(0x21 + offset) for offset in range(94)},  # full-width ASCII
        **{chr(0x3B1 + offset): f"\\{name} " for offset, name in enumerate(GREEK)},
        **{sign: r"\frac{" + unicodedata.normalize("NFKC", sign).replace("\u2044", "}{") + "}"
           for sign in _FRACTIONS},
        "\u00d7": r"\times ", "·": r"\cdot ", "⋅": r"\cdot ", "÷": "/", "\u2044": "/", "∞": r"\infty ",
        "±": r"\pm ", "∈": r"\in ", "\u222a": r"\cup ", "∅": r"\emptyset ", "\u211d": r"\mathbb{R}",
        "∠": r"\angle ", "△": r"\triangle ", "Δ": r"\Delta ", "Ω": r"\Omega ", "µ": r"\mu ", "\u2236": ":",
        "⟨": r"\langle ", "⟩": r"\rangle ", "º": "°", "℃": "°C", "℉": "°F", "。": ".", "￥": "¥", "\u2019": "'",
        "“": '"', "”": '"', "⩽": "≤", "⩾": "≥",
    }
)  # fmt: skip
_STYLE = re.compile(
    r"\\(?:(?P<upright>text(?:rm|normal)?|mathrm|mbox)|text(?:bf|it|tt|sf|sc|sl|up)|math(?:bf|it|tt|sf)|boldsymbol|bold|bm"
    r"|pmb|emph|underline|boxed|fbox|ce|(?:textcolor|colorbox|color)(?:\[\w+\])? ?\{[^{}]*\}) *\{"
    r"|\{ *\\(?:bf|it|rm|tt|color ?\{\w*\})(?![a-zA-Z])"
)
_RELATIONS = {"le": "≤", "ge": "≥", "ne": "≠", "lt": "<", "gt": ">", "approx": "≈"}
_FUNCTIONS = "pi|sqrt|(?:arc)?(?:sin|cos|tan)|cot|ln|log|exp"
_VERBS = "is|are|was|were|be|has|have|had|made|paid|spent|(?:equal|make|need|earn|cost|pay|spend|take|get|weigh)s?"
_LEAD_IN = re.compile(
    rf"(?:[A-Za-z']+,? )+?(?:{_VERBS})(?: equal to| a total of)?:? (?=.)"
    r"(?![a-zA-Z' ]*\b(?:is|are|was|be) )|答案[是为]?:? ?"
)
_DENIAL = re.compile(
    r"(?i)\b(?:(?:can)?not|no|none|nothing|never|n?either|wrong|incorrect|impossible|false|if|unless|or|maybe|may|might|could"
    r"|half|twice|than)\b|n't"
)
_ROUGHLY = re.compile(r"^(?:(?i:about|approximately|approx\.?|exactly) |[≈=] ?)")
_ALREADY_CLEAN = re.compile(r"-?[0-9]+(?:[./][0-9]+)?|[A-Z]")


def _script(mark: str) -> Callable[[re.Match[str]], str]:
    return lambda found: mark + "{" + unicodedata.normalize("NFKC", found.group()).replace("\u2212", "-") + "}"


_RULES: list[tuple[str, str | Callable[[re.Match[str]], str]]] = [
    (r"(?<=[\w)])\*\*(?=[-(\d])", "^"),
    # `{,}` is a decimal comma unless it can separate thousands, or items in brackets.
    (r"^([^(\[{]*?)(?<![\d.])(?:(0)\{,\}|(\d+)\{,\}(?!\d{3}(?!\d)))(?=\d++(?!\{,\}|[.,]\d))", r"\1\2\3."),
    (r"(?<=\d)(?<!\b0)(?:\{,\}|,\\! ?)(?=\d{3}(?!\d))", ""),
    # A dollar sign is a currency if it is escaped, or if no second one makes it a math delimiter.
    (r"\\\$|^([^$]*)(?<!\\)\$(?= ?-?[\d.][^$]*$)", "\\1\uff04"),
    (r"\$|\*\*|(?<!\\)\\[()\[\]!]|\\(?:(?:display|text)style|left|right|[bB]igg?[lr]?)(?![a-zA-Z])", ""),
    (r"\\(?:bf|it|rm|tt|[lL]arge|LARGE|[hH]uge|small|checkmark|blacksquare)(?![a-zA-Z])|\\color ?\{\w*\}", ""),
    (r"\\(?:mathbf|mathrm|boldsymbol|textbf) |\\hspace\{[^{}]*\}", " "),
    (r"</?(?:b|i|u|strong|em)>|^ *__?(?=[^_]+__?\.? *$)|(?<=[^_])__?(?=\.? *$)", ""),
    (r"(?<!\\)\\(?:[,;: ]|q?quad)|(?<!~)~(?!~)", " "),
    (r"\s+", " "),
    ("\uff04", "$"),
    (r"\{,\}", ","),
    (r"\\%|(?<=[\d}]) ?(?:percent|per cent)\b", "%"),
    (r"([⁰¹²³⁴-⁹]+)/([₀-₉]+)", lambda found: unicodedata.normalize("NFKC", rf"\frac{{{found[1]}}}{{{found[2]}}}")),
    (r"[⁺⁻⁰¹²³⁴-⁹ⁿ]+", _script("^")),
    (r"[₀-₉]+", _script("_")),
    (r"\\(?:[dtcs]|nice)(frac|binom)", r"\\\1"),
    (r"(?:\{|^)([^{}]+)\\over(?![a-z])([^{}]+)(?:\}|$)", r"\\frac{\1}{\2}"),
    (r"(?:\{|^)([^{}]+)\\choose([^{}]+)(?:\}|$)", r"\\binom{\1}{\2}"),
    (r"\\dot ?\{(\d)\}(\d*)\\dot ?\{(\d)\}", r"\\overline{\1\2\3}"),
    (r"(?:\d\u0305)+", lambda found: r"\overline{" + found.group()[::2] + "}"),
    (r"^(-?\d+\.\d*)\((\d+)\)", r"\1\\overline{\2}"),
    (r"\\frac ?(\d|\{[^{}]*\}) ?(\d)", r"\\frac\1{\2}"),
    (r"\\frac ?(\d)", r"\\frac{\1}"),
    (r"√ ?(\d+(?:\.\d+)?|[a-z]|\([^()]*\)|\{[^{}]*\})", r"\\sqrt{\1}"),
    (r"∛ ?(\d+|[a-z])", r"\\sqrt[3]{\1}"),
    (r" ?(?:(?:\{\})?\^ ?\{ ?(?:\\circ|°) ?\}|\^ ?\\circ|\\(?:text)?degree)", "°"),
    (r"\\(le|ge|ne|lt|gt|approx)(?:q|qslant)?(?![a-zA-Z])", lambda found: _RELATIONS[found[1]]),
    ("<=", "≤"),
    (">=", "≥"),
    (r"(?<=\d) ?\^ ?\{ ?(st|nd|rd|th) ?\}", r"\1"),
    (r"^ ?\{([^{},]+)\} ?$", r"\1"),
    (r"(\\?(?:sin|cos|tan) ?\(?[\d.]+) deg(?:rees?)?\b", r"\1°"),
    (r"\\varnothing", r"\\emptyset"),
    (rf"(?:\\operatorname ?\{{({_FUNCTIONS})\}}|(?<![\\a-zA-Z])({_FUNCTIONS})(?![a-zA-Z]))", r"\\\1\2"),
    (r"(?i)(?<![\\a-z])inf(?:inity)?\b", r"\\infty"),
    (r"(?i)^ ?(?:the )?(?:final )?answer(?: ?:| is(?::| (?=.)))", ""),
]
_REWRITES = [(re.compile(pattern), replacement) for pattern, replacement in _RULES]


@lru_cache(maxsize=4096)
def clean(text: str) -> str:
    """The answer without type faces, math delimiters, quotes, check marks and a closing full stop."""
    if _ALREADY_CLEAN.fullmatch(text := text.strip()):
        return text
    text = _unstyled(text.translate(_SIGNS))
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    text = text.lstrip(' *"').rstrip(' *",;')
    if not text.endswith(".."):  # `0.333...` is not 0.333
        text = text.rstrip(' *".')
    return text[1:-1] if len(text) > 2 and text[0] == text[-1] == "'" else text


def without_lead_in(text: str) -> str:
    """A cleaned answer without the words that introduce it: `18` for `The cost is about 18`."""
    lead_in = _LEAD_IN.match(text)
    if lead_in and not _DENIAL.search(lead_in.group()):
        text = text[lead_in.end() :]
    return _ROUGHLY.sub("", text)


def _unstyled(text: str) -> str:
    while (style := _STYLE.search(text)) and (end := closing_brace(text, style.end())) is not None:
        before, content = text[: style.start()], text[style.end() : end]
        # An upright letter after a value is a unit, unlike the `m` of `2m`.
        if style["upright"] and content.strip(" ~") in LETTER_UNITS and re.search(r"(?:[\d}]|\\pi)[ ~\\,;]*$", before):
            is_element = content.isupper() and re.search(r"_\{?\d+\}?$", before)
            content = content if is_element else " " + LETTER_UNITS[content.strip(" ~")]
        elif "\\times" in text and re.fullmatch("[a-z]", content) and re.search("bf|bm|bold", style.group()):
            content = rf"\vec{{{content}}}"  # a cross product does not commute
        text = f"{before} {content} {text[end + 1 :]}"
    return text
