"""Directed graphs in columns."""

from matplotlib.patches import FancyArrowPatch, FancyBboxPatch
from matplotlib.path import Path

from lemmalens.reports.exhibits import Graph
from lemmalens.reports.figures.palette import MUTED
from lemmalens.reports.figures.sheet import SMALL, WIDTH, Sheet, blank, height_of, width_of, wrap

_GAP = 26.0


def draw_graph(graph: Graph) -> Sheet:
    """Left to right if that fits the page; otherwise top to bottom, if that is narrower."""
    if not graph.nodes:
        return blank()
    order = sorted(set(graph.nodes.values()))
    columns = [[node for node, column in graph.nodes.items() if column == place] for place in order]
    texts = {node: wrap(node, 90, SMALL) for node in graph.nodes}
    wide = max(width_of(text, SMALL) for text in texts.values()) + 10
    high = max(height_of(text, SMALL) for text in texts.values()) + 8
    most = max(map(len, columns))
    flat_width = len(columns) * (wide + _GAP)
    flat = flat_width <= max(WIDTH, most * (wide + 10))
    # `along` follows the arrows and `across` runs within a column.
    length, breadth = (wide, high) if flat else (high, wide)
    pitch_along = max(length + _GAP, min(WIDTH / len(columns), length + 70) if flat else 0)
    pitch_across = breadth + 10
    ranks = {node: rank for rank, column in enumerate(columns) for node in column}
    detours = any(ranks[target] - ranks[source] != 1 for source, target in graph.edges)
    size = (len(columns) * pitch_along, most * pitch_across + (2 * _GAP if detours else 0))
    places = {
        node: ((rank + 0.5) * pitch_along, size[1] / 2 + (index - (len(column) - 1) / 2) * pitch_across)
        for rank, column in enumerate(columns)
        for index, node in enumerate(column)
    }

    def at(along: float, across: float) -> tuple[float, float]:
        return (along, across) if flat else (across, along)

    sheet = Sheet(*at(*size))
    for source, target in graph.edges:
        (start, side), (end, other) = places[source], places[target]
        start, end = start + length / 2, end - length / 2
        # An edge that skips columns bows outwards, so that it is not taken for two short ones.
        bow = 0.0 if ranks[target] - ranks[source] == 1 else min(breadth, _GAP + 10) + 4
        bow *= -1 if side + other <= size[1] else 1
        reach = max((end - start) / (4 if bow else 2), _GAP / 2)
        points = [at(start, side), at(start + reach, side + bow), at(end - reach, other + bow), at(end, other)]
        path = Path(points, [Path.MOVETO, Path.CURVE4, Path.CURVE4, Path.CURVE4])
        sheet.add(FancyArrowPatch(path=path, arrowstyle="-|>", mutation_scale=8, color=MUTED, linewidth=0.8))
    for node, text in texts.items():
        x, y = at(*places[node])
        corner, style = (x - wide / 2, y - high / 2), "round,pad=0,rounding_size=3"
        sheet.add(FancyBboxPatch(corner, wide, high, style, facecolor="#f3f5f7", edgecolor=MUTED, linewidth=0.7))
        sheet.text(x, y, text, SMALL)
    return sheet
