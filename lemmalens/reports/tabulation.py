"""The data behind an exhibit, as rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lemmalens.reports.exhibits import Bars, Graph, Heatmaps, Lines, ResidualView, Series, Table

Rows = Sequence[Sequence[Any]]


def tabulate(exhibit: Lines | Bars | Heatmaps | Graph | Table | ResidualView) -> tuple[Sequence[str], Rows]:
    """Column names and rows. A chart has one row a point; a heatmap has one row for each of its rows."""
    match exhibit:
        case Lines():
            rows = [row for series in exhibit.series for row in _points(series, np.asarray(series.x).tolist())]
            return ["series", "role", exhibit.x_label or "x", exhibit.y_label or "y", "low", "high"], rows
        case Bars():
            rows = [row for series in exhibit.series for row in _points(series, exhibit.categories)]
            return ["series", "role", "category", exhibit.y_label or "value", "low", "high"], rows
        case Heatmaps():
            return _matrices(exhibit)
        case Graph():
            linked = {node for edge in exhibit.edges for node in edge}
            return ["from", "to"], [*exhibit.edges, *((node, None) for node in exhibit.nodes if node not in linked)]
        case Table():
            return exhibit.columns, exhibit.rows
        case ResidualView():
            rows = [
                [stage, variable, *row]
                for stage, values in zip(exhibit.stages, exhibit.values, strict=True)
                for variable, row in zip(exhibit.variables, values, strict=True)
            ]
            return ["stage", "variable", *_numbered(exhibit.tokens)], rows


def _points(series: Series, places: Sequence[Any]) -> list[list[Any]]:
    columns = (series.y, series.low, series.high)
    values = [[None] * len(places) if column is None else np.asarray(column).tolist() for column in columns]
    return [[series.label, series.role, *point] for point in zip(places, *values, strict=True)]


def _matrices(heatmaps: Heatmaps) -> tuple[Sequence[str], Rows]:
    width = max((np.shape(panel.values)[1] for panel in heatmaps.panels), default=0)
    labels = {tuple(panel.columns or ()) for panel in heatmaps.panels}
    shared = next(iter(labels)) if len(labels) == 1 else ()
    rows: list[list[Any]] = []
    for panel in heatmaps.panels:
        if panel.columns and not shared:
            rows.append([panel.title, None, "column labels", *panel.columns])
        for index, values in enumerate(np.asarray(panel.values).tolist()):
            rows.append([panel.title, index, panel.rows[index] if panel.rows else None, *values])
    columns = ["panel", "row", "label", *(_numbered(shared) or map(str, range(width)))]
    return columns, [row + [None] * (len(columns) - len(row)) for row in rows]


def _numbered(labels: Sequence[str]) -> list[str]:
    return [f"{index}: {label}" for index, label in enumerate(labels)]
