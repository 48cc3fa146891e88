"""Hydra's overrides and references, without Hydra."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from mm_rl.config.limits import MOST_OVERRIDES, Budget, check_overrides, counted_references
from mm_rl.errors import InputError
from mm_rl.importers.shell import unknowns

OVERRIDE = re.compile(r"(?:\+{0,2}([A-Za-z_][\w.@/-]*)=(.*))|~([A-Za-z_][\w.]*)(?:=.*)?", re.DOTALL)


class _Bare(str):
    """A scalar that an override gives without quotes, so that it may stand for a number or a switch."""


class _Loader(yaml.BaseLoader):
    def construct_scalar(self, node: Any) -> Any:
        return str(node.value) if node.style else _Bare(node.value)


def typed(value: Any) -> Any:
    """The value as Hydra reads it, for a key whose type is not known here."""
    if isinstance(value, list):
        return list(map(typed, value))
    if not isinstance(value, _Bare):
        return value
    if re.fullmatch(r"[-+]?(0|[1-9]\d{,99})", value):
        return int(value)
    if re.fullmatch(r"[-+]?(0|[1-9]\d*|(?=\.\d))(\.\d*)?([eE][-+]?\d+)?", value):
        return float(value)
    return {"true": True, "false": False, "null": None}.get(value.lower(), str(value))


def flatten(tree: Any, prefix: str = "") -> dict[str, Any]:
    """The tree's values by dotted key. A list of maps gives the keys `.0`, `.1` and so on; other lists stay whole."""
    if isinstance(tree, list) and any(isinstance(item, dict) for item in tree):
        tree = dict(enumerate(tree))
    if not isinstance(tree, dict):
        return {prefix[:-1]: tree}
    return {key: value for name, item in tree.items() for key, value in flatten(item, f"{prefix}{name}.").items()}


def overridden(values: Mapping[str, Any], overrides: Iterable[str]) -> dict[str, Any]:
    """The values after the overrides. Scalars stay text, as the reader of each key knows its type."""
    values = dict(values)
    check_overrides(overrides := list(overrides))
    for override in overrides:
        if not (form := OVERRIDE.fullmatch(override)):
            raise InputError("an argument is not a setting. Write each as section.key=value.")
        name = form[1] or form[3]
        # A map is merged into the one that is there.
        new = flatten(_value(name, form[2].strip()), f"{name}.") if form[1] else {}
        for changed in new if form[1] and form[2].lstrip().startswith("{") else [name]:
            path = f"{changed}."
            values = {k: v for k, v in values.items() if not (path.startswith(f"{k}.") or f"{k}.".startswith(path))}
        values |= new
        if len(values) > MOST_OVERRIDES:
            raise InputError(f"it has more than the limit of {MOST_OVERRIDES:,} settings. Shorten it.")
    return values


def _value(name: str, text: str) -> Any:
    if unknowns.explain(text) or not text.startswith(("[", "{")):
        return _unquoted(text)
    try:
        # YAML wants a space after a map's colon, and quotes around a reference.
        spaced = re.sub(r"([{,]\s*\w+:)(?!//)", r"\1 ", text) if text[0] == "{" else text
        quoted = re.sub(r"(?<=[\[,])\s*([^\s,'\"\[\]]*\$\{[^,\]]*)", r'"\1"', spaced)
        Budget(name).spend_yaml(quoted)
        return yaml.load(quoted, _Loader)
    except yaml.YAMLError:
        raise InputError(f"{name} has a broken list or map. Close its brackets and quotes.") from None


def _unquoted(text: str) -> str | None:
    if len(text) > 1 and text[0] == text[-1] in "'\"":
        return text[1:-1].replace("\\" + text[0], text[0])
    return None if text.lower() in ("null", "none") else _Bare(text)


def resolved(values: Mapping[str, Any]) -> dict[str, Any]:
    """The values with each `${...}` replaced. Hydra's working directory is the one that the recipe will run in."""
    known = {name: _plain(value) for name, value in values.items() if not unknowns.first_unknown(str(value))}
    referring = [name for name in known if "${" in str(values[name])]
    if not referring:
        return dict(values)
    tree, found, name = OmegaConf.create(), dict(values), ""
    try:
        with counted_references(known, "it") as counted:
            for name, value in counted.items():
                OmegaConf.update(tree, name, value, merge=False)
            for name in referring:
                value = OmegaConf.select(tree, name, throw_on_missing=True)
                del found[name]
                found |= flatten(OmegaConf.to_object(value) if OmegaConf.is_config(value) else value, f"{name}.")
    except (OmegaConfBaseException, ValueError):
        references = ", ".join(re.findall(r"\$\{[\w.:]*", str(values.get(name))))
        raise InputError(
            f"{name} has a reference that leads to no value ({references}...}}). Correct it, or write the value."
        ) from None
    return found


def _plain(value: Any) -> Any:
    """The value for OmegaConf. A reference to a number gives a number, unless that would change its digits."""
    if isinstance(value, list):
        return list(map(_plain, value))
    if isinstance(value, _Bare) and str(typed(value)).lower() == value.lower():
        value = typed(value)
    return str(value).replace("${hydra:runtime.cwd}", ".") if isinstance(value, str) else value
