"""A report as GitHub-flavoured Markdown."""

import re
from collections.abc import Iterable, Iterator, Sequence

from lemmalens.core.claims import Claim
from lemmalens.reports.exhibits import AttentionView, Formula, ResidualView, Table
from lemmalens.reports.outline import FIGURES, Item, split_opening
from lemmalens.reports.report import Report
from lemmalens.reports.wording import (
    MEANINGS,
    answer,
    certification,
    grounds,
    paragraphs,
    provenance,
    show,
    tally,
    visible,
)

MAX_ROWS = 60


def to_markdown(report: Report, parts: Sequence[Sequence[Item]]) -> str:
    blocks = [f"# {escape(report.title)}", f"**Question.** {escape(report.question)}"]
    if report.claims:
        blocks += ["**Answer.**", "\n".join(map(_answer_line, answer(report))), tally(report.claims)]
    blocks += [f"> **Warning.** {escape(str(warning))}" for warning in report.warnings]
    if report.claims:
        used = [verdict for verdict in MEANINGS if any(claim.verdict is verdict for claim in report.claims)]
        blocks += ["## Claims", claims_table(report), " ".join(f"*{v.title()}*: {MEANINGS[v]}." for v in used)]
    numbers = {claim.id: index for index, claim in enumerate(report.claims, 1)}
    for section, items in zip(report.sections, parts, strict=True):
        blocks += [f"## {escape(section.title)}", *map(escape, paragraphs(section.text))]
        opening, rest = split_opening(items)
        blocks += [block for item in opening for block in _item(item)]
        blocks += [block for claim in section.claims for block in _claim(claim, numbers[claim.id])]
        blocks += [block for item in rest for block in _item(item)]
    blocks += ["## Reproduce", table(["Setting", "Value"], (map(escape, row) for row in provenance(report)))]
    if report.command:
        blocks.append(_fenced("sh", report.command))
    return "\n\n".join(blocks) + "\n"


def escape(text: str) -> str:
    """One line that Markdown shows as it is."""
    line = visible(" ".join(text.split()))
    line = re.sub(r"[\\`*\[\]<>|$&~#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", line)
    line = re.sub(r"^[-+=](?![\w.])", r"\\\g<0>", line)
    return re.sub(r"^(\d+)([.)])(?= |$)", r"\1\\\2", line)


def table(columns: Sequence[str], rows: Iterable[Iterable[str]]) -> str:
    """Cells are Markdown already."""
    return "\n".join(f"| {' | '.join(row)} |" for row in (columns, ["---"] * len(columns), *rows))


def claims_table(report: Report) -> str:
    rows = ((str(n), f"**{claim.verdict}**", escape(claim.statement)) for n, claim in enumerate(report.claims, 1))
    return table(["", "Verdict", "Claim"], rows)


def _answer_line(claim: Claim) -> str:
    line = f"- **{claim.verdict.title()}:** {escape(claim.statement)}"
    return line if claim.holds or not claim.finding.strip() else f"{line}\n  - {escape(claim.finding)}"


def _claim(claim: Claim, number: int) -> Iterator[str]:
    yield f"**Claim {number}, {claim.verdict}.** {escape(claim.statement)}"
    yield escape(claim.finding)
    lines = [f"- {escape(name)}: {escape(text)}" for name, text in grounds(claim)[0]]
    if claim.certificate:
        lines.append(f"- [Certificate](certificates/{claim.id}.json): {escape(certification(claim))}")
    if lines:
        yield "\n".join(lines)


def _item(item: Item) -> Iterator[str]:
    exhibit, notes = item.exhibit, list(item.drawing.notes if item.drawing else ())
    if isinstance(exhibit, Formula):
        yield from filter(None, [_fenced("math", exhibit.tex), escape(exhibit.caption)])
        return
    if isinstance(exhibit, Table):
        if exhibit.columns:
            rows = ([escape(show(cell)) for cell in row] for row in exhibit.rows[:MAX_ROWS])
            yield table([escape(column) for column in exhibit.columns], rows)
        if len(exhibit.rows) > MAX_ROWS:
            notes.append(f"These are the first {MAX_ROWS} of {len(exhibit.rows):,} rows.")
    elif isinstance(exhibit, ResidualView):
        last = zip(exhibit.variables, exhibit.values[-1], strict=True)
        yield table(["Variable", *map(escape, exhibit.tokens)], (map(escape, (name, *row)) for name, row in last))
        notes.append(f"This is the last stage, {exhibit.stages[-1]}; report.html steps through all of them.")
    else:
        yield f"![{escape(exhibit.title)}]({FIGURES}/{item.name}.svg)"
    if isinstance(exhibit, AttentionView):
        notes.append("This is one head; report.html has the viewer for all of them.")
    links = ", ".join(f"[{suffix.upper()}]({FIGURES}/{item.name}.{suffix})" for suffix in item.files)
    title = escape(exhibit.title.rstrip(". "))
    yield f"**{item.label}. {title}.** {escape(' '.join([exhibit.caption, *notes]))} ({links})"


def _fenced(language: str, text: str) -> str:
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}{language}\n{text}\n{fence}"
