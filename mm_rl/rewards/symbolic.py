"""Comparing LaTeX expressions with math-verify. Importing this loads sympy."""

import logging
import re
from functools import lru_cache
from typing import Any

import sympy.core.random
from latex2sympy2_extended import NormalizationConfig, normalize_latex
from math_verify import verify
from math_verify.parser import parse_latex_cached

# It warns that its own time-outs are off; the pool's deadline replaces them.
logging.getLogger("math_verify").setLevel(logging.ERROR)

# Its list of units has single letters and would turn `2ab` and `2t` into 2.
_NORMALIZATION = NormalizationConfig(basic_latex=True, units=False, malformed_operators=True, nits=True, boxed="none")
# These commands make a symbol of any text, and sympy writes symbol names into the code that it generates.
_FREE_TEXT = re.compile(r"\\(?:text|mbox|variable)")


def same_expression(given: str, reference: str) -> bool:
    sympy.core.random.seed(0)  # sympy tests some equalities at random points
    wanted, found = _parse(reference), _parse(given)
    if wanted is None or found is None:
        return given.replace(" ", "") == reference.replace(" ", "")
    try:
        return bool(verify(wanted, found, timeout_seconds=None, raise_on_error=True))
    except MemoryError:
        raise
    except Exception:  # sympy raises on pairs that it cannot compare, such as a matrix and a number
        return False


def warm_up() -> None:
    """Runs the imports and parser tables that sympy and ANTLR build on first use."""
    same_expression(r"\frac{\sqrt{12}}{x} + \sin(\pi x)", r"2 \sqrt{3} x^{2}")


@lru_cache(maxsize=4096)
def _parse(text: str) -> Any:
    # Not `math_verify.parse`: its plain-expression route hands text to `eval`, and where a whole
    # answer does not parse it settles for a number inside it.
    latex = normalize_latex(text, _NORMALIZATION)
    if _FREE_TEXT.search(latex):
        return None
    try:
        return parse_latex_cached(latex)
    except MemoryError:
        raise
    except Exception:  # the parser raises bare `Exception` for what is not LaTeX
        return None
