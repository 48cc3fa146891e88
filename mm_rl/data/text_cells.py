"""Reading a text cell: its final answer, and damage that an export caused (lost backslashes, missing values)."""

import re
from collections import deque
from typing import Any

from mm_rl.data.record import CellError, Record, Warn, structured

_ESCAPES = {"\a": "a", "\b": "b", "\f": "f", "\n": "n", "\r": "r", "\t": "t", "\v": "v"}
# A control character and the rest of a LaTeX command, which is no word.
_COMMAND = re.compile(
    r"[\a\b][A-Za-z]+"
    r"|\f(?:rac|orall|lat|rown|box|ootnote)(?![a-z])"
    r"|\v(?:ec|ar[a-z]+|dots|ee|ert|dash|space)(?![a-z])"
    r"|\r(?:ight(?:arrow|leftharpoons)?|ho|angle|floor|ceil|vert|brace|m)(?![a-z])"
    r"|\t(?:imes|heta|riangle[a-z]*|ilde|frac|binom|herefore|ext(?:bf|it|rm|tt|sf|style|color|degree|circled|superscript))(?![a-z])"
    r"|\t(?:ext|ag)(?= ?\{)"
    r"|\n(?:abla|otin|exists|subseteq|parallel(?= *[A-Z]{2}\b)|ewline|onumber)(?![a-z])"
)
# The rest of these may begin a line or a table's cell, so they count only in the midst of a formula.
_SHORT_COMMAND = re.compile(
    r"(?:(?<=[ (={$])|\A)\t(?:anh?|o|au|op)(?![a-z])"
    r"|(?<=[\w)}])\t(?:anh?|o)(?= ?[(^\d]| [a-zA-Z]\b)"
    r"|(?:(?<=[\w)}|] )|(?<=[\w)}|])|\A)\n(?:eq|leq|geq)(?= ?-?\w)(?![a-z]| ?\w+ ?[:=)])"
    r"|(?<=[\w)}|] )\ne(?= -?\w)|\A\n(?:u|eg)\Z"
)
_INLINE_MATH = re.compile(r"(?<![$\w])\$(?![$\d]|\s\s)[^$]{0,200}(?<!\s)\$(?![$\d])")
_COMMAND_IN_MATH = re.compile(r"\n(?:eq?|eg|u|ot|i|mid)(?![a-z).:])|\t(?:anh?|o|au|op)(?![a-z])")

# Excel's errors in any language, LibreOffice's, a column too narrow, and the nulls of pandas and databases.
_MISSING = re.compile(
    r"#[¡¿]?[A-ZÀ-ÞА-Я][A-ZÀ-ÞА-Я/0_.]+[!?]|#(?:N/[ABD]|NA|NV|Н/Д|GETTING_DATA)|Err:\d{3}|#{5,}"  # noqa: RUF001
    r"|-?(?:NaN|nan|NAN)|NaT|<NA>|NULL|null|\\N|\[object Object\]"
)
_MAYBE_MISSING = ("NA", "N/A", "n/a", "None")

# GSM8K's last line. MetaMathQA repeats the result below it.
_MARKED = re.compile(r"(?<!#)####(?!#)\s*+(?P<result>[^\n#]{1,200})(?:\n\s*+The answer is[^\n]{1,200})?\Z")
_MARKED_EARLIER = re.compile(r"^#### *\$?-?\d[\d,./]*$", re.MULTILINE)
_NUMBER = re.compile(r"(?P<sign>-?)(?:\\?\$|[€£¥₹])? ?(?P<digits>-?(?:[1-9]\d*(?:,\d{2,3})*,\d{3}|\d*)(?:\.\d+)?)")
_MAYBE_HEADING = re.compile(r"(?!(?:yes|no|true|false)\Z)[^\W\d_]{2}(?:[^\W\d_]|[ :'-])*", re.IGNORECASE)
_WHOLE_FLOAT = re.compile(r"-?(0|[1-9]\d{0,14})\.0")
_BOX_JOINT = re.compile(r"(?<=\})(?:[\s$]|\\[()])*+(,? ?(?:and|or)|,)(?:[\s$]|\\[()])*+\Z")
BOX = re.compile(r"\\boxed\s*\{")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)


def lost_backslash(text: str) -> str | None:
    r"""Why the text is spoiled, if a string escape took the start of a LaTeX command, as `\t` does of `\times`."""
    found = _COMMAND.search(text)
    # Whoever wrote one backslash rightly wrote the short commands rightly too.
    if not found and "\\" not in text:
        in_math = (_COMMAND_IN_MATH.search(formula) for formula in _INLINE_MATH.findall(text))
        found = _SHORT_COMMAND.search(text) or next(filter(None, in_math), None)
    if not found:
        return None
    escape = "\\" + _ESCAPES[found[0][0]]
    return f"has a control character where {escape}{found[0][1:20]} was meant, since {escape} was read as an escape"


def check_latex(value: Any, subject: str) -> None:
    if isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            check_latex(item, subject)
    elif isinstance(value, str) and (cause := lost_backslash(value)):
        raise CellError(f"{subject} {cause}. Double each backslash.")


def check_not_missing(cell: object, subject: str, typed: bool, warn: Warn) -> None:
    """Refuses a missing-value mark in CSV. A typed file has a null of its own, so there the mark is a warning."""
    text = cell.strip() if isinstance(cell, str) else ""
    if _MISSING.fullmatch(text) and not typed:
        raise CellError(
            f"{subject} is {text[:40]}, which marks an error or a missing value. "
            "Fill it in, or remove the row; if this text is meant, save the file as JSONL."
        )
    if _MISSING.fullmatch(text) or (text in _MAYBE_MISSING and not typed):
        warn(f"{subject} is {text[:40]}, which may mark an error or a missing value. It is read as text.")


def answer_cell(record: Record, column: str) -> Any:
    """The answer, with the type that it lost in a CSV file. A list of numbers stays text: it may be an interval."""
    cell = record.get(column)
    if record.typed:
        return cell
    value = structured(cell)
    is_alternatives = isinstance(value, list) and all(isinstance(item, str | dict) for item in value)
    if value and (is_alternatives or isinstance(value, dict)):
        return value
    return float(cell) if _WHOLE_FLOAT.fullmatch(str(cell)) else cell


def final_answer(cell: str, column: str, is_solution: bool, warn: Warn) -> str:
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
    """The answer in a `solution` cell, which may be the bare answer or the working that leads to it."""
    if "<answer>" in text and text.endswith("</answer>"):
        text = text.removesuffix("</answer>").rpartition("<answer>")[2].strip()
    before, answer = last_box(text)
    # `\boxed{1} and \boxed{2}` is one answer with two values.
    while joint := _BOX_JOINT.search(before, max(0, len(before) - 40)):
        rest, earlier = last_box(before)
        if not before.endswith(f"\\boxed{{{earlier}}}", 0, joint.start()):
            break
        before, answer = rest, f"{earlier} {joint[1]} {answer}".replace(" ,", ",")
    return text if answer is None else answer.strip()


def last_box(text: str) -> tuple[str, str | None]:
    """The text before the last box, and the box's content; None if that box never closes."""
    for opening in deque(BOX.finditer(text), maxlen=1):
        if (end := closing_brace(text, opening.end())) is not None:
            return text[: opening.start()], text[opening.end() : end]
    return "", None


def closing_brace(text: str, start: int) -> int | None:
    """Where the brace that is open at `start` closes."""
    depth = 1
    for brace in _BRACE.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace.group(), 0)
        if depth == 0:
            return brace.start()
    return None
