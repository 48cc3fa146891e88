"""Everything that can be checked before a worker starts."""

import math
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from mm_rl.algorithms.trial import check_user_functions
from mm_rl.cluster.nodes import Launch
from mm_rl.config.files import read_mapping
from mm_rl.config.model_file import read_model_file
from mm_rl.config.roles import RolloutConfig
from mm_rl.config.schema import Config
from mm_rl.config.settings.distillation import DistillationSettings
from mm_rl.data.dataset import Dataset, open_dataset
from mm_rl.data.left_out import RowWarnings
from mm_rl.data.prompts import PromptEncoder
from mm_rl.data.skips import SkipTracker
from mm_rl.envs.checks import check_environment
from mm_rl.errors import InputError
from mm_rl.models.architecture import Architecture
from mm_rl.models.assets import Assets, find_assets, load_prompt_encoder
from mm_rl.models.auxiliary import check_same_inputs
from mm_rl.planning.defaults import choose_defaults, memory_in_use
from mm_rl.planning.layout import check_layout, with_unadapted_parts_frozen
from mm_rl.planning.memory import device_size, gib, host_warnings
from mm_rl.planning.search import device_warnings, settle_layout
from mm_rl.platform.base import Platform
from mm_rl.platform.detect import current_platform
from mm_rl.platform.memory import reported_memory
from mm_rl.platform.variables import REQUIRED, why_unusable, without_expandable_segments
from mm_rl.rewards.registry import check_verifiers
from mm_rl.tools.pool import check_tools

# Fine in the launching shell, but not as one value for all workers.
_PER_WORKER = re.compile(r"(LOCAL_)?RANK|WORLD_SIZE|MASTER_.*|RAY_EXPERIMENTAL_NOSET_.*|.*_VISIBLE_DEVICES")


@dataclass(frozen=True)
class RunContext:
    config: Config
    assets: Assets
    encoder: PromptEncoder
    dataset: Dataset
    environment: dict[str, str]
    described_tools: list[dict[str, Any]]
    row_warnings: frozenset[str] = frozenset()
    """The warnings about rows that the check has given already."""


def check_inputs(config: Config, warn: Callable[[str], None], trains: bool = True) -> RunContext:
    platform = current_platform()
    assets = find_assets(config.model, weights_may_be_absent=True)
    model = assets.architecture
    config = with_unadapted_parts_frozen(config, model)
    size = device_size(config, reported_memory(platform.name))
    config = settle_layout(config, model, size)
    check_layout(config, model)
    for warning in read_model_file(config.model.file).warnings if config.model.file else ():
        warn(warning)
    in_use = memory_in_use(config, reported_memory(platform.name, "used"))
    config = choose_defaults(config, model, size, in_use)
    # An idle NPU already reports a few GiB in use.
    if size and in_use > size / 10 and config.planned.keys:
        warn(f"Other processes hold {gib(in_use)} of a device, so token budgets and offloads are chosen for the rest.")
    if config.placement.engine_ranks:
        platform.check_head_size(model.decoder.head_dim)
        if config.engine_dtype not in platform.engine_dtypes:
            raise InputError(
                f"vLLM on {platform.name} cannot run in {config.engine_dtype}. Remove {config.engine.key_of('dtype')}."
            )
    check_verifiers(config.reward)
    if trains:
        config = config.model_copy(update={"user_sources": check_user_functions(config)})
    schemas = check_tools(config.agent)
    if config.placement.rollout and (config.servers.addresses or config.servers.controlled):
        from mm_rl.rollout.served.checks import check_servers

        check_servers(RolloutConfig.of(config))
    for warning in memory_warnings(config, model, platform) if trains else ():
        warn(warning)
    environment = worker_environment(config, platform, warn)
    tools = schemas if config.agent.describe_tools else []
    encoder = load_prompt_encoder(config.model, config.data, assets, tools)
    if config.placement.actor:
        check_same_inputs(config, model, encoder)
    dataset = open_dataset(config.data, encoder.tokenizer)
    warnings = RowWarnings(warn)
    for rows in (dataset.training, dataset.validation):
        # Quietly: a row is reported when the run skips it.
        ledger = SkipTracker(len(rows), config.data, lambda _: None)
        check_verifiers(config.reward, data_sources := ledger.probe(rows, encoder, warnings))
        if config.placement.actor and rows is dataset.training:
            _check_teacher_routes(config.distillation, data_sources, warn)
    warnings.read(dataset.validation, range(len(dataset.validation)), encoder.template_warnings)
    if config.agent.environment:
        check_environment(
            config.agent, dataset.training if len(dataset.training) else dataset.validation, encoder, warn
        )
    config = _with_length(config, len(dataset.training))
    return RunContext(config, assets, encoder, dataset, environment, tools, frozenset(warnings.said))


def _check_teacher_routes(settings: DistillationSettings, data_sources: set[str], warn: Callable[[str], None]) -> None:
    used = set(map(settings.teacher_of, sorted(data_sources))) if settings.routes else set()
    for pattern in (pattern for pattern, teacher in settings.routes.items() if teacher not in used):
        warn(
            f"{settings.key_of('routes')}: {pattern!r} gives its teacher none of the rows tried, whose data_source is "
            f"{', '.join(map(repr, sorted(data_sources)[:10]))}."
        )


def _with_length(config: Config, rows: int) -> Config:
    if not config.run.epochs or "iterations" in config.run.model_fields_set:
        return config
    iterations = max(math.ceil(config.run.epochs * rows / config.groups_per_iteration), 1)
    return config.changed({("run", "iterations"): iterations})


def memory_warnings(config: Config, model: Architecture, platform: Platform) -> list[str]:
    """Warns if the recipe exceeds this node's device or host memory. All nodes are assumed to be like it."""
    devices = reported_memory(platform.name)
    ranks = math.ceil(config.layout.ranks / Launch.from_environment().nodes)
    host, on_cpu = psutil.virtual_memory().total, platform.ray_resource is None
    return [
        *device_warnings(config, model, devices),
        *host_warnings(config, model, min(ranks, len(devices) or ranks), host, on_cpu),
    ]


def worker_environment(config: Config, platform: Platform, warn: Callable[[str], None]) -> dict[str, str]:
    """The workers' variables, by rising priority: the platform's, this shell's, the recipe's, required ones."""
    required = REQUIRED | platform.environment(eager=config.engine_eager, deterministic=config.run.deterministic)
    variables = {name: os.environ.get(name, value) for name, value in platform.default_environment.items()}
    variables |= {name: os.environ[name] for name in ("VLLM_API_KEY",) if name in os.environ}
    variables |= without_expandable_segments(os.environ)
    for name, value in _listed(config, warn).items():
        per_worker = _PER_WORKER.fullmatch(name) and "each worker is given its own rank and device"
        if reason := per_worker or why_unusable(name, value, required):
            warn(f"Dropping {name} of {config.run.environment_file}: {reason}.")
        else:
            variables[name] = value
    return variables | required


def _listed(config: Config, warn: Callable[[str], None]) -> dict[str, str]:
    if not (path := config.run.environment_file):
        return {}
    if not Path(path).is_file():
        warn(f"{config.run.key_of('environment_file')}: {path} does not exist, so no variables are taken from it.")
        return {}
    listed = read_mapping(path, "environment file").get("env_vars") or {}
    if not isinstance(listed, dict):
        raise InputError(f"env_vars in {path} must hold `NAME: value` lines.")
    return {str(name): str(value) for name, value in listed.items()}
