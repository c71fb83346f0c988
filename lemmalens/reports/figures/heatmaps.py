"""Matrices side by side. Each has its own labels and colour bar, so a narrow screen can stack them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.collections import LineCollection

from lemmalens.reports.exhibits import Heatmaps, Panel
from lemmalens.reports.figures.palette import DIVERGING, INK, MUTED, paint, ramp
from lemmalens.reports.figures.scales import label
from lemmalens.reports.figures.sheet import SIZE, SMALL, Box, Sheet, blank, height_of, shorten, width_of, wrap

_PAGE, _WIDEST_TILE = 560.0, 374.0
_LABEL = 8.0
_MOST_LABELS = 40
_MOST_NUMBERS = 600


@dataclass(frozen=True)
class _Colours:
    low: float
    high: float
    square_root: bool

    @classmethod
    def of(cls, panels: Sequence[Panel], square_root: bool) -> "_Colours":
        values = np.concatenate([np.ravel(panel.values) for panel in panels])
        values = values[np.isfinite(values)]
        high = float(np.abs(values).max(initial=0)) or 1.0
        # Rounding noise below zero is no reason to give up half the scale.
        return cls(-high if values.min(initial=0) < -1e-6 * high else 0.0, high, square_root)

    def shares(self, values: np.ndarray) -> np.ndarray:
        signed = np.clip(values, self.low, self.high) / self.high
        if self.square_root:
            signed = np.sign(signed) * np.sqrt(np.abs(signed))
        return (signed + 1) / 2 if self.low else signed

    @property
    def middle(self) -> float:
        return 0.0 if self.low else self.high / (4 if self.square_root else 2)


def draw_heatmaps(heatmaps: Heatmaps) -> Sheet:
    panels = [panel for panel in heatmaps.panels if np.size(panel.values)]
    if not panels:
        return blank()
    width = min(_WIDEST_TILE, max({1: 290.0, 2: 250.0, 4: 230.0}.get(len(panels), 184.0), *map(_wanted_width, panels)))
    across = 2 if len(panels) == 4 and 2 * width <= _PAGE else max(1, min(len(panels), int(_PAGE // width)))
    title_height = max(height_of(wrap(panel.title, width - 12)) for panel in panels)
    tiles = [_Tile(panel, width, title_height, heatmaps.value_label) for panel in panels]
    heights = [max(tile.height for tile in tiles[start : start + across]) for start in range(0, len(tiles), across)]
    sheet = Sheet(across * width, sum(heights))
    shared = _Colours.of(panels, heatmaps.square_root)
    for index, tile in enumerate(tiles):
        row, column = divmod(index, across)
        x, y = column * width, sum(heights[:row])
        colours = shared if heatmaps.shared_scale else _Colours.of([tile.panel], heatmaps.square_root)
        tile.draw(sheet, x, y, colours, with_numbers=np.size(tile.panel.values) * len(tiles) <= _MOST_NUMBERS)
        sheet.tiles.append((tile.panel.title, (x, y, width, tile.height)))
    if any(np.isnan(np.asarray(panel.values)).any() for panel in panels):
        sheet.notes.append("Grey cells have no value.")
    if any(np.isinf(np.asarray(panel.values)).any() for panel in panels):
        sheet.notes.append("Infinite values take the colour at the end of the scale.")
    return sheet


def _are_names(labels: Sequence[str] | None) -> bool:
    """Labels that only count can be thinned out with no loss."""
    return any(text != str(index) for index, text in enumerate(labels or ()))


def _wanted_width(panel: Panel) -> float:
    """Enough for every label, if there are few enough to read."""
    columns = np.shape(panel.values)[1]
    labelled = _are_names(panel.columns) and columns <= _MOST_LABELS
    margin = min(100, max((width_of(text, _LABEL) for text in panel.rows or ()), default=10)) + 28
    return margin + max(120, 9 * columns if labelled else 0)


class _Tile:
    def __init__(self, panel: Panel, width: float, title_height: float, value_label: str) -> None:
        self.panel, self.width = panel, width
        rows, columns = np.shape(panel.values)
        row_names = [shorten(name, 100, _LABEL) for name in panel.rows or map(str, range(rows))]
        column_names = [shorten(name, 80, _LABEL) for name in panel.columns or map(str, range(columns))]
        left = max(width_of(name, _LABEL) for name in row_names) + 7 + (13 if panel.row_label else 0)
        side = min(width - left - 10, max(60.0 * columns, 110))
        least = min(10.0 * rows, 480) if panel.rows and rows != columns and rows <= 48 else 0
        least = max(least, min(width_of(panel.row_label, SMALL) - 7, 64))
        tall = max(min(side * rows / columns, 1.15 * side, 34.0 * rows if rows != columns else side), least, 18)
        self.box = (left + (width - left - 10 - side) / 2, title_height + 9, side, tall)
        self.left = left
        self.rows = _thinned(row_names, tall / rows, _LABEL + 0.4, named=_are_names(panel.rows))
        widest = max(width_of(name, _LABEL) for name in column_names)
        self.upright = not _are_names(panel.columns) or widest <= max(side / columns - 3.5, _LABEL)
        need = widest + 1.5 if self.upright else _LABEL + 0.4
        self.columns = _thinned(column_names, side / columns, need, named=_are_names(panel.columns))
        self.foot = self.box[1] + tall + 5 + (_LABEL + 1 if self.upright else widest)
        self.bar = self.foot + (13 if panel.column_label else 0) + 5
        self.value_label = wrap(value_label, width - 12, _LABEL, lines=2)
        self.height = self.bar + 19 + height_of(self.value_label, _LABEL) + 6

    def draw(self, sheet: Sheet, x: float, y: float, colours: _Colours, with_numbers: bool) -> None:
        panel, values = self.panel, np.asarray(self.panel.values)
        left, top, side, tall = x + self.box[0], y + self.box[1], *self.box[2:]
        down, along = tall / values.shape[0], side / values.shape[1]
        stops = DIVERGING if colours.low else ramp(panel.role)
        pixels = paint(colours.shares(values), stops)
        _framed(sheet, pixels, (left, top, side, tall))

        def centred(text: str, size: float, at: float) -> None:
            half = width_of(text, size) / 2 + 4
            sheet.text(min(max(left + side / 2, x + half), x + self.width - half), at, text, size)

        title = wrap(panel.title, self.width - 12)
        centred(title, SIZE, top - 5 - height_of(title) / 2)
        for index, name in self.rows:
            sheet.text(left - 3, top + (index + 0.5) * down, name, _LABEL, "right")
        for index, name in self.columns:
            if self.upright:
                sheet.text(left + (index + 0.5) * along, top + tall + 8, name, _LABEL)
            else:
                sheet.text(left + (index + 0.5) * along, top + tall + 3, name, _LABEL, "right", rotation=90)
        row_label = shorten(panel.row_label, max(tall + 8, 52), SMALL)
        sheet.text(left - self.left + 8, top + tall / 2, row_label, SMALL, rotation=90)
        centred(shorten(panel.column_label, self.width - 12, SMALL), SMALL, y + self.foot + 6)
        if with_numbers:
            _write_numbers(sheet, values, pixels, (left, top, along, down))
        length = min(side - 20, 130)
        start = left + (side - length) / 2
        _framed(sheet, paint(np.linspace(0, 1, 128)[None], stops), (start, y + self.bar, length, 5))
        for share, value in ((0, colours.low), (0.5, colours.middle), (1, colours.high)):
            sheet.text(start + share * length, y + self.bar + 12, label(value, 2), _LABEL, color=MUTED)
        centred(self.value_label, _LABEL, y + self.bar + 18 + height_of(self.value_label, _LABEL) / 2)


def _thinned(names: Sequence[str], room: float, need: float, named: bool) -> list[tuple[int, str]]:
    """Every label if they fit; otherwise a few at round positions."""
    if room >= need and (named or len(names) <= 16):
        return list(enumerate(names))
    least = max((need + 4) / room, len(names) / 10)
    power = 10 ** max(0, math.floor(math.log10(least)))
    step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= least)
    return list(enumerate(names))[::step]


def _framed(sheet: Sheet, pixels: np.ndarray, box: Box) -> None:
    left, top, width, height = box
    # Some PDF readers blur a small image, so each cell is several pixels wide.
    for axis in (0, 1):
        pixels = np.repeat(pixels, max(1, min(24, 240 // pixels.shape[axis])), axis)
    sheet.image(pixels, box)
    corners = [(left, top), (left + width, top), (left + width, top + height), (left, top + height), (left, top)]
    sheet.add(LineCollection([corners], colors=MUTED, linewidths=0.4))


def _write_numbers(sheet: Sheet, values: np.ndarray, pixels: np.ndarray, cell: Box) -> None:
    left, top, along, down = cell
    decimal = 0.1 <= np.abs(values[np.isfinite(values)]).max(initial=0) < 10
    # Colour says all there is to say of a mask, and of the zeros in a sparse matrix.
    zero = np.abs(values) < 0.005 if decimal else values == 0
    if values.size > 16 and (zero | (np.abs(values - 1) < 1e-6)).all():
        return
    shown = ~np.isnan(values) & (~zero | (zero.mean() < 0.5))
    texts = {index: _cell_text(float(value), decimal) for index, value in np.ndenumerate(values) if shown[index]}
    if down < _LABEL + 1 or any(width_of(text, _LABEL - 0.5) + 2 > along for text in texts.values()):
        return
    for (row, column), text in texts.items():
        colour = "white" if pixels[row, column] @ (0.3, 0.59, 0.11) < 130 else INK
        sheet.text(left + (column + 0.5) * along, top + (row + 0.5) * down, text, _LABEL - 0.5, color=colour)


def _cell_text(value: float, decimal: bool) -> str:
    if decimal and value != np.rint(value) and abs(abs(value) - 1) >= 0.005:
        return f"{round(value, 2) + 0.0:.2f}".replace("-", "−")
    return label(value)
