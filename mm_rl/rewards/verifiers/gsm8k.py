"""verl's GSM8K rules, which compare strings."""

import re

from mm_rl.rewards.grade import Attempt
from mm_rl.rewards.references import references
from mm_rl.rewards.verifier import Verdict


def strict(attempt: Attempt) -> Verdict:
    return _last_match(r"#### (-?[0-9.,]+)", attempt)


def flexible(attempt: Attempt) -> Verdict:
    return _last_match(r"-?[0-9.,]*[0-9][0-9.,]*", attempt)


def _last_match(pattern: str, attempt: Attempt) -> Verdict:
    wanted = [text.rpartition("####")[2].strip().replace(",", "") for text in references(attempt.answer)]
    found = re.findall(pattern, attempt.response[-300:])
    return Verdict.of(bool(found) and found[-1].replace(",", "") in wanted)
