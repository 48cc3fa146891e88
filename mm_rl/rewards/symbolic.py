"""Comparing LaTeX expressions with math-verify. Importing this loads sympy."""

import logging
import re
from functools import lru_cache
from itertools import accumulate
from typing import Any

import sympy
import sympy.core.random
from latex2sympy2_extended import NormalizationConfig, normalize_latex
from math_verify import verify
from math_verify.parser import parse_latex_cached

# It warns that its own time-outs are off; the pool's deadline replaces them.
logging.getLogger("math_verify").setLevel(logging.ERROR)

# Its list of units has single letters and would turn `2ab` and `2t` into 2.
_NORMALIZATION = NormalizationConfig(basic_latex=True, units=False, malformed_operators=True, nits=True, boxed="none")
# sympy generates and runs Python code to evaluate a series, and the other commands make a symbol of any text.
_COMPARED_AS_TEXT = re.compile(r"\\(?:sum|prod|text|mbox|variable)")
# The parser reads any integer before any rational as a mixed number, so that 2(3) would be 5.
_IMPLIED_PRODUCT = re.compile(r"((?<![_^\d])\d+|\)) ?(?=\()|(\)) ?(?=\d|\\frac)")
# The parser's time grows steeply with depth, and a model stuck in a loop opens many brackets.
_MAX_NESTING = 10


def same_expression(given: str, reference: str) -> bool:
    sympy.core.random.seed(0)  # sympy tests some equalities at random points
    wanted, found = _parse(reference), _parse(given)
    if wanted is None or found is None:
        return given.replace(" ", "") == reference.replace(" ", "")
    try:
        return verify(wanted, found, timeout_seconds=None, raise_on_error=True) and not _far_apart(found, wanted)
    except MemoryError:
        raise
    except Exception:  # sympy raises on pairs that it cannot compare, such as a matrix and a number
        return False


def warm_up() -> None:
    """Runs the imports and parser tables that sympy and ANTLR build on first use."""
    same_expression(r"\frac{\sqrt{12}}{x} + \sin(\pi x)", r"2 \sqrt{3} x^{2}")


def _far_apart(found: Any, wanted: Any) -> bool:
    """math-verify's tolerances are absolute, so it takes any two tiny numbers for equal."""
    if not all(isinstance(side, sympy.Expr) and side.is_number for side in (found, wanted)):
        return False
    a, b = (abs(side.evalf()) for side in (found, wanted))
    tiny = all(side.is_Float and 0 < side < 0.01 for side in (a, b))
    return tiny and bool(abs(found.evalf() - wanted.evalf()) > 1e-4 * b)


@lru_cache(maxsize=4096)
def _parse(text: str) -> Any:
    # Not `math_verify.parse`: its plain-expression route hands text to `eval`, and where a whole
    # answer does not parse it settles for a number inside it.
    try:
        latex = normalize_latex(text, _NORMALIZATION)
        if _COMPARED_AS_TEXT.search(latex) or _nesting(latex) > _MAX_NESTING:
            return None
        return parse_latex_cached(_IMPLIED_PRODUCT.sub(r"\1\2 \\cdot ", latex))
    except MemoryError:
        raise
    except Exception:  # the parser raises bare `Exception` for what is not LaTeX
        return None


def _nesting(latex: str) -> int:
    return max(accumulate((character in "{([") - (character in "})]") for character in latex), default=0)
