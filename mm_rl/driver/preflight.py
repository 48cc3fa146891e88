"""Everything that can be checked before a worker starts."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import psutil

from mm_rl.cluster.ray_cluster import Launch
from mm_rl.config.roles import RolloutConfig
from mm_rl.config.schema import Config
from mm_rl.data.dataset import Dataset, open_dataset
from mm_rl.data.left_out import RowWarnings
from mm_rl.data.prompts import PromptEncoder
from mm_rl.data.skips import SkipLedger
from mm_rl.driver.environment import worker_environment
from mm_rl.errors import InputError
from mm_rl.models.architecture import Architecture
from mm_rl.models.assets import Assets, find_assets, load_prompt_encoder
from mm_rl.planning.defaults import choose_defaults
from mm_rl.planning.host_memory import host_warnings
from mm_rl.planning.layout import check_layout, with_unadapted_parts_frozen
from mm_rl.planning.memory import device_size
from mm_rl.planning.search import device_warnings, settle_layout
from mm_rl.platform.base import Platform
from mm_rl.platform.detect import current_platform
from mm_rl.platform.memory import reported_memory
from mm_rl.rewards.registry import check_verifiers
from mm_rl.tools.catalog import check_tools, tool_schemas


@dataclass(frozen=True)
class RunContext:
    config: Config
    assets: Assets
    encoder: PromptEncoder
    dataset: Dataset
    environment: dict[str, str]
    described_tools: list[dict[str, Any]]
    row_warnings: frozenset[str] = frozenset()
    """Those that were given already."""


def check_inputs(config: Config, warn: Callable[[str], None], trains: bool = True) -> RunContext:
    platform = current_platform()
    assets = find_assets(config.model, weights_may_be_absent=True)
    model = assets.architecture
    config = with_unadapted_parts_frozen(config, model)
    size = device_size(config, reported_memory(platform.name))
    config = settle_layout(config, model, size)
    check_layout(config, model)
    config = choose_defaults(config, model, size)
    if config.placement.engine_ranks:
        platform.check_head_size(model.decoder.head_dim)
        if config.engine_dtype not in platform.engine_dtypes:
            raise InputError(
                f"vLLM on {platform.name} cannot run in {config.engine_dtype}. Remove {config.engine.key_of('dtype')}."
            )
    check_verifiers(config.reward)
    if config.agent.tools:
        check_tools(config.agent)
    if config.placement.rollout and (config.servers.addresses or config.servers.controlled):
        from mm_rl.rollout.served.checks import check_servers

        check_servers(RolloutConfig.of(config))
    for warning in memory_warnings(config, model, platform) if trains else ():
        warn(warning)
    environment = worker_environment(config, platform, warn)
    tools = tool_schemas(config.agent) if config.agent.describe_tools else []
    encoder = load_prompt_encoder(config.model, config.data, assets, tools)
    dataset = open_dataset(config.data, encoder.tokenizer)
    warnings = RowWarnings(warn)
    for rows in (dataset.training, dataset.validation):
        # Quietly: a row is reported when the run skips it.
        ledger = SkipLedger(len(rows), config.data, lambda _: None)
        check_verifiers(config.reward, ledger.probe(rows, encoder, warnings))
    warnings.read(dataset.validation, range(len(dataset.validation)), encoder.template_warnings)
    config = _with_length(config, len(dataset.training))
    return RunContext(config, assets, encoder, dataset, environment, tools, frozenset(warnings.said))


def _with_length(config: Config, rows: int) -> Config:
    if not config.run.epochs or "iterations" in config.run.model_fields_set:
        return config
    iterations = max(math.ceil(config.run.epochs * rows / config.groups_per_iteration), 1)
    return config.changed({("run", "iterations"): iterations})


def memory_warnings(config: Config, model: Architecture, platform: Platform) -> list[str]:
    """This node stands for all. Its share of the ranks is even, or as many as it has devices."""
    devices = reported_memory(platform.name)
    ranks = math.ceil(config.layout.ranks / Launch.from_environment().nodes)
    host, on_cpu = psutil.virtual_memory().total, platform.ray_resource is None
    return [
        *device_warnings(config, model, devices),
        *host_warnings(config, model, min(ranks, len(devices) or ranks), host, on_cpu),
    ]
