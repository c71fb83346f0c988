"""`lemmalens report`."""

from pathlib import Path
from typing import Annotated

import typer

from lemmalens.cli.shared import Commands, Json, check_run_folder, describe_claim, emit
from lemmalens.core.errors import LemmaLensError


def register(commands: Commands) -> None:
    commands.root.command("report")(report)


def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Run folders, or report.json files.")],
    out: Annotated[Path | None, typer.Option(help="Write to this folder, not beside report.json.")] = None,
    index: Annotated[
        Path | None, typer.Option(help="Also write every claim and verdict to this Markdown file.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Render reports again, from report.json alone."""
    if index is not None:
        # `reports/*` also matches the index that the last call left there.
        runs = [run for run in runs if run.resolve() != index.resolve()]
    if not runs or (out is not None and len(runs) > 1):
        raise LemmaLensError(f"Name {'exactly' if out else 'at least'} one run{' with --out' if out else ''}.")
    check_run_folder(out)

    from lemmalens.reports.folders import render_again

    rendered = render_again(runs, out, index)
    listed = [{"title": one.title, "claims": one.claims, "report": page} for page, one in rendered.items()]
    lines = [f"Report: {page}" for page in rendered] + ([f"Index: {index}"] if index else [])
    document: dict[str, object] = {"reports": listed, "index": index}
    if len(rendered) == 1:
        [only] = rendered.values()
        document |= listed[0]
        lead = [only.title, *map(describe_claim, only.claims), *(f"Warning: {text}" for text in only.warnings)]
        lines.insert(0, "\n\n".join(lead) + "\n")
    emit(as_json, document, "\n".join(lines))
