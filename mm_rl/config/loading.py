"""From a recipe file and `a.b=c` overrides to a checked `Config`, and back to YAML."""

import difflib
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException
from pydantic import TypeAdapter, ValidationError

from mm_rl.config.checks import check_config, refuse
from mm_rl.config.files import LITERAL_HINT, read_mapping
from mm_rl.config.implied import ALIASES, adapter_defaults, asks_for_lora, preset_defaults, with_native_keys
from mm_rl.config.inert import ALWAYS_INERT, ONLY_VALUE
from mm_rl.config.limits import Budget, check_overrides, counted_references
from mm_rl.config.model_file import read_model_file
from mm_rl.config.schema import GROUPS, SETTING_KEYS, Config
from mm_rl.config.settings.declaration import ACTOR, MEGATRON, SAMPLING
from mm_rl.config.settings.reward import NO_VERIFIER
from mm_rl.config.stages import STAGES, as_supervised, chain, sort_overrides
from mm_rl.errors import InputError

KEYS = (*SETTING_KEYS, *ALWAYS_INERT, *ONLY_VALUE, *ALIASES)
_SECTIONS = {name.rpartition(".")[0] for name in KEYS} - {""}
_FIELDS = {str(field.alias): field for group in GROUPS.values() for field in group.model_fields.values()}
_MAP_KEYS = {name for name, field in _FIELDS.items() if isinstance(field.default, dict)}
_TEXT_KEYS = {name for name, field in _FIELDS.items() if field.annotation in (str, str | None)}
_GUESSES = 10
"""How many unknown keys get a suggestion. Each suggestion takes 50 ms."""


def load_config(path: str | os.PathLike[str], overrides: Iterable[str] = ()) -> Config:
    """Read a recipe, apply `a.b=c` overrides and check the result. Raises `InputError`."""
    return build_config(read_mapping(os.fspath(path), "recipe"), overrides, origin=os.fspath(path))


def build_config(
    recipe: Mapping[str, Any],
    overrides: Iterable[str] = (),
    origin: str = "the recipe",
    changes: Mapping[str, Any] | None = None,
) -> Config:
    """The checked config of a recipe. `changes`, by dotted key, apply after the recipe and before the overrides."""
    check_overrides(overrides := list(overrides))
    Budget(origin).spend_tree(dict(recipe))
    stages, sections = recipe.get(STAGES) or {}, {name: value for name, value in recipe.items() if name != STAGES}
    common, own = sort_overrides(overrides, stages, origin)
    places = {origin: sections} | {f"{STAGES}.{name} of {origin}": stage or {} for name, stage in stages.items()}
    keys = (one.lstrip("+").partition("=")[0].strip() for one in itertools.chain(common, *own.values()) if "=" in one)
    places["the overrides"] = {key: None for key in keys if _canonical(".".join(key.split(".")[:2])) not in _MAP_KEYS}
    _refuse_unknown(key for place, tree in places.items() for key in _unknown(tree, place))
    shared = _flatten(sections, origin) | as_literal(dict(changes or {}))
    config = _build(_overridden(shared, common), origin, checked=not stages)

    def build_stage(name: str, placed: Mapping[str, Any]) -> Config:
        place = f"{STAGES}.{name} of {origin}"
        sections = _flatten(stages[name] or {}, place)
        given, said = _overridden(shared | sections, common), _overridden(sections, own[name])
        if ACTOR + "load" in said:
            placed = {ACTOR + "save": placed[ACTOR + "save"]}
        # Where a stage runs and what it loads are the chain's to say, unless the stage itself does.
        given |= as_literal(dict(placed)) | {key: said[key] for key in (*placed, ACTOR + "load") if key in said}
        try:
            return _build(_overridden(given, own[name]), place)
        except InputError as error:
            raise InputError(f"In the stage {name}: {error}") from None

    return config.model_copy(update={"stages": chain(config, list(stages), build_stage)})


def _overridden(given: Mapping[str, Any], overrides: Iterable[str]) -> dict[str, Any]:
    given = dict(given)
    for override in overrides:
        given |= _parse_override(override, given)
    return given


def _build(given: dict[str, Any], origin: str, checked: bool = True) -> Config:
    given = _resolve_references(given, origin)
    _refuse_unsupported(given)

    values = with_native_keys({name: value for name, value in given.items() if value is not None})
    values = adapter_defaults(values) | values
    if "model" in values:
        values = _with_model_file(values, given)
    values = preset_defaults(values) | values
    groups: dict[str, Any] = {}
    # pydantic would take true for 1.
    problems = [
        f"{name} is {str(value).lower()}, but is not a switch. {_FIELDS[name].description}."
        for name, value in values.items()
        if isinstance(value, bool) and name in _FIELDS and _FIELDS[name].annotation not in (bool, bool | None)
    ]
    refuse(problems)
    for name, group in GROUPS.items():
        try:
            groups[name] = group.model_validate(values, by_name=False)
        except ValidationError as error:
            problems += map(_describe, error.errors())
    refuse(problems)
    config = Config.model_validate({**groups, "given": given})
    if config.run.stage == "sft":
        config = as_supervised(config)
    elif config.agent.environment or NO_VERIFIER in config.reward.verifiers:
        config = config.model_copy(update={"data": config.data.with_optional_answers()})
    if checked:
        check_config(config)
    return config


def _describe(problem: Mapping[str, Any]) -> str:
    cure = "write a list in brackets, as in [a, b]" if problem["type"] == "tuple_type" else problem["msg"]
    return f"{'.'.join(map(str, problem['loc']))} is {problem['input']!r}: {cure.removeprefix('Value error, ')}."


def resolved_recipe(config: Config) -> dict[str, Any]:
    """Every key with its value, nested as in a recipe file."""
    return nest({**config.given, **config.by_key()})


def recipe_yaml(config: Config) -> str:
    """The resolved recipe as text that loads to the same settings."""
    return OmegaConf.to_yaml(as_literal(resolved_recipe(config)))


def as_literal(value: Any) -> Any:
    """The value with each `${` escaped, so that loading takes it as text."""
    if isinstance(value, dict):
        return {name: as_literal(item) for name, item in value.items()}
    if isinstance(value, list):
        return [as_literal(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def _canonical(name: str) -> str:
    """The key in its own section. MindSpeed merges two sections, so their keys may stand in either."""
    for section, other in ((MEGATRON, ACTOR), (ACTOR, MEGATRON)):
        if name.startswith(section) and other + name.removeprefix(section) in KEYS:
            return other + name.removeprefix(section)
    return name


def _flatten(tree: Mapping[str, Any], origin: str, prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    # actor_config comes last, because it wins over megatron_training.
    for name in sorted(tree, key=lambda name: f"{name}." == ACTOR):
        dotted, value = _canonical(f"{prefix}{name}"), tree[name]
        if dotted in KEYS:
            flat[dotted] = value
        elif dotted not in _SECTIONS:
            _refuse_unknown(_unknown(tree, origin, prefix))
        elif isinstance(value, Mapping):
            flat |= _flatten(value, origin, dotted + ".")
        elif value is not None:
            raise InputError(f"{dotted} in {origin} is a section: give it `key: value` lines, not {value!r}.")
    return flat


def _unknown(tree: Mapping[str, Any], origin: str, prefix: str = "") -> Iterator[tuple[str, str]]:
    """Each unknown key, with where it stands."""
    for name, value in tree.items():
        if (dotted := _canonical(f"{prefix}{name}")) not in _SECTIONS and dotted not in KEYS:
            yield dotted, origin
        elif dotted in _SECTIONS and isinstance(value, Mapping):
            yield from _unknown(value, origin, dotted + ".")


def _refuse_unknown(keys: Iterable[tuple[str, str]]) -> None:
    lines = []
    for place, (name, origin) in enumerate(keys):
        guess = f" Did you mean {_nearest(name[:80])}?" if place < _GUESSES else ""
        lines.append(f"Unknown key {name[:200]} in {origin}.{guess}")
    refuse(lines)


def _nearest(name: str) -> str:
    def likeness(known: str) -> float:
        leaves = difflib.SequenceMatcher(None, name.lower().rpartition(".")[2], known.rpartition(".")[2])
        return leaves.ratio() + difflib.SequenceMatcher(None, name.lower(), known).ratio() / 2

    return max((*KEYS, *sorted(_SECTIONS)), key=likeness)


def _parse_override(override: str, given: Mapping[str, Any]) -> dict[str, Any]:
    name, equals, text = override.lstrip("+").partition("=")
    if not equals:
        raise InputError(f"The override {override!r} has no value. Write it as section.key=value.")
    name = name.strip()
    parts = name.split(".")
    # A map's entry may hold dots, as a data source does.
    parent = _canonical(".".join(parts[:-1][:2]))
    if parent in _MAP_KEYS:
        entries = given.get(parent) or {}
        if not isinstance(entries, dict):
            raise InputError(
                f"{parent} is {entries!r}, not a map, so {override!r} cannot add to it. Give the whole map."
            )
        is_text = _FIELDS[parent].annotation != dict[str, Any]
        entries = {**entries, ".".join(parts[2:]): _parse_value(override, text, is_text)}
        return {parent: {entry: value for entry, value in entries.items() if value is not None}}
    is_text = _canonical(name) in _TEXT_KEYS or (name == SAMPLING + "stop" and not text.startswith("["))
    return _flatten({name: _parse_value(override, text, is_text)}, "the overrides")


def _parse_value(override: str, text: str, is_text: bool) -> Any:
    # YAML would cut "Count # of dots" at the #, and read the folder 2025_01 as a number.
    if is_text and text not in ("", "null") and not text.startswith(("'", '"')):
        return text
    Budget("An override").spend_yaml(text)
    try:
        return OmegaConf.to_container(OmegaConf.from_dotlist([f"value={text}"]))["value"]  # type: ignore[index,call-overload]
    except (yaml.YAMLError, OmegaConfBaseException, RecursionError, ValueError):
        raise InputError(f"The value of the override {override!r} is not valid YAML. Put it in quotes.") from None


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    """Values by dotted key, as nested maps."""
    tree: dict[str, Any] = {}
    for name, value in flat.items():
        *sections, leaf = name.split(".")
        node = tree
        for section in sections:
            node = node.setdefault(section, {})
        node[leaf] = value
    return tree


def _resolve_references(given: dict[str, Any], origin: str) -> dict[str, Any]:
    try:
        with counted_references(nest(given), origin) as tree:
            tree[MEGATRON[:-1]] = tree[ACTOR[:-1]] = tree.get(MEGATRON[:-1], {}) | tree.get(ACTOR[:-1], {})
            resolved: Any = OmegaConf.to_container(OmegaConf.create(tree), resolve=True, throw_on_missing=True)
    except MissingMandatoryValue as error:
        raise InputError(f"{_canonical(str(error.full_key))} in {origin} is ???. Give it a value.") from None
    except OmegaConfBaseException as error:
        cause = str(error).splitlines()[0].rstrip(".")
        name = _canonical(str(error.full_key))
        raise InputError(f"{name} in {origin} has no value ({cause}). {LITERAL_HINT}") from None
    flat = _flatten(resolved, origin)
    return {name: flat[name] for name in given}


def _refuse_unsupported(given: Mapping[str, Any]) -> None:
    problems = [
        f"{name}: {given[name]} is not supported: {reason}. "
        + ("Remove it." if supported is None else f"Set it to {str(supported).lower()}.")
        for name, (supported, reason) in ONLY_VALUE.items()
        if given.get(name) is not None and not _same_value(given[name], supported)
    ]
    refuse(problems)


def _same_value(value: Any, supported: Any) -> bool:
    """Whether the values are equal once typed. Quotes or an environment reference give a number as text."""
    try:
        return bool(TypeAdapter(type(supported)).validate_python(value) == supported)
    except ValidationError:
        return False


def _with_model_file(values: dict[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    defaults = read_model_file(str(values["model"])).defaults
    # A model file's split is for its own number of stages; any other number gets the even split.
    split = defaults.get(ACTOR + "pipeline_num_layers")
    if isinstance(split, list) and len(split) != values.get(ACTOR + "pipeline_model_parallel_size", 1):
        del defaults[ACTOR + "pipeline_num_layers"]
    if asks_for_lora(values):
        defaults = {name: value for name, value in defaults.items() if "freeze" not in name}
    return {name: value for name, value in defaults.items() if name not in given and value is not None} | values
