"""Starting again without a default that failed its check on the device."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from mm_rl.config.schema import GROUPS
from mm_rl.errors import DefaultFailed
from mm_rl.planning.options import changed
from mm_rl.trainer.preflight import Inputs

_Result = TypeVar("_Result")
_FIELD_OF = {group.key_of(field): (name, field) for name, group in GROUPS.items() for field in group.model_fields}


def with_fallbacks(inputs: Inputs, attempt: Callable[[Inputs], _Result], warn: Callable[[str], None]) -> _Result:
    """Each attempt must start its own workers, since a failed graph capture leaves a process unusable."""
    while True:
        try:
            return attempt(inputs)
        except DefaultFailed as failure:
            warn(f"{failure.cause} Starting again with {failure.key}={str(failure.value).lower()}.")
            inputs = replace(inputs, config=changed(inputs.config, {_FIELD_OF[failure.key]: failure.value}))
