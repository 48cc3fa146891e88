"""The tests of `[ ]` and `[[ ]]`."""

import operator
from fnmatch import fnmatchcase

from mm_rl.importers.shell import gaps

Status = bool | str
"""Success, failure, or the mark of the unknown thing that decides it."""

_ORDERS = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


def negation(status: Status) -> Status:
    return status if isinstance(status, str) else not status


def holds(words: list[str], patterns: bool) -> Status:
    """With `patterns`, the right side of a comparison is one."""
    for joints, decisive in ((("||", "-o"), True), (("&&", "-a"), False)):
        for place, word in enumerate(words):
            if word in joints and "(" not in words:
                sides = (holds(words[:place], patterns), holds(words[place + 1 :], patterns))
                doubts = [side for side in sides if isinstance(side, str)]
                return decisive if decisive in sides else doubts[0] if doubts else not decisive
    if words[:1] == ["!"]:
        return negation(holds(words[1:], patterns))
    if doubt := gaps.first_unknown(*words):
        return doubt
    match [gaps.as_bash_has_it(word) for word in words]:
        case []:
            return False
        case [text] | ["-n", text]:
            return bool(text)
        case ["-z", text]:
            return not text
        case [left, "=" | "==" | "!=" as sign, right]:
            return (fnmatchcase(left, right) if patterns else left == right) != (sign == "!=")
        case [left, sign, right] if sign in _ORDERS and all(
            side.removeprefix("-").isdecimal() for side in (left, right)
        ):
            return bool(_ORDERS[sign](int(left), int(right)))
    return gaps.unknown("[...]")
