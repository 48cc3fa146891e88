"""The critic and the teachers, each as a recipe of its own, so that the planner treats it as it treats the actor."""

from dataclasses import dataclass

from mm_rl.config.schema import Changes, Config
from mm_rl.config.settings.model import LoraSettings
from mm_rl.models.architecture import Architecture
from mm_rl.models.auxiliary import Auxiliary, find_critic, find_teachers, layout_changes


@dataclass(frozen=True)
class View:
    config: Config
    """The recipe with this model in the place of the actor."""
    model: Architecture
    title: str


def _view(config: Config, actor: Architecture, own: Auxiliary) -> View:
    changes: Changes = {("layout", name): size for name, size in layout_changes(own.architecture, actor).items()}
    # No engine holds this model.
    changes |= {("layout", "engine_tp"): 1, ("layout", "engine_ep"): 1, ("engine", "max_batched_tokens"): None}
    view = config.changed(changes).model_copy(update={"model": own.settings, "lora": LoraSettings()})
    return View(view, own.architecture, own.title)


def critic_view(config: Config, actor: Architecture) -> View | None:
    critic = find_critic(config, actor) if config.placement.actor else None
    return _view(config, actor, critic) if critic else None


def teacher_views(config: Config, actor: Architecture) -> list[View]:
    return [_view(config, actor, teacher) for teacher in find_teachers(config)] if config.placement.actor else []


def auxiliary_views(config: Config, actor: Architecture) -> list[View]:
    return [*filter(None, [critic_view(config, actor)]), *teacher_views(config, actor)]
