"""The features that replace a micro-batch's image tokens."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from mm_rl.batching.packing import ImageRun
from mm_rl.config.settings.model import ModelSettings
from mm_rl.data.image_format import ImageFormat
from mm_rl.errors import SelfCheckError
from mm_rl.models.layers.model import ImageEncoder
from mm_rl.platform.upload import upload


class ImageFeatures:
    """A frozen tower or projector runs at most once per group. Its output stays on the host for the iteration."""

    def __init__(
        self, image_format: ImageFormat, settings: ModelSettings, device: torch.device, is_actors: bool = True
    ) -> None:
        """The engine's features are those of the actor's tower, so a critic or teacher computes its own."""
        self._format, self._settings, self._device, self._is_actors = image_format, settings, device, is_actors
        self._kept: dict[tuple[int, int | None], Tensor] = {}
        self._engine_checked = False

    def of(self, runs: Sequence[ImageRun], encoder: ImageEncoder | None) -> Tensor | None:
        """[image tokens, hidden], run after run. A run that is listed twice is encoded once."""
        if not runs or encoder is None:
            return None
        frozen, all_frozen = self._settings.freeze_tower, self._settings.freezes_image_encoder
        features = self._kept if frozen else {}
        for run in (run for run in runs if run.engine_features is not None and self._is_actors):
            features[run.key] = self._from_the_engine(run, encoder)
        if new := {run.key: run for run in runs if run.key not in features}:
            with torch.set_grad_enabled(torch.is_grad_enabled() and not frozen):
                encoded = self._tower(new.values(), encoder)
                encoded = encoder.projector(encoded) if all_frozen else encoded
            counts = [run.tokens for run in new.values()]
            features.update(zip(new, (encoded.cpu() if frozen else encoded).split(counts), strict=True))
        joined = upload(torch.cat([features[run.key] for run in runs]), self._device)
        return joined if all_frozen else encoder.projector(joined)

    def forget(self) -> None:
        self._kept.clear()

    def _tower(self, runs: Iterable[ImageRun], encoder: ImageEncoder) -> Tensor:
        images = [upload(torch.tensor(image), self._device) for run in runs for image in run.images]
        # A tower treats each pair of a video's frames as an image of its own.
        parts = (part for image in images for part in (image if image.ndim == 5 else [image]))
        return encoder.encoder([self._format.model_inputs(part) for part in parts])

    @torch.no_grad()
    def _from_the_engine(self, run: ImageRun, encoder: ImageEncoder) -> Tensor:
        """Checks the engine's first features, since a fault in them would cause no train-rollout mismatch."""
        assert run.engine_features is not None
        if not self._engine_checked:
            own = encoder.projector(self._tower([run], encoder)).float().cpu()
            error = float((own - run.engine_features).norm() / own.norm())
            # A deep tower in bf16 differs by several percent between two right implementations.
            if error > (0.3 if self._settings.bf16 else 0.01):
                raise SelfCheckError(f"The engine's image features differ from the trainer's by {error:.1%}.")
            self._engine_checked = True
        return run.engine_features
