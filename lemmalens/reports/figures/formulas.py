"""Formulas, typeset as outlines so that they need no font, script or network."""

import re
from functools import lru_cache

from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.mathtext import MathTextParser

from lemmalens.reports.figures.drawing import Drawing, settings, to_svg
from lemmalens.reports.figures.palette import INK

_SIZE = 13
# Common TeX that mathtext knows under another name, spaces badly, or can do without.
_SPELLINGS = {
    **{"le": r"\leq", "ge": r"\geq", "tfrac": r"\frac", "lVert": r"\Vert", "rVert": r"\Vert"},
    **{"lvert": r"\vert", "rvert": r"\vert", "top": r"{\mathsf{T}}", "sum": r"\,\sum"},
    **dict.fromkeys(("displaystyle", "textstyle", "big", "Big", "bigl", "bigr", "Bigl", "Bigr"), ""),
}


@lru_cache(maxsize=256)
def typeset(tex: str) -> Drawing | None:
    """None if mathtext cannot set it; the page then shows its source."""
    spelled = re.sub(r"\\([A-Za-z]+)", lambda word: _SPELLINGS.get(word[1], word[0]), " ".join(tex.split()))
    spelled = re.sub(r"\\frac\b", _displayed, spelled)
    with settings(**{"svg.fonttype": "path", "text.parse_math": True}):
        font = FontProperties(size=_SIZE, math_fontfamily="cm")
        try:
            width, height, depth, *_ = MathTextParser("path").parse(f"${spelled}$", 72, font)
            width, height = float(width) + 4, float(height) + 6
            figure = Figure(figsize=(width / 72, height / 72), dpi=72)
            figure.text(2 / width, (depth + 3) / height, f"${spelled}$", fontproperties=font, color=INK)
            return Drawing(to_svg(figure), width, height)
        except (ValueError, RecursionError):
            return None


def _displayed(fraction: re.Match[str]) -> str:
    """As in TeX's display style, a fraction is full size unless it is inside another or in a script."""
    before = fraction.string[: fraction.start()]
    return fraction[0] if before.count("{") > before.count("}") else r"\dfrac"
