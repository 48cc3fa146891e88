"""Everything that can be checked before a worker starts."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import psutil

from mm_rl.cluster.environment import worker_environment
from mm_rl.cluster.ray_cluster import Launch
from mm_rl.config.schema import Config
from mm_rl.data.dataset import Dataset, open_dataset
from mm_rl.data.prompts import PromptEncoder
from mm_rl.data.skips import SkipLedger
from mm_rl.errors import InputError
from mm_rl.models.architecture import Architecture
from mm_rl.models.assets import Assets, find_assets, load_prompt_encoder
from mm_rl.planning.layout import check_layout
from mm_rl.planning.memory_warnings import device_warnings, host_warnings
from mm_rl.platform.base import Platform
from mm_rl.platform.detect import current_platform
from mm_rl.platform.reported_memory import reported_memory
from mm_rl.rewards.registry import check_verifiers


@dataclass(frozen=True)
class Inputs:
    config: Config
    assets: Assets
    encoder: PromptEncoder
    dataset: Dataset
    environment: dict[str, str]


def check_inputs(config: Config, warn: Callable[[str], None], trains: bool = True) -> Inputs:
    platform = current_platform()
    assets = find_assets(config.model, weights_may_be_absent=True)
    check_layout(config, assets.architecture)
    platform.check_head_size(assets.architecture.decoder.head_dim)
    if config.engine_dtype not in platform.engine_dtypes:
        raise InputError(
            f"vLLM on {platform.name} cannot run in {config.engine_dtype}. Remove {config.engine.key_of('dtype')}."
        )
    check_verifiers(config.reward)
    for warning in memory_warnings(config, assets.architecture, platform) if trains else ():
        warn(warning)
    environment = worker_environment(config, platform, warn)
    encoder = load_prompt_encoder(config, assets)
    dataset = open_dataset(config.data, encoder.tokenizer)
    for rows in (dataset.training, dataset.held_out):
        # Quietly: a row is reported when the run skips it.
        check_verifiers(config.reward, SkipLedger(len(rows), config.data, lambda _: None).probe(rows, encoder))
    return Inputs(config, assets, encoder, dataset, environment)


def memory_warnings(config: Config, model: Architecture, platform: Platform) -> list[str]:
    """This node stands for all. Its share of the ranks is even, or as many as it has devices."""
    devices = reported_memory(platform.name)
    ranks = math.ceil(config.layout.ranks / Launch.from_environment().nodes)
    host, on_cpu = psutil.virtual_memory().total, platform.ray_resource is None
    return [
        *device_warnings(config, model, devices),
        *host_warnings(config, model, min(ranks, len(devices) or ranks), host, on_cpu),
    ]
