"""A report's exhibits, numbered and drawn once for all the forms that show them."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from lemmalens.reports.document import kind_of
from lemmalens.reports.exhibits import AttentionView, Exhibit, Formula, ResidualView, Table
from lemmalens.reports.figures.drawing import Drawing, draw
from lemmalens.reports.figures.formulas import typeset
from lemmalens.reports.figures.snapshots import snapshot
from lemmalens.reports.report import Report
from lemmalens.reports.spreadsheets import to_csv
from lemmalens.reports.tabulation import tabulate

FIGURES = "figures"


@dataclass(frozen=True)
class Item:
    """`name` is its anchor and the stem of its `files`, which are keyed by suffix."""

    exhibit: Exhibit
    kind: str
    label: str
    name: str
    drawing: Drawing | None
    files: dict[str, str | bytes]


def outline(report: Report, for_papers: bool) -> list[list[Item]]:
    """The items of each section. PDF and CSV are made only `for_papers`."""
    counts: Counter[str] = Counter()

    def numbered(exhibit: Exhibit) -> Item:
        noun = {Formula: "Formula", Table: "Table", ResidualView: "Table"}.get(type(exhibit), "Figure")
        counts[noun] += 1
        words = re.findall(r"[a-z0-9]+", getattr(exhibit, "title", "").lower())
        name = "-".join([noun.lower(), str(counts[noun]), *words[:6]])[:60]
        return Item(exhibit, kind_of(exhibit), f"{noun} {counts[noun]}", name, *_products(exhibit, for_papers))

    return [[numbered(exhibit) for exhibit in section.exhibits] for section in report.sections]


def split_opening(items: Sequence[Item]) -> tuple[Sequence[Item], Sequence[Item]]:
    """The formulas that open a section, which belong with its text and so go before its claims; then the rest."""
    count = next((index for index, item in enumerate(items) if item.kind != "formula"), len(items))
    return items[:count], items[count:]


def _products(exhibit: Exhibit, for_papers: bool) -> tuple[Drawing | None, dict[str, str | bytes]]:
    if isinstance(exhibit, Formula):
        return typeset(exhibit.tex), {}
    still = snapshot(exhibit) if isinstance(exhibit, AttentionView) else exhibit
    drawing = None if isinstance(still, Table | ResidualView) else draw(still, pdf=for_papers)
    if not for_papers:
        return drawing, {}
    pictures: dict[str, str | bytes] = {"svg": drawing.svg, "pdf": drawing.pdf} if drawing else {}
    return drawing, {**pictures, "csv": to_csv(*tabulate(still))}
