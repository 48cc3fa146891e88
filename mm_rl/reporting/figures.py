"""What the report shows of the metrics: headline figures, line charts, time by phase and a table of sources."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from mm_rl.reporting.terminal import duration, number, percent

WIDTH, HEIGHT = 400, 190
LEFT, RIGHT, TOP, BOTTOM = 50, 386, 10, 168
MAX_POINTS = 160
_MAX_DOTS = 25

Points = Sequence[tuple[int, float]]


@dataclass(frozen=True)
class Curve:
    line: str
    band: str
    """The outline of the lowest and highest values, where a point stands for several iterations."""
    dots: list[tuple[float, float]]


@dataclass(frozen=True)
class Plot:
    curves: list[Curve]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def plot(series: Sequence[Points], span: tuple[int, int], label: Callable[[float], str], from_zero: bool) -> Plot:
    """Lay out series of (iteration, value), none of them empty, over the iterations of `span`."""
    first, last = span[0], max(span[1], span[0] + 1)
    values = [value for points in series for _, value in points] + ([0] if from_zero else [])
    levels = _levels(*_widened(min(values), max(values)), whole=all(isinstance(value, int) for value in values))

    def x(iteration: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * (iteration - first) / (last - first), 1)

    def y(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (value - levels[0]) / (levels[-1] - levels[0]), 1)

    curves = []
    for points in series:
        bins = _bins(points)
        middle = [(x(at), y(fmean(values))) for at, values in bins]
        outline = [(x(at), y(max(values))) for at, values in bins] + [(x(at), y(min(v))) for at, v in reversed(bins)]
        band = _path(outline) if len(bins) < len(points) else ""
        curves.append(Curve(_path(middle), band, middle if len(middle) <= _MAX_DOTS else []))
    marks = [mark for mark in _levels(first, last, whole=True) if first <= mark <= last]
    return Plot(curves, [(x(mark), f"{mark:,.0f}") for mark in marks], [(y(level), label(level)) for level in levels])


def _bins(points: Points) -> list[tuple[float, list[float]]]:
    members = defaultdict(list)
    for index, point in enumerate(points):
        members[index * MAX_POINTS // len(points)].append(point)
    return [(fmean([at for at, _ in part]), [value for _, value in part]) for part in members.values()]


def _widened(low: float, high: float) -> tuple[float, float]:
    """A range wide enough for labels of three digits to differ."""
    size = max(abs(low), abs(high))
    if size < 1e-30:
        return 0, 1
    return (low - size / 10, high + size / 10) if high - low < size / 20 else (low, high)


def _levels(low: float, high: float, whole: bool) -> list[float]:
    """At least two round numbers that enclose low and high."""
    rough = max((high - low) / 5, 1.0 if whole else 0.0)
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough * (1 - 1e-9))
    start = math.floor(low / step + 1e-9)
    return [index * step for index in range(start, max(math.ceil(high / step - 1e-9), start + 1) + 1)]


def _path(corners: Sequence[tuple[float, float]]) -> str:
    return " ".join(f"{x:g},{y:g}" for x, y in corners)


MAX_CURVES = 8
MAX_SOURCES = 50
RECENT = 10
# Also false for NaN. Beyond it, sums and ranges of values would overflow.
_LARGEST = 1e100

Series = dict[str, list[tuple[int, float]]]
Show = Callable[[float], str]


@dataclass(frozen=True)
class _Panel:
    title: str
    curves: dict[str, str]
    """Label by metric name. A `*` in the name matches anything, and fills the `*` in the label."""
    show: Show = number
    from_zero: bool = True
    unit: int = 1


_PHASES = {
    "timing/rollout": "rollout",
    "timing/update": "update",
    "timing/old_log_p": "old log-probs",
    "timing/ref_log_p": "reference log-probs",
    "timing/teacher": "teacher",
    "timing/values": "values",
    "timing/update_critic": "critic's part of the update",
    "timing/resharding_to_infer": "to the engine",
    "timing/resharding_to_train": "to the trainer",
    "timing/adv": "advantages",
    "timing/validation": "validation",
}
_REWARDS = {"reward/mean": "all groups", "val/reward": "validation", "dapo/score/mean": "kept groups"}
_CORRECTED = {
    "rollout/is_bounded_share": "weights bounded",
    "rollout/rejected_token_share": "tokens rejected",
    "rollout/rejected_sample_share": "samples touched",
}
_SCORE = re.compile(r"val/(?:((?:set|source)/.*)/)?(accuracy|(?:avg|pass|maj)@[0-9]{1,9})", re.DOTALL)
_MAX_SCORES = 30
_FILTER_RESULTS = ("kept", "all_wrong", "all_right", "all_equal", "surplus")
_SECTIONS = {
    "Learning": [
        _Panel("Accuracy", {"train/accuracy": "training", "val/accuracy": "validation"}, percent),
        _Panel("Validation avg@n and pass@k", {"val/avg@*": "avg@*", "val/pass@*": "pass@*"}, percent),
        _Panel("Validation maj@k", {"val/maj@*": "maj@*"}, percent),
        _Panel("Loss on the answers", {"train/loss": "training", "val/loss": "validation"}),
        _Panel("Reward", _REWARDS, from_zero=False),
        _Panel("Response length in tokens", {"response_length/mean": "mean", "response_length/max": "longest"}),
        _Panel("Groups kept and filtered", {f"filter/{name}": name.replace("_", " ") for name in _FILTER_RESULTS}),
        _Panel("Divergence from the teacher", {"distillation/divergence": "per token"}, from_zero=False),
        _Panel("Entropy", {"actor/entropy": "per token"}),
        _Panel("Train-rollout mismatch", {"rollout/logprob_gap_mean": "mean", "rollout/logprob_gap_max": "largest"}),
    ],
    "Episodes": [
        _Panel("Turns and calls per episode", {"episode/turns": "turns", "episode/tool_calls": "calls"}),
        _Panel("How episodes ended", {"episode/outcome/*": "*"}, percent),
        _Panel("Calls that failed", {"episode/tool_error_share": "share"}, percent),
    ],
    "Data and rewards": [
        _Panel("Score by verifier", {"*_rewards/mean": "*"}, from_zero=False),
        _Panel("Further reward figures", {"reward/extra/*": "*"}, from_zero=False),
        _Panel("Reward failures", {"reward/timeouts": "time-outs", "reward/errors": "errors"}),
        _Panel("Responses cut at the length limit", {"response_length/clip_ratio": "share"}, percent),
        _Panel("Prompt length in tokens", {"prompt_length/mean": "mean", "prompt_length/max": "longest"}),
        _Panel("Rows left out", {"data/bad_rows": "unreadable", "data/dropped_rows": "too long"}),
        _Panel("Training accuracy by source", {"source/*/accuracy": "*"}, percent),
        _Panel("Keep rate", {"filter/keep_rate": "all sources", "source/*/keep_rate": "*"}, percent),
        _Panel("Validation accuracy by source", {"val/source/*/accuracy": "*"}, percent),
        _Panel("Validation avg@n by source", {"val/source/*/avg@*": "*"}, percent),
        _Panel("Validation accuracy by set", {"val/set/*/accuracy": "*"}, percent),
    ],
    "Optimization": [
        _Panel("Policy loss", {"actor/pg_loss": "loss"}, from_zero=False),
        _Panel("Value loss", {"critic/vf_loss": "loss"}),
        _Panel("Returns' variance explained", {"critic/vf_explained_var": "by the critic"}, from_zero=False),
        _Panel("Gradient norm", {"actor/grad_norm": "before clipping", "critic/grad_norm": "critic"}),
        _Panel("Tokens clipped", {"actor/pg_clipfrac": "share"}, percent),
        _Panel("KL divergence", {"actor/ppo_kl": "from the old policy", "actor/kl_loss": "from the reference"}),
        _Panel(
            "Importance weights", {"rollout/is_weight_mean": "mean", "rollout/is_effective_share": "effective share"}
        ),
        _Panel("Rollout correction", _CORRECTED, percent),
        _Panel("Updates since sampling", {"rollout/staleness/mean": "mean", "rollout/staleness/max": "most"}),
        _Panel("Learning rate", {"actor/lr": "rate"}),
        _Panel("Skipped steps", {"train/skipped_steps": "not finite"}),
    ],
    "Speed": [
        _Panel("Seconds by phase", _PHASES),
        _Panel("Tokens per second per device", {"e2e_tps": "overall", "update_tps": "update", "vllm_tps": "rollout"}),
        _Panel("Model FLOPs utilization", {"perf/mfu": "MFU"}, percent),
        _Panel("Peak memory in GiB", {"memory/*": "*"}, unit=2**30),
    ],
}


@dataclass(frozen=True)
class Chart:
    title: str
    legend: list[tuple[str, str]]
    """Each curve's label and latest value."""
    left_out: int
    plot: Plot


def by_name(lines: Sequence[Mapping[str, Any]]) -> Series:
    """Each metric's finite values, with their iterations."""
    series: Series = defaultdict(list)
    for line in lines:
        iteration = line["iteration"]
        for name, value in line.items():
            if type(value) in (float, int) and -_LARGEST < value < _LARGEST:
                series[name].append((iteration, value))
    return dict(series)


def headlines(series: Series) -> list[tuple[str, str, str]]:
    """Label, latest value and a remark for the figures at the top."""
    cards = []
    if points := series.get("val/accuracy"):
        remark = f"from {percent(points[0][1])}, best {percent(max(value for _, value in points))}"
        cards.append(("Validation accuracy", percent(points[-1][1]), remark))
    for name, label, show in (
        ("train/accuracy", "Training accuracy", percent),
        ("reward/mean", "Reward", number),
        ("response_length/mean", "Response length", number),
        ("e2e_tps", "Tokens/s per device", number),
    ):
        if points := series.get(name):
            cards.append((label, show(points[-1][1]), f"from {show(points[0][1])}"))
    if points := series.get("timing/all"):
        seconds = total(series, "timing/all")
        remark = f"{duration(seconds / len(points))} per iteration"
        cards.append(("Time", duration(seconds + total(series, "timing/validation")), remark))
    return cards


def sections(series: Series) -> dict[str, list[Chart]]:
    """The charts that have data, by section."""
    charts = {
        title: [chart for panel in panels if (chart := _chart(panel, series))] for title, panels in _SECTIONS.items()
    }
    return {title: found for title, found in charts.items() if found}


def time_by_phase(series: Series) -> list[tuple[str, float, float]]:
    """Label, seconds over the whole run and share, in the order of the chart's curves."""
    seconds = {label: total(series, name) for name, label in _PHASES.items() if name in series}
    rest = total(series, "timing/all") + total(series, "timing/validation") - sum(seconds.values())
    if rest > 1e-3:
        seconds["other"] = rest
    whole = sum(seconds.values())
    return [(label, part, part / whole) for label, part in seconds.items()] if whole > 0 else []


def sources(series: Series) -> list[tuple[str, list[float | None]]]:
    """Each source with its first and recent training accuracy, recent keep rate, and first and last validation."""
    names = {*_matches("source/*/accuracy", series).values(), *_matches("val/source/*/accuracy", series).values()}
    rows = []
    for name in sorted(names):
        accuracy, kept = series.get(f"source/{name}/accuracy", []), series.get(f"source/{name}/keep_rate", [])
        validation = series.get(f"val/source/{name}/accuracy", [])
        # A short run's first and recent iterations must not be the same ones.
        count = max(1, min(RECENT, len(accuracy) // 2))
        parts = (accuracy[:count], accuracy[-count:], kept[-count:], validation[:1], validation[-1:])
        rows.append((name, [sum(value for _, value in part) / len(part) if part else None for part in parts]))
    return rows


def validation_scores(lines: Sequence[Mapping[str, Any]]) -> dict[str, dict[str, float]]:
    """The latest validation's scores by name, for all rows and for each set and source."""
    latest: Mapping[str, Any] = next((line for line in reversed(lines) if "val/accuracy" in line), {})
    parts: dict[str, dict[str, float]] = defaultdict(dict)
    for name, value in latest.items():
        if (match := _SCORE.fullmatch(name)) and type(value) in (float, int) and 0 <= value <= 1:
            scores = parts[(match[1] or "all rows").replace("/", " ", 1)]
            if len(scores) < _MAX_SCORES:
                scores[match[2]] = value
    return dict(sorted(parts.items()))


def _chart(panel: _Panel, series: Series) -> Chart | None:
    curves = [
        (label.replace("*", part), series[name])
        for pattern, label in panel.curves.items()
        for name, part in _matches(pattern, series).items()
    ]
    if not curves:
        return None
    shown = curves[:MAX_CURVES]
    if panel.unit != 1:
        shown = [(name, [(at, value / panel.unit) for at, value in points]) for name, points in shown]
    span = series["iteration"][0][0], series["iteration"][-1][0]
    label = (lambda share: f"{number(100 * share)}%") if panel.show is percent else panel.show
    return Chart(
        panel.title,
        [(name, panel.show(points[-1][1])) for name, points in shown],
        len(curves) - len(shown),
        plot([points for _, points in shown], span, label, panel.from_zero),
    )


def _matches(pattern: str, series: Series) -> dict[str, str]:
    """What the first `*` stands for in each metric name that fits the pattern."""
    expression = re.compile(re.escape(pattern).replace(r"\*", "(.*)"), re.DOTALL)
    return {name: "".join(match.groups()[:1]) for name in sorted(series) if (match := expression.fullmatch(name))}


def total(series: Series, name: str) -> float:
    return sum(value for _, value in series.get(name, ()))
