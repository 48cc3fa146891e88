"""The reference answer in a cell that may hold the working too."""

import re
from collections.abc import Callable

from mm_rl.data.damage import check_latex

# GSM8K's last line. MetaMathQA repeats the result below it.
_MARKED = re.compile(r"(?<!#)####(?!#)\s*+(?P<result>[^\n#]{1,200})(?:\n\s*+The answer is[^\n]{1,200})?\Z")
_MARKED_EARLIER = re.compile(r"^#### *\$?-?\d[\d,./]*$", re.MULTILINE)
_NUMBER = re.compile(r"(?P<sign>-?)(?:\\?\$|[€£¥₹])? ?(?P<digits>-?(?:\d+(?:,\d{2,3})*,\d{3}|\d*)(?:\.\d+)?)")
_MAYBE_HEADING = re.compile(r"(?!(?:yes|no|true|false)\Z)[^\W\d_]{2}(?:[^\W\d_]|[ :'-])*", re.IGNORECASE)
_BRACES = re.compile(r"\\.|[{}]")


def final_answer(cell: str, column: str, is_solution: bool, warn: Callable[[str], None]) -> str:
    text = cell.strip()
    marked = _MARKED.search(text)
    result = _bare(marked["result"]) if marked else ""
    if (number := _NUMBER.fullmatch(result)) and number["digits"].strip("-"):
        return number["sign"] + number["digits"].replace(",", "")
    answer = _result_of_solution(text) if is_solution else text
    if answer == text and result and not _MAYBE_HEADING.fullmatch(result):
        answer = result
    elif answer == text and (marked or _MARKED_EARLIER.search(text)):
        warn(
            f"the whole of column {column} is the answer, since its #### line may be a heading. "
            "If that line is the result, give it in a column of its own."
        )
    # Stripping takes off a control character that stood for the answer's first backslash.
    start = cell.rfind(answer)
    check_latex(cell[max(start - 1, 0) : start + len(answer)], f"the answer (column {column})")
    return answer


def working(text: str) -> str:
    """A solution without the last line that gives its result."""
    marked = _MARKED.search(text := text.strip())
    return text[: marked.start()].strip() if marked and not _MAYBE_HEADING.fullmatch(_bare(marked["result"])) else text


def _bare(result: str) -> str:
    result = result.strip()
    if not result.endswith(".."):
        result = result.removesuffix(".").removesuffix("。")
    for mark in ("**", "$"):
        if result.startswith(mark) and result.endswith(mark) and result.count(mark) == 2:
            result = result[len(mark) : -len(mark)]
    return result.strip()


def _result_of_solution(text: str) -> str:
    """A `solution` may be the bare answer, or the working that leads to it."""
    if "<answer>" in text and text.endswith("</answer>"):
        text = text.removesuffix("</answer>").rpartition("<answer>")[2].strip()
    _, box, rest = text.rpartition("\\boxed{")
    depth = 1
    for brace in _BRACES.finditer(rest if box else ""):
        depth += {"{": 1, "}": -1}.get(brace.group(), 0)
        if not depth:
            return rest[: brace.start()].strip()
    return text
