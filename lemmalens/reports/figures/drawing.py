"""An exhibit as SVG and PDF, the same bytes every time, whatever the user's matplotlib settings."""

import io
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from lemmalens.reports.exhibits import Bars, Graph, Heatmaps, Lines
from lemmalens.reports.figures.charts import draw_bars, draw_lines
from lemmalens.reports.figures.fonts import use_small_copy
from lemmalens.reports.figures.graphs import draw_graph
from lemmalens.reports.figures.heatmaps import draw_heatmaps
from lemmalens.reports.figures.sheet import Box, Sheet

_SETTINGS: dict[Any, Any] = {
    "font.family": "DejaVu Sans",
    "hatch.linewidth": 0.6,
    "image.composite_image": False,
    "pdf.fonttype": 42,  # Publishers refuse the default, Type 3.
    "svg.fonttype": "none",  # Text stays text, and a browser finds the glyphs that our font lacks.
    "svg.hashsalt": "lemmalens",
    "text.parse_math": False,
}


@dataclass(frozen=True)
class Drawing:
    svg: str
    width: float
    height: float
    pdf: bytes = b""
    tiles: Sequence[tuple[str, Box]] = ()
    notes: Sequence[str] = ()


def draw(exhibit: Lines | Bars | Heatmaps | Graph, pdf: bool) -> Drawing:
    with settings():
        sheet = lay_out(exhibit)
        svg, document = to_svg(sheet.figure), io.BytesIO()
        if pdf:
            use_small_copy(sheet.figure)
            sheet.figure.savefig(document, format="pdf", metadata={"CreationDate": None})
        return Drawing(svg, sheet.width, sheet.height, document.getvalue(), sheet.tiles, sheet.notes)


@contextmanager
def settings(**more: Any) -> Iterator[None]:
    with matplotlib.rc_context(), warnings.catch_warnings():
        matplotlib.rcdefaults()
        chosen: dict[Any, Any] = _SETTINGS | more
        matplotlib.rcParams.update(chosen)
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not support")
        yield


def to_svg(figure: Figure) -> str:
    text = io.StringIO()
    figure.savefig(text, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return re.sub(r"""(<text style="[^"]*'DejaVu Sans')""", r"\1, Verdana, sans-serif", text.getvalue())


def lay_out(exhibit: Lines | Bars | Heatmaps | Graph) -> Sheet:
    match exhibit:
        case Lines():
            return draw_lines(exhibit)
        case Bars():
            return draw_bars(exhibit)
        case Heatmaps():
            return draw_heatmaps(exhibit)
        case Graph():
            return draw_graph(exhibit)
