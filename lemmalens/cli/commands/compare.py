"""`lemmalens compare`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from lemmalens.cli.shared import Commands, Json, OptionalOut, check_run_folder, emit_report
from lemmalens.core.errors import LemmaLensError


def register(commands: Commands) -> None:
    commands.root.command("compare")(compare)


def compare(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN RUN...", help="Run folders, or report.json files.")],
    out: OptionalOut = None,
    as_json: Json = False,
) -> None:
    """Put runs side by side: verdicts, settings and figures."""
    check_run_folder(out)

    from lemmalens.reports import comparison, document

    if out is not None and out.resolve() in [document.locate(run).resolve().parent for run in runs]:
        raise LemmaLensError(f"{out} holds one of the runs, which the comparison would replace; choose another --out.")
    report = comparison.compare(*runs)
    emit_report(report, out, as_json, _verdict_table(report.data))


def _verdict_table(data: Mapping[str, Any]) -> str:
    rows = [["claim", *data["runs"], ""]]
    for id, verdicts in data["verdicts"].items():
        rows.append([id, *(verdicts.get(run, "-") for run in data["runs"]), "differs" * (id in data["differing"])])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
