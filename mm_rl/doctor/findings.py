"""One line of the doctor's report."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    verdict: Literal["ok", "note", "skip", "FAIL"]
    """A note is something that mm_rl works around, or that is untried."""
    subject: str
    text: str
    cure: str = ""
