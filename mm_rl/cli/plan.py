import json
import math
import re
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from mm_rl.cli.arguments import AsJson, Overrides, Recipe
from mm_rl.errors import InputError
from mm_rl.platform.detect import as_platform, platform_name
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
    platform: Annotated[
        Literal["cpu", "cuda", "ascend"] | None, typer.Option(help="Plan for this platform; default: this machine's.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Check a recipe and predict its memory, from the model's config alone: no weights, data or device."""
    if device_memory is not None and not 0 < device_memory <= _MOST_GIB:
        raise InputError(f"--device-memory is {device_memory:g}. Give one device's memory in GiB, such as 64.")
    from mm_rl.config.loading import load_config
    from mm_rl.planning.summary import summarize

    with as_platform(platform or platform_name()):
        config = load_config(recipe, overrides or ())
        plan = summarize(config, device_memory)
    if as_json:
        print(json.dumps(plan, indent=1))
        return
    if not config.stages:
        _print_run(config, plan, plan["no_effect"])
    for number, (name, stage) in enumerate(config.stages.items()):
        print("\n" * bool(number) + f"=== Stage {name} ===")
        # A shared key that one stage does not use is no fault, as long as another does.
        own = plan["stages"][name]["no_effect"]
        idle = {key: why for key, why in own.items() if key in plan["no_effect"] or key not in config.given}
        _print_run(stage, plan["stages"][name], idle)
    if plan["fit"] is None:
        print("\nAdd --device-memory GIB to learn whether it fits, and which token budgets and offloads it gets.")
    if plan["platform"] == "cpu" and not platform:
        print("This machine has no accelerator. Add --platform cuda or ascend for their logits chunk and graphs.")


def _print_run(config: "Config", plan: dict[str, Any], no_effect: dict[str, str]) -> None:
    _print_layout(config, plan)
    _print_keys_without_effect(no_effect)
    if plan["group_splits"]:
        _print_splits(config, plan)
    if plan["memory"]:
        _print_memory(config, plan)
    if plan["fit"]:
        _print_fit(plan["fit"])


def _print_layout(config: "Config", plan: dict[str, Any]) -> None:
    from mm_rl.planning.memory import gib
    from mm_rl.planning.search import ASSUMED_DEVICE

    layout, trained = plan["layout"], plan["trained_parameters"]
    share = f", {trained:,} of them trained" if 0 < trained < plan["parameters"] else ""
    print(
        f"Model      {plan['parameters']:,} parameters"
        + (f", and {trained:,} in adapters" if trained and config.lora.rank else share)
    )
    if plan["critic_parameters"]:
        print(f"Critic     {plan['critic_parameters']:,} parameters")
    for parameters in plan["teacher_parameters"]:
        print(f"Teacher    {parameters:,} parameters")
    if trained:
        sizes = " x ".join(
            f"{name.upper()} {layout[name]}" for name in ("tp", "pp", "cp", "dp") if name != "cp" or layout[name] > 1
        )
        experts = f", EP {layout['ep']}" if layout["ep"] > 1 else ""
        print(f"Training   {sizes}{experts}, layers per stage {plan['pipeline_layers']}")
    if plan["rollout_replicas"]:
        experts = f", EP {layout['engine_ep']}" if layout["engine_ep"] > 1 else ""
        apart = f", on {layout['rollout_ranks']} further devices" if layout["rollout_ranks"] else ""
        print(f"Rollout    {plan['rollout_replicas']} replicas of TP {layout['engine_tp']}{experts}{apart}")
    elif config.servers.addresses:
        print(f"Rollout    {len(config.servers.addresses)} external servers, whose memory is not planned")
    if plan["automatic"] is not None:
        device = gib(plan["fit"]["device_memory"]) if plan["fit"] else f"{gib(ASSUMED_DEVICE)} (assumed)"
        chosen = " ".join(f"{key}={str(value).lower()}" for key, value in plan["automatic"].items())
        print(f"Automatic  for devices of {device}: {chosen or 'nothing needs splitting further'}")
    if plan["choice"]:
        print(f"Chosen     {plan['choice']}")
    if trained:
        samples, steps = plan["samples_per_iteration"], plan["optimizer_steps_per_iteration"]
        print(f"Iteration  {samples} samples, {steps} optimizer steps")
        print(
            "Length     "
            + (f"{plan['epochs']:g} passes over the rows" if plan["epochs"] else f"{plan['iterations']} iterations")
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
    elif whole > plan["token_budget"] and batch.key_of("token_budgets") in plan["chosen"]:
        print(f"  None splits at {whole:,} tokens a pass.")
    elif whole > plan["token_budget"] and batch.token_budgets:
        print(f"  None splits with {batch.key_of('update_tokens')}={whole}")
    elif whole > plan["token_budget"]:
        print(
            f"  None splits with {batch.key_of('longest_samples_per_pass')}={math.ceil(whole / config.longest_sample)}"
        )


def _print_memory(config: "Config", plan: dict[str, Any]) -> None:
    from mm_rl.planning.memory import GIB, gib

    unit, size = ("GiB", GIB) if max(plan["memory"].values()) >= GIB else ("MiB", 2**20)
    headings = [part.replace("kv_", "KV ") for part in next(iter(plan["memory_parts"].values()))]
    print(f"\nMemory per device at the worst, in {unit}")
    print(f"  {'':<10}" + "".join(f"{heading:>12}" for heading in (*headings, "total")))
    for phase, parts in plan["memory_parts"].items():
        cells = (f"{value / size:.1f}" if value else "-" for value in (*parts.values(), plan["memory"][phase]))
        print(f"  {phase:<10}" + "".join(f"{cell:>12}" for cell in cells))
    if plan["layout"]["rollout_ranks"]:
        print("  receive and rollout are on the rollout's devices, and the other phases on the trainer's.")
    if "rollout" in plan["memory"]:
        sequences = config.engine.max_sequences
        print(f"  The KV cache holds {plan['cached_samples']} longest samples; max_num_seqs is {sequences}.")
    print(f"  A further {gib(plan['reserve'])} is reserved for the runtime, communicators and graphs.")
    if host := plan["host_memory"]:
        total = sum(host.values())
        print(f"\nHost memory: {gib(total)} per device, {gib(total * config.layout.ranks)} in all")
        print("  " + ", ".join(f"{part.replace('_', ' ')} {gib(value)}" for part, value in host.items() if value))
        cuda, ascend = (gib(plan["pinned_host_memory"][name]) for name in ("cuda", "ascend"))
        print(f"  Pinned, with the allocator's rounding: {cuda} per device on CUDA, {ascend} on Ascend")


def _print_fit(fit: dict[str, Any]) -> None:
    from mm_rl.planning.memory import gib

    print(f"\n{'Fits' if fit['fits'] else 'Does not fit'} devices of {gib(fit['device_memory'])}.")
    for reason in fit["shortages"]:
        print(f"  {reason}")
    if fit["overrides"]:
        print(f"Nearest layout that fits:\n  {' '.join(fit['overrides'])}")
    hosted = any(re.search("optimizer_(cpu_offload|offload_fraction)", one) for one in fit["overrides"] or ())
    if hosted:
        print("  That moves optimizer state to the host. Plan with these overrides to see the host's memory.")
    if fit["least_devices"] is None and not hosted:
        print("No layout fits. Lower max_prompt_length or max_tokens, or take larger devices or a smaller model.")
    elif fit["least_devices"]:
        print(f"Least devices{' without that' if hosted else ''}: {fit['least_devices']}")
        if fit["least_devices_overrides"] not in ([], fit["overrides"]):
            print(f"  {' '.join(fit['least_devices_overrides'])}")
