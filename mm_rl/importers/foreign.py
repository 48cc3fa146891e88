"""Another framework's settings. Each must be read, explained or refused, and no secret among them is shown."""

import copy
import difflib
import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from pydantic import TypeAdapter, ValidationError

from mm_rl.config.limits import MOST_OVERRIDES
from mm_rl.config.loading import nest
from mm_rl.errors import InputError
from mm_rl.importers.hydra import typed
from mm_rl.importers.shell import unknowns

_NAME = re.compile(r"(?i:(api|access|private)[-_]?key|secret|passw(or)?d|credential|(auth|hf|hub)_token)|_(KEY|TOKEN)$")
# What names a column or a tokenizer's token.
_HARMLESS_NAME = re.compile(r"(PROMPT|IMAGE|VIDEO|ANSWER|RESPONSE|INPUT|LABEL|FN)_KEY$|(EOS|BOS|PAD)_TOKEN$")
_LOOK = r"\b(?:sk-[\w-]{16,}|hf_[A-Za-z0-9]{24,})|(?<=://)[^/\s@]+(?=@)"
_SHORTEST = 8
"""Shorter values are not hidden: local servers take any word for a key, such as their host's name `ollama`."""


def names_a_secret(name: str) -> bool:
    return bool(_NAME.search(name)) and not _HARMLESS_NAME.search(name)


class Secrets:
    """The values of secret variables, and whatever has the look of a key."""

    def __init__(self) -> None:
        self._values: set[str] = set()

    def learn(self, variables: Iterable[tuple[str, Any]]) -> None:
        for name, value in variables:
            # A path to a key is none, and neither is a number such as MAX_TOKEN.
            if names_a_secret(name) and isinstance(value, str) and len(value) >= _SHORTEST and value[0] != "/":
                self._values |= set() if re.fullmatch(r"\d{,9}", value) else {value}

    def hide(self, text: str) -> str:
        known = map(re.escape, sorted(self._values, key=len, reverse=True))
        return re.sub("|".join([*known, _LOOK]), "***", text)


_KINDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "one text",
    list[str]: "a list of texts",
    list[float]: "a list of numbers",
}


class Foreign:
    """Wherever a method takes `names`, they are separated by spaces; `skip`, `refuse` and `only` also take patterns."""

    def __init__(self, values: Mapping[str, Any], secrets: Secrets, ignored: Iterable[str] = ()) -> None:
        if len(values) > MOST_OVERRIDES:
            raise InputError(f"it has more than the limit of {MOST_OVERRIDES:,} settings. Shorten it.")
        self._values, self._secrets, self._prefix = dict(values), secrets, ""
        self._handled: set[str] = set()
        self._asked: set[str] = set()
        self.problems: list[str] = []
        self.without_effect: dict[str, str] = {}
        secrets.learn(values.items())
        for pattern in ignored:
            if not (names := self.skip(f"{pattern} {pattern}.*", "left out with --ignore")):
                self.problems.append(f"--ignore {pattern} matches no key of the file. Correct it or leave it out.")
            self._values = {name: value for name, value in self._values.items() if name not in names}

    def within(self, prefix: str) -> "Foreign":
        view = copy.copy(self)
        view._prefix += prefix
        return view

    def given(self, names: str) -> str | None:
        """The first of these names that has a value."""
        return next((name for name in names.split() if self._values.get(self._prefix + name) is not None), None)

    def is_null(self, name: str) -> bool:
        """Whether the key is set to null, which may mean something else than leaving it out."""
        return self._prefix + name in self._values and self.raw(name) is None

    def unread(self) -> list[str]:
        return [name for name in self._values if name not in self._handled]

    def raw(self, name: str) -> Any:
        return self._values.get(self._prefix + name)

    def get(self, names: str, kind: Any, default: Any = None) -> Any:
        """The first value among several spellings of one setting."""
        spellings = [self._prefix + name for name in names.split()]
        self._asked.update(spellings)
        self._handled.update(spellings)
        if not (name := self.given(names)):
            return default
        for other in names.split():
            if self.given(other) and self.raw(other) != self.raw(name):
                self.without_effect[self._prefix + other] = f"{name} decides"
        value = self.raw(name)
        text = "".join(map(str, value)) if isinstance(value, list) else str(value)
        if why := unknowns.explain(text):
            self.fault(name, f"{why}, or add {name}=VALUE to the command")
        elif self._secrets.hide(text) != text:
            self.fault(name, "holds a key or a password, which no recipe may. Remove that from it")
        elif "\ufffd" in text:
            self.fault(name, "is not UTF-8 text. Save the file as UTF-8")
        else:
            try:
                return _as_kind(value, kind)
            except ValidationError:
                self.fault(name, f"is {text[:80]!r}. Give {_KINDS[kind]}")
        return default

    def mapping(self, sections: str) -> dict[str, Any]:
        """All that stands under these sections, nested and typed, for passing on as it is."""
        flat: dict[str, Any] = {}
        for section in sections.split():
            self.only(section, (), "it must be a map, as in {name: value}")
            start = f"{self._prefix}{section}."
            for name in [key.removeprefix(start) for key in self.unread() if key.startswith(start)]:
                if any(map(str.isdecimal, name.split("."))):  # flattening has made the two look alike
                    self.refuse(f"{section}.{name}", "write numbered keys and lists of maps in the recipe")
                else:
                    flat[name] = self.get(f"{section}.{name}", Any)
        return nest(flat)

    def choice(self, names: str, options: Mapping[str, Any], default: str) -> Any:
        """What the setting's value stands for."""
        chosen = self.get(names, str, default)
        for option, meaning in options.items():
            if option.lower() == chosen.lower():
                return meaning
        name = self.given(names) or names
        self.fault(name, f"is {chosen[:80]!r}, which is not supported. Use {' or '.join(options)}")
        return options[default]

    def skip(self, names: str, reason: str) -> list[str]:
        """List these keys as without effect, and return those that were given."""
        found = self._take(names)
        self.without_effect |= dict.fromkeys(found, reason)
        return found

    def refuse(self, names: str, why: str) -> None:
        self.only(names, (), why)

    def only(self, names: str, allowed: tuple[Any, ...], why: str) -> None:
        """Accept these keys with an allowed value only, since other values ask for what mm_rl does not do."""
        for name in self._take(names):
            value = self._values[name]
            if value not in (None, "", [], {}) and not any(_equal(value, option) for option in allowed):
                cure = f"Set it to {allowed[0]}" if allowed else "Remove it"
                self.problems.append(f"{name} cannot be honoured: {why}. {cure}, or go without it: --ignore {name}")

    def fault(self, name: str, problem: str) -> None:
        self.problems.append(f"{self._prefix}{name} {problem}.")

    def nearest(self, name: str, cutoff: float) -> str | None:
        return next(iter(difflib.get_close_matches(name[:200], sorted(self._asked), n=1, cutoff=cutoff)), None)

    def refuse_the_rest(self) -> None:
        for place, name in enumerate(self.unread()):
            nearest = self.nearest(name, cutoff=0.85) if place < 20 else None
            guess = f" Did you mean {nearest}?" if nearest else ""
            self.problems.append(f"{name} is not a key that can be imported.{guess} To go without it: --ignore {name}")

    def _take(self, names: str) -> list[str]:
        patterns = [self._prefix + name for name in names.split()]
        self._asked.update(pattern for pattern in patterns if "*" not in pattern)
        found = [name for name in self.unread() if any(fnmatchcase(name, pattern) for pattern in patterns)]
        self._handled.update(found)
        return found


def _as_kind(value: Any, kind: Any) -> Any:
    if kind is Any:
        return typed(value)
    # pydantic would take true for 1.
    if kind is not bool and isinstance(value, bool):
        value = str(value)
    if kind == list[str] and isinstance(value, str):
        value = [value]
    return TypeAdapter(kind, config={"allow_inf_nan": False, "coerce_numbers_to_str": True}).validate_python(value)


def _equal(value: Any, option: Any) -> bool:
    try:
        return str(_as_kind(value, type(option))).lower() == str(option).lower()
    except ValidationError:
        return False
