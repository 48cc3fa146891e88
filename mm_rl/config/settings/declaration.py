"""How a setting is declared."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field

MEGATRON, ACTOR, RL, GENERATE = "megatron_training.", "actor_config.", "rl_config.", "generate_config."
SAMPLING, AGENT = GENERATE + "sampling_config.", "agent_config."
CRITIC, DISTILLATION = "critic_config.", "distillation_config."


def key(name: str, default: Any, meaning: str, **limits: Any) -> Any:
    """A setting read from the recipe key `name`."""
    return Field(default, alias=name, description=meaning, **limits)


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, validate_by_name=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    @classmethod
    def key_of(cls, field: str) -> str:
        """The recipe key of a setting, for messages."""
        return str(cls.model_fields[field].alias)
