"""The image format of a model that takes none."""

from collections.abc import Sequence
from typing import Any, NoReturn

from mm_rl.data.image_format import Size


class NoImages:
    def fit(self, sizes: Sequence[Size], token_budget: int) -> list[Size]:
        return self._refuse() if sizes else []

    def processor_settings(self) -> dict[str, Any]:
        return {}

    def engine_processor_arguments(self, max_tokens: int) -> dict[str, Any]:
        return {}

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise ValueError("the model reads only text")

    within_limits = placeholder = resize = model_inputs = _refuse
