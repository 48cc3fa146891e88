"""The geometry of a line chart, for the report to draw as SVG."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean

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
