from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.text import Text

from lemmalens.core.errors import LemmaLensError
from lemmalens.reports.exhibits import Bars, Graph, Heatmaps, Lines, Panel, Series
from lemmalens.reports.figures.drawing import draw, lay_out, settings
from lemmalens.reports.figures.formulas import typeset
from lemmalens.reports.figures.palette import COLOURS, looks
from lemmalens.reports.figures.scales import Scale
from lemmalens.reports.validation import validated

LONG = "a label that goes on for much longer than anyone would want it to, and then some more"
ODD = [1.0, np.nan, np.inf, -np.inf, 0.0, -2.0, None, 1e308]
TOKENS = [f"token {index}" for index in range(20)]
DIFFICULT = {
    "nothing": Lines("", "", []),
    "empty series": Lines("", "", [Series("empty", [], low=[]), Series("one", [1], low=[-np.inf], high=[np.inf])]),
    "odd lines": Lines("", "", [Series("odd", ODD, ODD[::-1], low=ODD, high=ODD)], log_x=True, log_y=True),
    "nothing positive": Lines("", "", [Series("zero", [0, 0])], log_y=True),
    "many series": Lines("", "", [Series(f"{LONG} {n}", [n, 1e6]) for n in range(14)], LONG, LONG),
    "odd bars": Bars("", "", [LONG, *"abcdefg"], [Series("odd", ODD, low=ODD)], LONG, log_y=True),
    "signed bars": Bars("", "", ["a", "b"], [Series(f"s{n}", [n - 2, -1e-3]) for n in range(4)]),
    "many bars": Bars("", "", [f"head {n}" for n in range(144)], [Series("score", np.arange(144))]),
    "odd cells": Heatmaps("", "", [Panel("odd", [ODD]), Panel("none", []), Panel("nan", [[np.nan]])], "", False),
    "labelled": Heatmaps("", "", [Panel(LONG, np.eye(20), TOKENS, TOKENS, LONG, LONG)] * 2, LONG),
    "many panels": Heatmaps("", "", [Panel(f"head {n}", np.eye(60)) for n in range(7)]),
    "tangle": Graph("", "", {f"{LONG}{n}": n % 6 for n in range(9)}, [(f"{LONG}{n}", f"{LONG}3") for n in range(9)]),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("exhibit", DIFFICULT.values(), ids=DIFFICULT)
def test_text_stays_on_the_figure_and_never_overlaps(exhibit):
    with settings(**{"text.hinting": "no_hinting"}):
        sheet = lay_out(validated(exhibit))
        canvas = FigureCanvasAgg(sheet.figure)
        canvas.draw()
        texts = [artist for artist in sheet.figure.artists if isinstance(artist, Text) and artist.get_text()]
        boxes = [(text.get_text(), text.get_window_extent().padded(-1.5)) for text in texts]
    assert boxes
    assert not [text for text, box in boxes if min(box.min) < 0 or box.x1 > sheet.width or box.y1 > sheet.height]
    assert not [(one, other) for (one, box), (other, near) in combinations(boxes, 2) if box.overlaps(near)]


def test_points_that_cannot_be_drawn_are_reported():
    notes = draw(validated(Lines("", "", [Series("loss", [1, 0, -1, np.inf])], log_y=True)), pdf=False).notes
    assert notes == [
        "Points left out as infinite or too large to draw: 1 of “loss”.",
        "Points left out as zero or negative on a log axis: 2 of “loss”.",
    ]


def test_a_point_on_a_tick_is_drawn_at_that_ticks_label():
    with settings():
        sheet = lay_out(validated(Lines("", "", [Series("s", [0.01, 1, 100], [0, 20, 40])], log_y=True)))
    places = {text.get_text(): text.get_position() for text in sheet.figure.artists if isinstance(text, Text)}
    x, y = sheet.figure.axes[0].transData.transform((20, 100))
    assert places["20"][0] == pytest.approx(x)
    assert places["100"][1] == pytest.approx(sheet.height - y, abs=3.5)


@given(st.lists(st.floats(-1e140, 1e140), max_size=4), st.booleans(), st.booleans())
def test_an_axis_covers_its_values_with_distinct_labels(values, log, from_zero):
    scale = Scale.of([np.array(values)], log, from_zero)
    shown = scale.shown(np.array(values))
    assert all(scale.low <= value <= scale.high for value in shown[~np.isnan(shown)])
    assert len(set(scale.labels)) == len(scale.ticks) >= 2


def test_a_role_keeps_its_colour_and_its_series_are_told_apart():
    assert [look.colour for look in looks([Series("", [], role=role) for role in COLOURS])] == [*COLOURS.values()]
    several = looks([Series("", [])] * 6)
    for feature in ("colour", "marker", "dashes"):
        assert len({getattr(look, feature) for look in several}) == 6


def test_formulas_are_typeset_or_left_as_source():
    assert "<path" in typeset(r"\frac{a}{b} \le \big(\sum_i x_i\big)").svg
    assert typeset(r"\begin{unknown} x") is None


def test_a_single_number_is_a_level_line_across_the_other_series():
    level = validated(Lines("", "", [Series("Bayes", 0.75), Series("model", [0, 1, 1], [3, 6, 12])])).series[0]
    assert (list(level.x), list(level.y)) == ([3, 12], [0.75, 0.75])


def test_one_series_needs_no_list_and_a_bare_array_is_explained():
    assert len(validated(Lines("", "", Series("only", [1, 2]))).series) == 1
    with pytest.raises(LemmaLensError, match=r"ll\.Panel"):
        validated(Heatmaps("", "", [np.eye(2)]))


def test_a_flat_heatmap_keeps_its_row_label_whole():
    sheet = lay_out(validated(Heatmaps("", "", [Panel("X", [[1, 2, 3]], row_label="query input j")] * 3)))
    assert "query input j" in [text.get_text() for text in sheet.figure.findobj(Text)]
