"""Everything that can be checked before a worker starts."""

from collections.abc import Callable
from dataclasses import dataclass

from mm_rl.cluster.environment import worker_environment
from mm_rl.config.schema import Config
from mm_rl.data.dataset import Dataset, open_dataset
from mm_rl.data.prompts import PromptEncoder
from mm_rl.data.skips import SkipLedger
from mm_rl.models.assets import Assets, find_assets, load_prompt_encoder
from mm_rl.planning.layout import check_layout
from mm_rl.platform.detect import current_platform
from mm_rl.rewards.registry import check_verifiers


@dataclass(frozen=True)
class Inputs:
    config: Config
    assets: Assets
    encoder: PromptEncoder
    dataset: Dataset
    environment: dict[str, str]


def check_inputs(config: Config, warn: Callable[[str], None]) -> Inputs:
    platform = current_platform()
    assets = find_assets(config.model, weights_may_be_absent=True)
    check_layout(config, assets.architecture)
    platform.check_head_size(assets.architecture.decoder.head_dim)
    check_verifiers(config.reward)
    environment = worker_environment(config, platform, warn)
    encoder = load_prompt_encoder(config, assets)
    dataset = open_dataset(config.data, encoder.tokenizer)
    for rows in (dataset.training, dataset.held_out):
        # Quietly: a row is reported when the run skips it.
        check_verifiers(config.reward, SkipLedger(len(rows), config.data, lambda _: None).probe(rows, encoder))
    return Inputs(config, assets, encoder, dataset, environment)
