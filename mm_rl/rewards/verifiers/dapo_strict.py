"""The DAPO paper's string rules, quirks included, for comparing with published numbers."""

import re

from mm_rl.rewards.extraction import last_box
from mm_rl.rewards.grade import RewardInput
from mm_rl.rewards.references import references
from mm_rl.rewards.verifier import VerifierResult

_ANSWER = re.compile(r"answer\s*:\s*([^\n]+)", re.IGNORECASE)
_REPLACED = (
    ("an ", ""), ("a ", ""), (".$", "$"), ("\\$", ""), ("\\ ", ""), (" ", ""), ("mbox", "text"),
    (",\\text{and}", ","), ("\\text{and}", ","), ("\\text{m}", "\\text{}"),
)  # fmt: skip
_DELETED = (
    "square ways integers dollars mph inches hours km units \\ldots sue points feet minutes digits cents degrees cm gm "
    "pounds meters meals edges students childrentickets multiples \\text{s} \\text{.} \\text{\ns} \\text{}^2 "
    '\\text{}^3 \\text{\n} \\text{} \\mathrm{th} ^\\circ ^{\\circ} \\; ,\\! {,} " \\dots'
)
_REWRITTEN = (
    (r"\\text\{(.*?)\}", r"\1"),
    (r"\\textbf\{(.*?)\}", r"\1"),
    (r"\\overline\{(.*?)\}", r"\1"),
    (r"\\boxed\{(.*)\}", r"\1"),
    (r"frac([^{])(.)", r"frac{\1}{\2}"),
    (r"sqrt([^{])", r"sqrt{\1}"),
    (r"\$", ""),
)


def answer_line(attempt: RewardInput) -> VerifierResult:
    wanted = [_normalize(text) for text in references(attempt.answer)]
    lines = _ANSWER.findall(attempt.response[-300:])
    return VerifierResult.of(bool(lines) and _normalize(lines[-1]) in wanted, wrong_score=-1.0)


def exact_box(attempt: RewardInput) -> VerifierResult:
    wanted = references(attempt.answer)
    box = last_box(attempt.response[-100:])
    return VerifierResult.of(box is not None and box.text in wanted, wrong_score=-1.0)


def _normalize(text: str) -> str:
    text = text.rpartition("=")[2]
    for old, new in _REPLACED:
        text = text.replace(old, new)
    for old in _DELETED.split(" "):
        text = text.replace(old, "")
    if span := re.search(r"\$.*?\$", text):
        text = span.group()
    for pattern, new in _REWRITTEN:
        text = re.sub(pattern, new, text)
    if text.replace(",", "").isdigit():
        text = text.replace(",", "")
    return text.strip()
