"""A report as one HTML file that needs nothing else."""

import base64
import re
from collections.abc import Sequence
from functools import cache
from typing import Any

import jinja2

from lemmalens.core.documents import plain
from lemmalens.reports import wording
from lemmalens.reports.exhibits import AttentionView, Table
from lemmalens.reports.figures.palette import COLOURS, DIVERGING, MISSING, ramp
from lemmalens.reports.figures.snapshots import opening
from lemmalens.reports.outline import FIGURES, Item, split_opening
from lemmalens.reports.report import Report

MAX_ROWS = 300
UNSCROLLED_ROWS = 40


def to_page(report: Report, parts: Sequence[Sequence[Item]], in_folder: bool) -> str:
    """Only a page `in_folder` links to the files beside it."""
    return _template().render(
        report=report,
        sections=[(section, *split_opening(items)) for section, items in zip(report.sections, parts, strict=True)],
        numbers={claim.id: index for index, claim in enumerate(report.claims, 1)},
        kinds={item.kind for part in parts for item in part},
        in_folder=in_folder,
    )


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("lemmalens.reports", "assets"),
        autoescape=jinja2.select_autoescape(["html"]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.globals.update(wording=wording, colours=COLOURS, figures=FIGURES)
    environment.globals.update(max_rows=MAX_ROWS, unscrolled_rows=UNSCROLLED_ROWS)
    environment.filters.update(data_url=_data_url, viewer_data=_viewer_data, column_kinds=_column_kinds)
    return environment.get_template("page.html")


def _data_url(svg: str) -> str:
    return "data:image/svg+xml;base64," + base64.b64encode(svg.encode()).decode()


def _viewer_data(view: AttentionView) -> dict[str, Any]:
    ramps = {"model": ramp(view.role), "reference": ramp("optimum"), "signed": DIVERGING, "missing": [MISSING]}
    data = plain(view)
    for prompt in data["prompts"]:
        prompt["crossed"] = prompt["keys"] is not None
        prompt["keys"] = [wording.visible(token) for token in prompt["keys"] or prompt["tokens"]]
        prompt["tokens"] = [wording.visible(token) for token in prompt["tokens"]]
    return {**data, "ramps": ramps, "opening": opening(view)}


def _column_kinds(table: Table) -> list[str]:
    """How to set each column: numbers to the right, short texts unbroken, long ones wrapped."""
    kinds = []
    for index in range(len(table.columns)):
        cells = [wording.show(row[index]) for row in table.rows[:MAX_ROWS] if row[index] is not None]
        if cells and all(
            len(cell) < 40 and re.fullmatch(r"([-+−]?([\d.,/%]+(e[-+]?\d+)?|NaN|Infinity)( ± )?){0,2}", cell)
            for cell in cells
        ):
            kinds.append("number")
        else:
            kinds.append("long" if any(len(cell) > 26 for cell in cells) else "short")
    return kinds
