"""A function's signature and docstring, as the schema that a model reads and the check of what it sends."""

import inspect
import json
import re
import typing
from collections.abc import Callable, Mapping
from typing import Annotated, Any

import docstring_parser
from pydantic import ConfigDict, Field, PydanticUserError, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema

from mm_rl.errors import InputError
from mm_rl.tools.xml_calls import typed_arguments

RESERVED = ("images", "extra_info")
"""Parameters that are filled from the row and hidden from the model."""


class BadArguments(Exception):
    """A tool call's arguments are wrong. The message is for the model."""


class _WithoutTitles(GenerateJsonSchema):
    """A JSON schema without titles, which would repeat each name in every prompt."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


class ToolSignature:
    def __init__(self, name: str, function: Callable[..., Any], label: str) -> None:
        """Raises InputError, beginning with `label`, if the function cannot be a tool."""
        self.name = name
        parameters = inspect.signature(function).parameters
        self.reserved = tuple(key for key in RESERVED if key in parameters)
        docstring = docstring_parser.parse(inspect.getdoc(function) or "")
        description = "\n\n".join(filter(None, [docstring.short_description, docstring.long_description]))
        if not description:
            raise InputError(f"{label} has no docstring. Write one: it is what the model knows of the tool.")
        meanings = {entry.arg_name: entry.description for entry in docstring.params}
        offered = [parameter for parameter in parameters.values() if parameter.name not in RESERVED]
        # Under names of our own, since pydantic reserves some, such as `schema` and `model_config`.
        self._names = {f"field_{index}": parameter.name for index, parameter in enumerate(offered)}
        fields: dict[str, Any] = {
            field: _field(parameter, function, meanings.get(parameter.name), label)
            for field, parameter in zip(self._names, offered, strict=True)
        }
        try:
            config = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)
            self._model = create_model(name, __config__=config, **fields)
            schema = self._model.model_json_schema(schema_generator=_WithoutTitles)
        except PydanticUserError as error:
            cause = re.split(r"\. |\n", error.message)[0]
            raise InputError(f"{label} has a parameter that JSON cannot express ({cause}). Change its type.") from None
        del schema["title"], schema["additionalProperties"]
        self._parameters = {"type": "object"} | schema
        described = {"name": name, "description": description, "parameters": self._parameters}
        self.schema = {"type": "function", "function": described}

    def check(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments in the function's types. Raises BadArguments."""
        takes = f"{self.name} takes {', '.join(self._names.values()) or 'no arguments'}."
        if unknown := [key for key in arguments if key not in self._names.values()]:
            raise BadArguments(f"there is no argument {unknown[0]!r}. {takes}")
        arguments = typed_arguments(arguments, self._parameters)
        try:
            values = self._model.model_validate_json(json.dumps(arguments))
        except ValidationError as error:
            faults = [f"{'.'.join(map(str, fault['loc'])) or 'arguments'}: {fault['msg']}" for fault in error.errors()]
            raise BadArguments(f"{'; '.join(faults[:5])}. {takes}") from None
        return {name: getattr(values, field) for field, name in self._names.items()}


def _field(parameter: inspect.Parameter, function: Callable[..., Any], meaning: str | None, label: str) -> Any:
    if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
        raise InputError(f"{label}: {parameter} cannot be passed by name. Give the tool named parameters only.")
    if parameter.annotation is parameter.empty:
        raise InputError(f"{label}: {parameter.name} has no type. Annotate it, as in `{parameter.name}: str`.")

    # One at a time, so that the types of reserved parameters and of the result need not be importable.
    def holder() -> None: ...

    holder.__annotations__ = {"value": parameter.annotation}
    try:
        scope = getattr(inspect.unwrap(function), "__globals__", {})
        hint = typing.get_type_hints(holder, scope, include_extras=True)["value"]
    except Exception as error:
        raise InputError(f"{label}: the type of {parameter.name} is unknown ({error}). Import it.") from None
    field = Field(alias=parameter.name, description=meaning) if meaning else Field(alias=parameter.name)
    return Annotated[hint, field], ... if parameter.default is parameter.empty else parameter.default
