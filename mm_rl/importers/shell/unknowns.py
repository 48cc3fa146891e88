"""Marks in a text for values that only running the script would give. A setting that holds one is an error."""

import re

_UNKNOWN, _UNSET = re.compile("\0([^\0]*)\0"), re.compile("\1([^\1]*)\1")


def unknown(cause: str) -> str:
    """The marker for a value that only running the script would give. `cause` has no spaces, so it is never split."""
    return f"\0{cause}\0"


def unset(name: str) -> str:
    return f"\1{name}\1"


def first_unknown(*texts: str) -> str | None:
    found = _UNKNOWN.search("".join(texts))
    return found.group() if found else None


def with_cause(text: str, cause: str) -> str:
    return _UNKNOWN.sub(lambda _: unknown(cause), text)


def as_bash_has_it(text: str) -> str:
    return _UNSET.sub("", text)


def known_part(text: str) -> str:
    return _UNKNOWN.sub("", as_bash_has_it(text))


def explain(text: str) -> str | None:
    """Why this text is incomplete, and how to fix it."""
    if found := _UNSET.search(text):
        return f"needs ${found[1]}, which is not set. Set {found[1]} in the environment"
    if found := _UNKNOWN.search(text):
        name = found[1][1:]
        cure = f"Set {name} in the environment" if name.isidentifier() else "Write the value in its place"
        return f"depends on {found[1]}, which only running the script would tell. {cure}"
    return None
