"""Comparing arithmetic and algebra with sympy. Importing this loads sympy."""

import logging
import re
from collections.abc import Callable
from fractions import Fraction
from functools import lru_cache, wraps
from typing import Any

import sympy
import sympy.core.random
from latex2sympy2_extended import NormalizationConfig, latex2sympy, normalize_latex
from latex2sympy2_extended.latex2sympy2 import ConversionConfig
from math_verify import verify

from mm_rl.rewards.numerals import Number
from mm_rl.rewards.units import TRIGONOMETRY

# It warns that its own time-outs are off; the pool's deadline replaces them.
logging.getLogger("math_verify").setLevel(logging.ERROR)

_NORMALIZATION = NormalizationConfig(basic_latex=False, units=False, malformed_operators=True, nits=False, boxed="none")
# The parser would fold `R` into `r`, and read any integer before any rational as a mixed number.
_CONVERSION = ConversionConfig(lowercase_symbols=False, interpret_as_mixed_fractions=False)
_DEGREES = re.compile(r"(\d+(?:\.\d+)?) ?°")
_SEGMENT = re.compile("(?<![A-Za-z])[A-Z]{2}(?![A-Za-z_])")
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        ("°", ""),
        (r"^\+", ""),
        (r"\\sqrt ?(\d+)", r"\\sqrt{\1}"),
        (r"\\sqrt\[([3579])\]\{ ?-([\d.]+) ?\}", r"(-\\sqrt[\1]{\2})"),  # sympy takes the complex root
        (r"\\sqrt ?\(([^()]*)\)", r"\\sqrt{\1}"),
        (r"\^ ?(-?\d+(?:\.\d+)?)|\^ ?\(([^()]*)\)", r"^{\1\2}"),
        (r"(?<![\d.^_])(\d+) ?(\\frac ?\{ ?\d+ ?\} ?\{ ?\d+ ?\})", r"(\1+\2)"),
        # A letter before a bracket is a factor, but for the usual names of functions.
        (r"((?<![_\d])\d+|\)|(?<![\\a-zA-Z])[a-eh-zA-Z]+|\\pi) ?(?=\()|(\)) ?(?=\d|\\frac)", r"\1\2 \\cdot "),
    )
]
# The parser takes these for a differential, an exponent, constants and a function.
_RESERVED = re.compile(r"\\[gG]amma|\\[a-zA-Z]+|_ ?(?:\{[^{}]*\}|\w)|[dEI](?! ?_)")
_SPARE_NAMES = {name: f" z_{{{9000 + index}}} " for index, name in enumerate(("d", "E", "I", r"\gamma", r"\Gamma"))}
_DIGITS = 30


def _false_on_error(compare: Callable[..., bool]) -> Callable[..., bool]:
    @wraps(compare)
    def guarded(*arguments: Any, **options: Any) -> bool:
        sympy.core.random.seed(0)  # sympy tests some equalities at random points
        try:
            return bool(compare(*arguments, **options))
        except MemoryError:
            raise
        except Exception:  # the parser raises bare `Exception` for what is not LaTeX, and sympy raises many kinds
            return False

    return guarded


@_false_on_error
def same_expression(given: str, reference: str) -> bool:
    return _equal(_parse(given), _parse(reference))


@_false_on_error
def has_value(expression: str, number: Number, *, tolerance: Fraction = Fraction(0)) -> bool:
    """Whether the expression equals the number, rounds to it, or is within `tolerance` of it."""
    parsed = _parse(expression)
    if not number.is_rounded and not tolerance:
        return _equal(parsed, sympy.Rational(number.value))
    value = Fraction(float(parsed)) if tolerance else Fraction(*sympy.Rational(parsed.evalf(_DIGITS)).as_numer_denom())
    return abs(value - number.value) <= tolerance or number.stands_for(value)


@_false_on_error
def same_relation(given: list[str], reference: list[str], *, ordered: bool) -> bool:
    """Whether two pairs of sides differ by a constant factor, which must be positive for an inequality."""
    found, wanted = (_parse(left) - _parse(right) for left, right in (given, reference))
    if not wanted.free_symbols or found.free_symbols != wanted.free_symbols:
        return False
    factor = sympy.simplify(found / wanted)
    return factor.is_number and (factor.is_positive if ordered else factor.is_nonzero)


def warm_up() -> None:
    """Runs the imports and parser tables that sympy and ANTLR build on first use."""
    same_expression(r"\frac{\sqrt{12}}{x} + \sin(\pi x)", r"2 \sqrt{3} x^{2}")
    same_expression(r"(x+1)^2", r"x^2 + 2x + 1")


def _equal(found: Any, wanted: Any) -> bool:
    if found.has(sympy.nan, sympy.zoo) or wanted.has(sympy.nan, sympy.zoo):
        return False
    if found == wanted:
        return True
    # One point tells most expressions apart, and relatively: math-verify takes any two tiny numbers for equal.
    symbols = sorted(found.free_symbols | wanted.free_symbols, key=str)
    point = {symbol: sympy.Float(0.37 + 0.29 * index, _DIGITS) for index, symbol in enumerate(symbols)}
    a, b = (side.xreplace(point).evalf(_DIGITS, chop=1e-100) for side in (found, wanted))
    if a.is_finite and b.is_finite and abs(a - b) > 1e-20 * (abs(b) if a and b else 1):
        return False
    if (a == 0) != (b == 0) and not symbols:
        return sympy.simplify(found - wanted) == 0
    return verify(sympy.Integer(0), sympy.simplify(found - wanted), timeout_seconds=None, raise_on_error=True)


@lru_cache(maxsize=4096)
def _parse(text: str) -> Any:
    # Not `math_verify.parse`: its plain-expression route hands text to `eval`, and where a whole
    # answer does not parse it settles for a number inside it.
    if TRIGONOMETRY.search(text):
        text = _DEGREES.sub(r"(\\frac{\1 \\pi}{180})", text)
    if len(_SEGMENT.findall(text)) > 1 and not re.search("[A-Za-z]", re.sub(r"\\[a-z]+", "", _SEGMENT.sub("", text))):
        # In `\frac{AB}{AC}` each pair is one length, and the `A` does not cancel.
        text = _SEGMENT.sub(lambda pair: " z_{" + "".join(str(ord(end)) for end in sorted(pair.group())) + "} ", text)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    latex = _RESERVED.sub(
        lambda found: _SPARE_NAMES.get(found.group(), found.group()), normalize_latex(text, _NORMALIZATION)
    )
    parsed = latex2sympy(latex, is_real=True, normalization_config=None, conversion_config=_CONVERSION)
    if not isinstance(parsed, sympy.Expr):
        raise TypeError(f"{text!r} is not one value")
    exact = {decimal: sympy.Rational(str(decimal)) for decimal in parsed.atoms(sympy.Float)}
    imaginary = {symbol: sympy.I for symbol in parsed.free_symbols if symbol.name == "i"}
    return parsed.xreplace(exact | imaginary).doit()
