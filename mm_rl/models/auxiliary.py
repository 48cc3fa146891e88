"""The critic and the teachers: further models on the actor's ranks, which read the actor's tokens and pixels."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mm_rl.config.files import user_path
from mm_rl.config.roles import ActorConfig
from mm_rl.config.schema import Config
from mm_rl.config.settings.model import ModelSettings
from mm_rl.errors import InputError
from mm_rl.models.architecture import Architecture
from mm_rl.models.assets import Assets, find_folder, load_prompt_encoder

if TYPE_CHECKING:
    from mm_rl.data.prompts import PromptEncoder

_PROBE_IMAGE = (448, 336)
_WITHOUT_ACTORS_OPTIONS = {"file": None, "routing_replay": "none", "balancing_weight": 0.0, "z_loss_weight": 0.0}


@dataclass(frozen=True)
class Auxiliary:
    key: str
    """The recipe key that names the model."""
    settings: ModelSettings
    architecture: Architecture
    assets: Assets | None
    """None for a critic that starts from the actor's weights."""

    @property
    def title(self) -> str:
        return f"{self.key} ({self.settings.weights})"

    def weights_folder(self) -> Path:
        return find_folder(str(self.settings.weights), self.key, weights=True)

    def encoder(self, config: Config | ActorConfig) -> "PromptEncoder | None":
        """The model's own tokenizer and image format, if it has files of its own. Its chat template is never used."""
        if self.assets is None:
            return None
        try:
            data = config.data.model_copy(update={"chat_template": False})
            return load_prompt_encoder(self.settings, data, self.assets)
        except InputError as error:
            cause = str(error).partition(f" Set {self.settings.key_of('tokenizer')}")[0]
            raise InputError(f"{self.key}: {cause} The folder must hold the model's tokenizer and processor.") from None


@functools.lru_cache(32)
def _assets_as_of(name: str, key: str, modified: int | None) -> Assets:
    folder = find_folder(name, key, weights=False)
    return Assets(folder, folder)


def _named(name: str, key: str, settings: ModelSettings, config: Config | ActorConfig) -> Auxiliary:
    files = name
    if isinstance(config, Config) and not user_path(name).exists():
        # A chain is checked and planned before its first stage has exported anything.
        files = config.earlier_exports.get(str(user_path(name).resolve()), name)
    # The layout search asks thousands of times, so a config is read again only after a change.
    path = user_path(files) / "config.json"
    assets = _assets_as_of(files, key, path.stat().st_mtime_ns if path.exists() else None)
    own = settings.model_copy(update={"weights": name, "tokenizer": None})
    try:
        return Auxiliary(key, own, assets.architecture, assets)
    except InputError as error:
        raise InputError(f"{key}: {error}") from None


def find_critic(config: Config | ActorConfig, actor: Architecture) -> Auxiliary | None:
    if not config.loss.needs_critic:
        return None
    critic, changes = config.critic, dict[str, object]()
    for part in ("freeze_tower", "freeze_projector"):
        given = getattr(critic, part)
        changes[part] = bool(getattr(config.model, part) or config.lora.rank) if given is None else given
    settings = config.model.model_copy(update=_WITHOUT_ACTORS_OPTIONS | changes)
    if critic.weights:
        return _named(critic.weights, critic.key_of("weights"), settings, config)
    return Auxiliary(settings.key_of("weights"), settings, actor, None)


def find_teachers(config: Config | ActorConfig) -> list[Auxiliary]:
    if not (teachers := config.distillation.teachers):
        return []
    frozen = {"freeze_tower": True, "freeze_projector": True, "recompute": None} | _WITHOUT_ACTORS_OPTIONS
    return [_named(name, key, config.model.model_copy(update=frozen), config) for name, key in teachers.items()]


def auxiliary_models(config: Config | ActorConfig, actor: Architecture) -> list[Auxiliary]:
    return [*filter(None, [find_critic(config, actor)]), *find_teachers(config)]


def architectures_of(config: Config | ActorConfig, actor: Architecture) -> list[Architecture]:
    """Those of all models on the actor's ranks."""
    return [actor, *(model.architecture for model in auxiliary_models(config, actor))]


def layout_changes(model: Architecture, actor: Architecture) -> dict[str, Any]:
    """How a model's layout differs from the actor's: another depth is split evenly, and only experts have EP."""
    changes: dict[str, Any] = {} if model.decoder.experts else {"ep": 1}
    return changes if model.decoder.layers == actor.decoder.layers else changes | {"stage_layers": None}


def check_same_inputs(config: Config, actor: Architecture, encoder: "PromptEncoder") -> None:
    """Refuses a critic or teacher to which the actor's tokens or images would mean something else."""
    for model in auxiliary_models(config, actor):
        if own := model.encoder(config):
            found = list(_token_differences(model.architecture, own, actor, encoder))
            if actor.tower and config.data.multimodal:
                found += _image_differences(model.architecture, own, actor, encoder)
            elif not set(model.architecture.banned_ids) <= set(actor.banned_ids):
                found.append("it keeps tokens for images that the actor may write")
            if found:
                raise InputError(
                    f"{model.title} cannot read the actor's samples: {'; '.join(found)}. "
                    "Take a model with the actor's tokenizer and image tokens."
                )
    usable = len(encoder.tokenizer) - len(set(actor.banned_ids))
    if config.distillation.candidates > usable:
        raise InputError(f"{config.distillation.key_of('top_k')} must not exceed the {usable} tokens of the tokenizer.")


def _token_differences(
    model: Architecture, own: "PromptEncoder", actor: Architecture, actors: "PromptEncoder"
) -> Iterator[str]:
    """Tokens that only the other model's tokenizer has do no harm, since no prompt holds them."""
    ids, wanted = own.tokenizer.get_vocab(), actors.tokenizer.get_vocab()
    if differing := sorted((number, token) for token, number in wanted.items() if ids.get(token) != number):
        number, token = differing[0]
        there = f"has the id {ids[token]}" if token in ids else "is missing"
        yield f"its tokenizer differs in {len(differing)} tokens: the actor's token {number}, {token!r}, {there}"
    # The actor's ids beyond a smaller vocabulary are read as its last row, which must be padding too.
    elif len(wanted) == model.vocabulary < actor.vocabulary:
        yield f"it has {model.vocabulary} rows of vocabulary, and the actor {actor.vocabulary}"


def _image_differences(
    model: Architecture, own: "PromptEncoder", actor: Architecture, actors: "PromptEncoder"
) -> Iterator[str]:
    if model.tower is None:
        yield "it takes no images, while rl_config.is_multimodal is true"
        return
    sizes = {
        "image token": "image_token_id",
        "patch size": "patch",
        "merge size": "merge",
        "frames per patch": "frames",
    }
    pairs = {name: (getattr(model, size, 1), getattr(actor, size, 1)) for name, size in sizes.items()}
    if differing := [
        f"its {name} is {its}, and the actor's {theirs}" for name, (its, theirs) in pairs.items() if its != theirs
    ]:
        yield from differing
        return
    written = [(one.video.pad, one.video.around_pair) if one.video else None for one in (model, actor)]
    if actor.video and written[0] != written[1]:
        yield "it has other tokens for videos"
    (size,) = actors.image_format.fit([_PROBE_IMAGE], 2**20)
    if own.image_format.placeholder(size) != actors.image_format.placeholder(size):
        yield f"it writes other tokens for an image of {size[0]} x {size[1]} pixels"
