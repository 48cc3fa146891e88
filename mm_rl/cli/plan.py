import json

from mm_rl.cli.arguments import AsJson, Overrides, Recipe
from mm_rl.reporting.terminal import printable


def command(recipe: Recipe, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Check a recipe from the model's config alone: no weights, data or device."""
    from mm_rl.config.loading import load_config
    from mm_rl.planning.summary import summarize

    config = load_config(recipe, overrides or ())
    plan = summarize(config)
    if as_json:
        print(json.dumps(plan, indent=1))
        return
    layout = config.layout
    print(f"Model      {plan['parameters']:,} parameters")
    print(f"Training   TP {layout.tp} x PP {layout.pp} x DP {layout.dp}, layers per stage {plan['pipeline_layers']}")
    print(f"Rollout    {layout.replicas} replicas of TP {layout.engine_tp}")
    print(
        f"Iteration  {plan['samples_per_iteration']} samples, {plan['optimizer_steps_per_iteration']} optimizer steps"
    )
    by_reason: dict[str, list[str]] = {}
    for name, reason in plan["no_effect"].items():
        by_reason.setdefault(reason, []).append(name)
    if by_reason:
        print("\nKeys without effect")
    for reason, names in by_reason.items():
        print(printable(f"  {reason}\n" + "\n".join(f"    {name}" for name in names)))
