"""Line charts and bar charts."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.lines import Line2D
from matplotlib.patches import Rectangle

from lemmalens.reports.exhibits import Bars, Lines, Series
from lemmalens.reports.figures.palette import INK, MUTED, RULE, Look, looks
from lemmalens.reports.figures.scales import Scale, drawable, label
from lemmalens.reports.figures.sheet import SIZE, SMALL, WIDTH, Box, Sheet, blank, height_of, shorten, width_of, wrap

_PLOT_HEIGHT = 170.0
_BAR = 11.0
_MAX_BARS = 72
_FEW_POINTS = 24
_KEY = 30.0


def draw_lines(lines: Lines, categories: Sequence[str] = ()) -> Sheet:
    if not any(np.size(series.y) for series in lines.series):
        return blank()
    x = Scale.of([np.asarray(series.x) for series in lines.series], lines.log_x)
    y = Scale.of(_extents(lines.series), lines.log_y)
    if categories:
        places = [tick for tick in x.ticks if 0 <= tick < len(categories)]
        x = replace(x, ticks=places, labels=[shorten(categories[int(place)], 46, SMALL) for place in places])
    x_label, y_label = wrap(lines.x_label, WIDTH - 70), wrap(lines.y_label, _PLOT_HEIGHT + 10)
    left = height_of(y_label) + max((width_of(text, SMALL) for text in y.labels), default=0) + 13
    box = (left, 8.0, WIDTH - left - 14, _PLOT_HEIGHT)
    legend = _Legend(lines.series)
    below = box[1] + box[3] + 19
    sheet = Sheet(WIDTH, below + height_of(x_label) + legend.height + 4)
    axes = _frame(sheet, box, x, y)
    _ticks(sheet, axes, x, y)
    sheet.text(left + box[2] / 2, below + height_of(x_label) / 2, x_label)
    sheet.text(height_of(y_label) / 2 + 1, box[1] + box[3] / 2, y_label, rotation=90)
    under_points = any(series.style == "points" for series in lines.series)
    # Bands that coincide add up, and would hide their curves.
    shade = min(0.16, 0.32 / max(1, sum(series.low is not None for series in lines.series)))
    for index, (series, look) in enumerate(zip(lines.series, looks(lines.series), strict=True)):
        style = _line_style(series, look, under_points)
        _plot(axes, series, style, x, y, index / len(lines.series), max(shade, 0.06))
        key_x, key_y = legend.write(sheet, index, below + height_of(x_label))
        sheet.add(Line2D([key_x, key_x + 12, key_x + 24], [key_y] * 3, markevery=[1], **style))
    _note_gaps(sheet, lines.series, x, y)
    return sheet


def draw_bars(bars: Bars) -> Sheet:
    """Bars lie on their sides, which leaves room for long names and exact values. Very many become points."""
    groups, each = len(bars.categories), len(bars.series)
    if not groups * each:
        return blank()
    if groups * each > _MAX_BARS:
        points = [replace(series, x=np.arange(groups, dtype=float), style="points") for series in bars.series]
        return draw_lines(Lines("", "", points, y_label=bars.y_label, log_y=bars.log_y), bars.categories)
    scale = Scale.of(_extents(bars.series), bars.log_y, from_zero=True, ticks=5)
    names = [wrap(category, 115, SMALL) for category in bars.categories]
    pitch = max(each * _BAR, *(height_of(name, SMALL) for name in names)) + (8 if each < 3 else 12)
    left = max(width_of(name, SMALL) for name in names) + 9
    values = max(width_of(label(value), SMALL) for series in bars.series for value in np.asarray(series.y))
    box = (left, 4.0, WIDTH - left - max(values + 6, 16), groups * pitch)
    title, legend = wrap(bars.y_label, box[2]), _Legend(bars.series)
    below = box[1] + box[3] + 19
    sheet = Sheet(WIDTH, below + height_of(title) + legend.height + 4)
    down = Scale(box[1] + box[3], box[1], False, [], [])
    axes = _frame(sheet, box, scale, down)
    _ticks(sheet, axes, scale, down)
    sheet.text(left + box[2] / 2, below + height_of(title) / 2, title)
    if scale.low < 0:
        axes.vlines(0, down.low, down.high, colors=MUTED, linewidths=0.7)
    middles = box[1] + pitch * (np.arange(groups) + 0.5)
    for name, middle in zip(names, middles, strict=True):
        sheet.text(left - 6, middle, name, SMALL, "right")
    for index, (series, look) in enumerate(zip(bars.series, looks(bars.series), strict=True)):
        style: dict[str, Any] = {"facecolor": look.colour, "edgecolor": "white", "hatch": look.hatch, "linewidth": 0}
        _lay_bars(sheet, axes, series, style, scale, middles + _BAR * (index - (each - 1) / 2))
        key_x, key_y = legend.write(sheet, index, below + height_of(title))
        sheet.figure.add_artist(Rectangle((key_x + 8, key_y - 4.5), 16, 9, transform=sheet.points, **style))
    return sheet


class _Legend:
    """Below the plot, where it hides nothing, in as many columns as fit."""

    def __init__(self, series: Sequence[Series]) -> None:
        self.labels = [wrap(one.label, WIDTH - _KEY - 16, SMALL, lines=2) for one in series]
        self.pitch = max(width_of(text, SMALL) for text in self.labels) + _KEY + 10
        self.rows = math.ceil(len(series) / max(1, int(WIDTH // self.pitch)))
        self.row_height = max(SIZE, *(height_of(text, SMALL) for text in self.labels)) + 2.5
        self.height = self.rows * self.row_height + 7

    def write(self, sheet: Sheet, index: int, top: float) -> tuple[float, float]:
        """Write one label, and return where its key starts."""
        column, row = divmod(index, self.rows)
        x = (WIDTH + 10 - math.ceil(len(self.labels) / self.rows) * self.pitch) / 2 + column * self.pitch
        y = top + 7 + (row + 0.5) * self.row_height
        sheet.text(x + _KEY, y, self.labels[index], SMALL, "left")
        return x, y


def _extents(series: Sequence[Series]) -> list[np.ndarray]:
    return [np.asarray(column) for one in series for column in (one.y, one.low, one.high) if column is not None]


def _frame(sheet: Sheet, box: Box, x: Scale, y: Scale) -> Axes:
    axes = sheet.axes(box)
    axes.set_axis_off()
    if x.log:
        axes.set_xscale("log")
    if y.log:
        axes.set_yscale("log")
    axes.set_xlim(x.low, x.high)
    axes.set_ylim(y.low, y.high)
    return axes


def _ticks(sheet: Sheet, axes: Axes, x: Scale, y: Scale) -> None:
    """Two collections and plain text, which draw several times faster than matplotlib's own ticks."""
    (left, bottom), (right, top) = (_on_sheet(sheet, axes, *corner) for corner in ((x.low, y.low), (x.high, y.high)))
    rules, grid = [[(left, top), (left, bottom), (right, bottom)]], []
    places = [_on_sheet(sheet, axes, tick, y.low)[0] for tick in x.ticks]
    free_from = 0.0
    for place, text in zip(places, x.labels, strict=True):
        rules.append([(place, bottom), (place, bottom + 3)])
        grid.append([(place, top), (place, bottom)])
        half = width_of(text, SMALL) / 2
        if free_from <= place - half and place + half <= sheet.width:
            sheet.text(place, bottom + 10, text, SMALL)
            free_from = place + half + 3
    for tick, text in zip(y.ticks, y.labels, strict=True):
        place = _on_sheet(sheet, axes, x.low, tick)[1]
        rules.append([(left - 3, place), (left, place)])
        grid.append([(left, place), (right, place)])
        sheet.text(left - 5, place, text, SMALL, "right")
    sheet.add(LineCollection(grid, colors=RULE, linewidths=0.5, zorder=-1))
    sheet.add(LineCollection(rules, colors=MUTED, linewidths=0.7))


def _on_sheet(sheet: Sheet, axes: Axes, x: float, y: float) -> tuple[float, float]:
    across, up = axes.transData.transform((x, y))
    return float(across), sheet.height - float(up)


def _line_style(series: Series, look: Look, under_points: bool) -> dict[str, Any]:
    points = series.style == "points"
    # Where other series are points, markers on a line would be taken for them.
    marked = series.style == "line" and not under_points and (np.size(series.y) <= _FEW_POINTS or look.shares_role)
    filled = series.role in ("trained", "construction")
    return {
        "color": look.colour,
        "linestyle": "none" if points else look.dashes,
        # The optimum is wide and lies underneath, so that a curve that reaches it does not hide it.
        "linewidth": 2.1 if series.role == "optimum" else 1.3,
        "zorder": 3 if points else 1.9 if series.role == "optimum" else 2,
        "marker": look.marker if points or marked or np.size(series.y) == 1 else "none",
        "markersize": 2.2 if points and np.size(series.y) > 100 else 5 if points else 3.8,
        "markerfacecolor": look.colour if filled else "none" if points else "white",
        "markeredgewidth": 1.0,
    }


def _plot(axes: Axes, series: Series, style: dict[str, Any], x: Scale, y: Scale, phase: float, shade: float) -> None:
    across, up = x.shown(np.asarray(series.x)), y.shown(np.asarray(series.y))
    count, points = len(up), series.style == "points"
    stride = 1 if points or count <= _FEW_POINTS else count // 8
    axes.add_line(Line2D(across, up, markevery=(int(phase * stride), stride), **style))
    # A value between two gaps has no line to show it.
    there = np.pad(~np.isnan(across + up), 1)
    alone = there[1:-1] & ~there[:-2] & ~there[2:]
    if alone.any() and (stride > 1 or style["marker"] == "none"):
        axes.add_line(Line2D(across[alone], up[alone], color=style["color"], linestyle="none", marker="."))
    if series.low is None or not count:
        return
    low, high = y.clipped(np.asarray(series.low)), y.clipped(np.asarray(series.high))
    if points or count == 1:
        axes.vlines(across, low, high, colors=style["color"], linewidths=1)
    else:
        axes.fill_between(across, low, high, color=style["color"], alpha=shade, linewidth=0)


def _lay_bars(sheet: Sheet, axes: Axes, series: Series, style: dict[str, Any], scale: Scale, ys: np.ndarray) -> None:
    values, base, half = np.asarray(series.y), scale.low if scale.log else 0.0, _BAR / 2 - 0.7
    tips = np.nan_to_num(scale.shown(values), nan=base)
    corners = [
        [(base, y - half), (tip, y - half), (tip, y + half), (base, y + half)] for tip, y in zip(tips, ys, strict=True)
    ]
    axes.add_collection(PolyCollection(corners, **style), autolim=False)
    if series.low is not None:
        low, high = scale.clipped(np.asarray(series.low)), scale.clipped(np.asarray(series.high))
        axes.hlines(ys, low, high, colors=INK, linewidths=0.9)
        tips = np.fmax(tips, high)
    for value, tip, y in zip(values, tips, ys, strict=True):
        sheet.text(_on_sheet(sheet, axes, max(tip, base), y)[0] + 3, y, label(value), SMALL, "left", color=MUTED)


def _note_gaps(sheet: Sheet, all_series: Sequence[Series], x: Scale, y: Scale) -> None:
    for reason, log in (("infinite or too large to draw", False), ("zero or negative on a log axis", True)):
        counts = {}
        for series in all_series:
            across, up = np.asarray(series.x), np.asarray(series.y)
            finite = drawable(across, False) & drawable(up, False)
            lost = finite & np.isnan(x.shown(across) + y.shown(up)) if log else ~finite & ~np.isnan(up)
            if lost.any():
                counts[series.label] = int(lost.sum())
        if counts:
            listed = ", ".join(f"{count} of “{name}”" for name, count in counts.items())
            sheet.notes.append(f"Points left out as {reason}: {listed}.")
    empty = [f"“{series.label}”" for series in all_series if np.isnan(np.asarray(series.y)).all()]
    if empty:
        sheet.notes.append(f"There are no values for {', '.join(empty)}.")
