"""Text that another program spoiled on its way into the file: LaTeX without its backslashes, and missing values."""

import re
from collections.abc import Callable

from mm_rl.data.record import CellError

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
    r"|-?(?:NaN|nan|NAN)|NaT|<NA>|NULL|null|\\N"
)
_MAYBE_MISSING = ("NA", "N/A", "n/a", "None")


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


def check_latex(text: str, subject: str) -> None:
    if cause := lost_backslash(text):
        raise CellError(f"{subject} {cause}. Double each backslash.")


def check_not_missing(cell: object, subject: str, typed: bool, warn: Callable[[str], None]) -> None:
    """A file with types has a null of its own, so there such a text may be meant."""
    text = cell.strip() if isinstance(cell, str) else ""
    if _MISSING.fullmatch(text) and not typed:
        raise CellError(
            f"{subject} is {text[:40]}, which marks an error or a missing value. "
            "Fill it in, or remove the row; if this text is meant, save the file as JSONL."
        )
    if _MISSING.fullmatch(text) or (text in _MAYBE_MISSING and not typed):
        warn(f"{subject} is {text[:40]}, which may mark an error or a missing value. It is read as text.")
