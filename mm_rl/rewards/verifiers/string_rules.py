"""The string rules of DAPO, verl and HelloAgents. They keep their quirks, to compare with published numbers."""

import re
from collections import deque
from dataclasses import replace

from mm_rl.config.settings.reward import RewardSettings
from mm_rl.data.text_cells import last_box
from mm_rl.rewards.cleaning import MAX_ANSWER_LENGTH, clean
from mm_rl.rewards.extraction import answer_text
from mm_rl.rewards.numerals import stands_alone
from mm_rl.rewards.units import split_quantity
from mm_rl.rewards.verifier import RewardInput, VerifierResult, references

_ANSWER_LINE = re.compile(r"answer\s*:\s*([^\n]+)", re.IGNORECASE)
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

_MARKS = ("Final Answer:", "####", "答案是?[:\uff1a]?", "Therefore")
_NUMBER = re.compile(r"-?\d+(?:\.\d+)?")
_FREE_CHARACTERS = 1024


def dapo_answer_line(sample: RewardInput) -> VerifierResult:
    wanted = [_dapo_normalize(text) for text in references(sample.answer)]
    lines = _ANSWER_LINE.findall(sample.response[-300:])
    return VerifierResult.of(bool(lines) and _dapo_normalize(lines[-1]) in wanted, wrong_score=-1.0)


def dapo_exact_box(sample: RewardInput) -> VerifierResult:
    return VerifierResult.of(last_box(sample.response[-100:])[1] in references(sample.answer), wrong_score=-1.0)


def _dapo_normalize(text: str) -> str:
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


def gsm8k_strict(sample: RewardInput) -> VerifierResult:
    return _last_match(r"#### (-?[0-9.,]+)", sample)


def gsm8k_flexible(sample: RewardInput) -> VerifierResult:
    return _last_match(r"(-?[0-9.,]*[0-9][0-9.,]*)", sample)


def _last_match(pattern: str, sample: RewardInput) -> VerifierResult:
    wanted = [text.rpartition("####")[2].strip().replace(",", "") for text in references(sample.answer)]
    text = answer_text(sample)[-300:]
    found = list(re.finditer(pattern, text))
    given = found[-1][1].replace(",", "") if found and stands_alone(text, *found[-1].span(1)) else None
    return VerifierResult.of(given in wanted, pred=given or "")


def accuracy(sample: RewardInput) -> VerifierResult:
    """HelloAgents' accuracy. Its three variants below adjust this score."""
    given = _extract(answer_text(sample))
    correct = any(_same(given, text.rpartition("####")[2]) for text in references(sample.answer))
    return VerifierResult.of(correct, pred=given)


def length_penalty(sample: RewardInput, settings: RewardSettings) -> VerifierResult:
    excess = max(0, len(sample.response) - _FREE_CHARACTERS) / _FREE_CHARACTERS
    return _adjusted(sample, -settings.length_coefficient * excess)


def step_bonus(sample: RewardInput) -> VerifierResult:
    return _adjusted(sample, min(0.1 * sample.response.count("\n"), 0.5))


def step_penalty(sample: RewardInput, settings: RewardSettings) -> VerifierResult:
    return _adjusted(sample, -settings.step_coefficient * sample.response.count("\n"))


def _adjusted(sample: RewardInput, change: float) -> VerifierResult:
    result = accuracy(sample)
    return replace(result, score=max(0.0, float(result.correct) + change))


def _extract(text: str) -> str:
    for mark in _MARKS:
        if found := re.search(rf"{mark}\s*+([^\n]+)", text, re.IGNORECASE):
            return found[1]
    text = text.replace(",", "")
    for last in deque(_NUMBER.finditer(text), maxlen=1):
        return last.group() if stands_alone(text, *last.span()) else ""
    return ""


def _same(given: str, wanted: str) -> bool:
    given, wanted = (re.sub("[,$%]", "", text).strip() for text in (given, wanted))
    quantity = split_quantity(clean(wanted[:MAX_ANSWER_LENGTH]))
    # The first number of an answer such as `3/4` or `5 east` is not the answer.
    if quantity.optional and _NUMBER.fullmatch(quantity.value) and (found := _NUMBER.search(given)):
        return abs(float(found.group()) - float(quantity.value)) < 1e-4 and stands_alone(given, *found.span())
    return given.lower().rstrip(".") == wanted.lower().rstrip(".")
