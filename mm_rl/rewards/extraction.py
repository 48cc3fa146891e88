"""Finding the final answer in a response. Every scan is linear in the length of the text."""

import re
from collections import deque
from typing import NamedTuple

from mm_rl.data.text_cells import BOX, closing_brace
from mm_rl.rewards.verifier import RewardInput

_SPACE = r"[\s$]|\\[()\[\] ,;]|\\q?quad|\\text\{"
_BETWEEN_BOXES = re.compile(rf"(?:{_SPACE})*+(,? ?(?:or|and)|,)(?:{_SPACE}|\}}|[a-z] ?=)*+")
_ANSWER_MARK = re.compile(r"answer[*_]{0,3}\s*[:\uff1a]", re.IGNORECASE)
# What may precede `answer:` in its clause if it is a label, as in `So the final answer:`, and not prose.
_LABEL = re.compile(
    r"(?:\A|[^\w\s*#'-]|\n|\d)(?:[\s*_#-]|(?:the|my|our|final|correct(?:ed)?|right|so|thus|hence|therefore|is)\b)*+\Z",
    re.IGNORECASE,
)
# Skips the end of a bold mark, and the opening of display math that has a line of its own.
_ANSWER_TEXT = re.compile(r"(?:[\s*]|\$\$|\\\[)*+([^\n]+)")
_THINK_TAG = re.compile(r"(</?think>)")
_SPECIAL_TOKEN = re.compile(r"<[|\uff5c][^<>]*[|\uff5c]>|</s>")
_LOOK_BACK = 16
"""How many of the last boxes, or of the last answer marks, are read."""


class Found(NamedTuple):
    text: str
    position: int


def boxed_answer(text: str) -> Found | None:
    r"""The last box, with the boxes that a comma, `and` or `or` joins to it: `3 or 4` for `\boxed{3} or \boxed{4}`."""
    openings = deque(BOX.finditer(text), maxlen=_LOOK_BACK)
    if not openings or (position := closing_brace(text, openings[-1].end())) is None:
        return None
    later = openings.pop()
    answer = text[later.end() : position]
    for opening in reversed(openings):
        end = closing_brace(text[opening.end() : later.start()], 0)
        joint = None if end is None else _BETWEEN_BOXES.fullmatch(text, opening.end() + end + 1, later.start())
        if joint is None:
            break
        answer, later = f"{text[opening.end() : joint.start() - 1]} {joint[1]} {answer}", opening
    return Found(answer, position)


def final_answer(text: str) -> str | None:
    """The last `Answer:` line or the last box, whichever comes later.

    Prose such as `Checking the answer:` counts only where there is neither.
    """
    box, in_prose = boxed_answer(text), None
    for mark in reversed(deque(_ANSWER_MARK.finditer(text), maxlen=_LOOK_BACK)):
        if box and mark.start() < box.position:
            break
        if line := _ANSWER_TEXT.match(text, mark.end()):
            answer = line[1].partition("</answer>")[0].strip()
            before = text[max(0, mark.start() - 40) : mark.start()]
            if _LABEL.search(before):
                return answer
            in_prose = in_prose or answer
    return box.text if box else in_prose


def after_thinking(text: str) -> str:
    """The last text outside the reasoning, which may be cut off, or opened by the chat template."""
    if "think>" not in text:
        return text
    segments = ["</think>", *_THINK_TAG.split(text), "<think>"]
    for index in range(len(segments) - 2, 0, -2):
        if segments[index - 1] == "</think>" and segments[index + 1] == "<think>" and segments[index].strip():
            return segments[index]
    return ""


def answer_text(sample: RewardInput) -> str:
    """The part of a response in which an answer counts."""
    if sample.cut_off_in_thinking:
        return ""
    if "think>" in sample.raw_response and "think>" not in sample.response:  # the tags are special tokens
        return after_thinking(_SPECIAL_TOKEN.sub("", sample.raw_response))
    return after_thinking(sample.response)


def only_thinks(sample: RewardInput) -> bool:
    """Whether the response is all reasoning. That differs from an empty reply, which can be right."""
    thinks = sample.cut_off_in_thinking or "think>" in sample.response + sample.raw_response
    return thinks and not answer_text(sample)


def reply(text: str) -> str:
    """The content of the last `<answer>` tag, or else the whole text."""
    if "<answer>" in text:
        text = text.rpartition("<answer>")[2].partition("</answer>")[0]
    return text.strip()
