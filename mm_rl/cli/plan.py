import json
import math
from typing import TYPE_CHECKING, Annotated, Any

import typer

from mm_rl.cli.arguments import AsJson, Overrides, Recipe
from mm_rl.errors import InputError
from mm_rl.reporting.terminal import printable

if TYPE_CHECKING:
    from mm_rl.config.schema import Config

_MOST_GIB = 4096


def command(
    recipe: Recipe,
    overrides: Overrides = None,
    device_memory: Annotated[
        float | None, typer.Option(metavar="GIB", help="One device's memory: say whether it fits, and what would.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Check a recipe and predict its memory, from the model's config alone: no weights, data or device."""
    if device_memory is not None and not 0 < device_memory <= _MOST_GIB:
        raise InputError(f"--device-memory is {device_memory:g}. Give one device's memory in GiB, such as 64.")
    from mm_rl.config.loading import load_config
    from mm_rl.planning.summary import summarize

    config = load_config(recipe, overrides or ())
    plan = summarize(config, device_memory)
    if as_json:
        print(json.dumps(plan, indent=1))
        return
    _print_layout(config, plan)
    _print_keys_without_effect(plan["no_effect"])
    _print_splits(config, plan)
    _print_memory(config, plan)
    _print_fit(plan["fit"])


def _print_layout(config: "Config", plan: dict[str, Any]) -> None:
    layout = config.layout
    print(f"Model      {plan['parameters']:,} parameters")
    print(f"Training   TP {layout.tp} x PP {layout.pp} x DP {layout.dp}, layers per stage {plan['pipeline_layers']}")
    print(f"Rollout    {layout.replicas} replicas of TP {layout.engine_tp}")
    print(
        f"Iteration  {plan['samples_per_iteration']} samples, {plan['optimizer_steps_per_iteration']} optimizer steps"
    )


def _print_keys_without_effect(reasons: dict[str, str]) -> None:
    by_reason: dict[str, list[str]] = {}
    for name, reason in reasons.items():
        by_reason.setdefault(reason, []).append(name)
    if by_reason:
        print("\nKeys without effect")
    for reason, names in by_reason.items():
        print(printable(f"  {reason}\n" + "\n".join(f"    {name}" for name in names)))


def _print_splits(config: "Config", plan: dict[str, Any]) -> None:
    batch, whole = config.batch, plan["whole_group_tokens"]
    print(f"\nGroups that split at {plan['token_budget']:,} tokens a pass, with the longest prompts")
    print(f"  {'responses':<16}{'groups':>8}{'extra tokens':>14}")
    for row in plan["group_splits"]:
        lengths = " to ".join(dict.fromkeys(str(row[end]) for end in ("shortest_response", "longest_response")))
        print(f"  {lengths:<16}{row['split_share']:>8.0%}{row['extra_tokens']:>14.0%}")
    if not batch.share_prompt:
        print(f"  Every sample repeats its prompt, since {batch.key_of('share_prompt')} is false.")
    elif whole > plan["token_budget"] and batch.token_budgets:
        print(f"  None splits with {batch.key_of('update_tokens')}={whole}")
    elif whole > plan["token_budget"]:
        print(
            f"  None splits with {batch.key_of('longest_samples_per_pass')}={math.ceil(whole / config.longest_sample)}"
        )


def _print_memory(config: "Config", plan: dict[str, Any]) -> None:
    from mm_rl.planning.memory import GIB, gib

    unit, size = ("GiB", GIB) if max(plan["memory"].values()) >= GIB else ("MiB", 2**20)
    headings = [part.replace("kv_", "KV ") for part in plan["memory_parts"]["update"]]
    print(f"\nMemory per device at the worst, in {unit}")
    print(f"  {'':<10}" + "".join(f"{heading:>12}" for heading in (*headings, "total")))
    for phase, parts in plan["memory_parts"].items():
        cells = (f"{value / size:.1f}" if value else "-" for value in (*parts.values(), plan["memory"][phase]))
        print(f"  {phase:<10}" + "".join(f"{cell:>12}" for cell in cells))
    print(
        f"  The KV cache holds {plan['cached_samples']} longest samples; max_num_seqs is {config.engine.max_sequences}."
    )
    host = plan["host_memory"]
    print(
        f"\nHost memory: {gib(sum(host.values()))} per device, {gib(sum(host.values()) * config.layout.ranks)} in all"
    )
    print("  " + ", ".join(f"{part.replace('_', ' ')} {gib(value)}" for part, value in host.items() if value))


def _print_fit(fit: dict[str, Any] | None) -> None:
    from mm_rl.planning.memory import gib

    if fit is None:
        print("\nAdd --device-memory GIB to learn whether it fits.")
        return
    print(f"\n{'Fits' if fit['fits'] else 'Does not fit'} devices of {gib(fit['device_memory'])}.")
    for reason in fit["shortages"]:
        print(f"  {reason}")
    if fit["overrides"]:
        print(f"Nearest layout that fits:\n  {' '.join(fit['overrides'])}")
    if fit["least_devices"] is None:
        print("No layout fits. Lower max_prompt_length or max_tokens, or take larger devices or a smaller model.")
    else:
        print(f"Least devices: {fit['least_devices']}")
        if fit["least_devices_overrides"] not in ([], fit["overrides"]):
            print(f"  {' '.join(fit['least_devices_overrides'])}")
