"""Finding the final answer in a response. Every scan is linear in the length of the text."""

import re
from collections import deque
from typing import NamedTuple

_BOX = re.compile(r"\\boxed\s*\{")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_ANSWER_MARK = re.compile(r"answer[*_]{0,3}\s*[:\uff1a]", re.IGNORECASE)
# Skips the end of a bold mark, and the opening of display math that has a line of its own.
_ANSWER_TEXT = re.compile(r"(?:[\s*]|\$\$|\\\[)*+([^\n]+)")


class Found(NamedTuple):
    text: str
    position: int


def last_box(text: str) -> Found | None:
    r"""The content of the last `\boxed{}` and where it closes; None if it never does."""
    for opening in deque(_BOX.finditer(text), maxlen=1):
        depth = 1
        for brace in _BRACE.finditer(text, opening.end()):
            depth += {"{": 1, "}": -1}.get(brace.group(), 0)
            if depth == 0:
                return Found(text[opening.end() : brace.start()], brace.start())
    return None


def last_answer_line(text: str) -> Found | None:
    """The line after the last `Answer:` that is followed by anything, and where that mark is."""
    for mark in reversed(deque(_ANSWER_MARK.finditer(text), maxlen=2)):
        if line := _ANSWER_TEXT.match(text, mark.end()):
            return Found(line[1].partition("</answer>")[0].strip(), mark.start())
    return None


def final_answer(text: str) -> str | None:
    """The last `Answer:` line or the last box, whichever comes later."""
    candidates = [found for found in (last_answer_line(text), last_box(text)) if found]
    return max(candidates, key=lambda found: found.position).text if candidates else None


def after_thinking(text: str) -> str:
    """What follows the reasoning; nothing where the reasoning was cut off."""
    return text.rpartition("</think>")[2].partition("<think>")[0]


def reply(text: str) -> str:
    """The content of the last `<answer>` tag, or else all that follows the reasoning."""
    text = after_thinking(text)
    if "<answer>" in text:
        text = text.rpartition("<answer>")[2].partition("</answer>")[0]
    return text.strip()
